# The tests that need an NVIDIA GPU, on a self-hosted runner with the label `gpu`. The runner needs
# a driver for CUDA 13, Python 3.11 or later and g++.
#
# Pull requests do not start it, because that would run anyone's code on the runner.
name: GPU

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: bash .ci/run gpu
