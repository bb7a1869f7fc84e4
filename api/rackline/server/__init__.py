"""The REST API and the dashboard, backed by a cluster or by one local run."""
