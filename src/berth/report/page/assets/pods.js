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

/** Returns why a pod is where it is. A long reason is not repeated for the next replica. */
function podReason(pod, previous) {
  const isRepeated = pod.note.length > 80 && pod.note === previous?.note;
  return pod.note && (isRepeated ? "For the same reason." : linked(pod.note));
}

/** `resources` are the requests to show. A table of the pods `on` one node names it only for those that come or go. */
function podTable(id, pods, { resources = ["cpu", "memory"], first, on } = {}) {
  const place = (pod) => !(on && pod.before === on && pod.after === on) && podPlace(pod);
  const columns = [
    { title: "pod", cell: podLink, order: (pod) => pod.key },
    { title: "status", cell: statusBadge, order: (pod) => pod.status.rank },
    { title: "node", cell: place, order: (pod) => (pod.before ?? pod.after)?.index ?? -1, optional: true },
    ...resources.map(requestColumn),
  ];
  return table(id, columns, pods, { first, noteOf: podReason });
}

/** Returns the statuses of some pods, which are in the order of their statuses, with how many have each. */
function statusCounts(pods) {
  return [...groupBy(pods, (pod) => pod.status)].map(([status, alike]) => [status, alike.length]);
}

function statusBadges(pods) {
  const badges = statusCounts(pods).map(([{ text, tone }, count]) => badge(`${number(count)} ${text}`, tone));
  return el("span.badges", pods.length ? badges : badge("none", "quiet"));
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
    mentionsView(pod.workload),
  ];
}
