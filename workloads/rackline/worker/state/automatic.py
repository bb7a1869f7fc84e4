"""Shared helpers for the trainers that resume without any code in the script."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rackline.worker.context import ProcessContext
from rackline.worker.recorder import get_recorder
from rackline.worker.state.checkpointer import Checkpointer
from rackline.worker.state.group import has_process_group
from rackline.worker.state.records import StateError

AUTO_RESUME_VARIABLE = "RACKLINE_AUTO_RESUME"
STATE_DIRECTORY_NAME = "_rackline_state"
"""In the trainer's output directory. The Hugging Face Hub's upload skips names with an underscore."""


def create_checkpointer(
    context: ProcessContext, identity: object, output_directory: str, unsupported_reason: str
) -> Checkpointer | None:
    """Return the Checkpointer of a trainer, or None if it is disabled or there is an `unsupported_reason`."""
    if os.environ.get(AUTO_RESUME_VARIABLE, "").lower() in ("false", "0"):
        return None
    # An auxiliary trainer may run on one rank only.
    if context.plan.world_size > 1 and not (context.plan.independent_workers or has_process_group()):
        return None
    if unsupported_reason:
        report_unsupported(unsupported_reason)
        return None
    directory = None
    if "://" not in output_directory:
        # Another job with the same output directory must start from its beginning.
        job_uid = context.plan.token.partition("/")[0]
        digest = hashlib.sha256(
            json.dumps([job_uid, sys.argv[0], identity], default=str).encode()
        ).hexdigest()
        directory = Path(output_directory, STATE_DIRECTORY_NAME, digest[:16])
    try:
        checkpointer = Checkpointer(context, [identity, output_directory], directory)
    except (RuntimeError, OSError) as error:
        report_unsupported(f"its initialization failed ({error!r:.200})")
        return None
    if not checkpointer.is_first_run:
        # A restarted script may skip finished runs, so a later run could load another run's snapshot.
        checkpointer.close()
        report_unsupported("an earlier trainer of the script had the same settings and output directory")
        return None
    return checkpointer


def report_unsupported(reason: str) -> None:
    """Show in the job's status that the state is not kept, because of `reason`."""
    get_recorder().record_state_message(f"The training state is not kept: {reason}.")


def delete_checkpoints(checkpointer: Checkpointer) -> None:
    """Delete the snapshots and checkpoints of `checkpointer`. Call it when the training has finished."""
    checkpointer.prune_snapshots(None)
    if directory := checkpointer.directory:
        shutil.rmtree(directory, ignore_errors=True)
        with suppress(OSError):
            directory.parent.rmdir()
            directory.parent.parent.rmdir()


@contextmanager
def convert_errors() -> Iterator[None]:
    """Convert any exception to StateError, so that an automatic snapshot cannot fail the script."""
    try:
        yield
    except Exception as error:
        raise StateError(f"the trainer cannot save it ({error!r:.200})") from error
