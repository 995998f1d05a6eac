"""Gangs in the live scheduler. The simulator decides them; this package waits, reserves, binds and reports."""
