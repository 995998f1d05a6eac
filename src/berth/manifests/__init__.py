"""Files to objects, workloads to pods, and the API server's defaults."""
