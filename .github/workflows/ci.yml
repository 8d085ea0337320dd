# Not yet run on GitHub: it has only been checked with actionlint.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 300
    defaults:
      run:
        shell: bash
    steps:
      - run: apt-get update -qq && apt-get install -y -qq --no-install-recommends bzip2 ccache curl git python3-dev python3-pip python3-venv zstd
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # .ci/release builds an earlier commit
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/zig
          key: objects-${{ github.sha }}
          restore-keys: objects-
      - run: .ci/run
