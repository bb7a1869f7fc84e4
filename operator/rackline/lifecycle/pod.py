"""The subset of a pod's state that the lifecycle uses, parsed from its manifest."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from rackline.lifecycle.kueue_pod import KueuePodState
from rackline.lifecycle.names import ENGINE_CONTAINER
from rackline.lifecycle.untrusted import read_progress
from rackline.plan import Progress
from rackline.plan.progress import has_peer_loss_error
from rackline.spec import labels
from rackline.spec.base import Object
from rackline.spec.labels import PodRole
from rackline.spec.status import FailureCause, WaitingReason

STOP_DEADLINE_SECONDS = 1
"""The activeDeadlineSeconds that makes the kubelet terminate a pod and keep its log."""
UNSCHEDULABLE = WaitingReason("Unschedulable")
WAITING_FOR_VOLUME = WaitingReason("WaitingForVolume")

_TERMINAL_PHASES = ("Succeeded", "Failed")
_NORMAL_WAITING_REASONS = ("ContainerCreating", "PodInitializing")
_VOLUME_PROVISIONING_MESSAGES = (
    "waiting for ephemeral volume controller",
    "unbound immediate PersistentVolumeClaims",
)
"""The scheduler's messages while a volume is provisioned. Replanning would only restart the provisioning."""
_LOST_CONTAINER_REASONS = ("Unknown", "ContainerStatusUnknown")
"""The termination reasons of a container that was running when its node rebooted."""
_SIDECAR_SHUTDOWN_CODES = (0, 137, 143)
"""The exit codes of a sidecar that the kubelet stopped."""
_DISRUPTION_CAUSES = frozendict(
    PreemptionByScheduler=FailureCause.PREEMPTED, DeletionByTaintManager=FailureCause.NODE_LOST
)
_KUBELET_EVICTION_REASONS = ("Evicted", "Terminated", "NodeShutdown", "Preempting")


@dataclass(frozen=True, slots=True)
class ContainerExit:
    """The termination of a container. It holds no log text, so none can reach the job's status."""

    code: int
    finished_at: float
    observed_at: float
    """When the exit was first observed, on the observer's clock."""
    container: str = ""
    is_oom_killed: bool = False
    has_lost_peer: bool = False
    """Whether the process failed on a broken connection to another rank."""
    progress: Progress | None = None
    is_launcher_running: bool = False
    """Whether only the command has exited, and the launcher is waiting for a Directive."""

    @classmethod
    def from_report(cls, container: str, progress: Progress) -> Self:
        """Build the exit from the failure that a running launcher reports in `progress`."""
        failed_at = progress.failed_at or 0.0
        return cls(
            code=progress.exit_code,
            finished_at=failed_at,
            observed_at=failed_at,
            container=container,
            is_oom_killed=progress.oom_killed,
            has_lost_peer=progress.peer_lost,
            progress=progress,
            is_launcher_running=True,
        )

    @classmethod
    def from_terminated_state(cls, container: str, state: Object, now: float) -> Self:
        """Parse a ContainerStateTerminated. The launcher writes its last Progress as the message."""
        code, message = state["exitCode"], state.get("message", "")
        progress = read_progress(message)
        finished_at = (progress and progress.failed_at) or parse_timestamp(state.get("finishedAt")) or now
        # The message is log text only if the template itself sets FallbackToLogsOnError.
        has_lost_peer = progress.has_lost_peer if progress else has_peer_loss_error(message)
        return cls(
            code=code,
            finished_at=finished_at,
            observed_at=now,
            container=container,
            is_oom_killed=state.get("reason") == "OOMKilled",
            has_lost_peer=code != 0 and has_lost_peer,
            progress=progress and replace(progress, log_tail=""),
        )


@dataclass(frozen=True, slots=True)
class Disruption:
    """An external termination of a pod. `time` is 0 if it is unknown."""

    cause: FailureCause
    message: str = ""
    time: float = 0.0


@dataclass(frozen=True, slots=True)
class WaitingState:
    """Why a pod has not started: UNSCHEDULABLE, WAITING_FOR_VOLUME, or a container's waiting reason."""

    reason: WaitingReason
    message: str = ""
    since: float = 0.0


