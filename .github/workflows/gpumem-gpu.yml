# The strict memory gate on a real GPU. Set the repository variable GPU_RUNNER to your runner's
# label to turn it on. To copy it, replace the install step and the path of the tests.
name: GPU memory (real GPU)

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled]
  merge_group:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  measure:
    # A fork's code runs only as a maintainer adds the label "run-gpu", and only that commit:
    # a later push is no "labeled" event. See docs/ci.md for the setting that backs this up.
    if: >-
      vars.GPU_RUNNER != '' && (
        github.event_name != 'pull_request' ||
        github.event.pull_request.head.repo.full_name == github.repository ||
        (github.event.action == 'labeled' && github.event.label.name == 'run-gpu')
      )
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 60
    concurrency:
      group: ${{ github.workflow }}-${{ github.ref }}
      cancel-in-progress: ${{ github.event_name == 'pull_request' }}
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # for `pytest-gpumem diff`
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        run: python -m venv .venv && .venv/bin/pip install ".[models]"
      # Not `make demo`, which would simulate a missing card and record missing baselines.
      - name: Run the gate
        run: >-
          .venv/bin/pytest examples/test_distilgpt2.py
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
          name: gpumem-gpu
          path: gpumem/
          overwrite: true

  # Require this check. GitHub counts a skipped job as passed, so if `measure` were required, a fork
  # would pass with no label, and adding any other label would replace a failure.
  gate:
    name: GPU memory (real GPU)
    needs: measure
    if: ${{ always() && vars.GPU_RUNNER != '' }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - name: Pass only if the gate ran and passed
        run: |
          if [[ "$RESULT" == skipped ]]; then
            echo "::error::This is a fork. Read the change, then add the label run-gpu (again)."
          fi
          [[ "$RESULT" == success ]]
        env:
          RESULT: ${{ needs.measure.result }}
