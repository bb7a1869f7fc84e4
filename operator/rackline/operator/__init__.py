"""Runs the lifecycle against a Kubernetes cluster: watches, cache, work queue and leader election."""
