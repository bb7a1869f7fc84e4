"""A typed client of Rackline's REST API. docs/api.md has examples."""

lazy from rackline.client.rest import ApiError, Client

__all__ = ["ApiError", "Client"]
