"""One module a scheduling plugin."""
