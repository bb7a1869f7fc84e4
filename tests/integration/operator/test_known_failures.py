"""Faults that users of other training operators have reported, each on a real API server."""

import itertools
import re
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from rackline.plan import Progress, RankProgress
from rackline.worker.environment import with_default_variables
from tests.integration.operator.harness import (
    JobHandle,
    build_manifest,
    enforce_quota,
    get_env,
    get_label,
    get_name,
    get_node_names,
    serve_progress,
)

NO_SCHEDULE = {"key": "repair", "effect": "NoSchedule"}
PEER_CONNECTION_ERROR = "RuntimeError: Connection closed by peer [10.0.0.7]:40211"


def test_long_job_names_produce_valid_unique_child_names(submit_job, kubelets):
    kubelets.add_racks(2)
    jobs = [submit_job(name, cpu="1") for name in ("a" * 59 + "1", "a" * 59 + "2", "7b.llama-" + "x" * 54)]
    pods = [pod for job in jobs for pod in job.wait_for_running_pods()]
    hosts = [f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}" for pod in pods]
    assert len(set(hosts)) == 6
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,62}\.[a-z][-a-z0-9]{0,62}", host) for host in hosts)
    assert hosts == [worker.host for job in jobs for worker in job.get_plan().workers]
    assert [get_name(job.list_children("Service")[0]) for job in jobs] == [
        pod["spec"]["subdomain"] for pod in pods[::2]
    ]


def test_late_first_worker_does_not_cause_restart(submit_job, nodes):
    nodes.add_racks(3)
    job = submit_job(workers=3, stallTimeoutSeconds=1)
    first, *others = job.wait_for_bound_pods()
    for pod in others:
        nodes.start_pod(pod)
    time.sleep(1.5)  # Longer than stallTimeoutSeconds.
    job.wait_for_phase("Starting", attempt=0)
    nodes.start_pod(first)
    job.wait_for_phase("Running", attempt=0, restarts=0)


def test_running_sidecar_does_not_block_completion(submit_job, kubelets):
    kubelets.add_racks(2)
    job = submit_job(pod={"containers": [{"name": "sidecar", "image": "sleep"}]})
    for pod in job.wait_for_running_pods():
        kubelets.terminate_pod(pod, 0, container="train")
    job.wait_for_phase("Succeeded")
    # A kubelet stops a pod that is past its deadline, and keeps its log.
    job.wait_until(lambda: [pod["spec"].get("activeDeadlineSeconds") for pod in job.list_pods()] == [1, 1])


def test_restart_does_not_wait_for_pod_on_lost_node(submit_job, kubelets):
    kubelets.add_racks(3)
    job = submit_job()
    lost_pod = job.wait_for_running_pods()[1]
    old_plan, lost_node = job.get_plan(), lost_pod["spec"]["nodeName"]
    kubelets.mark_unreachable(lost_node)
    assert lost_node not in get_node_names(job.wait_for_running_pods(attempt=1))
    assert (job.status["restarts"], job.status["lastFailure"]["cause"]) == (0, "NodeLost")
    assert (
        "deletionTimestamp"
        in next(pod for pod in job.list_pods() if get_name(pod) == get_name(lost_pod))["metadata"]
    )
    assert job.get_plan().token != old_plan.token
    assert not {worker.host for worker in job.get_plan().workers} & {
        worker.host for worker in old_plan.workers
    }


def test_shared_memory_is_mounted_unless_template_mounts_it(submit_job, nodes):
    nodes.add_racks(2)
    mount, volume = {"name": "mine", "mountPath": "/dev/shm"}, {"name": "mine", "emptyDir": {}}
    custom_job = submit_job("own", workers=1, container={"volumeMounts": [mount]}, pod={"volumes": [volume]})
    for job, expected in ((submit_job(workers=1), {"medium": "Memory"}), (custom_job, {})):
        spec = job.wait_for_bound_pods()[0]["spec"]
        [name] = [
            mount["name"]
            for mount in spec["containers"][0]["volumeMounts"]
            if mount["mountPath"] == "/dev/shm"
        ]
        assert [volume["emptyDir"] for volume in spec["volumes"] if volume["name"] == name] == [expected]


