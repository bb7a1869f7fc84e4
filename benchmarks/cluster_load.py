"""Helpers that load and watch a real control plane, for the operator's benchmarks."""

import asyncio
import os
import re
from contextlib import asynccontextmanager
from pathlib import Path

from rackline.kube.reflector import Reflector, get_object_key


async def run_concurrently(function, items, concurrency=16):
    """Await `function(item)` for each of `items`, at most `concurrency` at a time."""
    remaining_items = iter(items)

    async def run_worker():
        for item in remaining_items:
            await function(item)

    await asyncio.gather(*(run_worker() for _ in range(concurrency)))


def build_node(index, rack_size, resources):
    """Return a Ready node in rack `index // rack_size`, with the extra `resources`."""
    name, capacity = f"node-{index}", {"cpu": "96", "memory": "768Gi", "pods": "110", **resources}
    labels = {
        "kubernetes.io/hostname": name,
        "rackline.dev/rack": f"rack-{index // rack_size}",
        "rackline.dev/nic-bandwidth": "25G",
        "rackline.dev/uplink-bandwidth": "40G",
    }
    conditions = [{"type": "Ready", "status": "True"}]
    status = {"capacity": capacity, "allocatable": capacity, "conditions": conditions}
    return {"metadata": {"name": name, "labels": labels}, "status": status}


class ObjectStore:
    """The objects of a watched collection, so that waiting does not poll the API server."""

    def __init__(self):
        self.objects, self._has_changed = {}, asyncio.Event()

    def set_object(self, body):
        self.objects[get_object_key(body)] = body
        self._has_changed.set()

    def remove_object(self, key):
        del self.objects[key]
        self._has_changed.set()

    async def wait_until(self, predicate):
        """Return once `predicate(objects)` is true."""
        async with asyncio.timeout(600):
            while not predicate(self.objects.values()):
                self._has_changed.clear()
                await self._has_changed.wait()


@asynccontextmanager
async def watch_collection(kube, path, params=None):
    """Yield a synced `ObjectStore` of the collection at `path`."""
    store = ObjectStore()
    reflector = Reflector(kube, path, store.set_object, store.remove_object, params)
    task = asyncio.create_task(reflector.run())
    try:
        await reflector.has_synced.wait()
        yield store
    finally:
        task.cancel()


def get_peak_mebibytes(daemon):
    """Return the peak resident set size of the daemon's process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]) / 1024


def get_cpu_seconds(daemon):
    """Return the user and system CPU time of the daemon's process."""
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
