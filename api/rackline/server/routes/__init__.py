"""The routes under /api/v1. Each first checks the permissions that kubectl would need."""
