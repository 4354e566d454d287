#!/usr/bin/env bash
# Install verifiers as .tools/verifiers/bin/python, for `make test-published` alone.
# It pins mcp and openai, so it stays in an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
version=0.4.0 folder=.tools/verifiers
[ ! -e $folder/installed-$version ] || exit 0
rm -rf $folder
"${PYTHON:-python3}" -m venv $folder
$folder/bin/pip install --quiet uv
$folder/bin/uv pip install --quiet --compile-bytecode --python $folder/bin/python verifiers==$version
touch $folder/installed-$version
