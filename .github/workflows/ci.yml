name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # With nvcc, so that the CUDA kernels are compiled too. Its major version must be torch's.
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 45
    steps:
      - run: apt-get update && apt-get install --yes git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: bash .ci/run