@dataclass(frozen=True, slots=True)
class Pod:
    """One pod of a job."""

    name: str
    role: PodRole
    index: int
    attempt: int
    node: str | None = None
    ip: str | None = None
    main_container: str = ""
    has_started: bool = False
    """Whether the main container is running or has run."""
    is_terminated: bool = False
    """Whether all containers have terminated, including sidecars."""
    container_exit: ContainerExit | None = None
    """The exit of the main container, or of the init container whose failure kept it from starting."""
    disruption: Disruption | None = None
    deletion_deadline: float | None = None
    """When the grace period ends, if the pod is being deleted."""
    is_stop_requested: bool = False
    engine_exit: ContainerExit | None = None
    """A crash of the NIC engine sidecar, which the kubelet would otherwise restart indefinitely."""
    waiting: WaitingState | None = None
    conditions: tuple[tuple[str, str], ...] = ()
    """(type, status) pairs, recorded only after an exit or a disruption."""
    kueue: KueuePodState | None = None
    generation: int | None = None
    """The generation for which the pod was created. None for a pod of release 0.1.0."""

    @property
    def has_exited_undisrupted(self) -> bool:
        """Whether the exit preceded any disruption. A script that exits 0 on SIGTERM has not completed."""
        if self.container_exit is None:
            return False
        return self.disruption is None or self.container_exit.finished_at < self.disruption.time

    @property
    def has_succeeded(self) -> bool:
        """Whether the main container exited with code 0 before any disruption."""
        return (
            self.container_exit is not None and self.container_exit.code == 0 and self.has_exited_undisrupted
        )

    @property
    def has_log(self) -> bool:
        """Whether the main container, a failed init container or a crashed NIC engine has written a log."""
        return self.has_started or self.container_exit is not None or self.engine_exit is not None

    @classmethod
    def from_manifest(cls, manifest: Object, now: float) -> Self:
        """Parse a pod that `build_pod` built, as observed at time `now`."""
        metadata, spec, status = manifest["metadata"], manifest["spec"], manifest.get("status", {})
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        container_statuses = {
            entry["name"]: entry
            for entry in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
        }
        main_container = get_main_container_name(manifest)
        main_state = container_statuses.get(main_container, {}).get("state", {})
        container_exit = _find_container_exit(manifest, container_statuses, now)
        disruption = _find_disruption(metadata, status, conditions.get("DisruptionTarget", {}))
        if container_exit and not disruption:
            terminated = _get_terminated_state(container_statuses.get(container_exit.container, {}))
            if terminated.get("reason") in _LOST_CONTAINER_REASONS:
                disruption = Disruption(FailureCause.NODE_LOST, "the node restarted without its container")

        if main_state:
            has_restarted = bool(_get_terminated_state(container_statuses[main_container]))
            has_started = "running" in main_state or has_restarted
        else:
            has_started = status.get("phase") != "Pending"
        recorded_conditions = conditions.values() if container_exit or disruption else ()
        generation = metadata["labels"].get(labels.GENERATION, "")
        return cls(
            name=metadata["name"],
            role=PodRole(metadata["labels"][labels.ROLE]),
            index=int(metadata["labels"][labels.INDEX]),
            attempt=int(metadata["labels"][labels.ATTEMPT]),
            node=spec.get("nodeName"),
            ip=status.get("podIP"),
            main_container=main_container,
            has_started=has_started,
            is_terminated=status.get("phase") in _TERMINAL_PHASES,
            container_exit=container_exit,
            disruption=disruption,
            deletion_deadline=parse_timestamp(metadata.get("deletionTimestamp")),
            is_stop_requested=spec.get("activeDeadlineSeconds") == STOP_DEADLINE_SECONDS,
            engine_exit=None if disruption else _find_engine_exit(container_statuses, now),
            waiting=_find_waiting_state(status, conditions.get("PodScheduled", {}), container_statuses),
            conditions=tuple((condition["type"], condition["status"]) for condition in recorded_conditions),
            kueue=KueuePodState.from_manifest(manifest),
            generation=int(generation) if generation.isdecimal() else None,
        )


def parse_timestamp(timestamp: str | None) -> float | None:
    """Convert an RFC 3339 `timestamp` to seconds since the epoch. Return None if it is absent."""
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else None


def get_main_container_name(pod: Object) -> str:
    """Return the name of the container that runs the pod's role."""
    annotated_name = pod["metadata"].get("annotations", {}).get(labels.CONTAINER)
    return str(annotated_name or pod["spec"]["containers"][0]["name"])


def _get_terminated_state(container_status: Object) -> Object:
    """Return the container's terminated state, or {} if it has never terminated.

    `build_pod` removes container restart policies, but a webhook or an earlier release may have left one.
    The exit of a container that the kubelet restarts is then found only in lastState.
    """
    state = container_status.get("state", {})
    is_in_backoff = state.get("waiting", {}).get("reason") == "CrashLoopBackOff"
    if "terminated" not in state and (container_status.get("restartCount") or is_in_backoff):
        state = container_status.get("lastState", {})
    terminated: Object = state.get("terminated", {})
    return terminated


