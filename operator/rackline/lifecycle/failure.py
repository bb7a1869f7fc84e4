"""The failure policy: whether a fault counts as a restart, the backoff, and the nodes to avoid."""

import math
from dataclasses import dataclass
from datetime import datetime

from rackline.kube.backoff import ExponentialBackoff
from rackline.lifecycle import in_place, rolling_restart
from rackline.lifecycle.goodput import get_recovery
from rackline.lifecycle.in_place import RestartScope
from rackline.lifecycle.phases import set_phase, start_next_attempt, to_datetime
from rackline.lifecycle.pod import Pod
from rackline.lifecycle.snapshot import JobSnapshot
from rackline.lifecycle.untrusted import truncate_text
from rackline.spec.job import TrainingJob
from rackline.spec.labels import PodRole
from rackline.spec.policies import FailureAction, FailureRule
from rackline.spec.status import Failure, FailureCause, Phase, Reason, Status, StatusReason
from rackline.worker.commands import is_python

AVOID_NODE_SCORE = 2
"""The failure score at which the planner avoids a node."""

_APPLICATION_CAUSES = (
    FailureCause.ERROR,
    FailureCause.OOM_KILLED,
    FailureCause.LIMIT_EXCEEDED,
    FailureCause.STALLED,
)
"""The causes that count toward maxRestarts when no rule matches."""
_NODE_SCORE_INCREMENTS = frozendict(
    {
        FailureCause.ERROR: 1,
        FailureCause.OOM_KILLED: 1,
        FailureCause.STALLED: 1,
        FailureCause.NODE_LOST: 1,
        FailureCause.NODE_REFUSED: AVOID_NODE_SCORE,
        FailureCause.UNSCHEDULABLE: AVOID_NODE_SCORE,
    }
)
_MAX_SCORED_NODES = 64
_MAX_MESSAGE_LENGTH = 1000
_RESTART_BACKOFF = ExponentialBackoff(initial_seconds=1, max_seconds=300)
_BACKOFF_RESET_SECONDS = 600
"""The run time after which a generation resets the backoff. Passing the highest step resets it too."""
MAX_CONSECUTIVE_IN_PLACE_RESTARTS = 3
"""The restart count without progress after which an application failure replaces its pod, or all pods."""
_PROCESS_CAUSES = (FailureCause.ERROR, FailureCause.OOM_KILLED, FailureCause.STALLED)
"""The causes that can leave the pod usable."""
SIGKILL_EXIT_CODE = 137


@dataclass(frozen=True)
class Fault:
    """The root cause that ends a generation."""

    cause: FailureCause
    message: str
    """The description as a sentence, with or without its final period."""
    pod: Pod | None = None
    should_requeue: bool = False
    """Whether the job releases its nodes and returns to the queue, instead of restarting on them."""
    is_start_error: bool = False
    """Whether the command names a program, script or module that is missing or invalid."""
    is_pod_unreachable: bool = False


def apply_failure_policy(snapshot: JobSnapshot, fault: Fault) -> Status:
    """Return the status after `fault`: Failed, or the next generation in phase Restarting or Queued."""
    job, previous = snapshot.job, snapshot.job.status
    is_caused_by_restart = _is_caused_by_in_place_restart(snapshot, fault)
    action = _find_configured_action(job, fault)
    if action == "FailJob":
        return fail_job(snapshot, fault, Reason.FAILURE_POLICY, "A FailJob rule in failurePolicy matched.")
    if action is None and not is_caused_by_restart and _is_permanent(job, fault):
        return fail_job(snapshot, fault, Reason.INVALID_COMMAND)
    if action is None:
        action = "Count" if fault.cause in _APPLICATION_CAUSES and not is_caused_by_restart else "Ignore"
    is_counted = action == "Count"
    if is_counted and previous.restarts >= job.spec.max_restarts:
        outcome = f"No restarts are left (maxRestarts is {job.spec.max_restarts})."
        return fail_job(snapshot, fault, Reason.RESTART_LIMIT_EXCEEDED, outcome)

    restart_count, outcome = previous.restarts, "This is not counted toward maxRestarts."
    if is_counted:
        restart_count += 1
        outcome = f"Restart {restart_count} of {job.spec.max_restarts}."
    message = f"{_format_message(fault)} {outcome}"
    scores = _update_node_scores(previous.node_failure_scores, fault, is_counted)
    backoff_count = 1 if _has_made_progress(snapshot) else previous.backoff_count + 1
    reason: StatusReason = fault.cause
    if not is_caused_by_restart:
        scope = _select_scope(snapshot, fault, scores, backoff_count)
    elif _should_start_rolling_restart(snapshot):
        scope, reason = RestartScope.LOST_PODS, Reason.ROLLING_RESTART
        message += " A rolling restart replaces the pods and keeps the training state."
    else:
        scope = _select_scope_after_setup_error(snapshot, fault)
    if scope is RestartScope.ALL_PODS:
        message += in_place.describe_state_loss(snapshot)
        phase = Phase.QUEUED if fault.should_requeue else Phase.RESTARTING
        status = start_next_attempt(snapshot, phase, fault.cause, message)
    else:
        status = in_place.start_next_generation(snapshot, scope, reason, message)
    status = status.replace(
        restarts=restart_count,
        last_failure=_build_failure(snapshot, fault, is_counted),
        node_failure_scores=scores,
        offload_disabled=previous.offload_disabled or is_optional_helper_fault(job, fault),
    )
    if fault.cause == FailureCause.UNSCHEDULABLE:
        status = status.replace(unschedulable_count=previous.unschedulable_count + 1)
    elif fault.cause in (FailureCause.REJECTED, FailureCause.QUOTA_EXCEEDED):
        status = status.replace(rejection_count=previous.rejection_count + 1)
    return status.replace(
        backoff_count=backoff_count, retry_time=_get_retry_time(snapshot.now, backoff_count)
    )


