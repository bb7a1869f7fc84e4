"""Unchanged scripts, in an image that has torch and not Rackline."""

import re

import pytest
import yaml

from rackline.cli.kubeflow import convert_documents
from tests.cluster import images
from tests.cluster.training import (
    EXAMPLES_DIRECTORY,
    RELEASE_NAMESPACE,
    AppliedJob,
    build_pod_template,
    build_training_job,
    run_pod,
)
from tests.e2e.workloads import SHORT_RUN_ARGS

pytestmark = pytest.mark.slow


def test_helm_test_succeeds(cluster):
    assert "Succeeded" in cluster.helm("test", "rackline", "--namespace", RELEASE_NAMESPACE).stdout


def test_training_image_has_torch_but_not_rackline(cluster):
    script = "from importlib.util import find_spec as f; print(bool(f('torch')), bool(f('rackline')))"
    assert run_pod(cluster, ["python", "-c", script]) == "True False\n"


def test_example_is_placed_in_rack_order_and_trains_with_compression(cluster, namespace):
    manifest = yaml.safe_load((EXAMPLES_DIRECTORY / "char-lm.yaml").read_text())
    manifest["spec"]["template"]["spec"]["containers"][0]["args"] = ["--steps=40"]
    job = AppliedJob(cluster, namespace, manifest)
    status = job.wait_for_success()

    nodes = [pod["spec"]["nodeName"] for pod in job.list_pods()]
    assert sorted(nodes) == sorted(cluster.nodes)
    assert [cluster.nodes[node].rack for node in nodes] in ([0, 0, 1, 1], [1, 1, 0, 0])
    assert (status["attempt"], status["plan"]["strategy"]) == (0, "hierarchical")
    progress = status["progress"]
    assert (progress["attached"], progress["step"]) == (True, 40)
    assert 0 < progress["sentBytes"] < progress["rawBytes"]
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", job.read_log())]
    assert losses[-1] < 0.8 * losses[0]
    cluster.kubectl("wait", "tj/char-lm", "-n", namespace, "--for=condition=Succeeded", "--timeout=60s")
    assert re.search(r"char-lm +Succeeded", cluster.kubectl("get", "tj", "-n", namespace).stdout)


@pytest.mark.parametrize(
    ("command", "process_count"),
    [
        (["python", *SHORT_RUN_ARGS], 2),
        (["torchrun", *SHORT_RUN_ARGS], 2),
        (
            [
                "bash",
                "-c",
                f"cd . && PYTHONPATH={images.SITE_PACKAGES_MOUNT} "
                f"python {' '.join(SHORT_RUN_ARGS)} && echo done",
            ],
            1,
        ),
    ],
    ids=["python", "torchrun", "shell"],
)
def test_launch_command_gets_world_size_and_attaches_runtime(submit_job, command, process_count):
    job = submit_job(command, workers=2, processesPerWorker=process_count, sync={"codec": "int8"})
    status = job.wait_for_success()
    assert (status["attempt"], status["progress"]["attached"]) == (0, True)
    assert f"on {2 * process_count} ranks" in job.read_log()


def test_converted_pytorch_job_resolves_rank_variables(cluster, namespace):
    flags = [
        "--nnodes=$(WORLD_SIZE)",
        "--node_rank=$(RANK)",
        "--master_addr=job-master-0",
        "--master_port=23456",
    ]
    template = build_pod_template(cluster, ["torchrun", "--nproc_per_node=1", *flags, *SHORT_RUN_ARGS])
    roles = {"Master": {"template": template}, "Worker": {"replicas": 1, "template": template}}
    original = {"kind": "PyTorchJob", "metadata": {"name": "job"}, "spec": {"pytorchReplicaSpecs": roles}}
    (conversion,) = convert_documents({"job.yaml": [original]})
    job = AppliedJob(cluster, namespace, conversion.document)
    assert job.wait_for_success()["attempt"] == 0
    assert "on 2 ranks" in job.read_log()


def test_job_succeeds_in_restricted_namespace_with_quota(cluster, namespace):
    cluster.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    cluster.kubectl("create", "quota", "share", "-n", namespace, "--hard=limits.cpu=8,limits.memory=8Gi")
    template = build_pod_template(cluster, ["python", *SHORT_RUN_ARGS])
    template["spec"]["securityContext"] = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    template["spec"]["containers"][0] |= {
        "resources": {"requests": {"cpu": "300m"}, "limits": {"cpu": "1", "memory": "1Gi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    sync = {"strategy": "parameter-server", "servers": 1}
    job = AppliedJob(cluster, namespace, build_training_job(template, workers=2, sync=sync))
    assert job.wait_for_success()["progress"]["attached"]