def _find_container_exit(
    manifest: Object, container_statuses: dict[str, Object], now: float
) -> ContainerExit | None:
    for container in manifest["spec"].get("initContainers", ()):
        terminated = _get_terminated_state(container_statuses.get(container["name"], {}))
        is_sidecar = container.get("restartPolicy") == "Always"
        if terminated.get("exitCode") and not is_sidecar:
            return ContainerExit.from_terminated_state(container["name"], terminated, now)
    main_container = get_main_container_name(manifest)
    if terminated := _get_terminated_state(container_statuses.get(main_container, {})):
        return ContainerExit.from_terminated_state(main_container, terminated, now)
    if (phase := manifest.get("status", {}).get("phase")) in _TERMINAL_PHASES:
        return ContainerExit(1 if phase == "Failed" else 0, now, now, main_container)
    return None


def _find_engine_exit(container_statuses: dict[str, Object], now: float) -> ContainerExit | None:
    for field in ("state", "lastState"):
        if not (terminated := container_statuses.get(ENGINE_CONTAINER, {}).get(field, {}).get("terminated")):
            continue
        reason = terminated.get("reason")
        has_crashed = terminated["exitCode"] not in _SIDECAR_SHUTDOWN_CODES or reason == "OOMKilled"
        if has_crashed and reason not in _LOST_CONTAINER_REASONS:
            # With the kubelet's timestamp as the observation time, re-parsing the pod gives an equal value.
            finished_at = parse_timestamp(terminated.get("finishedAt")) or now
            return ContainerExit.from_terminated_state(ENGINE_CONTAINER, terminated, finished_at)
    return None


def _find_disruption(metadata: Object, status: Object, disruption_target: Object) -> Disruption | None:
    if status.get("phase") == "Failed" and (reason := status.get("reason")):
        message = status.get("message", "")
        return Disruption(_classify_kubelet_failure(reason, message), message or reason)
    deletion_deadline = parse_timestamp(metadata.get("deletionTimestamp"))
    # The condition alone is not sufficient: the eviction that set it may never happen.
    if disruption_target.get("status") == "True" and (
        deletion_deadline or status.get("phase") in _TERMINAL_PHASES
    ):
        reason = disruption_target.get("reason", "")
        time = parse_timestamp(disruption_target.get("lastTransitionTime")) or 0.0
        if reason == "TerminationByKubelet":
            time = 0.0  # The kubelet sets the condition only after it has stopped the containers.
        cause = _DISRUPTION_CAUSES.get(reason, FailureCause.EVICTED)
        return Disruption(cause, disruption_target.get("message", ""), time)
    if deletion_deadline:
        # The kubelet's final deletion has no grace period, and overwrites the time of the first request.
        grace_period = metadata.get("deletionGracePeriodSeconds")
        return Disruption(
            FailureCause.DELETED, time=deletion_deadline - grace_period if grace_period else 0.0
        )
    return None


def _classify_kubelet_failure(reason: str, message: str) -> FailureCause:
    """Return the cause of a pod failure with the kubelet's `reason` and `message`.

    A kubelet fails a pod that exceeds its own limits, under node pressure or shutdown, or at admission.
    """
    if reason == "DeadlineExceeded" or (reason == "Evicted" and "exceed" in message and "limit" in message):
        return FailureCause.LIMIT_EXCEEDED
    return FailureCause.EVICTED if reason in _KUBELET_EVICTION_REASONS else FailureCause.NODE_REFUSED


def _find_waiting_state(
    status: Object, pod_scheduled: Object, container_statuses: dict[str, Object]
) -> WaitingState | None:
    # A nominated node means that the scheduler is already preempting pods for this one.
    if pod_scheduled.get("reason") == UNSCHEDULABLE and not status.get("nominatedNodeName"):
        since = parse_timestamp(pod_scheduled.get("lastTransitionTime")) or 0.0
        message = pod_scheduled.get("message", "")
        is_provisioning = any(fragment in message for fragment in _VOLUME_PROVISIONING_MESSAGES)
        return WaitingState(WAITING_FOR_VOLUME if is_provisioning else UNSCHEDULABLE, message, since)
    for container_status in container_statuses.values():
        waiting = container_status.get("state", {}).get("waiting", {})
        if "reason" in waiting and waiting["reason"] not in _NORMAL_WAITING_REASONS:
            return WaitingState(WaitingReason(waiting["reason"]), waiting.get("message", ""))
    return None
