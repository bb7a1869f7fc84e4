"""Identifies a training run across restarts, and finds the snapshot from which it resumes."""

import hashlib
import itertools
import json
import os
import secrets
import sys
from pathlib import Path
from typing import NamedTuple

from rackline.worker.context import ProcessContext
from rackline.worker.log import log_message
from rackline.worker.state.connection import RecordLocation, StateClient
from rackline.worker.state.group import RankGroup
from rackline.worker.state.reader import MemoryReader, find_snapshot_records
from rackline.worker.state.records import RecordHeader
from rackline.worker.state.restore import SnapshotReader


class Discovery(NamedTuple):
    """The run identity and the snapshot source that rank 0 has discovered."""

    run: str
    directory: Path | None
    """The run's own subdirectory."""
    suffix: str
    """A random suffix for checkpoint names, unique to these processes."""
    has_checkpoint: bool
    reader: SnapshotReader | None
    snapshot_id: list[int] | None
    """The generation and step of the snapshot, if `reader` reads from memory."""


def discover_run(
    context: ProcessContext,
    group: RankGroup,
    client: StateClient | None,
    identity: object,
    directory: Path | None,
) -> Discovery:
    """Find the latest snapshot in memory or in `directory`. All ranks must call it, and get rank 0's result.

    A run is the n-th in its generation with this script and `identity`, so that one of a sweep or of several
    phases never resumes from another's state.
    """
    search_result = _search_for_run(context, client, identity, directory) if group.rank == 0 else None
    run, directory_name, suffix, records, checkpoint = group.broadcast_json(search_result, 0)
    locations = [
        RecordLocation(node_rank, buffer_id, RecordHeader(*fields))
        for node_rank, buffer_id, fields in records
    ]
    reader: SnapshotReader | None = None
    snapshot_id = None
    if checkpoint and (not locations or checkpoint[0] > locations[0].header.step):
        from rackline.worker.state.persistence import CheckpointReader

        reader = CheckpointReader(checkpoint[0], Path(checkpoint[1]))
    elif client and locations:
        reader, snapshot_id = MemoryReader(client, locations), list(locations[0].header.snapshot_id)
    run_directory = Path(directory_name) if directory_name else None
    return Discovery(run, run_directory, suffix, bool(checkpoint), reader, snapshot_id)


def _search_for_run(
    context: ProcessContext, client: StateClient | None, identity: object, directory: Path | None
) -> list[object]:
    # Outside the planned world, each process or pod trains a model of its own.
    scope = ""
    if not context.is_in_world and context.plan.world_size > 1:
        index = context.plan.workers[context.node_rank].index if context.is_in_pod else os.environ.get("RANK")
        scope = f"-{index}-{os.environ.get('LOCAL_RANK', 0)}"
    digest = hashlib.sha256(json.dumps([sys.argv[0], identity], default=str).encode()).hexdigest()[:16]
    run = f"{digest}{scope}-{_claim_ordinal(context, digest + scope)}"
    locations, latest_step = find_snapshot_records(client, run) if client else ([], None)
    if latest_step is not None and not locations:
        log_message(f"the snapshot of step {latest_step} is incomplete, so it cannot be restored")
    checkpoint = None
    if directory:
        from rackline.worker.state.persistence import find_checkpoint

        # The script's name is left out, so that a job with a renamed script resumes from the directory.
        directory_digest = hashlib.sha256(bytes(directory.absolute())).hexdigest()[:16]
        ordinal = _claim_ordinal(context, directory_digest + scope)
        directory = directory.absolute() / f"training-state{scope}-{ordinal}"
        if found := find_checkpoint(directory):
            checkpoint = found[0], str(found[1])
    return [run, directory and str(directory), secrets.token_hex(4), locations, checkpoint]


def _claim_ordinal(context: ProcessContext, key: str) -> int:
    """Return how often this pod has claimed `key` since its command, or torchrun's ranks, last started."""
    start = f"{context.plan.generation}-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    paths = (context.directory.root / f"state-run-{start}-{key}-{ordinal}" for ordinal in itertools.count())
    ordinal, path = next((ordinal, path) for ordinal, path in enumerate(paths) if not path.exists())
    path.touch()
    return ordinal
