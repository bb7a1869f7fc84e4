"""The interface through which a script keeps its state across failures."""

import os
import weakref
from pathlib import Path
from typing import Any, Protocol

import torch

from rackline.worker.context import ProcessContext
from rackline.worker.runtime_directory import RuntimeDirectory
from rackline.worker.state.checkpointer import Checkpointer
from rackline.worker.state.generators import set_generator_states
from rackline.worker.state.group import has_process_group
from rackline.worker.state.restore import GENERATORS_KEY
from rackline.worker.state.termination import terminate_process


class Stateful(Protocol):
    """A model, an optimizer, a scheduler, or any other object with these two methods."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class TrainingState:
    """Restores `objects` and the random number generators from the job's last commit, if there is one.

    Create it on every rank, just before the training loop. With a `directory` that all pods share, the state
    is also written there, every `persist_seconds` and on a graceful stop. Outside a job it keeps nothing.

    Raises TypeError if an object is not Stateful, and RuntimeError before `init_process_group`.
    """

    def __init__(
        self,
        *,
        directory: str | os.PathLike[str] | None = None,
        persist_seconds: float = 300,
        **objects: Stateful,
    ) -> None:
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(
                    f"{name} must have state_dict and load_state_dict; {type(value).__name__} does not"
                )
        if not persist_seconds >= 0:
            raise ValueError(f"persist_seconds must be at least 0, not {persist_seconds}")
        self._objects, self._step = objects, 0
        self._checkpointer: Checkpointer | None = None
        if runtime_directory := RuntimeDirectory.from_environment():
            self._restore_state(
                ProcessContext(runtime_directory), Path(directory) if directory else None, persist_seconds
            )

    @property
    def step(self) -> int:
        """The number of committed steps."""
        return self._step

    def commit(self) -> None:
        """Advance `step`, and keep the state as it is now. Every rank must call it after every step.

        If the job is being stopped, it saves and ends the process, unless the script handles SIGTERM.
        """
        self._step += 1
        checkpointer = self._checkpointer
        if checkpointer and checkpointer.commit_step(self._get_state) and checkpointer.sigterm.is_installed:
            terminate_process()

    def _restore_state(self, context: ProcessContext, directory: Path | None, persist_seconds: float) -> None:
        if context.plan.world_size > 1 and not (context.plan.independent_workers or has_process_group()):
            raise RuntimeError(
                f"the job has {context.plan.world_size} ranks, so call "
                "torch.distributed.init_process_group() before TrainingState()"
            )
        identity = [sorted(self._objects), directory]
        checkpointer = self._checkpointer = Checkpointer(context, identity, directory, persist_seconds)
        weakref.finalize(self, checkpointer.close)
        module_names = [name for name, value in self._objects.items() if isinstance(value, torch.nn.Module)]
        if state := checkpointer.restore_state(self._get_state, module_names):
            if missing_names := sorted(self._objects.keys() - state.keys()):
                raise ValueError(f"the state in {checkpointer.directory} has no {', '.join(missing_names)}")
            for name, value in self._objects.items():
                value.load_state_dict(state.pop(name))
            set_generator_states(state[GENERATORS_KEY])
        self._step = checkpointer.step
        checkpointer.sigterm.install()

    def _get_state(self) -> dict[str, Any]:
        return {name: value.state_dict() for name, value in self._objects.items()}
