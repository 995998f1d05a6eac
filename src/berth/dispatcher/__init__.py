"""Sends jobs to worker clusters."""
