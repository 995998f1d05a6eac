"""The page, in Chromium. The tests are in one file so that they share one browser."""

import pytest

from berth.model.labels import ZONE
from berth.whatif.simulation import Simulation
from tests.report.page.viewer import DESKTOP, PHONE, Viewer, html_of, saved
from tests.support import devices
from tests.support.browser import chromium
from tests.support.objects import deployment, node, pod
from tests.support.processes import run_berth
from tests.support.registry import Registry
from tests.support.waiting import TIMEOUT, wait_until
from tests.whatif.on_call import forty_pending, refused
from tests.whatif.questions import disruption_budget, priority_class, running, served, write

CONTROLLERS = ("deployment", "replicaset")
HOSTILE = '</script><img src=x onerror="alert(1)">&amp;\x1b[2J\u202e'
CLOUD = "gke-production-europe-west4-general-purpose-pool-7c9f6b58"


@pytest.fixture(scope="module")
def browser():
    with chromium() as one:
        yield one


@pytest.fixture(scope="module")
def shared_viewer(browser):
    tab = browser.new_page(has_touch=True)
    tab.set_default_timeout(TIMEOUT * 1000)
    return Viewer(tab)


@pytest.fixture
def viewer(shared_viewer):
    shared_viewer.faults.clear()
    yield shared_viewer
    assert shared_viewer.faults == []


@pytest.fixture
def show(viewer, tmp_path):
    """Runs a command on some documents, and opens its page."""
    return lambda command, *documents, at="": viewer.open(html_of(tmp_path, command, *documents), at)


@pytest.fixture(scope="module")
def many_nodes(tmp_path_factory):
    """The page for 1,100 nodes, of which n777 has the most cpu requested and n5 the most memory."""
    nodes = [node(f"n{number}", zone=f"z{number % 2}") for number in range(1100)]
    pods = [*running("heavy", ["n777"] * 3, cpu=1), *running("cache", ["n5", "n777"], memory="7Gi")]
    pods += running("extra", ["n5"], memory="4Gi")
    return html_of(tmp_path_factory.mktemp("many"), "plan", *nodes, *pods, deployment("huge", cpu=9))


def test_a_drain_lists_each_pod_with_its_old_node_and_its_new_one_or_its_reason(viewer, show):
    pods = [*running("web", "a", cpu=1), *running("big", "a", cpu=5), *running("db", "a"), *running("other", "b")]
    pods.append(served(pod("unrelated", cpu=99), phase="Pending"))
    show("plan --drain a", node("a", cpu=8), node("b"), *pods, disruption_budget("db", minAvailable=1))
    assert viewer.cells("affected", "pod", "status", "node") == [
        ("default/db-1-0", "eviction refused", "a"),
        ("default/big-1-0", "stranded", "a → no node"),
        ("default/web-1-0", "moves", "a → b"),
    ]
    blocked, stranded, _ = viewer.rows("affected")
    assert "PodDisruptionBudget default/db" in blocked["why"]
    assert "1 Insufficient cpu" in stranded["why"]
    viewer.click("default/db-1-0", "#affected")
    assert "No fix was sought" in viewer.text()
    viewer.go("view=nodes")
    assert viewer.cells("nodes", "node", "pods") == [("b", "1 → 2"), ("a drain blocked", "3 → 1")]


def test_a_lost_zone_lists_each_pod_and_counts_only_the_nodes_that_are_left(viewer, show):
    show(f"plan --lose {ZONE}=x", node("a", zone="x"), node("b", zone="y"), *running("web", "aab", cpu=1))
    assert viewer.cells("affected", "status", "node") == [("moves", "a → b")] * 2
    assert viewer.facts("#cluster") == {"nodes in service": "2 → 1", "cpu": "38% → 75%", "memory": "0%"}
    assert viewer.facts(".zone")["cpu"] == "was 50%"