def fail_job(snapshot: JobSnapshot, fault: Fault, reason: StatusReason, outcome: str = "") -> Status:
    """Return the Failed status for `fault`, with the sentence `outcome` appended to its message."""
    message = f"{_format_message(fault)} {outcome}".rstrip()
    return set_phase(snapshot, Phase.FAILED, reason, message).replace(
        last_failure=_build_failure(snapshot, fault, is_counted=True)
    )


def is_optional_helper_fault(job: TrainingJob, fault: Fault) -> bool:
    """Return whether `fault` is in a server, aggregator or NIC engine that the job can run without."""
    role = fault.pod.role if fault.pod else None
    is_optional_server = role == PodRole.SERVER and not job.spec.sync.requires_servers
    return is_optional_server or role == PodRole.AGGREGATOR or fault.cause == FailureCause.HELPER_FAILED


def _find_configured_action(job: TrainingJob, fault: Fault) -> FailureAction | None:
    if is_optional_helper_fault(job, fault):
        return "Ignore"  # The next attempt runs without helpers.
    for rule in job.spec.failure_policy.rules:
        if fault.pod and _is_rule_matched(rule, fault.pod):
            return rule.action
    return None


def _is_permanent(job: TrainingJob, fault: Fault) -> bool:
    """Return whether `fault` is a start error that a restart cannot fix.

    A command other than Python gets one retry, because an earlier step of it may download the file.
    """
    if not fault.is_start_error:
        return False
    program = job.spec.template["spec"]["containers"][0]["command"][0]
    return is_python(program) or job.status.backoff_count > 0


def _is_caused_by_in_place_restart(snapshot: JobSnapshot, fault: Fault) -> bool:
    """Return whether a command that has trained in this pod now fails before its first step.

    Its setup steps may require a clean file system, as `git clone` does.
    """
    pod, generation = fault.pod, snapshot.job.status.generation
    if (
        fault.cause != FailureCause.ERROR
        or not pod
        or pod.generation in (None, generation)
        or _was_killed(pod)
    ):
        return False
    progress = pod.container_exit.progress if pod.container_exit else None
    recovery = get_recovery(snapshot)
    if not progress or progress.first_step_at or not recovery:
        return False
    if _is_setup_error_repeated(snapshot.job.status) and in_place.list_pods_with_snapshot(snapshot):
        # A replacement pod has also run the setup steps by now, although it has never trained.
        return not progress.resumed_step
    trained_generation = recovery.latest_step.generation
    if progress.has_snapshot:
        # Such a pod gets several restarts in place. A command that has resumed is past its setup.
        return not progress.resumed_step and (pod.generation or 0) <= trained_generation < generation
    return trained_generation == generation - 1


def _is_setup_error_repeated(status: Status) -> bool:
    previous = in_place.get_preceding_failure(status)
    return previous is not None and previous.cause == FailureCause.ERROR and not previous.counted


def _should_start_rolling_restart(snapshot: JobSnapshot) -> bool:
    return (
        _is_setup_error_repeated(snapshot.job.status)
        and bool(in_place.list_pods_with_snapshot(snapshot))
        and rolling_restart.is_rolling_restart_possible(snapshot)
    )


def _select_scope_after_setup_error(snapshot: JobSnapshot, fault: Fault) -> RestartScope:
    """Return the restart scope after a setup error, which is normally all pods.

    Pods that hold the training state restart in place once more, before a rolling restart replaces them.
    """
    progress = fault.pod.container_exit.progress if fault.pod and fault.pod.container_exit else None
    if _is_setup_error_repeated(snapshot.job.status) or not (progress and progress.has_snapshot):
        return RestartScope.ALL_PODS
    return in_place.get_narrowest_scope(snapshot, should_replan=False)


