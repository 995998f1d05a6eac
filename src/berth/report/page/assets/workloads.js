// The table of workloads, the view of all workloads, and the view of one workload.

/** Returns what a workload's pods request together, without those that the change takes away. */
function workloadRequest(workload, resource) {
  const counts = (pod) => pod.after || !pod.before || pod.status.tone === "bad";
  return workload.pods.reduce((sum, pod) => sum + (counts(pod) ? (pod.requests?.[resource] ?? 0) : 0), 0);
}

/** The page lacks the requests of a pod that the change would add, but that gets no node. */
function hasRequests({ pods }) {
  return pods.length > 0 && pods.every((pod) => pod.requests);
}

function workloadTable(id, workloads, options) {
  const requests = ["cpu", "memory"].map((resource) => ({
    title: resource,
    cell: (workload) => hasRequests(workload) && amount(resource, workloadRequest(workload, resource)),
    order: (workload) => workloadRequest(workload, resource),
    descending: true,
    style: "figure",
  }));
  const columns = [
    { title: "workload", cell: workloadLink, order: (workload) => workload.key },
    { title: "pods", cell: ({ pods }) => statusBadges(pods), order: ({ pods }) => pods[0]?.status.rank ?? Infinity },
    ...requests,
  ];
  return table(id, columns, workloads, options);
}

function workloadsView() {
  return [
    el("div.heading", el("h2", counted(model.workloads.length, "workload"))),
    model.workloads.length > 0 && card(null, workloadTable("workloads", model.workloads, { sortedBy: "pods" })),
  ];
}

function workloadView(workload) {
  return [
    el("div.heading", el("h2", el("span.kind", workload.kind), " ", workload.key)),
    sectionsView("about", sectionsWhere(mentions(workload))),
    card(["Pods ", statusBadges(workload.pods)], workload.pods.length > 0 && podTable("pods", workload.pods)),
  ];
}