def test_a_pool_upgrade_shows_the_old_nodes_and_the_new(viewer, show):
    show("plan --replace kubernetes.io/os", node("old"), *running("web", ["old"], cpu=1), at="view=nodes")
    (new, new_cpu), old = viewer.cells("nodes", "node", "cpu")
    assert (new.endswith(" new"), new_cpu, old) == (True, "25%", ("old removed", "was 25%"))
    viewer.click("old", "#nodes")
    assert viewer.cells("pods", "status", "node") == [("moves", f"old → {new.removesuffix(' new')}")]


def test_after_a_drain_a_zone_is_as_full_as_the_nodes_that_are_left(viewer, show):
    nodes = [node(name, zone="x") for name in "abc"]
    show("plan --drain a", *nodes, node("d", zone="y", unschedulable=True), *running("web", "abc" * 8, cpu="405m"))
    assert viewer.facts(".zone") == {"nodes in service": "3 → 2", "cpu": "81% → 91%", "memory": "0%"}
    assert viewer.facts("#cluster") == viewer.facts(".zone")


def test_a_node_whose_gpus_are_all_taken_is_full(viewer, show):
    gpus = {"nvidia.com/gpu": "2"}
    plugin = [node("plugin", resources=gpus), *running("train", ["plugin"], cpu="480m", resources=gpus)]
    claims = [
        devices.device_class(),
        served(devices.resource_slice("dra", devices.gpus(2))),
        devices.resource_claim("new"),
    ]
    claims.append(served(devices.allocated("held", "dra", "gpu-0")))
    show("plan", *plugin, node("dra"), *claims, pod("p", resourceClaims=devices.using("new")))
    assert viewer.tab.locator(".nodes li").all_text_contents() == [
        f"dra 50% → 100%{devices.DRIVER} devices",
        "plugin 100%nvidia.com/gpu",
    ]
    widths = "(bars) => bars.map((bar) => ['--low', '--high'].map((name) => bar.style.getPropertyValue(name)))"
    assert viewer.tab.locator(".nodes .bar").evaluate_all(widths) == [["50%", "100%"], ["100%", "100%"]]


def test_capacity_draws_each_workload_and_says_which(viewer, show):
    show("capacity", node("a"), deployment("small", 0, cpu=1), deployment("large", 0, cpu=3))
    chooser = viewer.tab.get_by_label("Filled with")
    assert (chooser.input_value(), viewer.facts("#cluster")["cpu"]) == ("Deployment default/small", "0% → 100%")
    chooser.select_option("Deployment default/large")
    assert viewer.facts("#cluster")["cpu"] == "0% → 75%"
    viewer.click("Nodes")
    assert viewer.cells("nodes", "node", "more replicas") == [("a", "1")]


def test_consolidation_says_which_nodes_go_and_why_the_others_stay(viewer, show):
    show("consolidate", node("a"), node("b"), *running("web", "abb", cpu=1))
    assert viewer.cells("affected", "pod", "node") == [("default/web-1-0", "a → b")]
    assert "kubectl drain a --ignore-daemonsets" in viewer.tab.locator("code").all_text_contents()
    viewer.click("Nodes")
    stays, goes = viewer.rows("nodes")
    assert (stays["cpu"], stays["remark"].startswith("It stays: "), goes["node"]) == ("50% → 75%", True, "a can go")


def test_resilience_ranks_the_nodes_by_what_their_loss_costs(viewer, show):
    show("resilience", node("a", cpu=2), node("b"), *running("db", "b", cpu=3), *running("web", "ab"), at="view=nodes")
    viewer.click("remark")
    assert viewer.cells("nodes", "node", "remark") == [
        ("b", "If it is lost: no replica left for default/db"),
        ("a", "If it is lost: every workload recovers"),
    ]
    viewer.click("default/db", "#nodes")
    assert "Losing node b" in viewer.text()


def test_resilience_says_for_which_workloads_it_has_no_fix(viewer, show):
    show("resilience", node("a"), node("b"), served(pod("bare", nodeName="a"), phase="Running"), at="pod=default/bare")
    assert "No fix was found for these" in viewer.text()


