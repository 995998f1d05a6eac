"""Berth decides where Kubernetes pods run."""
