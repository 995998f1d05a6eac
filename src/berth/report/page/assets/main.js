// Draws the view that the URL asks for, and handles the keyboard, the search box and Back.

const main = document.querySelector("main");
const searchBox = document.getElementById("search");

function viewFor(state) {
  if (state.q?.trim()) return searchView(state.q);
  const single = [
    ["node", model.nodeNamed, nodeView],
    ["workload", model.workloadTitled, workloadView],
    ["pod", model.podNamed, podView],
  ].find(([kind]) => state[kind]);
  if (single) {
    const [kind, known, view] = single;
    return known.has(state[kind]) ? view(known.get(state[kind])) : el("h2", `This page has no ${kind} ${state[kind]}.`);
  }
  const lists = new Map(Object.entries({ nodes: nodesView, workloads: workloadsView, pods: podsView }));
  return (lists.get(state.view) ?? overview)(state);
}

function tabs(state) {
  const isList = !(state.q || state.node || state.workload || state.pod);
  const tab = (view, title, items) =>
    withAttributes(link({ view }, title, items && el("span.count", number(items.length))), {
      "aria-current": isList && state.view === view ? "page" : null,
    });
  return [
    tab(undefined, "Answer"),
    tab("nodes", "Nodes", model.nodes),
    tab("workloads", "Workloads", model.workloads),
    tab("pods", "Pods", model.pods),
  ];
}

function draw() {
  const state = route();
  applyEnding();
  document.querySelector("nav").replaceChildren(...tabs(state));
  main.replaceChildren(el("div", viewFor(state)));
  if (searchBox.value !== (state.q ?? "")) searchBox.value = state.q ?? "";
  document.getElementById("announcement").textContent = main.querySelector("h2")?.textContent ?? "";
  fitTables();
}

/** A view that is opened for the first time starts at its top. On Back, the browser restores the position. */
function onNavigation() {
  draw();
  if (history.state?.seen) return;
  history.replaceState({ seen: true }, "");
  main.focus({ preventScroll: true });
  scrollToView();
}

function scrollToView() {
  scrollTo(0, Math.min(scrollY, document.querySelector("header").offsetHeight));
}

function onClick(event) {
  const target = event.target.closest("a[data-control]");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  adjust(target.hash, { replace: target.dataset.control === "replace" });
}

/** One search is one step of the history, however many keys it took. */
function onSearch() {
  adjust(addressOf({ q: searchBox.value }), { replace: "q" in route() });
  scrollToView();
}

function onKey(event) {
  if (event.target === searchBox) {
    if (event.key === "Enter" && route().q) main.querySelector("tbody a")?.click();
  } else if (event.key === "/" && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    searchBox.focus();
    searchBox.select();
  }
}

async function start() {
  await loadModel();
  document.getElementById("bar").hidden = false;
  history.replaceState({ seen: true }, "");
  draw();
  main.removeAttribute("aria-busy");
  addEventListener("popstate", onNavigation);
  addEventListener("adjusted", draw);
  addEventListener("resize", fitTables);
  addEventListener("click", onClick);
  addEventListener("keydown", onKey);
  searchBox.addEventListener("input", onSearch);
}

start();
