"""Kueue on the manager, where the dispatcher is an admission check, and on workers, where it asks for quota."""