def test_nodes_can_be_ranked_and_opened(viewer, many_nodes):
    viewer.open(many_nodes)
    assert "n777" in viewer.text("aside")
    viewer.click("Nodes")
    assert viewer.cells("nodes", "node", "fullest resource")[:2] == [("n777", "75% cpu"), ("n5", "69% memory")]
    viewer.click("memory", "thead")
    assert viewer.column("nodes", "node")[:2] == ["n5", "n777"]
    viewer.click("n777")
    assert sorted(viewer.column("pods", "pod")) == ["default/cache-1-1", *(f"default/heavy-1-{n}" for n in range(3))]
    assert viewer.cells("resources", "resource", "requested", "free")[:2] == [
        ("cpu", "3", "1"),
        ("memory", "7Gi", "9Gi"),
    ]
    viewer.back()
    viewer.tab.get_by_label("Zone").select_option("z0")
    viewer.click("node", "thead")
    assert (viewer.text("h2"), viewer.column("nodes", "node")[:3]) == ("550 nodes", ["n0", "n2", "n4"])


def test_a_search_puts_the_exact_name_first_and_offers_every_match(viewer, many_nodes):
    viewer.open(many_nodes)
    viewer.search("n1")
    assert (viewer.text("h2"), viewer.column("nodes", "node")[:2]) == ("211 nodes", ["n1", "n10"])
    viewer.click("more", ".more")
    assert len(set(viewer.column("nodes", "node"))) == 211


@pytest.mark.parametrize("query", ["heavy", "HEAVY", "default/heavy", "deploy/heavy", "Deployment default/heavy"])
def test_a_search_finds_a_workload_and_its_running_pods(viewer, many_nodes, query):
    viewer.open(many_nodes)
    viewer.search(query)
    assert viewer.cells("workloads", "workload", "pods", "cpu") == [("Deployment default/heavy", "3 running", "3")]
    assert viewer.cells("pods", "status", "node") == [("running", "n777")] * 3


def test_a_search_shows_the_reasons_of_the_pod_that_it_finds(viewer, show):
    show("explain", node("a"), deployment("huge", 2, cpu=9), deployment("vast", memory="1Ti"))
    viewer.search("huge")
    viewer.search(viewer.column("pods", "pod")[1].removeprefix("default/"))
    assert "1 Insufficient cpu" in viewer.rows("pods")[0]["why"]
    assert "needs 9 cpu, 4 free" in viewer.text()
    assert "lower the cpu request" in viewer.text()
    assert "1Ti" not in viewer.text()


@pytest.mark.parametrize(("command", "status"), [("explain", "fits by preempting"), ("plan", "placed")])
def test_a_preempting_pod_has_its_node_and_its_victims(viewer, show, command, status):
    urgent = pod("urgent", cpu=3, priorityClassName="high")
    show(command, node("a"), *running("low", "a", cpu=3), priority_class("high", 100), urgent, at="q=urgent")
    assert viewer.cells("pods", "status", "node", "why") == [(status, "a", "It preempts default/low-1-0.")]


def test_back_returns_to_the_search_with_its_rows_and_position(viewer, many_nodes):
    viewer.open(many_nodes)
    viewer.tab.get_by_role("searchbox").press_sequentially("n10")
    viewer.click("more", ".more")
    last = viewer.tab.locator("#nodes a").last
    last.scroll_into_view_if_needed()
    position = viewer.tab.evaluate("scrollY")
    last.click()
    assert viewer.text("h2").strip() == "Node n1099"
    assert viewer.tab.evaluate("scrollY") < 200 < position
    viewer.back()
    assert (viewer.tab.get_by_role("searchbox").input_value(), len(viewer.rows("nodes"))) == ("n10", 111)
    wait_until(lambda: viewer.tab.evaluate("scrollY") == position)
    viewer.back()
    assert (viewer.tab.get_by_role("searchbox").input_value(), viewer.text("[aria-current]")) == ("", "Answer")


