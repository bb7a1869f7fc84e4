"""Exception handlers that convert every error to a `Problem` response."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rackline.client.models import Problem
from rackline.kube.client import KubernetesError
from rackline.plan import DocumentError
from rackline.spec.base import Object
from rackline.spec.loading import InputError

PROBLEM_RESPONSES: dict[int | str, Object] = {
    status_range: {
        "description": "An error.",
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }
    for status_range in ("4XX", "5XX")
}
"""The OpenAPI error responses of non-JSON routes, which would otherwise get the route's media type."""

_FORWARDED_STATUS_CODES = (400, 401, 403, 404, 405, 409, 413, 422, 429)


def _build_problem_response(code: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    problem = Problem(code=code, reason=HTTPStatus(code).phrase.replace(" ", ""), message=message)
    challenge = {"WWW-Authenticate": "Bearer"} if code == 401 else {}
    return Response(problem.model_dump_json(), code, {**challenge, **(headers or {})}, "application/json")


async def _handle_exception(_: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return _build_problem_response(error.status_code, error.detail, error.headers)
        case KubernetesError() if error.status in _FORWARDED_STATUS_CODES:
            return _build_problem_response(error.status, error.message)
        case KubernetesError():
            return _build_problem_response(502 if error.status else 503, f"Kubernetes: {error.message}")
        case InputError() | DocumentError():
            return _build_problem_response(422, str(error))
        case RequestValidationError():
            first_error = error.errors()[0]
            return _build_problem_response(422, f"{first_error['loc'][1]}: {first_error['msg']}")
    return _build_problem_response(500, "Internal server error. The server's log has the details.")


def add_exception_handlers(app: FastAPI) -> None:
    """Make `app` respond to every exception with a `Problem`."""
    for exception_type in (
        HTTPException,
        KubernetesError,
        InputError,
        DocumentError,
        RequestValidationError,
        Exception,
    ):
        app.add_exception_handler(exception_type, _handle_exception)
