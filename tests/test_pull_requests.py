"""The jobs in examples/pull-requests: their own shell steps, with a real API server and a stand-in for each site.

GitHub and GitLab cannot run here. `Site` stands in for their APIs on loopback, and `GitHub` and `GitLab` for their
runners. The steps that install programs are left out.
"""

import json
import os
import re
import shutil
import string
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from berth.kube.resources import resource_of
from berth.model.gangs import PodGroup
from berth.sandbox.control_plane import ControlPlane
from berth.sandbox.processes import LOOPBACK
from tests.support import objects
from tests.support.api import Api
from tests.support.waiting import wait_until

pytestmark = pytest.mark.control_plane

EXAMPLES = Path(__file__).parents[1] / "examples/pull-requests"
ACCOUNT = "system:serviceaccount:kube-system:berth-snapshot"
KEY = "a long random text"
MARKER = "<!-- berth plan -->"
BOT = {"id": 7, "login": "github-actions[bot]"}
CHANGES = {
    "fits": (objects.deployment("web", 2, cpu=1), 0, "### ✅ All 2 pods fit."),
    "does not fit": (objects.deployment("web", 2, cpu=64), 1, "### ❌ "),
    "unknown": (objects.deployment("web", 2, cpu=1, memory="512m"), 3, "### ❓ Cannot tell"),
    "bad input": (objects.deployment("web", 2, cpu="much"), 2, "### ⚠️ Berth could not check this change."),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A cluster with the example's account, whose requests are in `audit_log`."""
    folder = tmp_path_factory.mktemp("audit")
    rule = {"level": "Metadata", "users": [ACCOUNT]}
    (folder / "policy").write_text(json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}))
    flags = [f"--audit-policy-file={folder / 'policy'}", f"--audit-log-path={folder / 'log'}"]
    with ControlPlane(api_server_flags=flags) as plane:
        api = Api(plane)
        api.create_all([objects.node("a"), objects.deployment("web", 0, cpu=1)])
        api.apply(*yaml.safe_load_all((EXAMPLES / "snapshot-rbac.yaml").read_text()))
        review = {"spec": {"user": ACCOUNT, "resourceAttributes": {"verb": "list", "resource": "nodes"}}}
        wait_until(lambda: api.request("POST", api.path("SubjectAccessReview"), review)["status"]["allowed"])
        token = api.request("POST", api.path("ServiceAccount", "berth-snapshot", "kube-system", "token"), {"spec": {}})
        api.kubeconfig, api.audit_log = plane.write_kubeconfig(token=token["status"]["token"]), folder / "log"
        yield api
        api.close()


