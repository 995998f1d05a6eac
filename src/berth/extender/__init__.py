"""Serves kube-scheduler as an extender."""
