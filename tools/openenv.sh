#!/usr/bin/env bash
# Install OpenEnv as .tools/openenv/bin/python, for `make test-published` alone.
# It brings gradio and an older mcp than rlk's, so it stays in an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
version=0.10.0 folder=.tools/openenv
[ ! -e $folder/installed-$version ] || exit 0
rm -rf $folder
"${PYTHON:-python3}" -m venv $folder
$folder/bin/pip install --quiet openenv==$version
touch $folder/installed-$version
