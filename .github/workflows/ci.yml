name: CI

on: [push, pull_request]

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-15] # macos-15 is Apple Silicon.
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/env mep doctor
      - run: bash .ci/run
      - if: runner.os == 'Linux'
        run: scripts/env python scripts/check_native.py address
