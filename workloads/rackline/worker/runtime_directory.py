"""The directory through which a launcher and the processes that it starts communicate."""

import contextlib
import enum
import json
import os
import shlex
import shutil
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rackline.plan import Plan
from rackline.worker.injection import PACKAGE_DIR

RUNTIME_DIRECTORY_VARIABLE = "RACKLINE_RUNTIME_DIRECTORY"
_SHIMMED_PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed", "tune")


class Event(enum.Enum):
    """An event in the current run of the command. Each is stored as a file."""

    TORCH_IMPORTED = "torch-imported"
    """A process that is not a known launcher has started to import torch."""
    POD_CLAIMED = "pod-claimed"
    """The copy of the command with local rank 0 runs a launcher, which starts all of the pod's ranks."""
    DUPLICATE_LAUNCHER = "duplicate-launcher"
    """Another copy has reached the launcher and is blocked. Recorded for each local rank."""
    RELAUNCH_REQUESTED = "relaunch-requested"
    """The command was started once for each rank and must run once in the pod, or the reverse."""
    RELAUNCH_DISABLED = "relaunch-disabled"
    WORLD_FORMED = "world-formed"
    WORLD_ERROR = "world-error"
    """The file holds `Progress.world_error`."""
    POD_STOPPING = "pod-stopping"
    """The processes are being stopped gracefully. A rank records it if it follows a stop in another pod."""
    STATE_KEPT = "state-kept"
    """The training state is kept outside the processes, so after a failure they need no grace period."""
    SCRIPT_ENDED = "script-ended"
    """A copy of the command has only its interpreter's teardown left. Recorded for each local rank."""
    PRELOADABLE = "preloadable"
    """The file lists the modules that a fork server may import for the command."""


def _get_event_name(event: Event, local_rank: int | None) -> str:
    suffix = "" if local_rank is None else f"-{local_rank}"
    return f"event-{event.value}{suffix}"


@dataclass(frozen=True)
class RuntimeDirectory:
    """Holds the import path of the runtime, the Plan, the events and each rank's heartbeat."""

    root: Path

    @classmethod
    def from_environment(cls) -> "RuntimeDirectory | None":
        """Return the directory of this process's launcher, or None outside a job."""
        root = os.environ.get(RUNTIME_DIRECTORY_VARIABLE)
        return cls(Path(root)) if root else None

    def install_runtime(self, plan: Plan, env: Mapping[str, str]) -> dict[str, str]:
        """Link the runtime, write `plan`, and return `env` with the variables that make Python load both."""
        library = self.root / "lib"
        library.mkdir()
        (library / "rackline").symlink_to(PACKAGE_DIR)
        (library / "sitecustomize.py").symlink_to(PACKAGE_DIR / "worker" / "boot" / "startup.py")
        self.reset_generation(plan)
        python_path = os.pathsep.join(filter(None, [str(library), env.get("PYTHONPATH")]))
        return {**env, "PYTHONPATH": python_path, RUNTIME_DIRECTORY_VARIABLE: str(self.root)}

    def install_shims(self, search_path: str) -> str:
        """Return a PATH, based on `search_path`, on which `PYTHONPATH=. python` still loads the runtime."""
        shim_directory, library = self.root / "bin", shlex.quote(str(self.root / "lib"))
        shim_directory.mkdir()
        for name in _SHIMMED_PROGRAMS:
            if program := shutil.which(name, path=search_path):
                (shim_directory / name).write_text(
                    "#!/bin/sh\n"
                    f'case ":$PYTHONPATH" in :{library}*) ;;\n'
                    f"*) PYTHONPATH={library}${{PYTHONPATH:+:$PYTHONPATH}};; esac\n"
                    f'export PYTHONPATH; exec {shlex.quote(program)} "$@"\n'
                )
                (shim_directory / name).chmod(0o755)
        return f"{shim_directory}{os.pathsep}{search_path}"

    def reset_generation(self, plan: Plan) -> None:
        """Delete the events and heartbeats, and write `plan`. Call it after all processes have exited."""
        self.clear_events()
        for path in self.root.glob("rank-*.json"):
            path.unlink()
        self._write_atomically(self.root / "plan.json", plan.to_json())

    def read_plan(self) -> Plan:
        """Return the Plan of the current generation."""
        return Plan.from_json((self.root / "plan.json").read_bytes())

    def write_heartbeat(self, rank: int, heartbeat: dict[str, Any]) -> None:
        """Replace the heartbeat of `rank` atomically."""
        self._write_atomically(self.root / f"rank-{rank}.json", json.dumps(heartbeat))

    def read_heartbeats(self) -> list[dict[str, Any]]:
        """Return the latest heartbeat of each process, in rank order."""
        heartbeats = []
        for path in self.root.glob("rank-*.json"):
            with contextlib.suppress(FileNotFoundError):  # Deleted by `reset_generation`.
                heartbeats.append(json.loads(path.read_bytes()))
        return sorted(heartbeats, key=lambda heartbeat: heartbeat["rank"])

    def record_event(self, event: Event, message: str = "", *, local_rank: int | None = None) -> None:
        """Record `event` for the pod, or for the copy of the command with `local_rank`."""
        self._write_atomically(self._get_event_path(event, local_rank), message)

    def has_event(self, event: Event, *, local_rank: int | None = None) -> bool:
        """Return whether `event` has been recorded."""
        # The launcher polls several events ten times a second, and pathlib is slower.
        return os.access(f"{self.root}/{_get_event_name(event, local_rank)}", os.F_OK)

    def read_event_message(self, event: Event) -> str:
        """Return the message recorded with `event`, or an empty string if it has not occurred."""
        return self._get_event_path(event, None).read_text(encoding="utf-8") if self.has_event(event) else ""

    def clear_events(self) -> None:
        """Delete all events. Call it between two runs of the command, after all processes have exited."""
        for path in self.root.glob("event-*"):
            path.unlink()

    def _get_event_path(self, event: Event, local_rank: int | None) -> Path:
        return self.root / _get_event_name(event, local_rank)

    def _write_atomically(self, path: Path, text: str) -> None:
        temporary_path = self.root / f"temporary-{os.getpid()}-{threading.get_ident()}"
        temporary_path.write_text(text, encoding="utf-8")
        temporary_path.replace(path)
