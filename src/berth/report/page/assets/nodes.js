// The table of nodes, the view of all nodes, and the view of one node.

const MOST_PODS_ON_A_NODE = 250;
const TONE_RANKS = { bad: 0, warning: 1, good: 2, plain: 3, quiet: 3 };

function zoneOf(node) {
  return node.zone || "no zone";
}

function architectureOf(node) {
  return node.architecture || "unlabelled";
}

function stateBadge({ state }) {
  return state && badge(state.text, state.tone);
}

function nodeLabel(node) {
  return [nodeLink(node), " ", stateBadge(node)];
}

function shareColumn(resource) {
  return {
    title: resource,
    cell: (node) => meter(share(node.before, resource), share(node.after, resource)),
    order: (node) => share(node.after, resource) ?? -1,
    descending: true,
  };
}

/** A drained node keeps the pods of its DaemonSets. */
function podCounts(node) {
  const after = node.after?.pods?.[0] ?? node.pods.filter((pod) => pod.after === node).length;
  return change(node.before?.pods ? number(node.before.pods[0]) : null, number(after));
}

function nodeTable(id, nodes, options) {
  const figure = (title, cell, order) => ({ title, cell, order, descending: true, style: "figure" });
  const columns = [
    { title: "node", cell: nodeLabel, order: (node) => natural(node.name) },
    nodes.some(({ zone }) => zone) && { title: "zone", cell: ({ zone }) => zone && nameText(zone), order: zoneOf },
    {
      title: "fullest resource",
      cell: (node) => node.fullness !== null && [el("b", percent(node.fullness)), " ", nameText(node.scarcest)],
      order: fullnessRank,
      descending: true,
    },
    ...mainResources(nodes).map(shareColumn),
    figure("pods", podCounts, (node) => node.after?.pods?.[0] ?? -1),
    ending()?.workload &&
      figure(
        "more replicas",
        (node) => number(node.more),
        (node) => node.more,
      ),
    nodes.some(({ remarks }) => remarks.length) && {
      title: "remark",
      cell: ({ remarks: [first] }) => first && lineView(first),
      order: ({ remarks: [first] }) => TONE_RANKS[first?.tone ?? "quiet"],
      style: "prose",
    },
  ];
  return table(id, columns.filter(Boolean), nodes, options);
}

/** Returns the choice of the workload that `capacity` draws, and what else the nodes' figures need said. */
function aboutFigures() {
  const workloads = model.endings.filter(({ workload }) => workload).map(({ workload }) => [workload, workload]);
  return [
    workloads.length > 0 && chooser("Filled with", "drawn", workloads),
    model.caption && el("p.quiet", model.caption),
  ];
}

function nodesView(state) {
  const filters = [
    ["Zone", "zone", zoneOf],
    ["Architecture", "architecture", architectureOf],
    ["State", "state", (node) => node.state?.text ?? "in service"],
  ];
  const nodes = model.nodes.filter((node) =>
    filters.every(([, key, valueOf]) => !state[key] || state[key] === valueOf(node)),
  );
  const choosers = filters.map(([label, key, valueOf]) => {
    const values = [...new Set(model.nodes.map(valueOf))].sort();
    return values.length > 1 && chooser(label, key, [["", "any"], ...values.map((value) => [value, value])]);
  });
  return [
    el("div.heading", el("h2", counted(nodes.length, "node")), choosers),
    aboutFigures(),
    nodes.length > 0 &&
      card(null, jointFigures(nodes), nodeTable("nodes", nodes, { sortedBy: "fullest resource" }), legend()),
  ];
}

function resourceTable(node) {
  const resources = node.after ?? node.before ?? {};
  const requested = (side, name) => (share(side, name) === null ? null : amount(name, side[name][0]));
  const free = (name) => node.after && amount(name, Math.max(resources[name][1] - resources[name][0], 0));
  const columns = [
    { title: "resource", cell: nameText },
    { title: "share", cell: (name) => meter(share(node.before, name), share(node.after, name)) },
    {
      title: "requested",
      cell: (name) => change(requested(node.before, name), requested(node.after, name)),
      style: "figure",
    },
    { title: "allocatable", cell: (name) => amount(name, resources[name][1]), style: "figure" },
    { title: "free", cell: free, style: "figure", optional: true },
  ];
  return table("resources", columns, Object.keys(resources));
}

function nodeView(node) {
  const lines = (texts) => texts.map((text) => el("p", el("code", text)));
  const about = facts({
    zone: node.zone && link({ view: "nodes", zone: node.zone }, node.zone),
    architecture: node.architecture,
    "more replicas": ending()?.workload && number(node.more),
    taints: node.taints.length > 0 && lines(node.taints),
  });
  const labels =
    node.labels.length > 0 && el("details", el("summary", counted(node.labels.length, "label")), lines(node.labels));
  const pods = podTable("pods", node.pods, { resources: mainResources([node]), first: MOST_PODS_ON_A_NODE, on: node });
  return [
    el("div.heading", el("h2", el("span.kind", "Node"), " ", node.name, " ", stateBadge(node))),
    aboutFigures(),
    el("div.columns", card(null, about, linesView("remarks", node.remarks), labels), card(null, resourceTable(node))),
    card(["Pods ", statusBadges(node.pods)], node.pods.length > 0 && pods),
    mentionsView(node),
  ];
}
