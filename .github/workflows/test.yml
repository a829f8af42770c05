name: Test

on:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test-all:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # The simulated GPU needs a CPU build of torch, which also fits the runner's disk.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-all
