"""The group file, node templates and the scaling decision."""
