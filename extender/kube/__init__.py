"""API access: the only code that imports the Kubernetes client."""
