"""An engine kept current by informers."""
