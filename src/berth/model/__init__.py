"""Typed Kubernetes objects, quantities and selectors. Pure: no I/O and no clock."""