def test_quota_rejection_deletes_partial_gang(control_plane, namespace, submit_job, kubelets):
    kubelets.add_racks(4)
    enforce_quota(control_plane, namespace, "three-pods", {"pods": "3"})
    job = submit_job(workers=4)
    status = job.wait_for_phase("Queued", reason="QuotaExceeded")
    assert "three-pods" in status["message"]
    job.wait_until(lambda: not job.list_pods())
    time.sleep(1.5)
    assert (job.status["attempt"], job.list_pods()) == (status["attempt"], []), (
        "the launch must not be retried"
    )
    control_plane.patch("ResourceQuota", "three-pods", {"spec": {"hard": {"pods": "4"}}}, namespace)
    job.wait_for_phase("Running", restarts=0)


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        ({"resources": {"requests": {"nvidia.com/gpu": 1}}}, "Limit must be set for non overcommitable"),
        ({"imagePullPolicey": "Always"}, 'unknown field "spec.containers[0].imagePullPolicey"'),
        ({"env": "A=1"}, "cannot be handled as a Pod"),
    ],
)
def test_status_reports_api_server_rejection(submit_job, nodes, container, expected):
    nodes.add_racks(2, resources={"nvidia.com/gpu": "1"})
    job = submit_job(container=container)
    assert expected in job.wait_for_phase("Failed", reason="InvalidSpec")["message"]
    assert not job.list_pods()


def test_status_names_unknown_template_metadata_field(control_plane, namespace, operator, nodes):
    nodes.add_racks(2)
    body = build_manifest()
    body["spec"]["template"]["metadata"] = {"name": "unused", "lables": {"team": "a"}}
    status = JobHandle(control_plane, namespace, body).wait_for_phase("Failed", reason="InvalidSpec")
    assert 'unknown field "metadata.lables"' in status["message"]


def test_restarts_are_counted_across_an_operator_restart(submit_job, kubelets, operator):
    kubelets.add_racks(3)
    job = submit_job(maxRestarts=2)
    kubelets.terminate_pod(job.wait_for_running_pods(attempt=0)[1], 137)
    pod = job.wait_for_running_pods(attempt=1)[1]
    operator.kill()
    kubelets.terminate_pod(pod, 137)
    operator.start()
    pod = job.wait_for_running_pods(attempt=2)[1]
    kubelets.terminate_pod(pod, 137, reason="OOMKilled")
    status = job.wait_for_phase("Failed", restarts=2, reason="RestartLimitExceeded")
    assert (
        f"{get_name(pod)} on {pod['spec']['nodeName']} ran out of memory (exit code 137)" in status["message"]
    )


def test_cascading_failure_counts_one_restart_with_root_cause(submit_job, kubelets):
    kubelets.add_racks(4)
    job = submit_job(workers=4)
    pods = job.wait_for_running_pods()
    # The kubelets of the secondary failures report first.
    for peer in pods[:2]:
        kubelets.terminate_pod(peer, 1, message=PEER_CONNECTION_ERROR)
    kubelets.terminate_pod(pods[2], 137, at=datetime.now(UTC) - timedelta(seconds=1))
    assert get_node_names(job.wait_for_running_pods(attempt=1)) == get_node_names(pods)
    failure = job.status["lastFailure"]
    assert (job.status["restarts"], failure["pod"], failure["exitCode"]) == (1, get_name(pods[2]), 137)


def test_failed_job_deletes_running_pods_and_keeps_failed_pod(submit_job, kubelets):
    kubelets.add_racks(3)
    job = submit_job(workers=3, maxRestarts=0)
    failed_pod = job.wait_for_running_pods()[1]
    kubelets.terminate_pod(failed_pod, 3, message=Progress(log_tail="ValueError: no such dataset").to_json())
    failure = job.wait_for_phase("Failed")["lastFailure"]
    assert (failure["pod"], failure["container"], failure["exitCode"]) == (get_name(failed_pod), "train", 3)
    assert "no such dataset" not in str(job.status), "reading a log needs permission for pods/log"
    job.wait_until(lambda: list(map(get_name, job.list_pods())) == [get_name(failed_pod)])


