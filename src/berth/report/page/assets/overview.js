// The first view: the answer, the pods that it affects, and the nodes by zone.

const FEW_NODES = 40;
const FULLEST_NAMED = 3;
const FIRST_ZONES = 8;
const FIRST_AFFECTED = 10;

function nodeRow(node) {
  const figures = node.scarcest && [meter(node.was, node.fullness), el("span.quiet", node.scarcest)];
  return el("li", el("span", nodeLabel(node)), el("span.figures", figures));
}

/** Returns the nodes of one zone and architecture: all by name in a small cluster, and else the fullest. */
function poolView(members, isAlone) {
  const nodes = sorted(members, fullnessRank, true);
  const [zone, architecture] = [zoneOf(nodes[0]), architectureOf(nodes[0])];
  if (model.nodes.length <= FEW_NODES || nodes.length <= FULLEST_NAMED) {
    return [!isAlone && el("h4", architecture), el("ul.nodes", nodes.map(nodeRow))];
  }
  return [
    !isAlone && [el("h4", architecture), jointFigures(nodes)],
    profile(nodes),
    el("ul.nodes", nodes.slice(0, FULLEST_NAMED).map(nodeRow)),
    el("p.more", link({ view: "nodes", zone, architecture }, `Rank all ${counted(nodes.length, "node")}`)),
  ];
}

function zoneCard(nodes, hasFigures) {
  const pools = groupBy(nodes, architectureOf);
  const names = [...pools.keys()].sort();
  return el(
    "section.card.zone",
    el("h3", zoneOf(nodes[0]), " ", pools.size === 1 && el("span.kind", names)),
    hasFigures && jointFigures(nodes),
    names.map((name) => poolView(pools.get(name), pools.size === 1)),
  );
}

function nodesPanel() {
  const zones = groupBy(model.nodes, zoneOf);
  const [shown, more] = firstOf("zones", [...zones.keys()].sort(), FIRST_ZONES);
  const meaning = el("p.quiet", "A node's bar shows its most requested resource.");
  const whole = card("The cluster", aboutFigures(), jointFigures(model.nodes), meaning, legend());
  const cards = shown.map((zone) => zoneCard(zones.get(zone), zones.size > 1));
  return el("aside", withAttributes(whole, { id: "cluster" }), cards, more);
}

function affectedCard() {
  const counts = statusCounts(model.affected).map(([{ text, tone }, count]) =>
    link({ view: "pods", status: text }, badge(`${number(count)} ${text}`, tone)),
  );
  const pods = podTable("affected", model.affected, { resources: [], first: FIRST_AFFECTED });
  const caveat = model.affected.some((pod) => pod.after) && el("p.quiet", "The scheduler may choose other nodes.");
  return card(["Pod by pod ", el("span.badges", counts)], pods, caveat);
}

function overview() {
  const findings = model.findings.length > 0 && sectionView("findings", findingsSection());
  const isInDoubt = document.querySelector("h1").classList.contains("warning");
  const byDetail = groupBy(model.sections, (section) => section.isDetail);
  const sections = sectionsView("answer", byDetail.get(false) ?? []);
  const details = byDetail.has(true) && [el("h3.about", "In detail"), sectionsView("details", byDetail.get(true))];
  const affected = model.affected.length > 0 && affectedCard();
  const answer = el("div", isInDoubt ? [findings, sections] : [sections, findings], affected, details);
  return el("div.columns.overview", answer.hasChildNodes() && answer, nodesPanel());
}
