"""The result of dry-running a job's pod. No watch reports changes to admission, so dry runs are repeated."""

import re
from dataclasses import dataclass

import orjson

from rackline.kube.backoff import ExponentialBackoff
from rackline.lifecycle.kueue_pod import has_admission_gate
from rackline.spec.base import Object

_RETRY_BACKOFF = ExponentialBackoff(initial_seconds=1, max_seconds=300, factor=4)
_TOKEN_VOLUME_NAME_PATTERN = re.compile(rb"kube-api-access-\w+")
"""Matches the service account token volume, whose name has a different random suffix in every pod."""


@dataclass(slots=True)
class DryRunResult:
    """The latest dry run of one job. The default value means that there has been none."""

    pod_spec: Object | None = None
    """The pod spec of the last successful dry run, with LimitRange defaults, overhead and tolerations."""
    rejection_message: str = ""
    run_count: int = 0
    expiry_time: float = 0.0

    @property
    def is_gated_by_kueue(self) -> bool:
        """Whether Kueue's webhook added its admission gate to the pod."""
        return has_admission_gate(self.pod_spec or {})

    def record_response(self, pod_spec: Object | None, rejection_message: str, now: float) -> bool:
        """Store the admitted `pod_spec` or the `rejection_message`, and return whether either changed."""
        has_changed = rejection_message != self.rejection_message
        if pod_spec and _serialize_spec(pod_spec) != _serialize_spec(self.pod_spec):
            self.pod_spec, has_changed = pod_spec, True
        self.rejection_message = rejection_message
        self.expiry_time = now + _RETRY_BACKOFF.get_delay(self.run_count)
        self.run_count += 1
        return has_changed


def _serialize_spec(pod_spec: Object | None) -> bytes:
    return _TOKEN_VOLUME_NAME_PATTERN.sub(b"", orjson.dumps(pod_spec))
