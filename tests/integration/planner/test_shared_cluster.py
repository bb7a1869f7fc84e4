"""The operator, `rackline plan` and the API's preview on a real API server and scheduler."""

import json
from collections import Counter
from contextlib import ExitStack

import httpx
import pytest
from typer.testing import CliRunner

from rackline.cli.main import app
from rackline.plan import Plan
from tests.cluster import wait_until
from tests.integration.operator.harness import (
    JobHandle,
    OperatorProcess,
    build_manifest,
    enforce_quota,
    get_node_names,
)
from tests.integration.server.harness import start_api_service
from tests.unit.planner.clusters import GPU_RESOURCE, HOSTNAME_LABEL
from tests.unit.planner.objects import (
    build_claim_template,
    build_device_class,
    build_device_request,
    build_object,
    build_resource_slice,
    build_spread,
    build_volume,
    build_volume_claim,
    build_volume_mount,
)

ALL_NODES = ["r0-n0", "r0-n1", "r1-n0", "r1-n1"]


@pytest.fixture(scope="module", autouse=True)
def operator(control_plane):
    with OperatorProcess(control_plane) as process:
        yield process.wait_for_role("leader")
        assert process.stop() == 0
    assert "Traceback" not in process.log.read_text(), process.read_log_tail()


@pytest.fixture(scope="module")
def api(control_plane, tmp_path_factory):
    """A client of the REST API, with an administrator's token."""
    binding = build_object(
        "rbac.authorization.k8s.io/v1",
        "ClusterRoleBinding",
        "planner-test-admin",
        roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
        subjects=[{"kind": "ServiceAccount", "name": "planner-test-admin", "namespace": "default"}],
    )
    control_plane.create(binding)
    headers = {"Authorization": f"Bearer {control_plane.create_token('planner-test-admin', 'default')}"}
    with (
        start_api_service(control_plane, tmp_path_factory.mktemp("api")) as process,
        httpx.Client(
            base_url=f"{process.url}/api/v1", headers=headers, trust_env=False, timeout=60
        ) as client,
    ):
        yield client
    control_plane.delete("ClusterRoleBinding", "planner-test-admin")


@pytest.fixture
def racks(nodes):
    """Two racks of two 8-CPU nodes, whose simulated kubelets start and delete pods."""
    nodes.add_racks(2, 2)
    with nodes.run_kubelet_loop():
        yield


@pytest.fixture
def run_plan_command(control_plane, namespace):
    def invoke_command(manifest):
        arguments = ["plan", "-", "-n", namespace, "-o", "json", f"--kubeconfig={control_plane.kubeconfig}"]
        return CliRunner().invoke(app, arguments, input=json.dumps(manifest), catch_exceptions=False)

    return invoke_command


@pytest.fixture
def run_first_plan(control_plane, namespace, api, run_plan_command):
    """Return a function that runs a job and returns its first Plan, which must bind and match previews."""

    def run_job(manifest):
        def get_api_plan():
            plan = api.post(f"/namespaces/{namespace}/plans", json=manifest).json()["plan"]
            return plan and Plan.from_dict(plan)

        command_plan = Plan.from_json(run_plan_command(manifest).stdout)
        wait_until(lambda: get_api_plan() == command_plan, lambda: f"{get_api_plan()} to be {command_plan}")
        job = JobHandle(control_plane, namespace, manifest)
        pods, plan = job.wait_for_running_pods(attempt=0), job.get_plan()
        assert get_node_names(pods) == [worker.node for worker in plan.workers]
        for field in ("processes_per_worker", "accelerated", "levels"):
            assert getattr(plan, field) == getattr(command_plan, field)
        assert get_node_names(pods) == [worker.node for worker in command_plan.workers]
        return plan

    return run_job


def create_priority_classes(create_objects, namespace):
    names = f"{namespace}-medium", f"{namespace}-high"
    for value, name in enumerate(names, 1):
        create_objects(build_object("scheduling.k8s.io/v1", "PriorityClass", name, value=1000 * value))
    return names


def wait_for_message(job, text):
    job.wait_until(lambda: text in job.status.get("message", ""), text)


def test_limit_range_defaults_count_in_first_plan(racks, create_objects, run_first_plan):
    limits = [{"type": "Container", "default": {"cpu": "5"}, "defaultRequest": {"cpu": "5"}}]
    create_objects(build_object("v1", "LimitRange", "defaults", spec={"limits": limits}))
    plan = run_first_plan(build_manifest(workers=4, container={"resources": {}}))
    assert [worker.node for worker in plan.workers] == ALL_NODES


def test_topology_spread_holds_in_first_plan(racks, run_first_plan):
    rule = build_spread(HOSTNAME_LABEL, {"app": "spread"})
    manifest = build_manifest(workers=4, cpu="1", pod={"topologySpreadConstraints": [rule]})
    manifest["spec"]["template"]["metadata"] = {"labels": {"app": "spread"}}
    assert [worker.node for worker in run_first_plan(manifest).workers] == ALL_NODES


