# The real vLLM on simulated GPUs. Each release installs about 9 GB, so this is apart from Checks.
name: vLLM

on:
  pull_request:
    paths:
      - .github/workflows/vllm.yml
      - Makefile
      - docs/serving.md
      - examples/servers/**
      - examples/vllm/**
      - pytest_gpumem/models/**
      - pytest_gpumem/servers/**
      - pytest_gpumem/simulator/**
      - tests/servers/**
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  vllm:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        vllm: ["0.33", "0.36"]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make vllm
        env:
          VLLM: ${{ matrix.vllm }}