def test_a_nodes_figures_can_be_reached_by_tap_and_by_keyboard(viewer, many_nodes):
    viewer.open(many_nodes, screen=PHONE)
    viewer.tab.locator("aside").get_by_role("link", name="n777").tap()
    assert viewer.rows("resources")[0]["share"] == "75%"

    viewer.open(many_nodes)
    press = viewer.tab.keyboard.press
    for key in ("/", "n", "5", "Enter"):
        press(key)
    assert viewer.rows("resources")[1]["share"] == "69%"

    viewer.open(many_nodes)
    for name in ("Nodes1,100", "memory", "n5"):
        for _ in range(20):
            press("Tab")
            if viewer.tab.evaluate("document.activeElement.textContent") == name:
                break
        press("Enter")
    assert viewer.text("h2").strip() == "Node n5"


def test_triage_is_a_table_on_a_wide_screen_and_cards_on_a_phone(viewer, tmp_path):
    long_words = pod(
        "picky", nodeSelector={"example.com/storage_class_of_the_local_disk": "nvme_of_the_fourth_generation"}
    )
    file = html_of(tmp_path, "explain", *forty_pending(), *refused(), served(long_words))
    for screen, is_stacked in ((PHONE, True), (DESKTOP, False)):
        viewer.open(file, screen=screen)
        assert ("stacked" in viewer.tab.locator(".table").first.get_attribute("class")) == is_stacked
        assert viewer.layout_faults() == []


@pytest.mark.parametrize("command", [f"plan --lose {ZONE}=europe-west4-a", "explain", "consolidate", "resilience"])
def test_nothing_runs_off_the_screen_and_no_name_or_number_is_cut(viewer, tmp_path, command):
    names = [f"{CLOUD}-{suffix}" for suffix in ("x4k2", "9wqz", "b7hd")]
    sizes = {"cpu": "63770m", "memory": "250123Mi", "resources": {"nvidia.com/gpu": "8"}}
    nodes = [node(name, zone=f"europe-west4-{zone}", **sizes) for name, zone in zip(names, "abb", strict=True)]
    workload = "payments-reconciliation-worker-high-priority"
    waiting = served(pod("recommendation-model-training-28391040-x4k2p", cpu="123450m"), phase="Pending")
    file = html_of(tmp_path, command, *nodes, *running(workload, names, cpu="12345m", memory="12345Mi"), waiting)
    views = ["view=nodes", "view=workloads", "view=pods", f"node={names[0]}", f"pod=default/{workload}-1-0", "q=p", "."]
    for screen in (PHONE, DESKTOP):
        viewer.open(file, screen=screen)
        for view in views:
            viewer.go(view)
            assert viewer.layout_faults() == [], (view, screen)
        assert sorted(viewer.tab.locator(".nodes a").all_inner_texts()) == sorted(names)


@pytest.mark.parametrize("command", ["plan", "explain"])
def test_every_failing_workload_has_its_reasons_and_fixes_or_says_that_none_was_found(viewer, show, command):
    failing = [deployment(f"big-{number}", cpu=10 + number) for number in range(35)]
    odd = deployment("odd", cpu=1, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "absent"}}])
    show(command, node("a"), *failing, odd)
    for number in (0, 20, 34):
        viewer.go(f"workload=Deployment default/big-{number}")
        assert f"needs {10 + number} cpu, 4 free" in viewer.text()
        assert f"lower the cpu request of container main from {10 + number} to 4" in viewer.text()
    viewer.go("workload=Deployment default/odd")
    assert "No fix was found" in viewer.text()


@pytest.mark.parametrize("command", ["plan", "explain"])
def test_past_the_limit_a_workload_says_why_it_has_no_fixes(viewer, show, monkeypatch, command):
    monkeypatch.setattr(Simulation, "most_explained", 1)
    show(command, node("a"), deployment("first", cpu=9), deployment("second", cpu=8), at="q=first")
    assert "lower the cpu request" in viewer.text()
    viewer.search("second")
    assert "1 Insufficient cpu" in viewer.text()
    assert "Reasons by node and fixes were not worked out" in viewer.text()


