"""Round-robin queuing, so that one namespace or job cannot starve the others."""

from collections import OrderedDict, deque


class FairQueue[T]:
    """Serves namespaces in round-robin order, then each namespace's jobs, then each job's items in order."""

    def __init__(self) -> None:
        self._namespaces: OrderedDict[str, OrderedDict[str, deque[T]]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._namespaces)

    def push(self, job_key: str, item: T) -> None:
        """Append `item` for the job whose key is `namespace/name`."""
        jobs = self._namespaces.setdefault(job_key.partition("/")[0], OrderedDict())
        jobs.setdefault(job_key, deque()).append(item)

    def pop(self) -> T:
        """Remove and return the next item. Raises `KeyError` if the queue is empty."""
        namespace, jobs = self._namespaces.popitem(last=False)
        job_key, items = jobs.popitem(last=False)
        item = items.popleft()
        if items:
            jobs[job_key] = items
        if jobs:
            self._namespaces[namespace] = jobs
        return item
