import base64
import copy
import gzip

import pytest

from rackline.lifecycle import PodSlot, children, names
from rackline.lifecycle.containers import RuntimeImage
from rackline.lifecycle.launch import assign_hostnames
from rackline.lifecycle.pod_builder import build_pod
from rackline.plan import DocumentError
from tests.integration.operator.harness import get_env
from tests.plans import build_placed_plan
from tests.unit.lifecycle.builders import build_job


def build_test_pod(job, role="worker", runtime=None):
    return build_pod(
        job, PodSlot(role, 1, "n1"), build_placed_plan((2,)), runtime or RuntimeImage("rackline:1")
    )


def test_build_pod_preserves_template_fields():
    container = {"args": ["--lr=1"], "env": [{"name": "A", "value": "1"}], "futureField": 1}
    job = build_job(container=container, pod={"futureField": 2, "containers": [{"name": "sidecar"}]})
    before = copy.deepcopy(job.spec.template)
    spec = build_test_pod(job)["spec"]
    trainer = spec["containers"][0]
    assert job.spec.template == before
    assert (spec["futureField"], trainer["futureField"], trainer["args"], get_env(trainer)["A"]) == (
        2,
        1,
        ["--lr=1"],
        "1",
    )
    assert trainer["command"][-3:] == ["--", "python", "train.py"]


def test_node_pin_is_added_to_every_affinity_term():
    terms = [{"matchExpressions": [{"key": pool, "operator": "Exists"}]} for pool in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    spec = build_test_pod(
        build_job(pod={"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}})
    )["spec"]
    node_requirement = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    assert spec["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [
        term | node_requirement for term in terms
    ]
    assert "nodeName" not in spec


def test_server_pod_omits_gpus_probes_and_sidecars():
    container = {"resources": {"limits": {"nvidia.com/gpu": 8}}, "livenessProbe": {"tcpSocket": {"port": 80}}}
    [server] = build_test_pod(
        build_job(container=container, pod={"containers": [{"name": "sidecar"}]}), "server"
    )["spec"]["containers"]
    assert "nvidia.com/gpu" not in str(server["resources"])
    assert "livenessProbe" not in server


def test_container_without_command_gets_rank_env_and_no_launcher():
    job = build_job(cpu="2", container={"command": None, "env": [{"name": "MASTER_PORT", "value": "1"}]})
    spec = build_test_pod(job)["spec"]
    env = get_env(spec["containers"][0])
    assert (env["RANK"], env["WORLD_SIZE"], env["MASTER_PORT"], env["OMP_NUM_THREADS"]) == (
        "1",
        "2",
        "1",
        "2",
    )
    assert (env["MASTER_ADDR"], "initContainers" in spec) == (names.get_hostname(job, "worker", 0), False)


def test_network_policy_opens_only_progress_port_to_operator():
    peers, operator = children.build_network_policy(build_job(), "system")["spec"]["ingress"]
    assert peers == {"from": [{"podSelector": {"matchLabels": children.get_selector_labels(build_job())}}]}
    [source] = operator["from"]  # Two entries would admit either the namespace or the labels.
    assert (set(source), operator["ports"][0]["port"]) == ({"namespaceSelector", "podSelector"}, 29502)


def test_largest_plan_fits_in_config_map():
    job = build_job(10_000)
    plan = assign_hostnames(job, build_placed_plan((20,) * 500))
    config_map = children.build_plan_config_map(job, plan)
    assert len(str(config_map)) < 2**20
    assert children.read_plan(config_map) == plan


@pytest.mark.parametrize(
    "compressed", [b"junk", gzip.compress(b"{}")[:-9], gzip.compress(b" " * 2**25, 1)], ids=len
)
def test_read_plan_raises_document_error_for_corrupt_data(compressed):
    with pytest.raises(DocumentError):
        children.read_plan({"binaryData": {"plan.json.gz": base64.b64encode(compressed).decode()}})


def test_build_pod_removes_restart_policies_except_from_sidecars():
    restart, restart_all = {"action": "Restart"}, {"action": "RestartAllContainers"}
    policy = {"restartPolicy": "OnFailure", "restartPolicyRules": [restart]}
    sidecar = {"name": "proxy", "restartPolicy": "Always", "restartPolicyRules": [restart, restart_all]}
    job = build_job(container=policy, pod={"initContainers": [{"name": "fetch", **policy}, sidecar]})
    spec = build_test_pod(job)["spec"]
    _, fetch, proxy = spec["initContainers"]
    assert not policy.keys() & (spec["containers"][0].keys() | fetch.keys())
    assert (proxy["restartPolicy"], proxy["restartPolicyRules"]) == ("Always", [restart])


@pytest.mark.parametrize("container", [{}, {"command": None}])
def test_build_pod_does_not_copy_logs_to_termination_message(container):
    assert "FallbackToLogsOnError" not in str(build_test_pod(build_job(container=container)))


@pytest.mark.parametrize("is_independent", [False, True])
def test_independent_workers_is_copied_to_plan(is_independent):
    plan = assign_hostnames(build_job(independentWorkers=is_independent), build_placed_plan((2,)))
    assert plan.independent_workers is is_independent
