name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # MLX's own Linux wheels need the C library of Ubuntu 22.04.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15]
        python: ["3.11", "3.12", "3.13"]
    runs-on: ${{ matrix.os }}
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip wheel --verbose --no-deps --wheel-dir dist .
      - name: Check that the wheel has a module that loads
        working-directory: dist
        run: |
          pip install ./*.whl
          python -c "from mlx_expert_pager import native; native.module()"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}-${{ matrix.python }}
          path: dist/*.whl