class Site(BaseHTTPRequestHandler):
    """The comments of pull request 5 and merge request 5, and one file of GitLab's package registry."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers["Authorization"] == "Bearer token" or self.headers["PRIVATE-TOKEN"] == "token"
        route = f"{self.command} {url.path}"
        comments = "(/repos/o/r/issues/5/comments|/projects/1/merge_requests/5/notes)"
        if url.path.startswith("/projects/1/packages/generic/") and self.headers["JOB-TOKEN"] == "job":
            server.package = body or server.package
            return self.answer(200 if server.package else 404, b"" if body else server.package)
        if not is_known:
            return self.answer(401, {})
        if route == "GET /user":
            return self.answer(200, BOT)
        if re.fullmatch(f"GET {comments}", route):
            size, page = (int(parse_qs(url.query)[name][0]) for name in ("per_page", "page"))
            return self.answer(200, server.comments[(page - 1) * size : page * size])
        if re.fullmatch(f"POST {comments}", route):
            server.comments.append({"id": len(server.comments), "user": BOT, "author": BOT, **json.loads(body)})
            return self.answer(201, {})
        if found := re.fullmatch(
            r"(PATCH /repos/o/r/issues/comments|PUT /projects/1/merge_requests/5/notes)/(\d+)", route
        ):
            server.comments[int(found[2])] |= json.loads(body)
            return self.answer(200, {})
        return self.answer(404, {})

    do_POST = do_PUT = do_PATCH = do_GET

    def answer(self, status, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def handle_expect_100(self):
        return True

    def log_message(self, *_):
        pass


class Runner:
    def __init__(self, cluster, site, folder):
        self.cluster, self.site, self.folder = cluster, site, folder
        self.url = f"http://{LOOPBACK}:{site.server_port}"

    def checkout(self, manifest=None):
        shutil.rmtree(self.folder, ignore_errors=True)
        for name in ("deploy", "temp"):
            (self.folder / name).mkdir(parents=True)
        (self.folder / "deploy/web.yaml").write_text(yaml.safe_dump(manifest))

    def shell(self, script, env):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
        return subprocess.run(command, cwd=self.folder, env=os.environ | {"PATH": path} | env, check=False).returncode

    @property
    def own_comments(self):
        return [comment["body"] for comment in self.site.comments if comment["user"] == BOT]


class GitHub(Runner):
    cache = b""

    def snapshot(self):
        self.checkout()
        return self.run("github-snapshot.yml")

    def plan(self, manifest, *, fork=False, **env):
        self.checkout(manifest)
        return self.run("github-plan.yml", fork, env)

    def run(self, file, fork=False, changed=()):
        workflow = yaml.safe_load((EXAMPLES / file).read_text())
        (job,) = workflow["jobs"].values()
        context = {
            "secrets.SNAPSHOT_KUBECONFIG": self.cluster.kubeconfig.read_text(),
            "secrets.BERTH_SNAPSHOT_KEY": "" if fork else KEY,
            "github.token": "read-only" if fork else "token",
            "github.event.pull_request.number": "5",
            "github.event.pull_request.head.sha": "c0ffee1",
        }
        env = {
            **dict.fromkeys(("GITHUB_API_URL", "GITHUB_SERVER_URL"), self.url),
            "GITHUB_REPOSITORY": "o/r",
            "GITHUB_RUN_ID": "9",
            "GITHUB_STEP_SUMMARY": str(self.folder / "temp/summary"),
            "RUNNER_TEMP": str(self.folder / "temp"),
            **workflow.get("env", {}),
            **dict(changed),
        }
        status = 0
        for step in job["steps"]:
            condition, action = step.get("if", ""), step.get("uses", "")
            if (status and "!cancelled()" not in condition) or (fork and "head.repo.full_name ==" in condition):
                continue
            if action.startswith("actions/cache/save@"):
                self.cache = (self.folder / step["with"]["path"]).read_bytes()
            elif action.startswith("actions/cache/restore@"):
                (self.folder / step["with"]["path"]).write_bytes(self.cache)
            elif "run" in step and not step["run"].startswith("pip install"):
                own = {name: context.get(text.strip("${} "), text) for name, text in step.get("env", {}).items()}
                status = self.shell(step["run"], env | own) or status
        return status


class GitLab(Runner):
    def snapshot(self):
        self.checkout()
        return self.run("berth-snapshot", {"SNAPSHOT_KUBECONFIG": str(self.cluster.kubeconfig)})

    def plan(self, manifest, *, fork=False):
        self.checkout(manifest)
        return self.run("berth-plan", {"CI_PROJECT_ID": "2"} if fork else {"COMMENT_TOKEN": "token"})

    def run(self, name, variables):
        jobs = yaml.safe_load((EXAMPLES / "gitlab-ci.yml").read_text())
        job = jobs[name]
        env = {
            **dict.fromkeys(("CI_API_V4_URL", "CI_JOB_URL"), self.url),
            **dict.fromkeys(("CI_PROJECT_ID", "CI_MERGE_REQUEST_PROJECT_ID"), "1"),
            "CI_MERGE_REQUEST_IID": "5",
            "CI_JOB_TOKEN": "job",
            "CI_COMMIT_SHA": "c0ffee1",
            "BERTH_SNAPSHOT_KEY": KEY,
            **variables,
        }
        own = jobs[job["extends"]]["variables"] | job.get("variables", {})
        env |= {name: string.Template(text).substitute(env) for name, text in own.items()}
        status = self.shell("\n".join(job["script"]), env)
        assert self.shell("\n".join(job.get("after_script", ())), env) == 0
        return status


@pytest.fixture(scope="module")
def runners(cluster, tmp_path_factory):
    """Both have taken a snapshot."""
    assert shutil.which("curl") and shutil.which("jq"), "the jobs need curl and jq"
    with ThreadingHTTPServer((LOOPBACK, 0), Site) as site:
        site.package = b""
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        both = {kind: kind(cluster, site, tmp_path_factory.mktemp("runner")) for kind in (GitHub, GitLab)}
        assert [runner.snapshot() for runner in both.values()] == [0, 0]
        yield both
        site.shutdown()


@pytest.fixture
def runner(runners, request):
    """The pull request has a full page of somebody else's comments, which quote Berth's marker."""
    other = {"id": 8, "login": "reviewer"}
    found = runners[request.param]
    found.site.comments = [{"id": number, "user": other, "author": other, "body": MARKER} for number in range(100)]
    yield found
    assert {comment["body"] for comment in found.site.comments[:100]} == {MARKER}


def test_the_role_allows_exactly_what_a_snapshot_asks_for(cluster, runners):
    role = cluster.get("ClusterRole", "berth-snapshot")
    allowed = {
        (verb, group, resource, name)
        for rule in role["rules"]
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [None])
    }
    events = [json.loads(line) for line in cluster.audit_log.read_text().splitlines()]
    asked = {
        (event["verb"], reference.get("apiGroup", ""), reference["resource"], reference.get("name"))
        for event in events
        if (reference := event.get("objectRef"))
    }
    only_where_served = ("list", resource_of(PodGroup).group, "podgroups", None)
    assert allowed == asked | {only_where_served}
    assert 403 not in {event.get("responseStatus", {}).get("code") for event in events}
    header = json.loads(runners[GitHub].cache)
    assert header["complete"] and not header.get("unreadable")


@pytest.mark.parametrize("runner", [GitHub, GitLab], indirect=True)
def test_each_verdict_sets_the_jobs_status_and_replaces_the_one_comment(runner):
    for manifest, status, heading in CHANGES.values():
        assert runner.plan(manifest) == status
        (comment,) = runner.own_comments
        assert comment.startswith(f"{MARKER}\n{heading}") and "For c0ffee1, by [this job]" in comment
        assert ("`deploy/web.yaml:1`" in comment) == (status in (1, 3))


@pytest.mark.parametrize("runner", [GitHub], indirect=True)
def test_unknown_can_be_a_warning_on_github(runner):
    manifest, _, heading = CHANGES["unknown"]
    assert runner.plan(manifest, ON_UNKNOWN="warn") == 0
    assert (runner.folder / "temp/summary").read_text().startswith(heading)


@pytest.mark.parametrize(
    ("runner", "report"), [(GitHub, "temp/summary"), (GitLab, "berth-plan.md")], indirect=["runner"]
)
def test_a_fork_that_lacks_the_key_or_the_snapshot_fails_and_writes_no_comment(runner, report):
    assert runner.plan(CHANGES["fits"][0], fork=True) != 0
    assert runner.own_comments == []
    assert (runner.folder / report).read_text().startswith(CHANGES["bad input"][2])
