# The memory gate on a simulated GPU. It needs no card and no secret, so forks run it too.
# To copy it, replace `make demo` with your own install and `pytest`.
name: GPU memory (simulated)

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
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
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
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gpumem-simulated
          path: gpumem/
          overwrite: true
