"""What-if values as tables, JSON and HTML."""
