"""The input and output types of `compute_decision`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from rackline.lifecycle.pod import ContainerExit, Pod
from rackline.plan import Plan, Progress
from rackline.planner import Unschedulable
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
from rackline.spec.labels import PodRole
from rackline.spec.status import Status


@dataclass(frozen=True, slots=True)
class ProgressReport:
    """The result of polling one worker's progress endpoint."""

    progress: Progress | None = None
    """The last successful response."""
    unreachable_since: float | None = None

    def mark_unreachable(self, now: float) -> ProgressReport:
        """Return a copy that records a failed poll, keeping the time of the first consecutive failure."""
        return ProgressReport(self.progress, self.unreachable_since or now)


@dataclass(frozen=True, slots=True)
class PodSlot:
    """A pod to create. If `node` is None, the scheduler selects the node."""

    role: PodRole
    index: int
    node: str | None = None
    name: str = field(default="", compare=False)
    """The pod's name, if the Plan has assigned one."""


@dataclass(frozen=True)
class Rejection:
    """The API server's rejection of one of the job's objects."""

    message: str
    permanent: bool = False
    """Whether the object is invalid, so that a retry cannot succeed."""


@dataclass(frozen=True)
class JobSnapshot:
    """The state of one job at time `now`, in seconds since the epoch."""

    job: TrainingJob
    """The job, with its last stored status."""
    now: float
    pods: Sequence[Pod] = ()
    """The pods of all attempts."""
    plan: Plan | None = None
    """The last stored Plan, which may belong to an earlier attempt."""
    scheduling_result: Plan | Unschedulable | None = None
    """The planner's response to `Decision.should_request_plan`. For a running job, a Plan of another size."""
    progress_reports: Mapping[str, ProgressReport] = field(default_factory=dict)
    """Poll results by pod name."""
    node_loss_times: Mapping[str, float] = field(default_factory=dict)
    """For each node that is not ready, the time from which it counts as lost."""
    quota_statuses: Mapping[str, Object] = field(default_factory=dict)
    """The status of each ResourceQuota in the job's namespace, by name."""
    rejection: Rejection | None = None
    preempted_by: str | None = None
    """The key of the job that preempts this one."""
    is_dry_run_gated: bool = False
    """Whether Kueue added its admission gate in a dry run of the job's pod."""
    within_label: str | None = None
    """The node label key of the level that `placement.within` names, if it is known."""

    @cached_property
    def current_pods(self) -> list[Pod]:
        """The attempt's pods that its latest Plan includes. A reported failure counts as a pod's exit."""
        return [self._with_reported_exit(pod) for pod in self.pods if self._is_member(pod)]

    @cached_property
    def obsolete_pods(self) -> list[Pod]:
        """The pods of earlier attempts, and those that a later Plan has replaced."""
        attempt = self.job.status.attempt
        return [pod for pod in self.pods if pod.attempt <= attempt and not self._is_member(pod)]

    @property
    def current_plan(self) -> Plan | None:
        """The Plan of the current generation, if it has been stored."""
        plan, status = self.plan, self.job.status
        is_current = plan and plan.attempt == status.attempt and plan.generation >= status.plan_generation
        return plan if is_current else None

    def get_current_progress(self, pod: Pod) -> Progress | None:
        """Return the last Progress polled from `pod`, unless it describes an earlier generation."""
        progress = report.progress if (report := self.progress_reports.get(pod.name)) else None
        return progress if progress and progress.generation in (None, self.job.status.generation) else None

    @cached_property
    def _worker_names(self) -> set[str]:
        if not self.plan or self.plan.attempt != self.job.status.attempt:
            return set()
        return {member.pod for member in self.plan.workers if member.pod}

    def _is_member(self, pod: Pod) -> bool:
        names = self._worker_names
        is_replaced = pod.role == PodRole.WORKER and bool(names) and pod.name not in names
        return pod.attempt == self.job.status.attempt and not is_replaced

    def _with_reported_exit(self, pod: Pod) -> Pod:
        progress = self.get_current_progress(pod)
        if pod.container_exit or not progress or not progress.exit_code or progress.generation is None:
            return pod
        return replace(pod, container_exit=ContainerExit.from_report(pod.main_container, progress))


@dataclass(frozen=True)
class Decision:
    """The next status and actions for a job. `reconcile_job` applies them.

    Pods are deleted or stopped only on the basis of an already stored status, so a crash never loses a
    failure. The caller must therefore reconcile again after storing a changed status.
    """

    status: Status
    plan: Plan | None = None
    """A new Plan to store."""
    pods_to_create: tuple[PodSlot, ...] = ()
    """The pods to create. The last one must be created only after all the others exist."""
    pods_to_delete: tuple[Pod, ...] = ()
    pods_to_stop: tuple[Pod, ...] = ()
    """Pods to terminate but retain, so that their logs stay readable."""
    should_delete_job: bool = False
    should_request_plan: bool = False
    """Whether to plan: through the queue without pods, a scale-up if running, or else on the bound nodes."""
    should_keep_reservation: bool = False
    """Whether the job keeps its reserved capacity or its position in the queue."""
    requeue_at: float | None = None
    """When to reconcile again even if nothing changes."""


class Clock:
    """Compares deadlines with `now`, and records the earliest future one as `next_deadline`."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.next_deadline: float | None = None

    def has_reached(self, deadline: float | None) -> bool:
        """Return whether `deadline` has passed. None never passes."""
        if deadline is None:
            return False
        if deadline > self.now:
            self.add_deadline(deadline)
        return deadline <= self.now

    def add_deadline(self, deadline: float) -> None:
        """Request another decision no later than `deadline`."""
        self.next_deadline = min(deadline, self.next_deadline or deadline)
