"""Continues a Hugging Face Trainer that counts epochs at another world size.

Trainer derives its position in the data from `global_step`, and an epoch has fewer steps with more ranks.
"""

import inspect
import math
import warnings
from collections.abc import Sized
from typing import Any, NamedTuple


class EpochSize(NamedTuple):
    """The number of optimizer steps in an epoch, at `world_size`."""

    step_count: int
    world_size: int


def get_epoch_size(arguments: Any, loader: object) -> EpochSize | None:
    """Return the size of an epoch of `loader`, or None if the TrainingArguments set `max_steps`."""
    if arguments.max_steps > 0 or not isinstance(loader, Sized):
        return None
    step_count = max(1, math.ceil(len(loader) / arguments.gradient_accumulation_steps))
    return EpochSize(step_count, arguments.world_size)


def rescale_trainer_state(fields: dict[str, Any], saved: EpochSize, current: EpochSize) -> dict[str, Any]:
    """Return the TrainerState's `fields` with the last `global_step` that skips no sample of the epoch."""
    epoch, saved_step = divmod(fields["global_step"], saved.step_count)
    global_step = epoch * current.step_count + saved_step * saved.world_size // current.world_size
    fields = fields | {"global_step": global_step}
    best_checkpoint_step = str(fields.get("best_model_checkpoint")).rpartition("-")[2]
    if best_checkpoint_step.isdecimal() and int(best_checkpoint_step) > global_step:
        # Trainer will reach that step again, and may save another model under the same name.
        best_names = fields.keys() & {"best_metric", "best_global_step", "best_model_checkpoint"}
        fields |= dict.fromkeys(best_names)
    return fields


def rescale_schedule(trainer: Any, state: dict[str, Any]) -> None:
    """Replace the learning rate schedule in the saved `state` by the Trainer's, at its `global_step`."""
    # Intervals that are given as a fraction of the training depend on the number of steps.
    if hasattr(trainer.state, "compute_steps"):
        trainer.state.compute_steps(trainer.args, trainer.state.max_steps)
    scheduler = trainer.lr_scheduler
    if "metrics" in inspect.signature(scheduler.step).parameters:
        return  # This schedule follows evaluations, not steps.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A scheduler warns if it steps before its optimizer.
        for _ in range(trainer.state.global_step):
            scheduler.step()
    state["scheduler"] = scheduler.state_dict()
    saved_groups = state["optimizer"]["param_groups"]
    for saved_group, group in zip(saved_groups, trainer.optimizer.param_groups, strict=True):
        saved_group["lr"] = group["lr"]
