"""Reapplying a manifest under the chart's CRD and update policy, on a real API server."""

import json
from pathlib import Path

import pytest
import yaml

from rackline.spec.update_policy import build_update_policy
from tests.cluster import ControlPlane, wait_until
from tests.cluster.client import ApiError
from tests.integration.spec.test_crd import SPEC_CHANGES
from tests.unit.spec.manifests import build_manifest

CHART_DIRECTORY = Path(__file__).parents[3] / "charts/rackline"
TRAINING_CONTAINER = {"name": "train", "image": "train", "command": ["python", "train.py"]}
CLIENT_SIDE_FLAGS, SERVER_SIDE_FLAGS = (), ("--server-side",)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A separate control plane, because the chart changes the CRD's rules."""
    with ControlPlane(tmp_path_factory.mktemp("apply")) as cluster:
        options = ["--set=image.repository=example.test/rackline", "--kube-version=1.33.0"]
        rendered = cluster.helm(
            "template", CHART_DIRECTORY, "--show-only=templates/crd.yaml", *options
        ).stdout
        for document in filter(None, yaml.safe_load_all(rendered)):
            if document["kind"] == "CustomResourceDefinition":
                cluster.install_crd(document)
            else:
                cluster.kubectl("create", "-f", "-", input=json.dumps(document))
        cluster.create(build_manifest("probe"), "default")

        def is_policy_enforced():
            arguments = [
                "tj/probe",
                "-ndefault",
                "--type=merge",
                "--dry-run=server",
                '-p={"spec":{"port":30000}}',
            ]
            return "port can change only" in cluster.kubectl("patch", *arguments, check=False).stderr

        wait_until(is_policy_enforced)
        yield cluster


def test_chart_policy_matches_generated_policy():
    stored = list(yaml.safe_load_all((CHART_DIRECTORY / "files/update-policy.yaml").read_text()))
    assert stored == build_update_policy(), "run `make crd`"


@pytest.mark.parametrize(
    ("spec", "server_side"),
    [
        (
            {"template": {"spec": {"nodeSelector": None, "containers": [TRAINING_CONTAINER]}}},
            SERVER_SIDE_FLAGS,
        ),
        (
            {"processesPerWorker": None, "placement": {"queue": None}, "sync": {"servers": None}},
            SERVER_SIDE_FLAGS,
        ),
        (
            {"template": {"spec": {"containers": [TRAINING_CONTAINER | {"resources": {"limits": None}}]}}},
            (*SERVER_SIDE_FLAGS, "--force-conflicts"),
        ),
    ],
)
def test_manifest_with_null_keys_can_be_reapplied(cluster, spec, server_side):
    namespace = cluster.create_namespace()
    manifest = json.dumps(build_manifest(**spec))
    for flags in (CLIENT_SIDE_FLAGS, server_side, CLIENT_SIDE_FLAGS):
        result = cluster.kubectl("apply", "-n", namespace, "-f", "-", *flags, input=manifest, check=False)
        assert result.returncode == 0, result.stderr


def test_policy_rejects_changes_unless_suspended(cluster):
    namespace = cluster.create_namespace()
    cluster.create(
        build_manifest(template={"spec": {"hostIPC": True, "containers": [TRAINING_CONTAINER]}}), namespace
    )
    commands = [["train.py", "python"], ["python"], ["python", "train.py", "--fast"]]
    changes = [
        *SPEC_CHANGES,
        *(
            {"template": {"spec": {"containers": [TRAINING_CONTAINER | {"command": command}]}}}
            for command in commands
        ),
        {"template": {"spec": {"hostIPC": None}}},
    ]
    for spec in changes:
        with pytest.raises(ApiError, match=f"{next(iter(spec))} can change only while"):
            cluster.patch("TrainingJob", "job", {"spec": spec}, namespace)
    cluster.patch("TrainingJob", "job", {"spec": {"suspend": True, "workers": 3}}, namespace)
    resumed = cluster.patch("TrainingJob", "job", {"spec": {"suspend": False, "workers": 4}}, namespace)
    assert resumed["spec"]["workers"] == 4
