"""Distinguishes objects that the API server rejects from requests that only need a retry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rackline.kube.client import POD_RESOURCE, KubernetesClient, KubernetesError
from rackline.spec.base import Object

STRICT_VALIDATION = frozendict(fieldValidation="Strict")

_REJECTION_CODES = (400, 403, 404, 413, 422)
_PERMANENT_CODES = (413, 422)
_DECODE_ERROR_TEXT = "cannot be handled as a Pod"


class RejectedError(Exception):
    """An object creation failure that is reported in the job's status.

    `permanent` is true if the same object would always be rejected.
    """

    def __init__(self, message: str, *, permanent: bool = False) -> None:
        super().__init__(message)
        self.message = message
        self.permanent = permanent


@contextmanager
def translate_rejections() -> Iterator[None]:
    """Raise `RejectedError` for a validation, authorization or admission error. Other errors propagate."""
    try:
        yield
    except KubernetesError as error:
        if error.status in _REJECTION_CODES or "failed calling webhook" in error.message:
            permanent = error.status in _PERMANENT_CODES or _DECODE_ERROR_TEXT in error.message
            raise RejectedError(error.message, permanent=permanent) from error
        raise


@contextmanager
def translate_template_errors() -> Iterator[None]:
    """Raise a permanent `RejectedError` if reading a pod template fails.

    The CRD does not validate the template, so any of its fields may have any type.
    """
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RejectedError(
            f"spec.template is not a valid pod template ({error!r})", permanent=True
        ) from error


async def dry_run_pod(kube: KubernetesClient, namespace: str, build_pod: Callable[[], Object]) -> Object:
    """Dry-run the pod that `build_pod` returns, and return its spec after admission.

    Raises `RejectedError` if the pod cannot be built or would be rejected.
    """
    with translate_template_errors():
        pod = build_pod()
    with translate_rejections():
        admitted = await kube.create(
            POD_RESOURCE.build_path(namespace), pod, STRICT_VALIDATION | {"dryRun": "All"}
        )
    return dict(admitted["spec"])
