"""Checks a finished placement against the hard rules, sharing no code with the engine.

It knows what the tests and benchmarks use: cpu and memory, and `matchLabels` terms within the pod's own namespace.
"""

from collections import Counter, defaultdict

from berth.model.quantity import milli

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def violations(nodes, pods):
    """Return a line for each pod that waits, each overfilled node and each broken rule."""
    labels = {node["metadata"]["name"]: node["metadata"]["labels"] for node in nodes}
    found = [f"{pod['metadata']['name']} waits" for pod in pods if not pod["spec"].get("nodeName")]
    placed = [pod for pod in pods if pod["spec"].get("nodeName") in labels]
    return found + overfilled(nodes, placed) + sorted(set(_broken_terms(labels, placed)))


def overfilled(nodes, pods):
    used = defaultdict(Counter)
    for pod in pods:
        requests = pod["spec"]["containers"][0]["resources"].get("requests", {})
        used[pod["spec"].get("nodeName")].update({name: milli(amount) for name, amount in requests.items()}, pods=1000)
    return [
        f"{node['metadata']['name']} has too little {name}"
        for node in nodes
        for name, amount in used[node["metadata"]["name"]].items()
        if amount > milli(node["status"]["allocatable"].get(name, "0"))
    ]


def _broken_terms(labels, pods):
    by_label = defaultdict(list)
    for pod in pods:
        for pair in pod["metadata"].get("labels", {}).items():
            by_label[pod["metadata"]["namespace"], pair].append(pod)
    counted = {}

    def counts(pod, term):
        """Return the matching pods in each domain, and how many others share this pod's."""
        (pair,) = term["labelSelector"]["matchLabels"].items()
        key, group = term["topologyKey"], (pod["metadata"]["namespace"], pair)
        if (key, group) not in counted:
            counted[key, group] = Counter(labels[each["spec"]["nodeName"]][key] for each in by_label[group])
        domains = counted[key, group]
        return domains, domains[labels[pod["spec"]["nodeName"]][key]] - (pair in pod["metadata"]["labels"].items())

    for pod in pods:
        name, affinity = pod["metadata"]["name"], pod["spec"].get("affinity", {})
        for term in affinity.get("podAntiAffinity", {}).get(REQUIRED, ()):
            if counts(pod, term)[1]:
                yield f"{name} breaks its anti-affinity"
        for term in affinity.get("podAffinity", {}).get(REQUIRED, ()):
            if not counts(pod, term)[1]:
                yield f"{name} breaks its affinity"
        for term in pod["spec"].get("topologySpreadConstraints", ()):
            domains, _ = counts(pod, term)
            if (term["topologyKey"], None) not in counted:
                counted[term["topologyKey"], None] = {each[term["topologyKey"]] for each in labels.values()}
            sizes = [domains[domain] for domain in counted[term["topologyKey"], None]]
            if term["whenUnsatisfiable"] == "DoNotSchedule" and max(sizes) - min(sizes) > term["maxSkew"]:
                yield f"{term['labelSelector']['matchLabels']} is spread as {sorted(sizes)}"
