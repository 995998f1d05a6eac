"""Escalator's Lease, which the autoscaler shares by default so that the two never act at once."""

LEASE_NAMESPACE = "kube-system"
LEASE_NAME = "escalator-leader-elect"
