"""A job's loss and step time over all its attempts, in a ConfigMap of bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rackline.lifecycle import children, names
from rackline.plan import DocumentError, Sample
from rackline.plan.document import Document
from rackline.spec import labels
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
from rackline.spec.recovery import Recovery

HISTORY_KEY = "history.json"
MAX_SAMPLES = 512
MAX_RECOVERIES = 128


@dataclass(frozen=True)
class RecoveryMark(Document):
    """A restart or resize, with the fields of `status.recovery.last`."""

    time: float
    """Seconds since the epoch."""
    cause: str = ""
    step: int = 0
    lost_steps: int = 0
    seconds: float = 0.0
    workers: int = 0
    previous_workers: int = 0


@dataclass(frozen=True)
class History(Document):
    """Loss and step time samples across all attempts."""

    version: Literal[1] = 1
    samples: tuple[Sample, ...] = ()
    """The samples in chronological order. Step numbers decrease after a restart from a checkpoint."""
    recoveries: tuple[RecoveryMark, ...] = ()
    """The last MAX_RECOVERIES recoveries, in chronological order."""

    def merge_samples(self, newer: Sequence[Sample]) -> History:
        """Return a History in which `newer` replaces all samples from its first timestamp on."""
        if not newer:
            return self
        older = [sample for sample in self.samples if sample.time < newer[0].time]
        newer = newer[-MAX_SAMPLES // 2 :]
        while len(older) + len(newer) > MAX_SAMPLES:
            older = older[::2]
        return replace(self, samples=(*older, *newer))

    def merge_recovery(self, recovery: Recovery | None) -> History:
        """Return a History that includes the last record of a job's `recovery` status."""
        if not (recovery and recovery.last):
            return self
        mark = RecoveryMark.from_dict(recovery.last.to_object() | {"time": recovery.last.time.timestamp()})
        if mark in self.recoveries:
            return self
        return replace(self, recoveries=(*self.recoveries, mark)[-MAX_RECOVERIES:])


def build_history_config_map(job: TrainingJob, history: History) -> Object:
    """Return the ConfigMap that stores `history`."""
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": children.build_metadata(
            job, names.get_history_config_map_name(job), {labels.CONTENT: "history"}
        ),
        "data": {HISTORY_KEY: history.to_json()},
    }


def read_history(config_map: Object) -> History:
    """Return the History in `config_map`, or an empty one if it is corrupt."""
    try:
        return History.from_json(config_map.get("data", {}).get(HISTORY_KEY, ""))
    except DocumentError:
        return History()
