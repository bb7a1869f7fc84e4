"""The mutable store from which `ClusterObjects` views are created."""

from typing import Any

from rackline.planner.devices import DeviceSet, ResourceSlice
from rackline.planner.objects import OBJECT_KINDS, RESOURCE_SLICE_KIND, ClusterObjects, ObjectKind


class ObjectStore:
    def __init__(self) -> None:
        self.objects: dict[ObjectKind, dict[str, Any]] = {kind: {} for kind in OBJECT_KINDS}
        self.synced_kinds: set[ObjectKind] = set()
        self._slices_by_node: dict[str, dict[str, ResourceSlice]] = {}
        self._dirty_kinds: set[ObjectKind] = set()
        self._dirty_nodes: set[str] = set()
        self._view = ClusterObjects()

    def mark_synced(self, kind: ObjectKind) -> bool:
        """Record that `kind` can be listed, and return whether it was unsynced before."""
        if kind in self.synced_kinds:
            return False
        self.synced_kinds.add(kind)
        self._dirty_kinds.add(kind)
        return True

    def replace(self, kind: ObjectKind, key: str, value: Any) -> Any:
        """Store the parsed object `value`, or remove it if None. Return the previous one, or None."""
        previous = self.objects[kind].pop(key, None)
        if value is not None:
            self.objects[kind][key] = value
        if previous == value:
            return previous
        self._dirty_kinds.add(kind)
        if kind is RESOURCE_SLICE_KIND:
            if previous:
                del self._slices_by_node[previous.node][key]
                self._dirty_nodes.add(previous.node)
            if value:
                self._slices_by_node.setdefault(value.node, {})[key] = value
                self._dirty_nodes.add(value.node)
        return previous

    def get_view(self) -> ClusterObjects:
        """Return an immutable view. Only the kinds that changed since the last call are copied."""
        if not self._dirty_kinds:
            return self._view
        changed = {kind: frozendict(self.objects[kind]) for kind in self._dirty_kinds & self.synced_kinds}
        self._view = self._view.with_changes(changed, self._build_devices() if self._dirty_nodes else None)
        self._dirty_kinds.clear()
        return self._view

    def _build_devices(self) -> frozendict[str, DeviceSet]:
        devices = dict(self._view.devices)
        for node in self._dirty_nodes:
            if slices := self._slices_by_node[node]:
                devices[node] = DeviceSet.from_slices([slices[name] for name in sorted(slices)])
            else:
                del self._slices_by_node[node]
                devices.pop(node, None)
        self._dirty_nodes.clear()
        return frozendict(devices)
