# Copy to .github/workflows/. Plans a pull request's manifests against the snapshot from github-snapshot.yml.
name: Berth plan

on: pull_request

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: berth-plan-${{ github.event.pull_request.number }}
  cancel-in-progress: true

env:
  MANIFESTS: deploy # A file or a folder.
  ON_UNKNOWN: fail # Or `warn`, to pass when Berth cannot tell.

jobs:
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    defaults:
      run:
        shell: bash # This sets pipefail, so a failed `helm template | berth plan` fails the step.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Berth
        env:
          KUBE_BERTH_PACKAGE: ${{ vars.KUBE_BERTH_PACKAGE }}
        run: pip install --quiet "${KUBE_BERTH_PACKAGE:?is not set}"
      - uses: actions/cache/restore@v5
        with:
          path: .berth-snapshot
          key: berth-snapshot-newest
          restore-keys: berth-snapshot-
          fail-on-cache-miss: true

      - name: Plan
        env:
          BERTH_SNAPSHOT_KEY: ${{ secrets.BERTH_SNAPSHOT_KEY }}
        run: |
          status=0
          berth plan --offline --max-age 24h -f .berth-snapshot -f "$MANIFESTS" -o markdown \
            > "$RUNNER_TEMP/plan.md" || status=$?
          if [ "$status" = 3 ] && [ "$ON_UNKNOWN" = warn ]; then
            echo "::warning::Berth cannot tell whether the change fits. The job's summary says why."
            status=0
          fi
          exit "$status"

      # This also runs after an error, so that an earlier "fits" does not stay on the pull request.
      - name: Write the summary
        if: ${{ !cancelled() }}
        env:
          COMMIT: ${{ github.event.pull_request.head.sha }}
        run: |
          cd "$RUNNER_TEMP"
          [ -s plan.md ] || echo "### ⚠️ Berth could not check this change. The job's log says why." > plan.md
          printf '\nFor %s, by [this job](%s).\n' \
            "$COMMIT" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID" >> plan.md
          cat plan.md >> "$GITHUB_STEP_SUMMARY"

      # A fork's token and Dependabot's may not write comments.
      - name: Comment
        if: >-
          !cancelled() && github.event.pull_request.head.repo.full_name == github.repository
          && github.actor != 'dependabot[bot]'
        env:
          TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          MARKER: "<!-- berth plan -->" # Give each job its own, if you have several.
        run: |
          api() { curl --silent --show-error --fail --header "Authorization: Bearer $TOKEN" "$@"; }
          issues="$GITHUB_API_URL/repos/$GITHUB_REPOSITORY/issues"
          method=POST url="$issues/$NUMBER/comments"
          for ((page = 1; ; page++)); do
            comments=$(api "$issues/$NUMBER/comments?per_page=100&page=$page")
            id=$(jq 'first(.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARKER))).id)' \
              <<< "$comments")
            if [ -n "$id" ]; then method=PATCH url="$issues/comments/$id"; break; fi
            if [ "$(jq length <<< "$comments")" -lt 100 ]; then break; fi
          done
          jq --raw-input --slurp '{body: (env.MARKER + "\n" + .)}' "$RUNNER_TEMP/plan.md" |
            api --request "$method" --header "Content-Type: application/json" --data-binary @- "$url" > /dev/null