def test_image_pull_failure_is_reported_and_releases_nodes(submit_job, nodes):
    nodes.add_racks(2)
    with nodes.run_kubelet_loop(start=False):
        job = submit_job()
        for pod in job.wait_for_bound_pods():
            nodes.set_pod_waiting(pod, "ImagePullBackOff", 'Back-off pulling image "train:1"')
        job.wait_for_phase("Starting", reason="ImagePullBackOff")
        waiting = submit_job("next")
        job.patch_spec(startupDeadlineSeconds=1)
        assert (
            'pulling image "train:1"'
            in job.wait_for_phase("Failed", reason="StartupDeadlineExceeded")["message"]
        )
        assert len(waiting.wait_for_bound_pods()) == 2
    job.wait_until(lambda: "ImagePullBackOff" in [event["reason"] for event in job.list_events()])


def test_thread_count_matches_pod_cpu_request(submit_job, nodes):
    nodes.add_node("big", resources={"cpu": "96"})
    job = submit_job(workers=1, cpu="2")
    env, plan = get_env(job.wait_for_bound_pods()[0]["spec"]["containers"][0]), job.get_plan()
    assert plan.processes_per_worker == 1
    assert with_default_variables(plan, env, process_count=1)["OMP_NUM_THREADS"] == "2"


def test_servers_are_excluded_from_world_size_and_deleted_on_completion(submit_job, kubelets):
    kubelets.add_racks(8)
    job = submit_job(workers=4, sync={"strategy": "parameter-server", "servers": 4})
    assert [get_label(pod, "role") for pod in job.wait_for_running_pods()] == ["server"] * 4 + ["worker"] * 4
    assert job.get_plan().world_size == 4
    for pod in job.list_pods("worker"):
        kubelets.terminate_pod(pod, 0)
    job.wait_for_phase("Succeeded")
    job.wait_until(lambda: not job.list_pods("server"))


def test_ttl_starts_when_job_finishes(submit_job, kubelets):
    kubelets.add_racks(2)
    job = submit_job(ttlSecondsAfterFinished=0)
    job.wait_for_running_pods()
    job.patch_spec(suspend=True)
    job.wait_until(lambda: not job.list_pods())
    job.wait_for_phase("Suspended")
    job.patch_spec(suspend=False)
    for pod in job.wait_for_running_pods(attempt=1):
        kubelets.terminate_pod(pod, 0)
    job.wait_until(lambda: job.get() is None)
    job.wait_until(
        lambda: not any(job.list_children(kind) for kind in ("Pod", "Service", "ConfigMap", "NetworkPolicy"))
    )


def test_spec_port_sets_host_ports_plan_and_network_policy(submit_job, nodes):
    nodes.add_racks(2)
    submit_job("default-port", cpu="1", pod={"hostNetwork": True}).wait_for_bound_pods()
    submit_job("same-port", cpu="1", pod={"hostNetwork": True}).wait_for_phase(
        "Queued", reason="WaitingForRoom"
    )
    job = submit_job(cpu="1", pod={"hostNetwork": True}, port=31000)
    spec = job.wait_for_bound_pods()[0]["spec"]
    assert [port["hostPort"] for port in spec["containers"][0]["ports"]] == [31000, 31001, 31002]
    assert (job.get_plan().port, spec["dnsPolicy"]) == (31000, "ClusterFirstWithHostNet")
    assert job.list_children("NetworkPolicy")[0]["spec"]["ingress"][1]["ports"][0]["port"] == 31002


