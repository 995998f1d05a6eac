"""Functions that run with the release's code, through `Version.call`."""

from berth.manifests.kinds import KINDS


def rules_to_plan():
    """Return the RBAC rules for the kinds that a what-if lists."""
    return [
        {"apiGroups": [kind.API_VERSION.rpartition("/")[0]], "resources": [kind.PLURAL], "verbs": ["list"]}
        for kind in KINDS
    ]
