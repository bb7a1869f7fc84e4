"""Seeded faults against a real operator and API server, checked against invariants.

Each pod fills a node, and each generation gets at most one fault, so every job's restart count is known.
"""

import random
import time
from collections import Counter, defaultdict
from contextlib import suppress

from tests.cluster import SimulatedNodes, wait_until
from tests.integration.operator.harness import (
    JobHandle,
    OperatorProcess,
    build_manifest,
    get_label,
    get_name,
    pause_process,
)
from tests.integration.operator.launchers import simulate_launchers

WORKERS_PER_JOB = 3
FAULT_WEIGHTS = {
    "process crash": 34,
    "container crash": 28,
    "deleted pod": 24,
    "drained pod": 16,
    "lost node": 24,
    "fault during recovery": 18,
    "resize": 8,
    "operator kill": 36,
    "API restart": 6,
    "watch gap": 6,
}


def _get_generation(status):
    return status["attempt"] + status["inPlaceRestarts"]


def _has_duplicate_ranks(pods):
    attempts, indexes = ({get_label(pod, name) for pod in pods} for name in ("attempt", "index"))
    return len(attempts) > 1 or len(indexes) < len(pods)


class ChaosRun:
    def __init__(self, cluster, jobs, faults, seed):
        self.cluster, self.random = cluster, random.Random(seed)
        self.namespace, self.nodes = cluster.create_namespace(), SimulatedNodes(cluster)
        self.operator = OperatorProcess(cluster, "--node-loss-seconds=0", "--progress-seconds=5")
        self.faults = [
            kind for kind, weight in FAULT_WEIGHTS.items() for _ in range(max(1, weight * faults // 200))
        ]
        self.random.shuffle(self.faults)
        self.job_count = jobs
        self.jobs, self.disrupted_gangs, self.lost_nodes = {}, set(), {}
        self.crashes, self.duplicates = Counter(), set()

    def run(self):
        """Inject the faults, and return the names of the objects that violate each invariant."""
        injectors = {
            "process crash": self._crash_process,
            "container crash": self._crash_container,
            "drained pod": lambda: self.nodes.evict_pod(self._select_victim()[1]),
            "fault during recovery": self._delete_pod_during_recovery,
            "resize": self._shrink_job,
            "deleted pod": self._delete_pod,
            "lost node": self._lose_node,
            "operator kill": self._kill_operator,
            "API restart": self._restart_api_server,
            "watch gap": self._delete_during_watch_gap,
        }
        # A tenth of the jobs have to queue.
        self.nodes.add_racks(*[WORKERS_PER_JOB] * (self.job_count - max(1, self.job_count // 10)))
        launchers = simulate_launchers(self.cluster, self.namespace)
        with self.operator, self.nodes.run_kubelet_loop(), launchers as self.launchers:
            for index in range(self.job_count):
                self._submit_job(f"job-{index}")
            for kind in self.faults:
                injectors[kind]()
            wait_until(self._finish_running_jobs, self._describe_unfinished_jobs, timeout=300)
            return self._check_invariants()

    def _submit_job(self, name, workers=WORKERS_PER_JOB):
        self.jobs[name] = JobHandle(
            self.cluster, self.namespace, build_manifest(name, workers, maxRestarts=1000)
        )

    def _observe_cluster(self):
        """Return the statuses and the undisrupted running gangs. Record duplicates and restore nodes."""
        statuses = {
            get_name(job): job.get("status", {}) for job in self.cluster.list("TrainingJob", self.namespace)
        }
        active_pods = defaultdict(list)
        for pod in self.cluster.list("Pod", self.namespace):
            if (
                pod["status"]["phase"] in ("Pending", "Running")
                and "deletionTimestamp" not in pod["metadata"]
                and "activeDeadlineSeconds" not in pod["spec"]
                and pod["spec"].get("nodeName") not in self.lost_nodes
            ):
                active_pods[get_label(pod, "job")].append(pod)
        self.duplicates |= {job for job, pods in active_pods.items() if _has_duplicate_ranks(pods)}
        for node, (job, generation) in list(self.lost_nodes.items()):
            if job not in statuses or _get_generation(statuses[job]) > generation:
                self.nodes.restore_node(node)
                del self.lost_nodes[node]
        running = {
            (name, _get_generation(status))
            for name, status in statuses.items()
            if status.get("phase") == "Running"
            and status["canRestartInPlace"]
            and sum(get_name(pod) in self.launchers.by_pod for pod in active_pods[name]) == status["pods"]
        }
        return statuses, {gang: active_pods[gang[0]] for gang in sorted(running - self.disrupted_gangs)}

    def _select_victim(self, min_workers=1):
        def find_gangs():
            return {
                gang: pods for gang, pods in self._observe_cluster()[1].items() if len(pods) >= min_workers
            }

        gangs = wait_until(find_gangs, "a running job", timeout=300)
        gang = self.random.choice(list(gangs))
        self.disrupted_gangs.add(gang)
        return gang, self.random.choice(gangs[gang])

    def _crash_process(self):
        gang, pod = self._select_victim()
        self.launchers.by_pod[get_name(pod)].fail(self.random.choice([1, 137]))
        self.crashes[gang[0]] += 1
        return gang, pod

    def _crash_worker(self):
        self.random.choice([self._crash_process, self._crash_container])()

    def _delete_pod_during_recovery(self):
        (name, generation), pod = self._crash_process()
        job = self.jobs[name]
        job.wait_until(lambda: _get_generation(job.status) > generation)
        self.cluster.delete("Pod", get_name(pod), self.namespace, grace_seconds=0)
        # The deletion starts a further generation, unless this one already replaces the pod.
        job.wait_until(lambda: get_name(pod) not in self.launchers.by_pod)

    def _shrink_job(self):
        (name, _), _ = self._select_victim(min_workers=2)
        self.jobs[name].patch_spec(workers=self.jobs[name].status["workers"] - 1)

    def _crash_container(self):
        (job, _), pod = self._select_victim()
        self.nodes.terminate_pod(pod, self.random.choice([1, 137]))
        self.crashes[job] += 1

    def _delete_pod(self):
        _, pod = self._select_victim()
        self.cluster.delete("Pod", get_name(pod), self.namespace, grace_seconds=self.random.choice([0, None]))

    def _lose_node(self):
        gang, pod = self._select_victim()
        self.nodes.mark_unreachable(pod["spec"]["nodeName"])
        self.lost_nodes[pod["spec"]["nodeName"]] = gang

    def _kill_operator(self):
        """Kill the operator while it restarts a job."""
        self.operator.wait_for_role("leader")
        self._crash_worker()
        time.sleep(self.random.uniform(0, 0.2))
        self.operator.kill()
        self.operator.start()

    def _restart_api_server(self):
        self._crash_worker()
        time.sleep(self.random.uniform(0, 0.1))
        self.cluster.restart_api_server()

    def _delete_during_watch_gap(self):
        """Delete a pod and a job while the operator is paused, and invalidate its watches."""
        self.operator.wait_for_role("leader")
        (name, _), _ = self._select_victim()
        _, pod = self._select_victim()
        with pause_process(self.operator):
            self.cluster.restart_api_server()
            self.cluster.delete("Pod", get_name(pod), self.namespace, grace_seconds=0)
            self.cluster.delete("TrainingJob", name, self.namespace)
            del self.jobs[name]
            self._submit_job(f"{name}-again")

    def _finish_running_jobs(self):
        statuses, gangs = self._observe_cluster()
        for gang, pods in gangs.items():
            self.disrupted_gangs.add(gang)
            for pod in pods:
                self.nodes.terminate_pod(pod, 0)
        return all(status.get("phase") in ("Succeeded", "Failed") for status in statuses.values())

    def _describe_unfinished_jobs(self):
        return str(
            {
                name: status
                for name, status in self._observe_cluster()[0].items()
                if status.get("phase") != "Succeeded"
            }
        )

    def _find_leaked_children(self):
        statuses = self._observe_cluster()[0]
        # Each job's last root-cause pod is retained, terminated, for its log.
        root_cause_pods = {status.get("lastFailure", {}).get("pod") for status in statuses.values()}
        return [
            get_name(child)
            for kind, selector in (("Pod", ""), ("ConfigMap", "rackline.dev/content=plan"))
            for child in self.cluster.list(kind, self.namespace, selector)
            if (
                int(get_label(child, "attempt")) != statuses.get(get_label(child, "job"), {}).get("attempt")
                or (kind == "Pod" and child["status"]["phase"] != "Succeeded")
            )
            and not (
                get_name(child) in root_cause_pods and child["status"]["phase"] in ("Succeeded", "Failed")
            )
        ]

    def _check_invariants(self):
        # Only if no reservation has leaked can a job take every node.
        self._submit_job("everything", workers=len(self.nodes.names))
        wait_until(self._finish_running_jobs, self._describe_unfinished_jobs, timeout=300)
        with suppress(TimeoutError):
            wait_until(lambda: not self._find_leaked_children())
        statuses = self._observe_cluster()[0]
        return {
            "lost jobs": [name for name in self.jobs if statuses.get(name, {}).get("phase") != "Succeeded"],
            "duplicate ranks": sorted(self.duplicates),
            "leaked pods and Plans": self._find_leaked_children(),
            "wrong restart counts": [
                name for name, status in statuses.items() if status["restarts"] != self.crashes[name]
            ],
        }
