"""Naive, independently implemented placement algorithms, which are the planner's baseline in tests."""

from collections import Counter, defaultdict
from itertools import product

from rackline.plan import Level, Member, Plan, RouteRequest
from rackline.plan.routes import estimate_best_route_seconds
from rackline.spec.quantity import parse_quantity
from tests.unit.planner.clusters import GPU_RESOURCE, ZONE_LABEL

LABELS_BY_LEVEL = {
    "node": ("kubernetes.io/hostname", "rackline.dev/nic-bandwidth"),
    "rack": ("rackline.dev/rack", "rackline.dev/uplink-bandwidth"),
    "zone": (ZONE_LABEL, "rackline.dev/zone-bandwidth"),
}


class ReferencePlanner:
    """Places one job of one-GPU workers on fully labeled nodes. A placement is a list of node names."""

    def __init__(self, nodes, job):
        self.job = job
        self.labels = {node["metadata"]["name"]: node["metadata"]["labels"] for node in nodes}
        self.free_gpus = {
            node["metadata"]["name"]: int(node["status"]["allocatable"][GPU_RESOURCE]) for node in nodes
        }

    def get_path(self, name):
        return tuple(self.labels[name][key] for key, _ in LABELS_BY_LEVEL.values())

    def count_racks(self, placement):
        return len({self.get_path(name)[1] for name in placement})

    def build_plan(self, placement):
        depth = 3 if len({self.get_path(name)[2] for name in placement}) > 1 else 2
        levels = tuple(
            Level(
                level,
                bandwidths={
                    self.labels[name][key]: float(parse_quantity(self.labels[name][bandwidth_key]))
                    for name in placement
                },
            )
            for level, (key, bandwidth_key) in list(LABELS_BY_LEVEL.items())[:depth]
        )
        workers = tuple(Member(name, domains=self.get_path(name)[:depth]) for name in sorted(placement))
        gradient_bytes = self.job.spec.sync.gradient_bytes
        return Plan(workers=workers, levels=levels, accelerated=True, gradient_bytes=gradient_bytes)

    def predict_seconds(self, placement):
        sync = self.job.spec.sync
        return estimate_best_route_seconds(
            self.build_plan(placement), RouteRequest(sync.strategy, sync.fidelity)
        )

    def enumerate_placements(self):
        for counts in product(*(range(free + 1) for free in self.free_gpus.values())):
            if sum(counts) == self.job.spec.workers:
                yield list(Counter(dict(zip(self.free_gpus, counts, strict=True))).elements())

    def place_best_fit(self):
        """Return the placement by Kueue's best-fit rule.

        It selects the smallest domain of the narrowest level that fits the gang; then, level by level, the
        largest domains first and the smallest sufficient one last.
        """
        worker_count, capacity = self.job.spec.workers, defaultdict(int)
        for name, free in self.free_gpus.items():
            widest_first = self.get_path(name)[::-1]
            for length in range(len(LABELS_BY_LEVEL) + 1):
                capacity[widest_first[:length]] += free
        fitting = [path for path in capacity if capacity[path] >= worker_count]
        allocation = {min(fitting, key=lambda path: (-len(path), capacity[path], path)): worker_count}
        while len(next(iter(allocation))) < len(LABELS_BY_LEVEL):
            children = sorted(
                (path for path in capacity if path and path[:-1] in allocation),
                key=lambda path: (-capacity[path], path),
            )
            allocation, remainder = {}, worker_count
            while capacity[children[0]] < remainder:
                allocation[children[0]] = capacity[children[0]]
                remainder -= capacity[children.pop(0)]
            allocation[
                min(
                    (path for path in children if capacity[path] >= remainder),
                    key=lambda path: (capacity[path], path),
                )
            ] = remainder
        return [path[-1] for path, count in allocation.items() for _ in range(count)]
