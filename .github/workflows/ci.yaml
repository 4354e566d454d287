name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # PyPI's torch is the CUDA build, which two copies of would not fit on a runner's disk.
      - name: Fetch the CPU build of torch
        run: pip download --no-deps --dest /tmp/wheels -c constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
      - name: Fetch the CRDs of PyTorchJob, TrainJob and TrainingRuntime, at pinned commits and checksums
        run: python tools/crd.py
      # As root, which the cluster tests need.
      - run: sudo env "PATH=$PATH" PIP_FIND_LINKS=/tmp/wheels .ci/run
