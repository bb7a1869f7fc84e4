"""The rolling restart of a job with one worker, through a temporary pod that holds the training state.

The state holder runs only a launcher, on the worker's node, and requests no resources. So the restart needs
no free capacity. It takes three Plans: the worker transfers its snapshots to the holder, the holder transfers
them to a new worker, and the holder is removed.
"""

from dataclasses import replace

from rackline.lifecycle import in_place
from rackline.plan import Plan
from rackline.spec.job import TrainingJob
from rackline.spec.status import Reason, Status


def is_holder_required(status: Status, previous: Plan) -> bool:
    """Return whether the Plan after `previous` is one of the three that `build_next_plan` returns."""
    is_starting = len(previous.workers) == 1 and status.reason == Reason.ROLLING_RESTART
    return is_starting or previous.holder_index is not None


def build_next_plan(job: TrainingJob, previous: Plan) -> Plan | None:
    """Return the Plan after `previous`, whose new members name no pod, or None if a pod of it has failed."""
    worker = previous.workers[0]
    new_worker = replace(worker, pod="", launcher_port=None)
    if previous.holder_index is None:
        holder = replace(new_worker, index=worker.index + 1)
        return replace(
            previous,
            workers=(worker, holder),
            holder_index=holder.index,
            departing_indexes=(worker.index,),
            is_provisional=True,
        )
    if in_place.get_preceding_failure(job.status):
        return None
    if worker.index in previous.departing_indexes:
        holder = previous.workers[1]
        return replace(previous, workers=(new_worker, holder), departing_indexes=(holder.index,))
    # Another scheduler may have bound the new worker to another node.
    return replace(previous.without_holder(), departing_indexes=(), is_provisional=job.is_delegated)
