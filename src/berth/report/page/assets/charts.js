// Draws how full nodes are, before and after. Every figure that is drawn is also written out.

const PROFILE_COLUMNS = 100;

/** Returns a bar. A share is null if the node is not in service then. */
function bar(before, after) {
  const [was, now] = [before ?? 0, after ?? 0];
  const element = el(`span.bar.${now < was ? "shrunk" : ""}`);
  element.style.setProperty("--low", `${100 * Math.min(was, now, 1)}%`);
  element.style.setProperty("--high", `${100 * Math.min(Math.max(was, now), 1)}%`);
  return element;
}

function sharesText(before, after) {
  if (after === null) return before === null ? "" : `was ${percent(before)}`;
  return change(before === null ? null : percent(before), percent(after));
}

function meter(before, after) {
  if (before === null && after === null) return null;
  return el("span.meter", bar(before, after), el("span.unbroken", sharesText(before, after)));
}

/** Returns a column for each node, fullest first. With many nodes, a column is the fullest of several. */
function profile(nodes) {
  const count = Math.min(nodes.length, PROFILE_COLUMNS);
  const drawn = Array.from({ length: count }, (_, index) => nodes[Math.floor((index * nodes.length) / count)]);
  return withAttributes(
    el(
      "div.profile",
      drawn.map((node) => bar(node.was, node.fullness)),
    ),
    { "aria-hidden": "true" },
  );
}

function legend() {
  const entry = (style, text) => el("span", el(`i.${style}`), text);
  return ending() && el("p.legend", entry("kept", "before"), entry("added", "added"), entry("freed", "freed"));
}

/** Returns the share of a resource that is requested on these nodes together, `when` "before" or "after". */
function jointShare(nodes, when, resource) {
  const having = nodes.filter((node) => share(node[when], resource) !== null);
  const total = (position) => having.reduce((sum, node) => sum + node[when][resource][position], 0);
  return having.length ? total(0) / total(1) : null;
}

/** Returns the figures of some nodes together. Each side counts only the nodes that are in service then. */
function jointFigures(nodes) {
  const before = nodes.filter((node) => node.servesBefore);
  const after = nodes.filter((node) => node.servesAfter);
  const shares = mainResources(nodes).map((name) => [
    name,
    sharesText(jointShare(before, "before", name), jointShare(after, "after", name)),
  ]);
  return facts({
    "nodes in service": change(number(before.length), number(after.length)),
    ...Object.fromEntries(shares),
  });
}
