"""Snapshots for Lightning's Trainer, through its own `dump_checkpoint` and its own resume."""

import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rackline.worker.context import ProcessContext
from rackline.worker.state.automatic import (
    convert_errors,
    create_checkpointer,
    delete_checkpoints,
    report_unsupported,
)
from rackline.worker.state.checkpointer import Checkpointer
from rackline.worker.state.generators import get_generator_states, set_generator_states
from rackline.worker.state.group import has_process_group
from rackline.worker.state.restore import GENERATORS_KEY

_SUPPORTED_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")
_TUNER_CALLBACKS = ("LearningRateFinder", "BatchSizeFinder")
_EPOCH_GENERATORS_KEY = "_epoch_generators"


def attach_snapshots(context: ProcessContext, connector: Any, has_own_checkpoint: bool) -> None:
    """Give the Trainer of `connector` the last snapshot to resume from, and take snapshots while it fits."""
    trainer = connector.trainer
    if has_process_group() and trainer.world_size != dist.get_world_size():
        return  # An auxiliary trainer on some of the ranks cannot run collectives on the whole world.
    module = trainer.lightning_module
    identity = [
        type(module).__name__,
        trainer.max_epochs,
        trainer.max_steps,
        _get_plain_hyperparameters(module),
    ]
    reason = _get_unsupported_reason(trainer, has_own_checkpoint)
    if checkpointer := create_checkpointer(context, identity, trainer.default_root_dir, reason):
        _FitSnapshots(connector, checkpointer)


def _get_plain_hyperparameters(module: Any) -> list[str]:
    return sorted(
        f"{name}={value}" for name, value in module.hparams.items() if isinstance(value, int | float | str)
    )


def _get_unsupported_reason(trainer: Any, has_own_checkpoint: bool) -> str:
    if has_own_checkpoint:
        return "the script resumes from a checkpoint of its own"
    if (strategy := type(trainer.strategy).__name__) not in _SUPPORTED_STRATEGIES:
        return f"the Trainer uses {strategy}"
    class_names = {base.__name__ for callback in trainer.callbacks for base in type(callback).__mro__}
    if not class_names.isdisjoint(_TUNER_CALLBACKS):
        return "the Trainer searches for a learning rate or a batch size"
    return ""


class _FitSnapshots:
    """Wraps the loops of one call of `fit`, and commits between two batches, after any validation."""

    def __init__(self, connector: Any, checkpointer: Checkpointer) -> None:
        self._connector, self._checkpointer, self._trainer = connector, checkpointer, connector.trainer
        self._fit_loop = self._trainer.fit_loop
        self._epoch_loop = self._fit_loop.epoch_loop
        self._epoch_generator_states: dict[str, Any] = {}
        self._step_generator_states: dict[str, Any] = {}
        self._committed_batch_count: int | None = None
        if state := checkpointer.restore_state(dict):
            self._epoch_generator_states = state.pop(_EPOCH_GENERATORS_KEY)
            self._step_generator_states = state.pop(GENERATORS_KEY)
            for owner in self._list_hyperparameter_owners():
                state[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(owner.hparams)
            if checkpointer.saved_world_size != self._trainer.world_size:
                self._rescale_batch_progress(state["loops"]["fit_loop"]["epoch_loop.batch_progress"])
            connector._loaded_checkpoint = state
            # `_resume_epoch` restores the position in the data, so this warning does not apply.
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
        self._has_sigterm_handler = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        self._original_run_fit: Callable[[], None] = self._fit_loop.run
        self._original_run_epoch: Callable[[Any], None] = self._epoch_loop.run
        self._original_advance: Callable[[Any], None] = self._epoch_loop.advance
        self._fit_loop.run = self._run_fit

    def _rescale_batch_progress(self, progress: dict[str, Any]) -> None:
        """Keep the position in the epoch, whose batches are now divided among another number of ranks."""
        trainer = self._trainer
        batch_count = (
            progress["current"]["completed"] * self._checkpointer.saved_world_size // trainer.world_size
        )
        batch_count -= batch_count % trainer.accumulate_grad_batches
        progress["current"] = dict.fromkeys(progress["current"], batch_count)

    def _run_fit(self) -> None:
        del self._fit_loop.run
        # ZeroRedundancyOptimizer consolidates its state on rank 0 only.
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in self._trainer.optimizers):
            report_unsupported("the Trainer uses ZeroRedundancyOptimizer")
        else:
            self._epoch_loop.run, self._epoch_loop.advance = self._run_epoch, self._advance_batch
            # Lightning's own handler starts a collective, which other ranks would match with a gradient's.
            self._checkpointer.sigterm.install(should_replace=not self._has_sigterm_handler)
        try:
            self._original_run_fit()
        finally:
            for name in ("run", "advance"):
                vars(self._epoch_loop).pop(name, None)
            self._checkpointer.close()
        delete_checkpoints(self._checkpointer)

    def _run_epoch(self, data_fetcher: Any) -> None:
        if not self._step_generator_states:
            self._epoch_generator_states = get_generator_states()
        self._original_run_epoch(data_fetcher)

    def _advance_batch(self, data_fetcher: Any) -> None:
        if self._step_generator_states:
            self._resume_epoch(data_fetcher)
        progress = self._epoch_loop.batch_progress
        has_stepped = self._committed_batch_count not in (None, progress.total.completed)
        # A checkpoint has no gradients, so none is taken while they accumulate.
        if progress.current.completed % self._trainer.accumulate_grad_batches == 0:
            self._committed_batch_count = progress.total.completed
            if has_stepped and self._checkpointer.commit_step(self._get_state):
                package = type(self._fit_loop).__module__
                raise sys.modules[package].SIGTERMException
        self._original_advance(data_fetcher)

    def _resume_epoch(self, data_fetcher: Any) -> None:
        """Continue with the next batch. Lightning would otherwise restart the epoch's data iterator."""
        # The snapshot is from between two batches, so there is no pending validation or scheduler step.
        self._fit_loop._restarting = self._epoch_loop.restarting = False
        batch_count = self._epoch_loop.batch_progress.current.completed
        if not all(hasattr(loader, "load_state_dict") for loader in data_fetcher.combined_loader.flattened):
            set_generator_states(self._epoch_generator_states)
            if self._trainer.current_epoch:
                iter(data_fetcher)
            else:
                data_fetcher.fetched -= batch_count
            for _ in range(batch_count):
                next(data_fetcher)
        set_generator_states(self._step_generator_states)
        self._step_generator_states = {}

    def _list_hyperparameter_owners(self) -> list[Any]:
        owners = (self._trainer.lightning_module, self._trainer.datamodule)
        return [owner for owner in owners if owner is not None and owner.hparams]

    def _get_state(self) -> dict[str, Any]:
        with convert_errors():
            state: dict[str, Any] = self._connector.dump_checkpoint(weights_only=False)
        # These may be any objects, and the restarted script has built them again.
        for owner in self._list_hyperparameter_owners():
            state.pop(owner.CHECKPOINT_HYPER_PARAMS_KEY, None)
            state.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)
        return state | {_EPOCH_GENERATORS_KEY: self._epoch_generator_states}
