# The project's own checks: lint, types and tests, on the simulator.
name: Checks

on:
  pull_request:
  merge_group:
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
          - {python: "3.10", torch: "2.11", lowest: true}
          - {python: "3.11", torch: "2.14"}
          - {python: "3.13", torch: "2.15"}
          - {python: "3.14", torch: "2.16"}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make ".venv-torch/$TORCH/.installed"
        env:
          TORCH: ${{ matrix.torch }}
      - name: Go back to the lowest release of each dependency
        if: matrix.lowest
        run: >-
          .venv-uv/bin/uv pip install --python .venv-torch/2.11 --resolution lowest-direct
          --upgrade --editable ".[xdist]"
      - run: make "torch-$TORCH" OLDER_TESTS=tests
        env:
          TORCH: ${{ matrix.torch }}
