"""The job cache. Jobs are stored in page order and pre-serialized, so a page costs one join."""

import asyncio
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from operator import attrgetter

import orjson

from rackline.client.models import get_phase, remove_managed_fields, summarize_job
from rackline.kube.reflector import get_object_key
from rackline.server.selector import Requirement
from rackline.spec.base import Object

_get_sort_key = attrgetter("sort_key")


@dataclass(frozen=True, slots=True)
class _Entry:
    sort_key: str
    """Orders newest first, then by name. It is also the `continue` token that follows this job."""
    namespace: str
    name: str
    phase: str
    labels: dict[str, str]
    summary_json: bytes
    job_json: bytes


@dataclass(frozen=True)
class JobFilter:
    """The conditions of a list request. An empty field matches every job."""

    phases: Sequence[str] = ()
    search: str = ""
    labels: Sequence[Requirement] = ()


@dataclass
class _Scope:
    entries: list[_Entry] = field(default_factory=list)
    phase_counts: Counter[str] = field(default_factory=Counter)

    def select_matches(self, job_filter: JobFilter) -> _Scope:
        """Return the jobs that match the filter's search text and labels, in any phase."""
        entries = self.entries
        if search := job_filter.search.lower():
            entries = [entry for entry in entries if search in entry.name]
        for key, values, is_negated in job_filter.labels:
            entries = [entry for entry in entries if (entry.labels.get(key) in values) is not is_negated]
        if entries is self.entries:
            return self
        return _Scope(entries, Counter(entry.phase for entry in entries))


class Subscription:
    """Buffers only the latest unread change of each job, so a slow reader skips versions."""

    def __init__(self, namespace: str | None, name: str | None) -> None:
        self._namespace, self._name = namespace, name
        self._unread: dict[tuple[str, str], tuple[bytes, bytes]] = {}
        self._has_changes = asyncio.Event()

    def add_change(self, change_type: bytes, entry: _Entry) -> None:
        """Buffer the change if the job matches this subscription."""
        if self._namespace in (None, entry.namespace) and self._name in (None, entry.name):
            self._unread[entry.namespace, entry.name] = change_type, entry.summary_json
            self._has_changes.set()

    async def receive_changes(self) -> list[bytes]:
        """Wait for changes, and return each as a JSON `JobChange`."""
        await self._has_changes.wait()
        self._has_changes.clear()
        unread, self._unread = self._unread, {}
        return [b'{"type":"%b","job":%b}' % change for change in unread.values()]


class JobIndex:
    """Jobs by key, by namespace and in page order."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._scopes: defaultdict[str | None, _Scope] = defaultdict(_Scope)
        self._subscriptions: set[Subscription] = set()

    @property
    def has_subscribers(self) -> bool:
        return bool(self._subscriptions)

    def set_job(self, job: Object) -> None:
        """Add or replace a job, and notify subscribers."""
        metadata = job["metadata"]
        key, creation_time = get_object_key(job), datetime.fromisoformat(metadata["creationTimestamp"])
        entry = _Entry(
            sort_key=f"{10**10 - int(creation_time.timestamp()):010}/{key}",
            namespace=metadata["namespace"],
            name=metadata["name"],
            phase=get_phase(job),
            labels=metadata.get("labels", {}),
            summary_json=orjson.dumps(summarize_job(job)),
            job_json=orjson.dumps(remove_managed_fields(job)),
        )
        self._pop_entry(key)
        self._entries[key] = entry
        for scope in (self._scopes[None], self._scopes[entry.namespace]):
            insort(scope.entries, entry, key=_get_sort_key)
            scope.phase_counts[entry.phase] += 1
        self._notify_subscribers(b"CHANGED", entry)

    def remove_job(self, key: str) -> None:
        """Remove the job `namespace/name` if present, and notify subscribers."""
        if entry := self._pop_entry(key):
            self._notify_subscribers(b"DELETED", entry)

    def get_job(self, namespace: str, name: str) -> Object | None:
        entry = self._entries.get(f"{namespace}/{name}")
        return orjson.loads(entry.job_json) if entry else None

    def count_jobs_by_namespace(self) -> dict[str, int]:
        return {namespace: len(scope.entries) for namespace, scope in self._scopes.items() if namespace}

    def get_page(
        self, namespace: str | None, job_filter: JobFilter, limit: int, continue_token: str = ""
    ) -> bytes:
        """Return a JSON `JobList`. Jobs added or removed between pages do not shift the others."""
        scope = self._scopes.get(namespace) or _Scope()
        matches = scope.select_matches(job_filter)
        start = bisect_right(matches.entries, continue_token, key=_get_sort_key)
        remaining: Iterator[_Entry] = islice(matches.entries, start, None)
        if job_filter.phases:
            remaining = (entry for entry in remaining if entry.phase in job_filter.phases)
        page = list(islice(remaining, limit + 1))
        return b'{"items":[%b],"continue":%b,"counts":%b,"matchCounts":%b}' % (
            b",".join([entry.summary_json for entry in page[:limit]]),
            orjson.dumps(page[limit - 1].sort_key if len(page) > limit else None),
            orjson.dumps(dict(+scope.phase_counts)),
            orjson.dumps(dict(+matches.phase_counts)),
        )

    @contextmanager
    def subscribe(self, namespace: str | None, name: str | None) -> Iterator[Subscription]:
        """Yield a subscription to later changes. None matches any namespace or name."""
        subscription = Subscription(namespace, name)
        self._subscriptions.add(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions.remove(subscription)

    def _pop_entry(self, key: str) -> _Entry | None:
        if entry := self._entries.pop(key, None):
            for namespace in (None, entry.namespace):
                scope = self._scopes[namespace]
                del scope.entries[bisect_left(scope.entries, entry.sort_key, key=_get_sort_key)]
                scope.phase_counts[entry.phase] -= 1
                if not scope.entries:
                    del self._scopes[namespace]
        return entry

    def _notify_subscribers(self, change_type: bytes, entry: _Entry) -> None:
        for subscription in self._subscriptions:
            subscription.add_change(change_type, entry)
