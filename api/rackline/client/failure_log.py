"""The log of a job's last failure."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from rackline.client.models import PodSummary
from rackline.kube.client import KubernetesError, ignore_status_codes
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob

type LogOpener = Callable[..., AbstractAsyncContextManager[AsyncIterator[bytes]]]
"""A function with the signature of `ClusterJobs.open_log`."""


@asynccontextmanager
async def open_failure_log(
    job: TrainingJob, pods: Sequence[PodSummary], open_log: LogOpener, tail: int | None = None
) -> AsyncIterator[AsyncIterator[bytes]]:
    """Open the log of the failed container in the pod that `status.lastFailure.pod` names.

    If that pod is not among the job's `pods`, fall back to the excerpt that earlier releases stored in the
    status. Either way, the caller needs permission to get pods/log. Raises a 404 `KubernetesError` if
    neither exists.
    """
    failure = job.status.last_failure
    if not failure or not failure.pod:
        raise KubernetesError(404, "NotFound", f"No pod of {job.name} has failed.")
    if pod := next((pod for pod in pods if pod.name == failure.pod), None):
        container = failure.container or pod.container
        async with open_log(job.namespace, pod.name, container, follow=False, tail=tail) as chunks:
            yield chunks
    elif failure.log:
        # The API server authorizes the request before it looks up the pod.
        with ignore_status_codes(404):
            async with open_log(job.namespace, failure.pod, "", follow=False, tail=0):
                pass
        yield _stream_lines(failure.log, tail)
    else:
        raise KubernetesError(404, "NotFound", f"The pod {failure.pod} and its log have been deleted.")


async def redact_failure_log(job: Object, can_read_log: Callable[[str, str | None], Awaitable[bool]]) -> None:
    """Remove `status.lastFailure.log`, which release 0.1.0 stored, unless `can_read_log(namespace, pod)`."""
    failure = job.get("status", {}).get("lastFailure", {})
    if "log" in failure and not await can_read_log(job["metadata"]["namespace"], failure.get("pod")):
        del failure["log"]


async def _stream_lines(text: str, tail: int | None) -> AsyncIterator[bytes]:
    lines = text.removesuffix("\n").split("\n")
    start = 0 if tail is None else max(len(lines) - tail, 0)
    for line in lines[start:]:
        yield f"{line}\n".encode()
