"""The requests that create and delete a job's children. All of them are idempotent."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from functools import partial

from rackline.kube.client import (
    CONFIG_MAP_RESOURCE,
    NETWORK_POLICY_RESOURCE,
    POD_RESOURCE,
    SERVICE_RESOURCE,
    KubernetesClient,
    KubernetesError,
    Params,
    Resource,
    ignore_status_codes,
)
from rackline.kube.reflector import Reflector
from rackline.kube.rejections import (
    STRICT_VALIDATION,
    RejectedError,
    dry_run_pod,
    translate_rejections,
    translate_template_errors,
)
from rackline.lifecycle import Pod, PodSlot, children, names, volcano
from rackline.lifecycle.pod_builder import build_dry_run_pod, build_pod
from rackline.operator.request_limiter import RequestLimiter
from rackline.operator.result import build_result_config_map
from rackline.operator.settings import OperatorSettings
from rackline.plan import Plan
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob

POD_GROUP_RESOURCE = Resource("scheduling.volcano.sh/v1beta1", "podgroups")
MAX_SMALL_BATCH_SIZE = 16
"""The maximum request count of a batch that is never interrupted and bypasses the limiter."""
_MAX_REQUESTS_PER_BATCH = 8
_MAX_BULK_REQUESTS = 8
"""The limit on in-flight requests across all large batches."""

type StopCondition = Callable[[], bool]


class ChildWriter:
    """Creates and deletes a job's child objects.

    Methods that create objects raise `RejectedError` if the API server rejects one.

    Methods with a `should_stop` parameter poll it between the requests of a large batch, and return whether
    the batch is complete.
    """

    def __init__(self, kube: KubernetesClient, settings: OperatorSettings, pod_reflector: Reflector) -> None:
        self._kube = kube
        self._settings = settings
        self._pod_reflector = pod_reflector
        self._limiter = RequestLimiter(_MAX_BULK_REQUESTS)

    async def dry_run_pod(self, job: TrainingJob) -> Object:
        """Return the pod spec of the job's template after admission."""
        return await dry_run_pod(self._kube, job.namespace, partial(build_dry_run_pod, job))

    async def store_plan(self, job: TrainingJob, plan: Plan) -> Plan:
        """Store `plan` and return it, or return the Plan that an earlier request stored for the attempt."""
        with translate_rejections():
            if await self._create_if_absent(CONFIG_MAP_RESOURCE, children.build_plan_config_map(job, plan)):
                return plan
        path = CONFIG_MAP_RESOURCE.build_path(job.namespace, names.get_plan_config_map_name(job))
        return children.read_plan(await self._kube.get(path))

    async def delete_plan(self, job: TrainingJob, revision: int) -> None:
        """Delete the ConfigMap of the Plan with `revision`."""
        path = CONFIG_MAP_RESOURCE.build_path(job.namespace, names.get_plan_config_map_name(job, revision))
        with ignore_status_codes(404):
            await self._kube.delete(path)

    async def store_result(self, job: TrainingJob) -> None:
        """Create or update the result ConfigMap of the finished `job`."""
        with translate_rejections():
            await self._create_or_patch(CONFIG_MAP_RESOURCE, build_result_config_map(job), field="data")

    async def ensure_shared_children(self, job: TrainingJob) -> None:
        """Create or update the objects that all attempts share: Service, NetworkPolicy and PodGroup."""
        with translate_rejections():
            await self._create_if_absent(SERVICE_RESOURCE, children.build_service(job))
            if job.spec.network_policy.enabled:
                policy = children.build_network_policy(job, self._settings.operator_namespace)
                await self._create_or_patch(NETWORK_POLICY_RESOURCE, policy)
            elif job.status.attempt:
                path = NETWORK_POLICY_RESOURCE.build_path(job.namespace, names.get_service_name(job))
                with ignore_status_codes(404):
                    await self._kube.delete(path)
            if job.delegate == "volcano":
                with translate_template_errors():
                    pod_group = volcano.build_pod_group(job)
                with ignore_status_codes(404):
                    await self._create_or_patch(POD_GROUP_RESOURCE, pod_group)
                    return
                raise RejectedError("it serves no PodGroups; install Volcano")

    async def create_pods(
        self, job: TrainingJob, slots: Sequence[PodSlot], plan: Plan | None, should_stop: StopCondition
    ) -> bool:
        """Create a pod for each of `slots`. The last one is created only after all the others exist."""

        async def create_pod(slot: PodSlot) -> None:
            with translate_template_errors():
                pod = build_pod(job, slot, plan, self._settings.runtime_image)
            # The cache must hold the whole gang before the status says that it is complete.
            self._pod_reflector.apply_response(
                await self._create_if_absent(POD_RESOURCE, pod, STRICT_VALIDATION)
                or await self._kube.get(POD_RESOURCE.build_path(job.namespace, pod["metadata"]["name"]))
            )

        with translate_rejections():
            if not await self._send_batch(job.key, slots[:-1], create_pod, should_stop):
                return False
            await create_pod(slots[-1])
        return True

    async def delete_pods(self, job: TrainingJob, pods: Sequence[Pod], should_stop: StopCondition) -> bool:
        """Delete `pods` with their own grace period."""

        async def delete_pod(pod: Pod) -> None:
            with ignore_status_codes(404):
                response = await self._kube.delete(POD_RESOURCE.build_path(job.namespace, pod.name))
                # If a concurrent request removed the pod, the response is a copy with no resource version.
                if "resourceVersion" in response["metadata"]:
                    self._pod_reflector.apply_response(response)

        return await self._send_batch(job.key, pods, delete_pod, should_stop)

    async def patch_pods(
        self,
        job_key: str,
        pods: Sequence[Pod],
        merge_patch: Object,
        should_stop: StopCondition,
        subresource: str = "",
    ) -> bool:
        """Apply `merge_patch` to each of `pods`, which belong to the job `job_key`."""
        namespace, _, _ = job_key.partition("/")

        async def patch_pod(pod: Pod) -> None:
            with ignore_status_codes(404):
                path = POD_RESOURCE.build_path(namespace, pod.name, subresource)
                self._pod_reflector.apply_response(await self._kube.patch(path, merge_patch))

        return await self._send_batch(job_key, pods, patch_pod, should_stop)

    async def _send_batch[T](
        self,
        job_key: str,
        items: Sequence[T],
        send_request: Callable[[T], Awaitable[None]],
        should_stop: StopCondition,
    ) -> bool:
        """Send at least one request. After an error, wait for those in flight and raise the first error."""
        pending_items, errors = deque(items), list[Exception]()
        is_large = len(items) > MAX_SMALL_BATCH_SIZE

        def can_send() -> bool:
            has_started = len(pending_items) < len(items)
            return bool(pending_items) and not errors and not (is_large and has_started and should_stop())

        async def send_requests() -> None:
            while can_send():
                async with self._limiter.acquire_slot(job_key) if is_large else nullcontext():
                    try:
                        if can_send():
                            await send_request(pending_items.popleft())
                    except Exception as error:
                        errors.append(error)

        await asyncio.gather(*(send_requests() for _ in range(min(len(items), _MAX_REQUESTS_PER_BATCH))))
        if errors:
            raise errors[0]
        return not pending_items

    async def _create_if_absent(
        self, resource: Resource, body: Object, params: Params | None = None
    ) -> Object | None:
        try:
            return await self._kube.create(resource.build_path(body["metadata"]["namespace"]), body, params)
        except KubernetesError as error:
            # A conflict on a ResourceQuota's status is also a 409, and then nothing was created.
            if error.reason != "AlreadyExists":
                raise
            return None

    async def _create_or_patch(self, resource: Resource, body: Object, field: str = "spec") -> None:
        if not await self._create_if_absent(resource, body):
            path = resource.build_path(body["metadata"]["namespace"], body["metadata"]["name"])
            await self._kube.patch(path, {field: body[field]})