def test_placement_skips_tainted_and_cordoned_nodes(control_plane, submit_job, nodes):
    for slot in range(2):
        nodes.add_node(f"tainted-{slot}", "a", taints=[NO_SCHEDULE])
        nodes.add_node(f"cordoned-{slot}", "b")
        control_plane.patch("Node", f"cordoned-{slot}", {"spec": {"unschedulable": True}})
    job = submit_job()
    job.wait_until(lambda: "tainted" in job.status.get("message", ""))
    free_nodes = [get_name(nodes.add_node(f"free-{rack}", rack)) for rack in "cd"]
    assert sorted(get_node_names(job.wait_for_bound_pods())) == free_nodes


def test_capacity_is_counted_across_roles(submit_job, nodes):
    nodes.add_node("one-slot", resources={"pods": "1"})
    job = submit_job(workers=1, cpu="1", sync={"strategy": "parameter-server", "servers": 1})
    job.wait_for_phase("Queued", reason="WaitingForRoom")
    assert not job.list_pods()
    nodes.add_node("another", resources={"pods": "1"})
    assert sorted(get_node_names(job.wait_for_bound_pods())) == ["another", "one-slot"]


def test_node_tainted_before_binding_causes_replanning(control_plane, submit_job, kubelets):
    kubelets.add_racks(3)
    control_plane.scheduler.kill()
    try:
        job = submit_job()
        job.wait_for_phase("Starting")
        tainted = job.get_plan().workers[0].node
        control_plane.patch("Node", tainted, {"spec": {"taints": [NO_SCHEDULE]}})
    finally:
        control_plane.scheduler.start()
    assert tainted not in get_node_names(job.wait_for_running_pods(attempt=1))
    assert (job.status["restarts"], job.status["lastFailure"]["cause"]) == (0, "Unschedulable")


def test_ranks_are_contiguous_within_each_rack(submit_job, nodes):
    nodes.add_racks(4, 4, 4)
    job = submit_job(workers=10)
    node_names = get_node_names(job.wait_for_bound_pods())
    assert node_names == [worker.node for worker in job.get_plan().workers]
    assert len(list(itertools.groupby(node.partition("-")[0] for node in node_names))) == 3


@pytest.mark.parametrize("cause", ["Evicted", "Preempted"])
def test_evictions_and_preemptions_do_not_count_as_restarts(
    control_plane, namespace, submit_job, nodes, cause
):
    nodes.add_racks(3)
    job = submit_job(maxRestarts=0)
    pods = [nodes.start_pod(pod) for pod in job.wait_for_bound_pods()]
    job.wait_for_phase("Running")
    if cause == "Evicted":
        nodes.evict_pod(pods[1])
    else:
        [urgent] = pods[1]["spec"]["containers"]
        spec = {
            "priorityClassName": "system-cluster-critical",
            "nodeSelector": {"kubernetes.io/hostname": pods[1]["spec"]["nodeName"]},
            "containers": [{key: urgent[key] for key in ("name", "image", "resources")}],
        }
        control_plane.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "urgent"}, "spec": spec}, namespace
        )
    status = job.wait_for_phase("Restarting", reason=cause, restarts=0)
    assert get_name(pods[1]) in status["message"]
    with nodes.run_kubelet_loop():
        job.wait_for_phase("Running", restarts=0)


def test_stalled_rank_is_reported_and_gang_restarts(submit_job, kubelets):
    kubelets.add_racks(3)
    job = submit_job(workers=3, stallTimeoutSeconds=60)
    pods, token = job.wait_for_running_pods(), job.get_plan().token
    ranks = [RankProgress(rank, step=41, step_age=70, waiting=True) for rank in range(2)]
    ranks.append(RankProgress(2, step=40, step_age=70, idle_seconds=70, silent_seconds=70))
    with ExitStack() as stack:
        for pod, rank in zip(pods, ranks, strict=True):
            stack.enter_context(serve_progress(pod, Progress(token=token, ranks=(rank,)).to_json))
        job.wait_for_running_pods(attempt=1)
    failure = job.status["lastFailure"]
    assert (failure["cause"], failure["pod"], job.status["restarts"]) == ("Stalled", get_name(pods[2]), 1)
    assert "rank 2 has been frozen" in failure["message"]