def test_names_stay_text_in_every_view(viewer, show):
    cluster = [served(node(HOSTILE, zone=HOSTILE, labels={HOSTILE: HOSTILE})), served(pod(f"big{HOSTILE}", cpu=9))]
    show("plan", *cluster, served(pod(HOSTILE, cpu=1)))
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    for view, table in (("nodes", "#nodes"), ("workloads", "#workloads"), ("pods", "#pods")):
        viewer.go(f"view={view}")
        viewer.click("onerror", table)
        assert shown in viewer.text("h2")
    viewer.search(shown)
    assert viewer.text("h2") == "1 node, 2 pods"
    viewer.go("node=<img src=x>&view=constructor")
    assert viewer.text("h2") == "This page has no node <img src=x>."
    assert viewer.tab.locator("img").count() == 0


def test_the_policy_lets_the_page_load_nothing(viewer, show):
    show("plan", node("a"))
    blocked = """new Promise((done) => {
      addEventListener("securitypolicyviolation", (event) => done(event.effectiveDirective));
      new Image().src = "data:,";
    })"""
    assert viewer.tab.evaluate(blocked) == "img-src"
    wait_until(lambda: viewer.text("h1") and viewer.faults)
    viewer.faults.clear()


def test_without_scripts_the_answer_is_still_there(browser, tmp_path):
    with browser.new_context(java_script_enabled=False) as context:
        tab = context.new_page()
        tab.goto(html_of(tmp_path, "plan", node("a"), served(pod(HOSTILE, cpu=9))).as_uri())
        assert tab.locator("h1").inner_text() == "1 of 1 pod cannot be placed."
        assert "needs 9 cpu" in tab.locator("main").inner_text()
        assert "<img src=x" in tab.locator("main").inner_text()


def test_a_page_of_a_live_cluster(viewer, plane, api, kubelet, tmp_path):
    api.create_all([node("a"), node("b")])
    api.create(deployment("web", 2, cpu=1))
    pods = wait_until(lambda: len(found := api.list("Pod")) == 2 and found)
    names = sorted(found["metadata"]["name"] for found in pods)
    for name, home in zip(names, "ab", strict=True):
        api.bind(name, home)
    wait_until(lambda: api.get("Deployment", "web")["status"].get("readyReplicas") == 2)
    run = run_berth("plan", "--kubeconfig", plane.kubeconfig, "--drain", "a", "-o", "html")
    viewer.open(saved(tmp_path, run.stdout.encode()))
    assert (run.returncode, viewer.text("h1")) == (0, "The displaced pod fits.")
    viewer.go("node=b")
    assert viewer.cells("pods", "pod", "status", "node") == [
        (f"default/{names[0]}", "moves", "a → b"),
        (f"default/{names[1]}", "running", ""),
    ]


def test_an_audit_against_a_real_registry_gives_every_workload_its_requests(viewer, tmp_path):
    with Registry() as registry:
        cluster = [
            *(served(node("x")), served(node("a", arch="arm64"))),
            *running("legacy", "x", cpu="500m", image=registry.push("legacy:1", "amd64")),
            *running("native", "aa", cpu=1, image=registry.push("native:1", "arm64")),
            *running("private", "a", cpu="250m", image=f"{registry.host}/absent:1"),
        ]
        file = write(tmp_path / "input.json", *cluster)
        run = run_berth("arch", "audit", "-f", file, "--insecure-registry", registry.host, "-o", "html")
    viewer.open(saved(tmp_path, run.stdout.encode()), screen=PHONE)
    assert viewer.layout_faults() == []
    for name, standing, cpu in (
        ("legacy", "Held back", "500m"),
        ("native", "Already", "2"),
        ("private", "Unknown", "250m"),
    ):
        viewer.go(f"workload=Deployment default/{name}")
        assert (viewer.text("h3").startswith(standing), viewer.column("about.0.0", "cpu")) == (True, [cpu])
