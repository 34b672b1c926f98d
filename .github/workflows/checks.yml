# The project's own checks: lint, types and tests, on the simulator.
name: Checks

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test
        env:
          PIP_NO_CACHE_DIR: "1" # torch's CUDA build would fill the disk twice over
      - name: Check the workflows
        run: go run github.com/rhysd/actionlint/cmd/actionlint@v1.7.12

  # The other versions that docs/evidence.md claims.
  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.10", pytest: "8.3.1", xdist: "3.6.1", torch: "2.11"}
          - {python: "3.12", pytest: "8.4", xdist: "3.8", torch: "2.11"}
          - {python: "3.13", pytest: "9.2", xdist: "3.9", torch: "2.14.1"}
          - {python: "3.14", pytest: "9.2", xdist: "3.9", torch: "2.14.1"}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        run: pip install --editable ".[dev]" "pytest==$PYTEST.*" "pytest-xdist==$XDIST.*" "torch==$TORCH.*"
        env:
          PIP_NO_CACHE_DIR: "1"
          PYTEST: ${{ matrix.pytest }}
          XDIST: ${{ matrix.xdist }}
          TORCH: ${{ matrix.torch }}
      - run: pytest -n 2 --dist worksteal
        env:
          OMP_NUM_THREADS: "1"
