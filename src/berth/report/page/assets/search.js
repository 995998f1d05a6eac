// Finds nodes, workloads, pods and lines of the report.

const FIRST_FOUND = 20;
const MOST_PODS_EXPLAINED = 3;

/**
 * Returns the items whose `namespace/name` has the text. Those with just that name come first, and then those whose
 * name starts with it, the shortest first.
 */
function matching(items, text) {
  const [exact, starting, rest] = [[], [], []];
  for (const item of items) {
    const key = item.lowerCaseKey;
    if (!key.includes(text)) continue;
    const name = key.slice(key.length - item.name.length);
    (name === text || key === text ? exact : name.startsWith(text) ? starting : rest).push(item);
  }
  const byLength = [...groupBy(starting, (item) => item.name.length)].sort(([a], [b]) => a - b);
  return exact.concat(...byLength.map(([, alike]) => alike), rest);
}

/** Reads a query, which may start with a kind as kubectl or Berth writes it: "deploy/web" or "Deployment shop/web". */
function find(query) {
  const text = query.trim().toLowerCase();
  const everywhere = (name) => [model.nodes, model.workloads, model.pods].map((items) => matching(items, name));
  const found = everywhere(text);
  const afterKind = text.match(/^[a-z.]+[/ ]+(.+)/)?.[1];
  const ofKind = model.workloads.filter((workload) => workload.kind.toLowerCase() === text);
  const [nodes, workloads, pods] = afterKind && !found.some((items) => items.length) ? everywhere(afterKind) : found;
  return { text, nodes, workloads: [...new Set([...workloads, ...ofKind])].filter(({ kind }) => kind !== "Pod"), pods };
}

/** Returns the parts of the report that have the text, or that explain the first few pods found. */
function sectionsFound({ text, pods }) {
  const troubled = new Set(pods.filter((pod) => pod.note).map((pod) => pod.workload));
  const tests = [...troubled].slice(0, MOST_PODS_EXPLAINED).map(mentions);
  return sectionsWhere((line) => line.toLowerCase().includes(text) || tests.some((test) => test(line)));
}

function searchView(query) {
  const found = find(query);
  const sections = sectionsFound(found);
  const groups = [
    ["node", found.nodes, nodeTable],
    ["workload", found.workloads, workloadTable],
    ["pod", found.pods, podTable],
  ].filter(([, items]) => items.length);
  const counts = groups.map(([noun, items]) => counted(items.length, noun)).join(", ");
  const summary = counts || (sections.length ? "No name matches, but the answer has these words" : "Nothing matches");
  return [
    el("div.heading", el("h2", summary)),
    groups.map(([noun, items, draw]) =>
      card(counted(items.length, noun), draw(`${noun}s`, items, { first: FIRST_FOUND })),
    ),
    sectionsView("about", sections, 5),
  ];
}
