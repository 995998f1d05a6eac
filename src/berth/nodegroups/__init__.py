"""The group file, node templates and the scaling decision.

A scan goes `census` (what runs) > `standing` (each group's state) > `fit` (where pending pods would go) > `decision`.
`questions` answers other parts with the same pieces.
"""
