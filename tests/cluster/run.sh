#!/usr/bin/env bash
# Build the image from our Dockerfile, start a one-node Kubernetes, and run the cluster tests inside it.
# Needs root on Debian or Ubuntu. `run.sh --shell CMD...` runs a command there in place of the tests.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
export PATH=$root/.tools/bin:$root/.venv/bin:$PATH PYTHONPATH=$root
source tests/cluster/base-image.sh
python tools/crd.py  # now, since the tests run with no route out

# pip in the build gets this machine's certificates, and its local wheels if it has any (a CPU torch, say).
printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\nfind-links = %s\n' "${PIP_FIND_LINKS:-}" >"$cache/pip.conf"
mounts=(--volume /etc/ssl/certs:/etc/ssl/certs:ro --volume "$cache/pip.conf:/etc/pip.conf:ro")
[ ! -d "${PIP_FIND_LINKS:-}" ] || mounts+=(--volume "$PIP_FIND_LINKS:$PIP_FIND_LINKS:ro")
image=localhost/rlk:test
# The other extras would add minutes, and `make test` has installed them from the same pins.
options=(--isolation chroot --build-arg EXTRAS=metrics "${mounts[@]}")
(cd "$cache" && rlk image build --builder buildah --base $base --tag $image -- "${options[@]}") >"$cache/build.log" 2>&1 ||
  { tail -n 40 "$cache/build.log"; exit 1; }
buildah rmi --prune >/dev/null

state=$(mktemp -d "$cache/state.XXXX")
tests/cluster/one-node-cluster.sh up "$state" >"$state.log" 2>&1 &
cluster=$!
trap 'kill $cluster 2>/dev/null; wait $cluster || true; rm -rf "$state" "$state.log"' EXIT
inside() { tests/cluster/one-node-cluster.sh exec "$state" "$@"; }
buildah push -q $image "docker-archive:$state/image.tar:$image"

# The Kubeflow operator gives workers an init container from this image, which runs `sh -c` and `nslookup`.
# Busybox's nslookup does not try the pod's search domains, as Alpine's does.
cat >"$state/sh" <<'END'
#!/busybox sh
nslookup() { /busybox nslookup -type=a "$1.$(awk '/^search/ {print $2}' /etc/resolv.conf)"; }
eval "$2"
END
box=$(buildah from scratch)
buildah copy -q --chmod 755 "$box" "$state/sh" /bin/sh
buildah config --env PATH=/bin "$box"
buildah copy -q "$box" "$(command -v busybox)" /busybox
buildah commit -q --rm "$box" "docker-archive:$state/alpine.tar:docker.io/library/alpine:3.10" >/dev/null

until grep -qx ready "$state.log"; do
  kill -0 $cluster 2>/dev/null || { cat "$state.log"; exit 1; }
  sleep 0.5
done
for archive in image alpine; do
  inside ctr images import "$state/$archive.tar" >/dev/null
  rm "$state/$archive.tar"
done

# Real controllers, in place of the stand-ins; CONTRIBUTING.md says what their folder holds.
install_controllers() {
  shopt -s nullglob
  for program in "$RLK_TEST_CONTROLLERS"/programs/*; do
    box=$(buildah from scratch)
    buildah copy -q --chmod 755 "$box" "$program" /manager
    buildah config --entrypoint '["/manager"]' --user 65532 "$box"
    buildah commit -q --rm "$box" "docker-archive:$state/program.tar:localhost/${program##*/}:supplied" >/dev/null
    inside ctr images import "$state/program.tar" >/dev/null
    rm "$state/program.tar"
  done
  for archive in "$RLK_TEST_CONTROLLERS"/*.tar; do inside ctr images import "$archive" >/dev/null; done
  inside python -m tests.cluster.real_controllers
}

export RLK_TEST_CLUSTER=$state RLK_TEST_IMAGE_RECORD=$cache/rlk.image.json
if [ "${1:-}" = --shell ]; then
  [ -z "${RLK_TEST_CONTROLLERS:-}" ] || install_controllers
  inside "${@:2}"
else
  # The first test needs a cluster without the CRDs. The others often wait for pods, so three workers share them.
  # Exit code 5 means that the arguments chose no test of a part.
  first=tests/cluster/test_1_submitting.py::test_a_newcomer_gets_from_setup_to_a_run_with_a_package_a_requirement_and_a_secret
  options=(-q -m cluster -W ignore::urllib3.exceptions.InsecureRequestWarning)
  inside pytest "${options[@]}" $first "$@" || [ $? = 5 ]
  [ -z "${RLK_TEST_CONTROLLERS:-}" ] || install_controllers
  inside pytest "${options[@]}" tests/cluster/test_[1-4]_*.py --deselect $first -n 3 --dist worksteal "$@" || [ $? = 5 ]
fi
