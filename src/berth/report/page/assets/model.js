// Reads the data that data.py wrote into the page, and links its nodes, workloads and pods to one another.

const STATUS_TONES = {
  "eviction refused": "bad",
  stranded: "bad",
  unplaced: "bad",
  preempted: "warning",
  lost: "warning",
  "fits by preempting": "warning",
  "fits a new node": "warning",
  moves: "changed",
  replaced: "changed",
  placed: "good",
  fits: "good",
  deleted: "changed",
  pending: "warning",
  starting: "warning",
};
const UNTOUCHED = new Set(["pending", "starting", "terminating", "running"]);

/** Everything that the views draw. `loadModel` fills it in. */
const model = {};

async function unpack(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

async function loadModel() {
  const data = await unpack(document.getElementById("data").textContent);
  const statuses = data.statuses.map((text, rank) => ({ text, rank, tone: STATUS_TONES[text] ?? "quiet" }));
  const nodes = data.nodes.map((node, index) => ({ ...node, index, key: node.name, pods: [] }));
  const workloads = data.workloads.map(([kind, namespace, name]) => {
    const key = `${namespace}/${name}`;
    return { kind, namespace, name, key, title: `${kind} ${key}`, pods: [] };
  });
  const pods = data.pods.map(([name, workload, status, before, after, note, requests]) => ({
    name,
    key: `${workloads[workload].namespace}/${name}`,
    workload: workloads[workload],
    status: statuses[status],
    before: nodes[before],
    after: nodes[after],
    note: data.notes[note],
    requests: data.requests[requests],
  }));
  pods.sort((a, b) => a.status.rank - b.status.rank);
  for (const pod of pods) {
    pod.workload.pods.push(pod);
    pod.before?.pods.push(pod);
    if (pod.after !== pod.before) pod.after?.pods.push(pod);
  }
  for (const item of nodes.concat(workloads, pods)) item.lowerCaseKey = item.key.toLowerCase();
  Object.assign(model, data, { nodes, workloads, pods, statuses });
  model.affected = pods.filter((pod) => !UNTOUCHED.has(pod.status.text));
  model.nodeNamed = byKey(nodes);
  model.podNamed = byKey(pods);
  model.workloadNamed = byKey(workloads);
  model.workloadTitled = new Map(workloads.map((workload) => [workload.title, workload]));
}

function byKey(items) {
  const found = new Map();
  for (const item of items) found.set(item.key, item);
  return found;
}

/** Returns the end state that is drawn, if the what-if has one. */
function ending() {
  const { drawn } = route();
  return model.endings.find((one) => one.workload === drawn) ?? model.endings[0];
}

/** Gives each node its figures for the ending that is drawn. A node that is drained or lost has none after. */
function applyEnding() {
  const drawn = ending() ?? null;
  if (model.applied === drawn) return;
  model.applied = drawn;
  for (const node of model.nodes) {
    const after = drawn && node.index in drawn.after ? drawn.after[node.index] : node.before;
    node.after = node.isEmptied ? null : after;
    node.more = drawn?.more[node.index] ?? 0;
    node.scarcest = scarcest(node.after ?? node.before ?? {});
    node.was = share(node.before, node.scarcest);
    node.fullness = share(node.after, node.scarcest);
  }
}

/** Returns how much of a resource is requested, where 1 is all, or null if the node lacks it. */
function share(resources, name) {
  return resources && Object.hasOwn(resources, name) ? resources[name][0] / resources[name][1] : null;
}

function scarcest(resources) {
  const names = Object.keys(resources);
  return names.reduce((most, name) => (share(resources, name) > share(resources, most) ? name : most), names[0]);
}

/** Returns a number by which to sort nodes. Those that are drained or lost come last, as full as they were. */
function fullnessRank(node) {
  return node.fullness ?? Math.min(node.was ?? 0, 1) - 2;
}

/** Returns cpu, memory, and these nodes' GPUs, devices, and other extended resources that a pod requests. */
function mainResources(nodes) {
  const names = new Set();
  for (const node of nodes) {
    for (const [name, [requested]] of Object.entries(node.after ?? node.before ?? {})) {
      if (/gpu| devices$/.test(name) || (requested && name.includes("/"))) names.add(name);
    }
  }
  return ["cpu", "memory", ...[...names].sort()];
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}
