"""Runs one job's lifecycle on local processes."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

from rackline.kube.launcher_client import Address, GangConnection, LauncherClient
from rackline.lifecycle import JobSnapshot, Pod, PodSlot, ProgressReport, children, reconcile_job
from rackline.lifecycle.elastic import get_sized_job
from rackline.lifecycle.history import History
from rackline.lifecycle.in_place import build_directive, list_surviving_pods
from rackline.lifecycle.launch import get_planner_hints
from rackline.lifecycle.phases import to_datetime
from rackline.lifecycle.progress import get_latest_progress, sort_workers_by_rank
from rackline.lifecycle.untrusted import MAX_PROGRESS_BYTES, read_progress
from rackline.local import machine
from rackline.local.links import LinkEmulator, find_emulation_error
from rackline.local.log import Notifier
from rackline.local.pod import LocalPod
from rackline.plan import Plan
from rackline.planner import Inventory, Unschedulable, plan_job
from rackline.spec.base import Object
from rackline.spec.job import Spec, TrainingJob
from rackline.spec.status import Phase, Status

MAX_PROCESS_COUNT = 256
POLL_INTERVAL_SECONDS = 1.0


class LocalRunError(Exception):
    """The job cannot run locally."""


class LocalRun:
    """One job on this machine, and the lifecycle's Executor for it.

    `output` receives a label such as `worker-0` and each line of that pod's output.

    With `emulate_links`, gloo's traffic is slowed to the inventory's bandwidths, and the ranks measure it
    as on a cluster. Otherwise they keep the planned route, because loopback would never need compression.
    Without `restart_in_place`, the pods start no fork servers, whose imports would disturb a short timing.
    """

    def __init__(
        self,
        job: TrainingJob,
        inventory: Inventory,
        output: Callable[[str, str], None],
        *,
        emulate_links: bool = False,
        restart_in_place: bool = True,
    ) -> None:
        if not job.has_launcher:
            raise LocalRunError(
                "a local run has no image to take an entry point from; give the container a command"
            )
        identity = {"namespace": job.namespace, "uid": str(uuid.uuid4()), "generation": 1}
        metadata = job.metadata.to_object() | identity | {"creationTimestamp": to_datetime(time.time())}
        spec = job.spec.to_object()
        spec["placement"] |= {"delegate": "none", "queue": None}
        self.job = TrainingJob.from_object({"metadata": metadata, "spec": spec})
        self.inventory = inventory
        self.link_emulator = LinkEmulator(lambda: self.plan) if emulate_links else None
        self._can_restart_in_place = restart_in_place
        self.plan: Plan = self._plan_job(None)
        self.events: list[Object] = []
        self.history = History()
        self.changed = Notifier()
        self.is_deleted = False
        self._on_output = output
        self._stored_plan: Plan | None = None
        self._scheduling_result: Plan | None = None
        self._ports = contextlib.ExitStack()
        self._pods: dict[str, tuple[LocalPod, asyncio.Task[None]]] = {}
        self._observed_pods: dict[str, Pod] = {}
        self._reports: dict[str, ProgressReport] = {}
        self._reconcile_requested = asyncio.Event()

    @property
    def has_emulated_traffic(self) -> bool:
        """Whether any traffic has crossed the emulated links."""
        return self.link_emulator is not None and self.link_emulator.relayed_bytes > 0

    def list_pods(self) -> list[Object]:
        """Return the manifests of the existing pods, including the last failure's root-cause pod."""
        return [pod.manifest for pod, _ in self._pods.values()]

    def read_log(self, pod: str, follow: bool, tail: int | None = None) -> AsyncIterator[str]:
        """Iterate over the log lines of `pod`. Raises KeyError if the pod does not exist."""
        return self._pods[pod][0].log.read(follow, tail)

    def suspend(self) -> None:
        """Set spec.suspend."""
        self._update_spec(suspend=True)

    def resume(self) -> None:
        """Clear spec.suspend."""
        self._update_spec(suspend=False)

    def scale(self, worker_count: int) -> None:
        """Set spec.workers. Raises ValidationError if `worker_count` is not a valid value for it."""
        Spec.model_validate(self.job.spec.to_object() | {"workers": worker_count})
        self._update_spec(workers=worker_count)

    def delete(self) -> None:
        """Stop the pods gracefully and end the run. A second call kills them."""
        for pod, _ in self._pods.values():
            pod.kill() if self.is_deleted else pod.delete()
        self.is_deleted = True
        self._reconcile_requested.set()

    async def run(self) -> None:
        """Run until the job has finished or been deleted and all its processes have exited."""
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._ports)
            if self.link_emulator:
                await stack.enter_async_context(self.link_emulator.serve_relays())
            client = LauncherClient()
            self._connection = GangConnection(client)
            polling_task = asyncio.create_task(self._poll_periodically(client))
            try:
                while not (self.is_deleted or self.job.status.finished):
                    self._reconcile_requested.clear()
                    requeue_at = (await reconcile_job(self)).requeue_at
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(
                            self._reconcile_requested.wait(), requeue_at and requeue_at - time.time()
                        )
            finally:
                polling_task.cancel()
                self._connection.close()
                await client.close()
                for pod, _ in self._pods.values():
                    pod.stop()
                await asyncio.gather(*(task for _, task in self._pods.values()))
                self.changed.notify()

    def _plan_job(self, previous: Plan | None) -> Plan:
        plan = plan_job(
            get_sized_job(self.job), self.inventory.take_snapshot(), get_planner_hints(self.job, previous)
        )
        if isinstance(plan, Unschedulable):
            raise LocalRunError(f"{self.job.name} cannot be placed: {plan.message}")
        if plan.world_size > MAX_PROCESS_COUNT:
            raise LocalRunError(
                f"a local run takes at most {MAX_PROCESS_COUNT} processes, not {plan.world_size}"
            )
        if self.link_emulator and (cause := find_emulation_error(plan)):
            raise LocalRunError(f"the links of {self.job.name} cannot be emulated: {cause}")
        self.inventory.reserve(self.job, plan)
        if not self.link_emulator:
            plan = replace(plan, tuning=None)
        return Plan(**vars(plan))  # Never an UnpinnedPlan: there is no scheduler to choose the nodes.

    def _update_spec(self, **changes: Any) -> None:
        job = self.job
        metadata = job.metadata.model_copy(update={"generation": (job.metadata.generation or 0) + 1})
        self.job = job.model_copy(update={"spec": job.spec.model_copy(update=changes), "metadata": metadata})
        self._reconcile_requested.set()

    def get_snapshot(self) -> JobSnapshot:
        """Return the job's state. Pods that were deleted and have terminated are removed first."""
        now = time.time()
        for name, (local_pod, task) in list(self._pods.items()):
            if task.done():
                task.result()  # Propagates an error in the pod's task.
            if task.done() and "deletionTimestamp" in local_pod.manifest["metadata"]:
                del self._pods[name], self._observed_pods[name]
                self._reports.pop(name, None)
                continue
            pod, previous = Pod.from_manifest(local_pod.manifest, now), self._observed_pods.get(name)
            if previous and previous.container_exit:  # Keeps the time of the first observation.
                pod = replace(pod, container_exit=previous.container_exit)
            self._observed_pods[name] = pod
        pods = list(self._observed_pods.values())
        return JobSnapshot(self.job, now, pods, self._stored_plan, self._scheduling_result, self._reports)

    async def request_plan(self, snapshot: JobSnapshot) -> None:
        """Plan the job. Raises LocalRunError if it does not fit."""
        # A running job that cannot scale up keeps its current size.
        is_running = self.job.status.phase == Phase.RUNNING
        with contextlib.suppress(LocalRunError) if is_running else contextlib.nullcontext():
            self._scheduling_result = self._plan_job(self._stored_plan)

    async def store_plan(self, snapshot: JobSnapshot, plan: Plan) -> bool:
        """Bind `plan` to loopback ports and make it the current Plan."""
        previous = self.plan if self._stored_plan and self.plan.attempt == plan.attempt else None
        if previous is None:
            self._ports.close()
        if not self._can_restart_in_place:
            plan = replace(plan, can_restart_in_place=False)
        self.plan = self._stored_plan = machine.bind_to_loopback(plan, self._ports, previous)
        self._scheduling_result = None
        return True

    async def create_pods(self, snapshot: JobSnapshot, slots: tuple[PodSlot, ...], plan: Plan | None) -> bool:
        """Start the processes of each slot, with the loopback version of `plan`."""
        for slot in slots:
            extra_env = self.link_emulator.build_environment(slot.node or "") if self.link_emulator else {}
            pod = LocalPod(self.job, slot, self.plan, self._on_output, extra_env)
            task = asyncio.create_task(pod.run(self._reconcile_requested.set))
            task.add_done_callback(lambda _: self._reconcile_requested.set())
            self._pods[pod.name] = pod, task
        return True

    def release_reservation(self) -> None:
        """Discard an unused Plan. The inventory has no other job, and the dashboard shows the reservation."""
        self._scheduling_result = None

    async def delete_pods(self, snapshot: JobSnapshot, pods: tuple[Pod, ...]) -> None:
        """Terminate `pods` gracefully, then remove them with their logs."""
        for pod in pods:
            self._pods[pod.name][0].delete()
        self._reconcile_requested.set()

    async def stop_pods(self, snapshot: JobSnapshot, pods: tuple[Pod, ...]) -> None:
        """Terminate `pods` gracefully, keeping their logs."""
        for pod in pods:
            self._pods[pod.name][0].stop()

    async def delete_job(self, snapshot: JobSnapshot) -> None:
        """End the run."""
        self.delete()

    async def store_status(self, snapshot: JobSnapshot, status: Status) -> None:
        """Record `status`, its Event and the first worker's samples, and notify `changed`."""
        for first_worker in sort_workers_by_rank(snapshot)[:1]:
            # A termination message has only the last few samples.
            for progress in (
                snapshot.progress_reports.get(first_worker.name, ProgressReport()).progress,
                get_latest_progress(snapshot, first_worker),
            ):
                self.history = self.history.merge_samples(progress.history if progress else ())
        self.history = self.history.merge_recovery(status.recovery)
        self._update_connection(snapshot)
        previous, new = self.job.status, status
        if new != previous:
            self.job = self.job.model_copy(update={"status": new})
            self._reconcile_requested.set()
        if children.should_emit_event(previous, new):
            self.events.append(children.build_event(self.job, new, snapshot.now))
        self.changed.notify()

    def _get_launcher_addresses(self) -> dict[str, Address]:
        """Return the address of each running worker of the latest Plan, by pod name, in rank order."""
        pods = {
            name for name, pod in self._observed_pods.items() if pod.has_started and not pod.container_exit
        }
        return {
            worker.pod: self.plan.get_launcher_address(node_rank)
            for node_rank, worker in enumerate(self.plan.workers)
            if worker.pod in pods
        }

    def _update_connection(self, snapshot: JobSnapshot) -> None:
        addresses = self._get_launcher_addresses()
        recipients = {
            pod.name: addresses[pod.name] for pod in list_surviving_pods(snapshot) if pod.name in addresses
        }
        first_worker = addresses.get(self.plan.workers[0].pod)
        self._connection.update_targets(first_worker, build_directive(snapshot), recipients)

    async def _poll_periodically(self, client: LauncherClient) -> None:
        while True:
            await self._connection.wait_for_notification(POLL_INTERVAL_SECONDS)
            addresses = self._get_launcher_addresses()
            await asyncio.gather(*(self._poll_worker(client, *entry) for entry in addresses.items()))
            self._reconcile_requested.set()

    async def _poll_worker(self, client: LauncherClient, name: str, address: Address) -> None:
        progress = read_progress(await client.fetch_progress(address, MAX_PROGRESS_BYTES))
        previous = self._reports.get(name, ProgressReport())
        self._reports[name] = ProgressReport(progress) if progress else previous.mark_unreachable(time.time())
