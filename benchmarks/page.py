"""Opens the page of a lost zone, on 5,000 nodes that hold 150,000 pods, in Chromium, and searches it."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import measure, print_table
from benchmarks.large_cluster import ZONES, write_dump
from berth.model.labels import ZONE
from tests.support.browser import chromium
from tests.support.processes import BERTH

MOST_MEGABYTES, MOST_MILLISECONDS_TO_OPEN, MOST_MILLISECONDS_TO_SEARCH = 15, 3000, 200
RUNS = 5
QUERIES = ("a", "app-1", "node-1", "node-4242", "team-7/", "deploy/app-42", "6d4b75cb6d-00", "Insufficient", "zzz")
VIEWS = ("view=nodes", "view=workloads", "view=pods", "node=node-1", "view=pods&pods.sort=pod", "view=answer")

_PAINTED = "await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));"
_NOTE_OPENING = f"""window.opened = new Promise((done) => {{
  new MutationObserver(async () => {{ {_PAINTED} done(performance.now()); }})
    .observe(document, {{ subtree: true, attributeFilter: ["aria-busy"] }});
}})"""
_SEARCH = f"""async (query) => {{
  const box = document.getElementById("search"), started = performance.now();
  box.value = query;
  box.dispatchEvent(new Event("input"));
  {_PAINTED}
  return performance.now() - started;
}}"""
_VIEW = f"""async (view) => {{
  const started = performance.now();
  location.hash = view;
  {_PAINTED}
  return performance.now() - started;
}}"""


def write_page(folder, nodes):
    dump, file = Path(folder, "cluster.json"), Path(folder, "page.html")
    write_dump(dump, nodes=nodes, placed=30 * nodes, pending=0)
    with file.open("wb") as output:
        run = measure([*BERTH, "plan", "-f", dump, "--lose", f"{ZONE}={ZONES[0]}", "-o", "html"], stdout=output)
    assert run.status != 2
    return file, run


def browse(browser, file):
    """Return the milliseconds until the first view is painted, and until each search and each other view is."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        tab = context.new_page()
        tab.add_init_script(_NOTE_OPENING)
        tab.goto(file.as_uri())
        opening = tab.evaluate("opened")
        searches = [tab.evaluate(_SEARCH, query) for query in QUERIES]
        return opening, max(searches), max(tab.evaluate(_VIEW, view) for view in VIEWS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000, help="each holds 30 pods")
    with tempfile.TemporaryDirectory() as folder:
        file, run = write_page(folder, parser.parse_args().nodes)
        megabytes = file.stat().st_size / 1e6
        with chromium() as browser:
            runs = [browse(browser, file) for _ in range(RUNS)]
    opening, search, view = map(statistics.median, zip(*runs, strict=True))
    targets = [
        ("the page, MB", megabytes, MOST_MEGABYTES),
        ("opening it, ms", opening, MOST_MILLISECONDS_TO_OPEN),
        (f"the slowest of {len(QUERIES)} searches, ms", search, MOST_MILLISECONDS_TO_SEARCH),
    ]
    rows = [
        *((name, value, f"under {most:,}") for name, value, most in targets),
        (f"the slowest of {len(VIEWS)} other views, ms", view, ""),
        ("all of berth plan --lose -o html, seconds", run.seconds, ""),
    ]
    print_table(f"The page, median of {RUNS} openings", ("measure", "result", "target"), rows)
    return 0 if all(value < most for _, value, most in targets) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
