# Builds and checks everything that a release holds, and keeps it as artifacts of the run. It publishes nothing.
# Not yet run on GitHub: it has only been checked with actionlint.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: pip install -r release/requirements.txt
      - run: release/build sdist linux-x86_64 linux-aarch64 windows-x86_64
      - run: .ci/cross aarch64
      - run: .ci/cross windows
      - uses: actions/upload-artifact@v4
        with:
          name: cpu
          path: dist

  # In this image the wheel needs no glibc later than 2.28.
  cuda:
    runs-on: ubuntu-24.04
    container: quay.io/pypa/manylinux_2_28_x86_64
    steps:
      - uses: actions/checkout@v5
      - run: |
          dnf config-manager --add-repo https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y cuda-minimal-build-13-0 cuda-driver-devel-13-0
          export PATH=/opt/python/cp311-cp311/bin:/usr/local/cuda-13.0/bin:$PATH
          pip install -r release/requirements.txt
          release/build cuda
      - uses: actions/upload-artifact@v4
        with:
          name: cuda
          path: dist

  # Builds from source and runs the tests on the real systems. The wheel for macOS comes from here.
  native:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: pypa/cibuildwheel@v3.2.1
      - if: runner.os == 'macOS'
        uses: actions/upload-artifact@v4
        with:
          name: macos
          path: wheelhouse
