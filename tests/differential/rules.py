"""Random labels, selectors and the rules that are made of them."""

from berth.model.labels import ARCH, HOSTNAME, NAMESPACE_NAME, ZONE
from tests.differential.world import NAMESPACES, ZONES, present

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"

POD_LABELS = {"app": ("web", "api", "db"), "tier": ("front", "back")}
NAMESPACE_LABELS = {"team": ("red", "blue"), NAMESPACE_NAME: NAMESPACES}
NODE_LABELS = {ZONE: ZONES, ARCH: ("amd64", "arm64"), "disk": ("ssd", "hdd"), "rack": ("r1", "r2", "r3", "")}
TOPOLOGY_KEYS = (HOSTNAME, HOSTNAME, ZONE, ZONE, "rack")
TAINT_KEYS = ("dedicated", "spot", "node.kubernetes.io/not-ready", "node.kubernetes.io/unschedulable")
EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule", "PreferNoSchedule")


def pod_labels(dice):
    return {
        key: dice.choice(values) for key, values in {**POD_LABELS, "version": ("v1", "v2")}.items() if dice.chance(0.85)
    }


def expression(dice, labels):
    key = dice.choice(list(labels))
    operator = dice.pick("In", "In", "NotIn", "NotIn", "Exists", "DoesNotExist")
    return present(key=key, operator=operator, values=dice.some(labels[key]) if "In" in operator else None)


def label_selector(dice, labels=POD_LABELS):
    """Return None and {} too, which select nothing and everything."""
    if dice.chance(0.15):
        return dice.pick(None, {}, {})
    if dice.chance(0.6):
        key = dice.choice(list(labels))
        return {"matchLabels": {key: dice.choice(labels[key])}}
    return {"matchExpressions": dice.several(lambda: expression(dice, labels))}


def node_term(dice, nodes):
    if dice.chance(0.04):
        return {}
    term = {}
    if dice.chance(0.3):
        term["matchFields"] = dice.several(
            lambda: {"key": "metadata.name", "operator": dice.pick("In", "In", "NotIn"), "values": [dice.choice(nodes)]}
        )
    if not term or dice.chance(0.3):
        numeric = {"key": "generation", "operator": dice.pick("Gt", "Lt"), "values": [dice.pick("2", "4")]}
        term["matchExpressions"] = dice.several(lambda: numeric if dice.chance(0.2) else expression(dice, NODE_LABELS))
    return term


def node_affinity(dice, nodes):
    rules = {}
    if dice.chance(0.5):
        rules[REQUIRED] = {"nodeSelectorTerms": dice.several(lambda: node_term(dice, nodes), 3)}
    if not rules or dice.chance(0.5):
        rules[PREFERRED] = dice.several(
            lambda: {"weight": dice.randint(1, 100), "preference": node_term(dice, nodes)}, 4
        )
    return rules


def pod_term(dice):
    term = present(
        labelSelector=label_selector(dice),
        topologyKey=dice.choice(TOPOLOGY_KEYS),
        namespaces=dice.some(NAMESPACES) if dice.chance(0.2) else None,
        namespaceSelector=label_selector(dice, NAMESPACE_LABELS) if dice.chance(0.3) else None,
    )
    if "labelSelector" in term and dice.chance(0.2):
        term[dice.pick("matchLabelKeys", "mismatchLabelKeys")] = ["version"]
    return term


def pod_affinity(dice, required_odds):
    """Return the body of a `podAffinity` or a `podAntiAffinity`."""
    rules = {}
    if dice.chance(required_odds):
        rules[REQUIRED] = dice.several(lambda: pod_term(dice))
    if not rules or dice.chance(0.3):
        rules[PREFERRED] = dice.several(lambda: {"weight": dice.randint(1, 100), "podAffinityTerm": pod_term(dice)}, 3)
    return rules


def spread_constraints(dice, *, selectors=True):
    choices = [(key, when) for key in (HOSTNAME, ZONE, "rack") for when in ("DoNotSchedule", "ScheduleAnyway")]
    constraints = []
    for key, when in dice.some(choices, 3):
        selector = label_selector(dice) if selectors else None
        constraint = present(
            topologyKey=key,
            whenUnsatisfiable=when,
            maxSkew=dice.pick(1, 1, 1, 2, 4),
            labelSelector=selector,
            matchLabelKeys=["version"] if selector is not None and dice.chance(0.2) else None,
            minDomains=dice.randint(2, 5) if when == "DoNotSchedule" and dice.chance(0.3) else None,
            nodeAffinityPolicy=dice.pick(None, None, "Honor", "Ignore"),
            nodeTaintsPolicy=dice.pick(None, "Honor", "Ignore"),
        )
        constraints.append(constraint)
    return constraints


def taints(dice):
    return [
        present(key=key, value=dice.pick(None, "a", "b"), effect=dice.choice(EFFECTS))
        for key in dice.some(TAINT_KEYS, 3)
    ]


def toleration(dice):
    effect = dice.pick(None, None, *EFFECTS)
    if dice.chance(0.1):
        return present(operator="Exists", effect=effect)
    if dice.chance(0.6):
        return present(key=dice.choice(TAINT_KEYS), operator="Exists", effect=effect)
    return present(
        key=dice.choice(TAINT_KEYS), operator=dice.pick(None, "Equal"), value=dice.pick(None, "a", "b"), effect=effect
    )
