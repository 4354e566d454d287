#!/usr/bin/env bash
# Install the container tools, and make the base of the test image. Sets $cache and $base for run.sh.
set -euo pipefail
cache=${RLK_TEST_CACHE:-/var/tmp/rlk-test-cluster} # images are kept between runs
mkdir -p "$cache"

packages=(containerd runc containernetworking-plugins iproute2 iptables busybox-static buildah debootstrap)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${packages[@]}" >/dev/null
fi

export CONTAINERS_STORAGE_CONF=$cache/storage.conf
printf '[storage]\ndriver = "overlay"\ngraphroot = "%s/images"\nrunroot = "%s/images-run"\n' "$cache" "$cache" >"$CONTAINERS_STORAGE_CONF"

# No registry is needed: the base is a minimal Debian with Python.
base=localhost/rlk-test-base
if ! buildah inspect --type image $base >/dev/null 2>&1; then
  rm -rf "$cache/base"
  debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$cache/base" >"$cache/debootstrap.log"
  box=$(buildah from scratch)
  buildah copy -q "$box" "$cache/base" /
  buildah config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$box"
  buildah commit -q --rm "$box" $base
  rm -rf "$cache/base"
fi
