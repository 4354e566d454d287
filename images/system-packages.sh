#!/bin/sh
# Install what the trainer needs beside Python's packages.
set -eu
if ! command -v apt-get >/dev/null; then
  echo "note: this base has no apt-get, so it must bring gcc, Python's headers, git, libibverbs, libseccomp and WordNet itself" >&2
  exit
fi

# Triton builds its launcher with gcc when a run starts. NCCL opens libibverbs, and without it uses TCP.
# The sandbox compiles its filter with libseccomp.
packages="gcc libc6-dev git ca-certificates libibverbs1 ibverbs-providers libseccomp2"
headers=$(python3 -c 'import sysconfig; print(sysconfig.get_config_var("INCLUDEPY"))')
[ -f "$headers/Python.h" ] || packages="$packages lib$(basename "$headers")-dev"
apt-get update -qq
# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages

# WordNet 3.0 for METEOR, where nltk looks for it. Debian has its file `lexnames` only as a table in a manual page.
cd "$(mktemp -d)"
apt-get download -qq wordnet-base wordnet-sense-index
for package in *.deb; do dpkg --extract "$package" .; done
zcat usr/share/man/man5/lexnames.5WN.gz | awk -F '\t' '/^[0-9][0-9]\t/ {print $1, $2, 0}' >usr/share/wordnet/lexnames
cp usr/share/doc/wordnet-base/copyright usr/share/wordnet/LICENSE
mkdir -p /usr/local/share/nltk_data/corpora
mv usr/share/wordnet /usr/local/share/nltk_data/corpora/
rm -rf "$PWD" /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
