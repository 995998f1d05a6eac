"""A real control plane with simulated nodes, on loopback."""
