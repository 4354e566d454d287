# Copy to .github/workflows/. It expects a committed run.lock.json, `rlk[all] @ git+URL` in requirements.txt,
# and a copy of rlk's constraints.txt, which holds every library at its tested version.
name: Rerun

on:
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  LOCK: run.lock.json

jobs:
  # Cheap: the first steps, on the runner's CPUs. For a model too large for that, do as `nightly` does.
  opening:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -c constraints.txt -r requirements.txt
      - run: rlk rerun "$LOCK" --verify --steps 3 --markdown "$GITHUB_STEP_SUMMARY" --junit rerun.xml
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: rerun
          path: rerun.xml

  # The whole run, on the cluster. The KUBECONFIG secret needs only the Role of `rlk setup --print-role`.
  nightly:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    env:
      RUN: nightly-${{ github.run_id }}-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - uses: azure/setup-helm@v5
      - run: pip install -c constraints.txt -r requirements.txt
      - name: Log in
        env:
          CONTENT: ${{ secrets.KUBECONFIG }}
        run: |
          umask 077
          printf '%s' "$CONTENT" > "$RUNNER_TEMP/kubeconfig"
          echo "KUBECONFIG=$RUNNER_TEMP/kubeconfig" >> "$GITHUB_ENV"
      - id: rerun
        timeout-minutes: 340 # less than the job's, which leaves time to clean up
        run: rlk rerun "$LOCK" --verify --gpus 8 --name "$RUN" --markdown "$GITHUB_STEP_SUMMARY" --junit rerun.xml
      # The log is all that remains of a run that failed or differed.
      - name: Keep the run's log
        if: failure()
        continue-on-error: true
        timeout-minutes: 5
        run: rlk logs "$RUN" --all > run.log
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: rerun
          path: |
            rerun.xml
            run.log
      # `rlk list` fails if the cluster is out of reach, so a run that may be left behind fails this step.
      - name: Free the run's GPUs and its volume, however it ended
        if: always() && steps.rerun.outcome != 'skipped'
        run: |
          rlk list --json > runs.json
          if jq -e 'any(.name == env.RUN)' runs.json; then rlk delete "$RUN" --data; fi
