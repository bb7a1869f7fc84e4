"""Injects each fault of the FAULTS variable once, and prints results for the tests.

A fault is [kind, point, step, rank]. The kinds are `kill-process`, `kill-pod`, `raise-error`, and `suspend`
or `scale-N`, which the test executes. At the point `restore`, `step` is the generation.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

from rackline.worker.runtime_directory import Event, RuntimeDirectory

TEST_DIRECTORY = Path(os.environ["TEST_DIRECTORY"])


def inject_faults(point, step):
    for index, (kind, *trigger) in enumerate(json.loads(os.environ["FAULTS"])):
        marker = TEST_DIRECTORY / f"fault-{index}"
        if trigger != [point, step, int(os.environ["RANK"])] or marker.exists():
            continue
        marker.touch()
        if kind == "raise-error":
            raise RuntimeError("injected error")
        if kind == "kill-pod":
            os.kill(os.getppid(), signal.SIGKILL)
        if kind.startswith("kill-"):
            os.kill(os.getpid(), signal.SIGKILL)
        sys.stdout.write(f"request {kind}\n")
        while not RuntimeDirectory.from_environment().has_event(Event.POD_STOPPING):
            time.sleep(0.01)


def print_value(name, value):
    sys.stdout.write(f"{name}={json.dumps(value)}\n")


def compute_digest(tensors):
    """Return a hash of every bit of `tensors`. All ranks must call it if one is a DTensor."""
    digest = hashlib.sha256()
    for tensor in tensors:
        full_tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        digest.update(full_tensor.detach().numpy().tobytes())
    return digest.hexdigest()
