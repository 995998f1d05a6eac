"""Puts in a few words why a pod has no node, so that pods with the same cause can be counted together."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from berth.engine import NodeVerdict, Objection
from berth.model.node import UNREACHABLE

OLD_POD_STAYS = "the StatefulSet's old pod stays Terminating"
_ON_A_LOST_NODE = re.compile(r"old one of its name has gone.* stays Terminating, because \S+ is unreachable")
_SELECTORS = ("NodeAffinity", "NodeName")
_TAINTS = ("TaintToleration", "NodeUnschedulable")
_NOT_MEANT_FOR_IT = ("untolerated taint", "node affinity/selector", "were unschedulable")
_STATES = {UNREACHABLE: "unreachable", "node.kubernetes.io/not-ready": "not Ready", "cordoned": "cordoned"}
_QUOTA = re.compile(r"exceeded quota: ([^,]+), requested: (\S+), used: (\S+), limited: (\S+)")
_LIMIT_RANGE = r"(?:maximum|minimum) \S+ usage per|limit to request ratio"
_REFUSALS = {
    r"failed quota: ([^:]+): must specify": "quota {namespace}/{0} needs requests or limits",
    r'violates PodSecurity "(\w+)': "refused by Pod Security ({0})",
    r'admission webhook "([^"]+)" denied': "refused by webhook {0}",
    r'failed calling webhook "([^"]+)"': "webhook {0} fails",
    r"ValidatingAdmissionPolicy '([^']+)'": "refused by policy {0}",
    _LIMIT_RANGE: "refused by a LimitRange",
    r'serviceaccount "([^"]+)" not found': "no ServiceAccount {namespace}/{0}",
    r"no PriorityClass with name (\S+)": "no PriorityClass {0}",
    r'pod rejected: RuntimeClass "([^"]+)" not found': "no RuntimeClass {0}",
}


def cause_on_nodes(verdicts: Sequence[NodeVerdict]) -> str:
    """Return what most often fails on the nodes that are meant for the pod, or else what rules out the nearest ones.

    A pod that is too large for its own pool lacks cpu, however many other nodes its selector or their taints rule out.
    """
    if not verdicts:
        return "there is no node"
    nearest = min(map(_distance, verdicts))
    found = Counter(_words(verdict.objections) for verdict in verdicts if _distance(verdict) == nearest)
    return min(found, key=lambda words: (-found[words], words))


def cause_in_message(message: str, namespace: str) -> str:
    """Return the cause as well as a message of kube-scheduler, a controller or admission tells it."""
    if refusal := cause_of_refusal(message, namespace):
        return refusal
    if _ON_A_LOST_NODE.search(message):
        return OLD_POD_STAYS
    summary = re.match(r"0/\d+ nodes are available: (.*?)\.(?: |$)", message)
    if summary is None:
        return (
            _shortened(message) if " filter plugin: " in message else re.split(r"\. |; ", message)[0].removesuffix(".")
        )
    counts = {reason: int(number) for number, reason in re.findall(r"(?:^|, )(\d+) (.+?)(?=, \d|$)", summary[1])}
    meant = [reason for reason in counts if not any(words in reason for words in _NOT_MEANT_FOR_IT)]
    return _shortened(max(meant or counts, key=counts.__getitem__) if counts else summary[1])


def is_on_a_lost_node(message: str) -> bool:
    """Whether a controller waits for a pod that cannot finish terminating."""
    return bool(re.search(r"stays Terminating, because \S+ is unreachable", message))


def cause_after_loss(message: str, namespace: str) -> str:
    """As `cause_in_message`. A lost node has a taint, so taints in the message are no lead."""
    cause = cause_in_message(message, namespace)
    is_confined = any(words in cause for words in _NOT_MEANT_FOR_IT)
    return "selectors, taints or cordons rule out every node that is left" if is_confined else cause


def cause_of_refusal(message: str, namespace: str) -> str | None:
    """Return None unless the message is one of the refusals of admission that are known here."""
    if quota := _QUOTA.search(message):
        return f"exceeded quota {namespace}/{quota[1]} ({', '.join(_amounts(quota[2]))})"
    found = ((re.search(pattern, message), words) for pattern, words in _REFUSALS.items())
    return next((words.format(*match.groups(), namespace=namespace) for match, words in found if match), None)


def advice_on_refusal(message: str, namespace: str) -> str:
    """Return what would get a refused pod admitted. Where the message says that best, return the message."""
    if quota := _QUOTA.search(message):
        requested, used, limited = (_amounts(text) for text in quota.groups()[1:])
        name = next(iter(requested))
        state = f"{used.get(name, 0)} of {limited.get(name, 0)} is used, and a pod needs {requested[name]}"
        return f"raise {name} in ResourceQuota {namespace}/{quota[1]}: {state}"
    if violations := re.search(r'violates PodSecurity "[^"]*": (.*)', message):
        return f"correct what the pod template violates: {re.sub(r' [(][^)]*[)]', '', violations[1])}"
    if account := re.search(r'serviceaccount "([^"]+)" not found', message):
        return f"create the ServiceAccount {namespace}/{account[1]}, or name another"
    if named := re.search(r'no (PriorityClass) with name (\S+)|(RuntimeClass) "([^"]+)" not found', message):
        return f"create the {' '.join(filter(None, named.groups()))}, or name another"
    if re.search(_LIMIT_RANGE, message):
        return f"keep the pod within the LimitRange, or widen that: {message}"
    return re.split(r" denied (?:the )?request: ", message)[-1]


def _amounts(text: str) -> dict[str, str]:
    return {name: amount for name, _, amount in (pair.partition("=") for pair in text.rstrip(".").split(","))}


def _distance(verdict: NodeVerdict) -> tuple[bool, bool, bool, int]:
    plugins = {objection.plugin for objection in verdict.objections}
    lacks_a_resource = any(objection.finding.gap == math.inf for objection in verdict.objections)
    return not plugins.isdisjoint(_SELECTORS), lacks_a_resource, not plugins.isdisjoint(_TAINTS), len(verdict.reasons)


def _words(objections: Sequence[Objection]) -> str:
    """A selector or a taint that rules a node out makes its other faults beside the point."""
    for plugins in (_SELECTORS, _TAINTS):
        if rules := [objection.finding.rule for objection in objections if objection.plugin in plugins]:
            states = (f"its nodes are {state}" for key, state in _STATES.items() if any(key in rule for rule in rules))
            return next(states, rules[0].replace("does not tolerate the", "untolerated"))
    lacking = [objection for objection in objections if objection.finding.gap == math.inf]
    if lacking and lacking[0].reason.startswith("Insufficient "):
        return f"none of its nodes has {lacking[0].reason.removeprefix('Insufficient ')}"
    reasons = dict.fromkeys(_shortened(objection.reason) for objection in objections)
    return ", ".join(reasons).replace(", Insufficient ", " and ")


def _shortened(reason: str) -> str:
    """Claims' names differ among a StatefulSet's pods, and anti-affinity fails in both directions at once."""
    if error := re.match(r'running "(\w+)" filter plugin: ', reason):
        return "a device selector fails" if "CEL" in reason else f"an error in the plugin {error[1]}"
    if "anti-affinity" in reason:
        return "pod anti-affinity"
    return re.sub(
        r' "[^"]*"',
        "",
        reason.removeprefix("node(s) ").removeprefix("didn't match ").removeprefix("Pod's ").removeprefix("had "),
    )
