# Add to .gitlab-ci.yml, or `include` it. One job saves a snapshot of the cluster in the project's package registry, and
# the other plans a merge request's manifests against it.
.berth:
  image: python:3.11-slim
  needs: []
  variables:
    SNAPSHOT_URL: $CI_API_V4_URL/projects/$CI_PROJECT_ID/packages/generic/berth-snapshot/latest/snapshot.json
  before_script:
    - apt-get update -qq && apt-get install -qq --yes curl git jq > /dev/null
    - pip install --quiet "${KUBE_BERTH_PACKAGE:?is not set}"

# Its runner must be able to reach the API server.
berth-snapshot:
  extends: .berth
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  script:
    - berth snapshot --kubeconfig "${SNAPSHOT_KUBECONFIG:?is not set}" -o .berth-snapshot
    - |
      curl --silent --show-error --fail --header "JOB-TOKEN: $CI_JOB_TOKEN" --upload-file .berth-snapshot "$SNAPSHOT_URL"

berth-plan:
  extends: .berth
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  resource_group: berth-plan-$CI_MERGE_REQUEST_IID
  variables:
    MANIFESTS: deploy # A file or a folder.
    MARKER: "<!-- berth plan -->" # Give each job its own, if you have several.
  # To pass with a warning when Berth cannot tell, add:
  # allow_failure: {exit_codes: 3}
  script:
    - |
      curl --silent --show-error --fail --location --header "JOB-TOKEN: $CI_JOB_TOKEN" --output .berth-snapshot "$SNAPSHOT_URL"
    - berth plan --offline --max-age 24h -f .berth-snapshot -f "$MANIFESTS" -o markdown > berth-plan.md || exit $?
  # This also runs after an error, so that an earlier "fits" does not stay on the merge request.
  after_script:
    - |
      [ -s berth-plan.md ] || echo "### ⚠️ Berth could not check this change. The job's log says why." > berth-plan.md
      printf '\nFor %s, by [this job](%s).\n' "$CI_COMMIT_SHA" "$CI_JOB_URL" >> berth-plan.md
    - |
      if [ -z "$COMMENT_TOKEN" ]; then echo "COMMENT_TOKEN is not set, so there is no comment."; exit 0; fi
      api() { curl --silent --show-error --fail --header "PRIVATE-TOKEN: $COMMENT_TOKEN" "$@"; }
      notes="$CI_API_V4_URL/projects/$CI_MERGE_REQUEST_PROJECT_ID/merge_requests/$CI_MERGE_REQUEST_IID/notes"
      me=$(api "$CI_API_V4_URL/user" | jq .id)
      method=POST url=$notes
      for ((page = 1; ; page++)); do
        found=$(api "$notes?per_page=100&page=$page")
        id=$(jq --argjson me "$me" 'first(.[] | select(.author.id == $me and (.body | startswith(env.MARKER))).id)' <<< "$found")
        if [ -n "$id" ]; then method=PUT url="$notes/$id"; break; fi
        if [ "$(jq length <<< "$found")" -lt 100 ]; then break; fi
      done
      jq --raw-input --slurp '{body: (env.MARKER + "\n" + .)}' berth-plan.md |
        api --request "$method" --header "Content-Type: application/json" --data-binary @- "$url" > /dev/null
  artifacts:
    when: always
    expose_as: Berth plan
    paths: [berth-plan.md]
