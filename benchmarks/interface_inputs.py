"""The files and the cluster objects on which `benchmarks.interfaces` times each feature."""

import asyncio
import math
import random
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.cluster_load import build_node, run_concurrently
from rackline.kube.client import JOB_RESOURCE, NODE_RESOURCE, POD_RESOURCE, connect
from rackline.lifecycle import PodSlot, children
from rackline.lifecycle.containers import RuntimeImage
from rackline.lifecycle.diagnosis import diagnose_step
from rackline.lifecycle.history import History, build_history_config_map
from rackline.lifecycle.launch import assign_hostnames, list_pinned_slots
from rackline.lifecycle.pod_builder import build_pod
from rackline.plan import RankProgress, Sample
from rackline.plan.progress import StepTiming
from rackline.planner import Inventory, plan_job
from rackline.spec.job import TrainingJob
from rackline.spec.labels import PodRole
from tests.cluster import SimulatedNodes
from tests.integration.operator.harness import build_manifest

GPU_COUNT = 2
"""The GPUs of each node and of each worker."""
GPU_RESOURCES = {"nvidia.com/gpu": str(GPU_COUNT)}
RACK_SIZE = 20
NORMAL_TIMING, SLOW_TIMING = StepTiming(0.12, 0.07, 0.002), StepTiming(0.12, 0.01, 0.002)
KUBEFLOW_MANIFEST_PATH = Path(__file__).parents[1] / "tests/unit/kubeflow/manifests/master-and-workers.yaml"
IGNORE_PATTERNS = [
    *("*.py[cod]", "*.so", "build/", "dist/", "*.egg-info/", ".tox/", ".coverage", ".coverage.*", "*.log"),
    *(".ipynb_checkpoints", ".mypy_cache/", "/site", "wandb/", "runs/", "*.pt", "*.ckpt", "docs/_build/"),
]


@dataclass(frozen=True)
class InputSize:
    name: str
    """The size's name, which is also the name of its namespace and its directory."""
    node_count: int
    rank_count: int
    job_count: int
    file_count: int
    log_line_count: int
    sample_count: int
    kubeflow_job_count: int

    @property
    def worker_count(self):
        return self.rank_count // GPU_COUNT

    def describe(self):
        return (
            f"{self.node_count:,} nodes, a job of {self.rank_count:,} ranks in {self.worker_count} pods with "
            f"{self.sample_count} samples and {self.log_line_count:,} log lines, {self.job_count:,} other "
            f"jobs, {self.file_count:,} source files and {self.kubeflow_job_count} Kubeflow manifests"
        )


def build_job_manifest(size, name):
    resources = {"requests": {"cpu": "8"}, "limits": GPU_RESOURCES}
    return build_manifest(name, size.worker_count, container={"resources": resources})


