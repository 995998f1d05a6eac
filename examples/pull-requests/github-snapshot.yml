# Copy to .github/workflows/. Saves a snapshot of the cluster in the repository's cache, for github-plan.yml.
name: Berth snapshot

on:
  schedule:
    - cron: "17 * * * *"
  workflow_dispatch:

permissions: {}

jobs:
  snapshot:
    runs-on: ubuntu-latest # It must be able to reach the API server.
    environment: berth-snapshot # Allow only the default branch to use it.
    timeout-minutes: 15
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Berth
        env:
          KUBE_BERTH_PACKAGE: ${{ vars.KUBE_BERTH_PACKAGE }}
        run: pip install --quiet "${KUBE_BERTH_PACKAGE:?is not set}"
      - name: Take the snapshot
        env:
          SNAPSHOT_KUBECONFIG: ${{ secrets.SNAPSHOT_KUBECONFIG }}
          BERTH_SNAPSHOT_KEY: ${{ secrets.BERTH_SNAPSHOT_KEY }}
        run: |
          (umask 077 && printf '%s\n' "${SNAPSHOT_KUBECONFIG:?is not set}" > "$RUNNER_TEMP/kubeconfig")
          berth snapshot --kubeconfig "$RUNNER_TEMP/kubeconfig" -o .berth-snapshot
      - uses: actions/cache/save@v5
        with:
          path: .berth-snapshot
          key: berth-snapshot-${{ github.run_id }}-${{ github.run_attempt }}
