// The first view: the answer, the pods that it affects, and the nodes by zone.

const FEW_NODES = 40;
const FULLEST_NAMED = 3;
const FIRST_POOLS = 12;
const FIRST_AFFECTED = 15;

function nodeRow(node) {
  const figures = node.scarcest && [meter(node.was, node.fullness), el("span.quiet", node.scarcest)];
  return el("li", el("span", nodeLabel(node)), el("span.figures", figures));
}

/** Returns the nodes of one zone and architecture: all by name in a small cluster, and else the fullest. */
function poolCard(members) {
  const nodes = sorted(members, (node) => node.fullness ?? -1, true);
  const [zone, architecture] = [zoneOf(nodes[0]), architectureOf(nodes[0])];
  const isSummed = model.nodes.length > FEW_NODES && nodes.length > FULLEST_NAMED;
  const rankAll = link({ view: "nodes", zone, architecture }, `Rank all ${counted(nodes.length, "node")}`);
  return el(
    "section.card.pool",
    el("h3", zone, " ", el("span.kind", architecture)),
    nodes.length > 1 && jointFigures(nodes),
    isSummed && profile(nodes),
    el("ul.nodes", (isSummed ? nodes.slice(0, FULLEST_NAMED) : nodes).map(nodeRow)),
    isSummed && el("p.more", rankAll),
  );
}

function nodesPanel() {
  const pools = groupBy(model.nodes, (node) => `${zoneOf(node)} ${architectureOf(node)}`);
  const [shown, more] = firstOf("pools", [...pools.keys()].sort(), FIRST_POOLS);
  const meaning = el("p.quiet", "A node's bar is its most requested resource.");
  const whole = card("The cluster", aboutFigures(), jointFigures(model.nodes), meaning, legend());
  return el("aside", withAttributes(whole, { id: "cluster" }), shown.map((key) => poolCard(pools.get(key))), more);
}

function affectedCard() {
  const counts = statusCounts(model.affected).map(([{ text, tone }, count]) =>
    link({ view: "pods", status: text }, badge(`${number(count)} ${text}`, tone)),
  );
  const pods = podTable("affected", model.affected, { resources: [], first: FIRST_AFFECTED });
  return card(["Pod by pod ", el("span.badges", counts)], pods);
}

function overview() {
  const findings = model.findings.length > 0 && sectionView("findings", findingsSection());
  const isInDoubt = document.querySelector("h1").classList.contains("warning");
  const sections = sectionsView("answer", model.sections);
  const affected = model.affected.length > 0 && affectedCard();
  const answer = el("div", isInDoubt ? [findings, sections, affected] : [sections, findings, affected]);
  return el("div.columns.overview", answer.hasChildNodes() && answer, nodesPanel());
}
