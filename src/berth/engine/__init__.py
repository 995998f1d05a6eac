"""The placement engine."""