def build_nodes(size):
    header = {"apiVersion": "v1", "kind": "Node"}
    # At least two racks, so that a small job spans racks too.
    rack_size = min(RACK_SIZE, size.node_count // 2)
    return [header | build_node(index, rack_size, GPU_RESOURCES) for index in range(size.node_count)]


def build_log_lines(size):
    """Return the lines of a training log. The last one is `finished`."""
    steps = range(size.log_line_count - 1)
    return [*(f"step {step} loss {4 / math.log(step + 3):.4f} lr 3.0e-04" for step in steps), "finished"]


def write_input_files(size, directory):
    """Write job.yaml, nodes.yaml, kubeflow.yaml, train.log and the source tree `code` to `directory`."""

    def write_yaml(file_name, *documents):
        (directory / file_name).write_text(yaml.dump_all(documents, Dumper=UnaliasedDumper))

    _write_source_tree(directory / "code", size.file_count)
    write_yaml("job.yaml", build_job_manifest(size, "draft"))
    write_yaml("nodes.yaml", {"apiVersion": "v1", "kind": "List", "items": build_nodes(size)})
    _, kubeflow_job = yaml.safe_load_all(KUBEFLOW_MANIFEST_PATH.read_text())
    names = (f"job-{index}" for index in range(size.kubeflow_job_count))
    write_yaml("kubeflow.yaml", *(kubeflow_job | {"metadata": {"name": name}} for name in names))
    (directory / "train.log").write_text("".join(f"{line}\n" for line in build_log_lines(size)))


class UnaliasedDumper(yaml.CSafeDumper):
    """Writes shared values in full, as kubectl does."""

    def ignore_aliases(self, data):
        return True


def _write_source_tree(root, file_count):
    """Write `file_count` files, 50 in each directory, with 600 characters of the standard library each."""
    source = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text()
    rng = random.Random(0)
    for index in range(file_count):
        path = root / f"package_{index // 1000}" / f"module_{index // 50}" / f"file_{index}.py"
        if index % 50 == 0:
            path.parent.mkdir(parents=True)
        offset = rng.randrange(len(source) - 600)
        path.write_text(source[offset : offset + 600])
    (root / ".gitignore").write_text("\n".join(IGNORE_PATTERNS))


class ClusterInputs:
    """Writes the objects that an operator would, so that no operator competes for the CPU."""

    def __init__(self, cluster, size):
        self._cluster, self._size, self._namespace = cluster, size, size.name
        self.first_node = None
        """The node of the first worker of the job `train`."""

    def create_objects(self, existing_node_count):
        """Create the missing nodes, the other jobs, and the running job `train`."""
        cluster, size, nodes = self._cluster, self._size, build_nodes(self._size)
        other_jobs = [build_manifest(f"sweep-{index}") for index in range(size.job_count)]
        self._create_all(NODE_RESOURCE.build_path(), nodes[existing_node_count:])
        self._create_all(JOB_RESOURCE.build_path(self._namespace), other_jobs)

        job = TrainingJob.from_object(cluster.create(build_job_manifest(size, "train"), self._namespace))
        plan = assign_hostnames(job, plan_job(job, Inventory.from_objects(nodes).take_snapshot()))
        self.first_node = plan.workers[0].node
        first_slot, *other_slots = list_pinned_slots(plan)
        self._start_pod(_build_bound_pod(job, first_slot, plan))
        pods = [_build_bound_pod(job, slot, plan) for slot in other_slots]
        self._create_all(POD_RESOURCE.build_path(self._namespace), pods)
        steps = range(1, size.sample_count + 1)
        samples = tuple(Sample(step, time.time(), 0.12, 4 / math.log(step + 3)) for step in steps)
        cluster.create(build_history_config_map(job, History(samples=samples)))
        cluster.create(children.build_plan_config_map(job, plan))
        self._set_status("train", self._build_status(plan))

    def finish_job(self, body):
        """Create the first pod of the submitted job `body`, and mark the job as succeeded."""
        job = TrainingJob.from_object(body)
        slot = PodSlot(PodRole.WORKER, 0, self.first_node)
        self._start_pod(_build_bound_pod(job, slot, None))
        self._set_status(job.name, {"phase": "Succeeded"})

    def _set_status(self, name, status):
        self._cluster.patch("TrainingJob", name, {"status": status}, self._namespace, "status")

    def _build_status(self, plan):
        ranks = [
            (
                RankProgress(rank, timing=SLOW_TIMING if rank == 1 else NORMAL_TIMING),
                plan.get_worker(rank).node,
            )
            for rank in range(plan.world_size)
        ]
        progress = {"step": self._size.sample_count, "diagnosis": diagnose_step(ranks, {}).to_object()}
        return {"phase": "Running", "message": "All workers are running.", "progress": progress}

    def _start_pod(self, pod):
        SimulatedNodes(self._cluster).start_pod(self._cluster.create(pod))

    def _create_all(self, path, manifests):
        async def create_manifests():
            async with connect(str(self._cluster.kubeconfig)) as kube:
                await run_concurrently(lambda manifest: kube.create(path, manifest), manifests)

        asyncio.run(create_manifests())


def _build_bound_pod(job, slot, plan):
    pod = build_pod(job, slot, plan, RuntimeImage("rackline"))
    return pod | {"spec": pod["spec"] | {"nodeName": slot.node}}
