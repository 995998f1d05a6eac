"""Installs extenders into kube-scheduler."""