def test_claimed_gpus_count_in_first_plan(racks, create_objects, run_first_plan):
    create_objects(
        build_device_class(),
        *(build_resource_slice(name, [40, 40]) for name in ALL_NODES),
        build_claim_template("two-gpus", build_device_request(2)),
    )
    manifest = build_manifest(
        container={"resources": {"requests": {"cpu": "1"}, "claims": [{"name": "gpus"}]}},
        pod={"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "two-gpus"}]},
        placement={"within": "rack"},
    )
    for name, expected_nodes in (("first", ALL_NODES[:2]), ("second", ALL_NODES[2:])):
        plan = run_first_plan(manifest | {"metadata": {"name": name}})
        assert [worker.node for worker in plan.workers] == expected_nodes
        assert (plan.processes_per_worker, plan.accelerated) == (2, True)


def test_infiniband_ports_are_not_counted_as_gpus(nodes, run_first_plan):
    devices = {GPU_RESOURCE: "8", "nvidia.com/resibp24s0": "1", "nvidia.com/resibp64s0": "1"}
    nodes.add_racks(2, resources=devices, labels={"rackline.dev/nic-bandwidth": "1G"})
    with nodes.run_kubelet_loop():
        plan = run_first_plan(build_manifest(container={"resources": {"limits": devices}}))
    assert (plan.processes_per_worker, plan.levels[0].bandwidths, plan.levels[0].codec) == (8, {}, "none")


def test_unmodeled_spread_gets_unpinned_pods_in_first_attempt(control_plane, namespace, racks):
    rule = build_spread(HOSTNAME_LABEL, {"rackline.dev/job": "job"}, minDomains=2)
    job = JobHandle(
        control_plane,
        namespace,
        build_manifest(workers=8, cpu="1", pod={"topologySpreadConstraints": [rule]}),
    )
    pods = job.wait_for_running_pods(attempt=0)
    assert not any("affinity" in pod["spec"] for pod in pods)
    assert Counter(get_node_names(pods)) == dict.fromkeys(ALL_NODES, 2)


def test_job_with_zonal_volume_does_not_preempt_in_other_zone(
    control_plane, namespace, racks, create_objects
):
    medium_class, high_class = create_priority_classes(create_objects, namespace)
    create_objects(
        build_volume(namespace, {"rackline.dev/rack": "r1"}), build_volume_claim("data", namespace)
    )

    def submit_job(name, **pod):
        return JobHandle(control_plane, namespace, build_manifest(name, pod=pod))

    high = submit_job("high", priorityClassName=high_class, nodeSelector={"rackline.dev/rack": "r1"})
    high.wait_for_running_pods()
    low = submit_job("low")
    low.wait_for_running_pods()
    medium = submit_job("medium", priorityClassName=medium_class, **build_volume_mount("data"))
    wait_for_message(medium, "2 nodes outside the node affinity of PersistentVolumeClaim data")
    control_plane.delete("TrainingJob", "high", namespace)
    assert get_node_names(medium.wait_for_running_pods(attempt=0)) == ALL_NODES[2:]
    assert (low.status["phase"], low.status["attempt"]) == ("Running", 0)


def test_preemption_respects_quota_and_skips_protected_job(control_plane, namespace, racks, create_objects):
    _, high_class = create_priority_classes(create_objects, namespace)
    budget = {"maxUnavailable": 0, "selector": {"matchLabels": {"rackline.dev/job": "protected"}}}
    create_objects(build_object("policy/v1", "PodDisruptionBudget", "budget", spec=budget))
    running = {}
    for name in ("unprotected", "protected"):
        running[name] = JobHandle(control_plane, namespace, build_manifest(name))
        running[name].wait_for_running_pods()

    with ExitStack() as stack:
        other_namespace = control_plane.create_namespace()
        stack.callback(control_plane.delete_namespace, other_namespace)
        enforce_quota(control_plane, other_namespace, "cpus", {"requests.cpu": "8"})
        urgent = JobHandle(
            control_plane, other_namespace, build_manifest(pod={"priorityClassName": high_class})
        )
        wait_for_message(urgent, "it would exceed requests.cpu in ResourceQuota cpus")
        assert [job.status["phase"] for job in running.values()] == ["Running", "Running"]

        control_plane.delete("ResourceQuota", "cpus", other_namespace)
        urgent.wait_for_phase("Running")
        assert (running["protected"].status["phase"], running["protected"].status["attempt"]) == (
            "Running",
            0,
        )


def test_three_namespaces_converge_to_equal_shares(control_plane, racks):
    with ExitStack() as stack:
        namespaces = [control_plane.create_namespace() for _ in range(3)]
        for name in namespaces:
            stack.callback(control_plane.delete_namespace, name)

        def list_running_jobs(expected_count):
            jobs = [*control_plane.list("TrainingJob", name) for name in namespaces]
            running = [job["metadata"] for job in jobs if job.get("status", {}).get("phase") == "Running"]
            is_settled = all(job.get("status", {}).get("phase") in ("Running", "Queued") for job in jobs)
            return running if is_settled and len(running) == expected_count else None

        # The first namespace fills the cluster, and its backlog is older than the others' jobs.
        for name, job_count in zip(namespaces, (16, 9, 9), strict=True):
            for index in range(job_count):
                control_plane.create(build_manifest(f"j{index}", workers=1, cpu="4"), name)
            initial_jobs = wait_until(lambda: list_running_jobs(8), "every job to run or be queued")
        assert {job["namespace"] for job in initial_jobs} == {namespaces[0]}
        for job in initial_jobs:
            control_plane.delete("TrainingJob", job["name"], job["namespace"])
        final_jobs = wait_until(lambda: list_running_jobs(8), "the cluster to be full again")
        assert sorted(Counter(job["namespace"] for job in final_jobs).values()) == [2, 3, 3]


def test_invalid_template_is_rejected_by_previews_and_submission(
    control_plane, namespace, racks, api, run_plan_command
):
    manifest = build_manifest(container={"volumeMounts": [{"name": "missing", "mountPath": "/data"}]})
    result = run_plan_command(manifest)
    assert result.exit_code == 1
    assert 'volumeMounts[0].name: Not found: "missing"' in result.stderr
    for collection in ("plans", "trainingjobs"):
        response = api.post(f"/namespaces/{namespace}/{collection}", json=manifest)
        assert response.status_code == 422
        assert "volumeMounts[0].name: Not found" in response.text
    assert control_plane.list("TrainingJob", namespace) == []
