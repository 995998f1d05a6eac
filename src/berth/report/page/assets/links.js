// Links to nodes, workloads and pods, and finds their names in a report's text.

const NAMES = /(?:([A-Z]\w*) )?([\w.:-]*\w(?:\/[\w.:-]*\w)*)/g;
const LONGEST_UNBROKEN = 28;

/** Returns a name that wraps only if it is long. It is never cut, since cloud nodes' names differ at the end. */
function nameText(text) {
  return el(text.length > LONGEST_UNBROKEN ? "span.name" : "span.name.unbroken", text);
}

function nodeLink(node) {
  return link({ node: node.name }, nameText(node.name));
}

function workloadLink(workload) {
  return link({ workload: workload.title }, el("span.kind", workload.kind), " ", nameText(workload.key));
}

function podLink(pod) {
  return link({ pod: pod.key }, nameText(pod.key));
}

/** Yields each name in a text: where it starts and ends, and the node, workload or pod that has it. */
function* namesIn(text) {
  for (const { 0: whole, 1: kind, 2: name, index } of text.matchAll(NAMES)) {
    const end = index + whole.length;
    const titled = kind && model.workloadTitled.get(whole);
    const pod = model.podNamed.get(name);
    const workload = model.workloadNamed.get(name);
    // In a sentence, a node's name that is a plain word or a number may be meant as that.
    const node = (whole === text || /[a-z].*[\d.-]|[\d.-].*[a-z]/.test(name)) && model.nodeNamed.get(name);
    const isOtherKind = /^[A-Z][a-z]+[A-Z]/.test(kind ?? ""); // A PodDisruptionBudget often has its workload's name.
    if (titled) yield { start: index, end, workload: titled };
    else if (isOtherKind) continue;
    else if (pod) yield { start: end - name.length, end, pod, workload: pod.workload };
    else if (workload) yield { start: end - name.length, end, workload };
    else if (node) yield { start: end - name.length, end, node };
  }
}

/** Returns a text with a link on each name. */
function linked(text) {
  const parts = [];
  let done = 0;
  for (const { start, end, node, pod, workload } of namesIn(text)) {
    const state = node ? { node: node.name } : pod ? { pod: pod.key } : { workload: workload.title };
    parts.push(wholeNumbers(text.slice(done, start)), link(state, nameText(text.slice(start, end))));
    done = end;
  }
  return [parts, wholeNumbers(text.slice(done))];
}

/** Returns a text whose numbers, with their units, never break across lines. */
function wholeNumbers(text) {
  const parts = text.split(/((?<![\w.-])\d[\d,./]{0,20}[A-Za-z%]{0,2}(?![\w-]))/);
  return parts.map((part, index) => (index % 2 ? el("span.unbroken", part) : part));
}

/** Returns a test of whether a text names this node or workload. A pod's name counts for its workload. */
function mentions(subject) {
  return (text) =>
    text.includes(subject.name) && [...namesIn(text)].some((found) => (found.node ?? found.workload) === subject);
}
