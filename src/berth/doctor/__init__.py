"""Finds what is installed in a cluster, checks it, and says how to mend each fault. It changes nothing."""
