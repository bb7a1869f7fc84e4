"""The Kubernetes client, its credentials and the reflector, shared by the operator, server and CLI."""
