# Turns a gate's results into a baseline update. Start it on the branch that the gate ran on, and it
# pushes a branch with the new baselines and links to a pull request for it.
# To copy it, install pytest-gpumem from where your project gets it.
name: GPU memory (accept)

on:
  workflow_dispatch:
    inputs:
      run:
        description: The gate's run, as the number that ends its URL
        required: true
        type: string

permissions: {}

jobs:
  accept:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: read
      contents: write
    env:
      RUN: ${{ inputs.run }}
    steps:
      - name: Check that the run was started for this commit
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          if [[ ! "$RUN" =~ ^[0-9]+$ ]]; then
            echo "::error::Give the number that ends the run's URL."
            exit 1
          fi
          started=$(gh api "repos/$GITHUB_REPOSITORY/actions/runs/$RUN" --jq .head_sha)
          if [[ "$started" != "$GITHUB_SHA" ]]; then
            echo "::error::Run $RUN was for $started, and this branch is at $GITHUB_SHA."
            exit 1
          fi
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v8
        with:
          pattern: gpumem-*
          path: ${{ runner.temp }}/results
          run-id: ${{ inputs.run }}
          github-token: ${{ github.token }}
      - name: Install
        run: pip install pytest && pip install --no-deps . # accept needs neither torch nor pandas
      # For a pull request, that is the merge of this branch into its target. Its figures include
      # the target's changes, so they belong on top of that merge.
      - name: Check out the commit that was measured
        run: |
          shopt -s globstar
          measured=$(jq -r .environment.commit "$RUNNER_TEMP"/results/**/results.json | sort -u)
          if [[ ! "$measured" =~ ^[0-9a-f]{40,64}$ ]]; then
            echo "::error::The results of run $RUN do not name one commit."
            exit 1
          fi
          git fetch --quiet origin "$measured"
          if [[ "$measured" != "$GITHUB_SHA" && "$(git rev-parse "$measured^2")" != "$GITHUB_SHA" ]]; then
            echo "::error::Run $RUN measured $measured, which is neither this commit nor its merge."
            exit 1
          fi
          git switch --quiet --detach "$measured"
      - name: Update the baselines
        run: |
          shopt -s globstar
          pytest-gpumem accept --prune "$RUNNER_TEMP"/results/**/results.json
          pytest-gpumem diff HEAD --markdown >> "$GITHUB_STEP_SUMMARY"
      - name: Push them to a branch
        run: |
          git add -- '*.json*' # the baselines, in whichever folder pytest's settings name
          git diff --cached --quiet && exit 0
          branch="gpumem/accept-$RUN-$GITHUB_RUN_NUMBER"
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit -m "Update GPU memory baselines" -m "From run $RUN."
          git push origin "HEAD:refs/heads/$branch"
          link="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/compare/$GITHUB_REF_NAME...$branch?expand=1"
          printf '\n[Review them and open a pull request](%s)\n' "$link" >> "$GITHUB_STEP_SUMMARY"
