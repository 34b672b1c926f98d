# The memory gate on a simulated GPU. It needs no card and no secret, so forks run it too.
# To copy it, replace `make demo` with your own install into .venv, and `.venv/bin/pytest`.
name: GPU memory (simulated)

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
  gate:
    name: GPU memory (simulated) # GitHub requires a check by its job's name
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # for `pytest-gpumem diff`
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Run the gate
        run: make demo
        env:
          PIP_NO_CACHE_DIR: "1" # torch's CUDA build would fill the disk twice over
          PYTEST_ADDOPTS: >-
            --gpumem-simulate=a100-40gb
            --gpumem-complete
            --gpumem-json=gpumem/results.json
            --gpumem-markdown=gpumem/summary.md
            --gpumem-html=gpumem/report.html
      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('gpumem/summary.md') != '' }}
        run: cat gpumem/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Show what the change does to the baselines
        if: ${{ !cancelled() }}
        run: .venv/bin/pytest-gpumem diff ${BASE:+"$BASE"} --markdown >> "$GITHUB_STEP_SUMMARY"
        env:
          # A pull request is checked out as a merge, whose first parent is the target branch.
          BASE: >-
            ${{ github.event.merge_group.base_sha ||
            ((github.event_name == 'pull_request' || github.event_name == 'push') && 'HEAD^') || '' }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gpumem-simulated
          path: gpumem/
          overwrite: true
