"""Injects the runtime into a container whose image does not contain Rackline."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from rackline.worker.commands import is_python

RUNTIME_DIR = "/rackline/runtime"
"""An emptyDir. The launcher creates its RuntimeDirectory there too, so it must be writable."""
PLAN_DIR = "/rackline/plan"
PLAN_KEY = "plan.json.gz"
INSTALL_COMMAND = ["python", "-c", "from rackline.worker.injection import copy_runtime; copy_runtime()"]

PACKAGE_DIR = Path(__file__).resolve().parent.parent
INJECTED_PACKAGES = ("import_hooks", "plan", "codecs", "sync", "adapters", "worker", "loops")

_BOOT_DIR = f"{RUNTIME_DIR}/rackline/worker/boot"
_LAUNCHER_OPTIONS = ["--plan", f"{PLAN_DIR}/{PLAN_KEY}", "--scratch", RUNTIME_DIR]


def build_launcher_command(command: Sequence[str]) -> list[str]:
    """Return the command that runs the launcher on `command`'s Python. Only other programs need a shell."""
    program = command[0] if command else "python"
    if command and is_python(program):
        return [program, f"{_BOOT_DIR}/launch.py", *_LAUNCHER_OPTIONS]
    return ["/bin/sh", f"{_BOOT_DIR}/find-python.sh", program, f"{_BOOT_DIR}/launch.py", *_LAUNCHER_OPTIONS]


def wrap_command(command: Sequence[str]) -> list[str]:
    """Return the command that runs `command` under the launcher. The container's `args` follow it."""
    return [*build_launcher_command(command), "--", *command]


def copy_runtime(target: Path = Path(RUNTIME_DIR)) -> None:
    """Copy the injected packages to `target`. The init container runs this."""
    for package in INJECTED_PACKAGES:
        shutil.copytree(PACKAGE_DIR / package, target / "rackline" / package, dirs_exist_ok=True)
