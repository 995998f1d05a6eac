"""Keeps pods on nodes that can run their images."""
