// The table of pods, the view of all pods, and the view of one pod.

function statusBadge(pod) {
  return badge(pod.status.text, pod.status.tone);
}

/** Returns the pod's node, or its old one and its new one. */
function podPlace({ before, after }) {
  if (!before || before === after) return after ? nodeLink(after) : el("span.quiet.unbroken", "no node");
  return [nodeLink(before), " → ", after ? nodeLink(after) : el("span.quiet.unbroken", "no node")];
}

function requestColumn(resource) {
  const order = (pod) => pod.requests?.[resource] ?? 0;
  const cell = (pod) => order(pod) > 0 && amount(resource, order(pod));
  return { title: resource, cell, order, descending: true, style: "figure", optional: true };
}

/** `resources` are the requests to show. */
function podTable(id, pods, { resources = ["cpu", "memory"], first } = {}) {
  const columns = [
    { title: "pod", cell: podLink, order: (pod) => pod.key },
    { title: "status", cell: statusBadge, order: (pod) => pod.status.rank },
    { title: "node", cell: podPlace, order: (pod) => (pod.before ?? pod.after)?.index ?? -1 },
    ...resources.map(requestColumn),
    { title: "why", cell: (pod) => pod.note && linked(pod.note), style: "prose", optional: true },
  ];
  return table(id, columns, pods, { first });
}

/** Returns the statuses of some pods, which are in the order of their statuses, with how many have each. */
function statusCounts(pods) {
  return [...groupBy(pods, (pod) => pod.status)].map(([status, alike]) => [status, alike.length]);
}

function statusBadges(pods) {
  return el("span.badges", statusCounts(pods).map(([{ text, tone }, count]) => badge(`${number(count)} ${text}`, tone)));
}

function podsView({ status }) {
  const options = statusCounts(model.pods).map(([{ text }, count]) => [text, `${text} (${number(count)})`]);
  const pods = status ? model.pods.filter((pod) => pod.status.text === status) : model.pods;
  return [
    el("div.heading", el("h2", counted(pods.length, "pod")), chooser("Status", "status", [["", "any"], ...options])),
    pods.length > 0 && card(null, podTable("pods", pods)),
  ];
}

function podView(pod) {
  const requests = Object.entries(pod.requests ?? {}).filter(([name, value]) => value && name !== "pods");
  return [
    el("div.heading", el("h2", el("span.kind", "Pod"), " ", pod.key, " ", statusBadge(pod))),
    card(
      null,
      facts({
        node: podPlace(pod),
        workload: pod.workload.kind !== "Pod" && workloadLink(pod.workload),
        ...Object.fromEntries(requests.map(([name, value]) => [name, amount(name, value)])),
      }),
      pod.note && el("p.note", linked(pod.note)),
    ),
    sectionsView("about", sectionsWhere(mentions(pod.workload))),
  ];
}
