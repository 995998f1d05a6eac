"""Grows and shrinks node groups."""
