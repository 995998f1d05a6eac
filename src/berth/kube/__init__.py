"""The Kubernetes client, and what every long-running part is built from."""
