# Builds and tests what a release holds, and publishes nothing. The steps of each wheel are under
# [tool.cibuildwheel] in pyproject.toml.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        python: [cp310, cp311, cp312, cp313, cp314]
    runs-on: ${{ matrix.os }}
    env:
      CIBW_BUILD: ${{ matrix.python }}-*
      # torch 2.14 is the last for Python 3.10.
      TORCHES: 2.13.0 2.14.1 ${{ matrix.python != 'cp310' && '2.15.0 2.16.0' || '' }}
      # With an index of torch's CPU wheels, those are compiled on, and tested beside the CUDA ones.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: pypa/cibuildwheel@v4.4.0
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.os }}-${{ matrix.python }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  # With the pure wheel, for every other platform and Python.
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*
          if-no-files-found: error
