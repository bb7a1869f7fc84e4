"""Snapshots for Hugging Face's Trainer.

It resumes through `resume_from_checkpoint`, from a temporary directory with only `trainer_state.json`, so it
skips the consumed batches. A callback then loads the tensors, once the model has been wrapped.
"""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

from rackline.worker.context import ProcessContext
from rackline.worker.state.automatic import (
    AUTO_RESUME_VARIABLE,
    convert_errors,
    create_checkpointer,
    delete_checkpoints,
)
from rackline.worker.state.checkpointer import Checkpointer
from rackline.worker.state.generators import set_generator_states
from rackline.worker.state.hf_resize import EpochSize, get_epoch_size, rescale_schedule, rescale_trainer_state
from rackline.worker.state.restore import GENERATORS_KEY
from rackline.worker.state.termination import terminate_process

_IDENTITY_ARGUMENTS = (
    *("learning_rate", "weight_decay", "optim", "lr_scheduler_type", "warmup_steps", "seed"),
    *("max_steps", "num_train_epochs", "per_device_train_batch_size"),
)


def train_with_snapshots(
    context: ProcessContext,
    trainer: Any,
    arguments: Mapping[str, Any],
    run_training: Callable[[str | None], Any],
) -> Any:
    """Return `run_training(checkpoint)`. `arguments` are those that the script passed to `train`."""
    dataset = trainer.train_dataset
    identity = [
        type(trainer.model).__name__,
        len(dataset) if isinstance(dataset, Sized) else None,
        *(getattr(trainer.args, name, None) for name in _IDENTITY_ARGUMENTS),
    ]
    reason = _get_unsupported_reason(trainer, arguments)
    if not (checkpointer := create_checkpointer(context, identity, str(trainer.args.output_dir), reason)):
        return run_training(None)
    callback = _SnapshotCallback(trainer, checkpointer)
    # First, so that a snapshot is taken before other callbacks begin the step, and restored before them.
    trainer.callback_handler.callbacks.insert(0, callback)
    try:
        if values := checkpointer.read_values():
            result = _resume_training(trainer, _build_trainer_state(trainer, values), run_training)
        else:
            result = run_training(None)
    finally:
        trainer.remove_callback(callback)
        checkpointer.close()
    delete_checkpoints(checkpointer)
    return result


def _get_unsupported_reason(trainer: Any, arguments: Mapping[str, Any]) -> str:
    if arguments.get("resume_from_checkpoint"):
        return "the script resumes from a checkpoint of its own"
    if arguments.get("trial") is not None or trainer.args.auto_find_batch_size:
        return "the Trainer searches for hyperparameters or a batch size"
    fsdp_plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_deepspeed_enabled or (fsdp_plugin and getattr(fsdp_plugin, "fsdp_version", 1) == 1):
        return "the Trainer uses DeepSpeed or FSDP1"
    return ""


def _get_epoch_size_before_resize(trainer: Any, state: dict[str, Any]) -> EpochSize | None:
    """Return the EpochSize in `state` if the Trainer counts epochs and its world size has changed."""
    saved = EpochSize(*state["epoch_size"]) if state["epoch_size"] else None
    return saved if saved and saved.world_size != trainer.args.world_size else None


def _build_trainer_state(trainer: Any, state: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = state["trainer_state"]
    saved = _get_epoch_size_before_resize(trainer, state)
    if saved and (current := get_epoch_size(trainer.args, trainer.get_train_dataloader())):
        return rescale_trainer_state(fields, saved, current)
    return fields


def _load_model_state(model: Any, state_dict: dict[str, Any]) -> None:
    # A quantized model's state_dict has further keys, such as `weight.absmax`, which it does not load.
    result = model.load_state_dict(state_dict, strict=False)
    if result and result.missing_keys:
        raise RuntimeError(
            f"the snapshot lacks the model's key {result.missing_keys[0]}; "
            f"set {AUTO_RESUME_VARIABLE}=false to train from the beginning"
        )


def _resume_training(trainer: Any, fields: dict[str, Any], run_training: Callable[[str], Any]) -> Any:
    with tempfile.TemporaryDirectory(prefix="rackline-") as checkpoint:
        type(trainer.state)(**fields).save_to_json(str(Path(checkpoint, "trainer_state.json")))
        # Trainer skips the other missing files, but not the weights.
        trainer._load_from_checkpoint = lambda *_, **__: None
        try:
            return run_training(checkpoint)
        finally:
            del trainer._load_from_checkpoint


class _SnapshotCallback:
    """A TrainerCallback. It commits when a step begins, after the last one's evaluation and saving."""

    def __init__(self, trainer: Any, checkpointer: Checkpointer) -> None:
        self._trainer, self._checkpointer = trainer, checkpointer
        self._generator_states: dict[str, Any] = {}
        self._committed_global_step = 0
        self._epoch_size: EpochSize | None = None

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None

    def on_train_begin(self, *_: object, **__: object) -> None:
        trainer = self._trainer
        self._committed_global_step = trainer.state.global_step
        self._epoch_size = get_epoch_size(trainer.args, trainer.callback_handler.train_dataloader)
        if state := self._checkpointer.restore_state(self._get_state, module_names=["model"]):
            if _get_epoch_size_before_resize(trainer, state):
                rescale_schedule(trainer, state)
            objects = self._get_objects()
            _load_model_state(objects.pop("model"), state.pop("model"))
            for name, value in objects.items():
                value.load_state_dict(state.pop(name))
            for callback, attributes in zip(self._list_stateful_callbacks(), state["callbacks"], strict=True):
                vars(callback).update(attributes)
            self._generator_states = state[GENERATORS_KEY]
        self._checkpointer.sigterm.install()

    def on_step_begin(self, *_: object, **__: object) -> None:
        checkpointer = self._checkpointer
        # Restored only now, because skipping the consumed batches draws random numbers.
        set_generator_states(self._generator_states)
        self._generator_states = {}
        has_stepped = self._trainer.state.global_step > self._committed_global_step
        self._committed_global_step = self._trainer.state.global_step
        if has_stepped and checkpointer.commit_step(self._get_state) and checkpointer.sigterm.is_installed:
            terminate_process()

    def _get_objects(self) -> dict[str, Any]:
        trainer = self._trainer
        objects = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        return {name: value for name, value in objects.items() if value is not None}

    def _list_stateful_callbacks(self) -> list[Any]:
        return [
            callback
            for callback in self._trainer.callback_handler.callbacks
            if hasattr(callback, "from_state")
        ]

    def _get_state(self) -> dict[str, Any]:
        trainer_state = self._trainer.state
        with convert_errors():
            return {name: value.state_dict() for name, value in self._get_objects().items()} | {
                "trainer_state": {
                    field.name: getattr(trainer_state, field.name)
                    for field in dataclasses.fields(trainer_state)
                },
                "epoch_size": self._epoch_size and tuple(self._epoch_size),
                "callbacks": [
                    callback.state().get("attributes", {}) for callback in self._list_stateful_callbacks()
                ],
            }