def _select_scope(
    snapshot: JobSnapshot, fault: Fault, node_scores: dict[str, int], backoff_count: int
) -> RestartScope:
    pod = fault.pod
    if not pod or fault.should_requeue:
        return RestartScope.ALL_PODS
    # Replacing pods does not prevent an external SIGKILL.
    is_external_kill = fault.cause == FailureCause.ERROR and _was_killed(pod)
    is_application_fault = fault.cause in _APPLICATION_CAUSES and not is_external_kill
    is_persistent_failure = is_application_fault and backoff_count > MAX_CONSECUTIVE_IN_PLACE_RESTARTS
    pods_with_snapshot = in_place.list_pods_with_snapshot(snapshot)
    is_pod_lost = fault.cause not in _PROCESS_CAUSES or fault.is_pod_unreachable
    would_lose_state = pods_with_snapshot == [pod.name]
    if would_lose_state and not (is_pod_lost or fault.is_start_error):
        return in_place.get_narrowest_scope(snapshot, should_replan=False)
    if is_persistent_failure or fault.is_start_error or fault.cause == FailureCause.RESTART_FAILED:
        if any(name != pod.name for name in pods_with_snapshot):
            return in_place.get_narrowest_scope(snapshot, should_replan=True)
        return RestartScope.ALL_PODS
    # Moving off a suspect node requires a new pod. SIGKILL does not indicate a hardware fault.
    is_suspect = node_scores.get(pod.node or "", 0) >= AVOID_NODE_SCORE
    is_move_due = snapshot.job.status.node_failure_scores.get(pod.node or "", 0) < AVOID_NODE_SCORE
    should_leave_node = is_suspect and is_move_due and not _was_killed(pod) and not snapshot.job.is_delegated
    return in_place.get_narrowest_scope(snapshot, should_replan=is_pod_lost or should_leave_node)


def _was_killed(pod: Pod) -> bool:
    return pod.container_exit is not None and pod.container_exit.code == SIGKILL_EXIT_CODE


def _is_rule_matched(rule: FailureRule, pod: Pod) -> bool:
    if (requirement := rule.on_exit_codes) is None:
        return any(
            (pattern.type, pattern.status) in pod.conditions for pattern in rule.on_pod_conditions or ()
        )
    # An exit code that follows an eviction is the response to SIGTERM, not an application error.
    if not pod.container_exit or not pod.has_exited_undisrupted:
        return False
    if requirement.container_name not in (None, pod.container_exit.container):
        return False
    is_listed = pod.container_exit.code in requirement.values
    return is_listed if requirement.operator == "In" else not is_listed


def _format_message(fault: Fault) -> str:
    return f"{truncate_text(fault.message, _MAX_MESSAGE_LENGTH).rstrip('. ')}."


def _build_failure(snapshot: JobSnapshot, fault: Fault, is_counted: bool) -> Failure:
    """Return the Failure for `fault`.

    It refers to the pod's log but never quotes it: reading a log requires access to pods/log.
    """
    pod = fault.pod
    container_exit = pod.container_exit if pod else None
    container = container_exit.container if container_exit else pod and pod.main_container
    return Failure(
        generation=snapshot.job.status.generation,
        cause=fault.cause,
        message=_format_message(fault),
        attempt=snapshot.job.status.attempt,
        counted=is_counted,
        time=to_datetime(snapshot.now),
        pod=pod.name if pod else None,
        container=container or None,
        node=pod.node if pod else None,
        exit_code=container_exit.code if container_exit else None,
    )


def _update_node_scores(scores: dict[str, int], fault: Fault, is_counted: bool) -> dict[str, int]:
    node = fault.pod.node if fault.pod else None
    is_ignored_by_rule = fault.cause in _APPLICATION_CAUSES and not is_counted
    if not node or fault.cause not in _NODE_SCORE_INCREMENTS or is_ignored_by_rule:
        return scores
    updated = scores | {node: scores.get(node, 0) + _NODE_SCORE_INCREMENTS[fault.cause]}
    if len(updated) > _MAX_SCORED_NODES:
        del updated[min(updated.keys() - {node}, key=lambda name: (updated[name], name))]
    return updated


def _has_made_progress(snapshot: JobSnapshot) -> bool:
    status, recovery = snapshot.job.status, get_recovery(snapshot)
    duration = snapshot.now - status.attempt_start_time.timestamp() if status.attempt_start_time else 0
    return duration >= _BACKOFF_RESET_SECONDS or (
        recovery is not None
        and recovery.latest_step.generation == status.generation
        and recovery.latest_step.step > recovery.furthest_step
    )


def _get_retry_time(now: float, backoff_count: int) -> datetime | None:
    """Return the restart time: None (immediately) the first time, then after 1, 2, 4, ... seconds."""
    if backoff_count == 1:
        return None
    return to_datetime(math.ceil(now + _RESTART_BACKOFF.get_delay(backoff_count - 2)))
