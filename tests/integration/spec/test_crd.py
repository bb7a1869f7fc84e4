"""The generated CRD on a real API server."""

import pytest

from rackline.spec import TrainingJob
from rackline.spec.crd import build_crd
from rackline.spec.loading import load_job
from tests.cluster.client import ApiError
from tests.unit.spec.manifests import INVALID_SPECS, VALID_SPECS, build_manifest


@pytest.fixture(scope="module")
def cluster(control_plane):
    control_plane.install_crd(build_crd())
    return control_plane


def test_api_server_defaults_match_models(cluster, namespace):
    for number, spec in enumerate(VALID_SPECS):
        written = build_manifest(f"job-{number}", **spec)
        stored = cluster.create(written, namespace)
        assert TrainingJob.from_object(stored).spec == load_job(written, "test").spec
        assert stored["spec"]["maxRestarts"] == 3
        assert stored["spec"]["networkPolicy"]["enabled"] is True
        assert "status" not in stored


def test_api_server_rejects_invalid_specs(cluster, namespace):
    for spec, cause in INVALID_SPECS:
        with pytest.raises(ApiError, match=cause):
            cluster.create(build_manifest(**spec), namespace)


def test_name_is_limited_to_label_length(cluster, namespace):
    cluster.create(build_manifest("a" * 63), namespace)
    with pytest.raises(ApiError, match="63"):
        cluster.create(build_manifest("a" * 64), namespace)


def test_api_server_preserves_unknown_template_fields(cluster, namespace):
    template = {
        "metadata": {"labels": {"team": "a"}, "annotations": {"note": "b"}, "finalizers": ["x/y"]},
        "spec": {
            "fieldOfALaterRelease": {"nested": [1, {"deep": True}]},
            "containers": [{"name": "train", "resources": {"limits": {"nvidia.com/gpu": 1, "cpu": 0.5}}}],
        },
    }
    assert cluster.create(build_manifest(template=template), namespace)["spec"]["template"] == template


SPEC_CHANGES = [
    {"processesPerWorker": 2},
    {"template": {"spec": {"containers": [{"name": "train", "image": "other", "command": ["python"]}]}}},
    {"template": {"spec": {"hostNetwork": True}}},
    {"template": {"metadata": {"labels": {"a": "b"}}}},
    {"sync": {"codec": "int8"}},
    {"placement": {"within": "rack"}},
    {"independentWorkers": True},
    {"port": 30_000},
    {"networkPolicy": {"enabled": False}},
]


def test_gang_fields_are_mutable_only_while_suspended(cluster, namespace):
    def patch_spec(spec):
        return TrainingJob.from_object(cluster.patch("TrainingJob", "job", {"spec": spec}, namespace)).spec

    cluster.create(build_manifest(), namespace)
    for spec in SPEC_CHANGES:
        with pytest.raises(ApiError, match=f"{next(iter(spec))} can change only while"):
            patch_spec(spec)
    digests = {
        patch_spec({"maxRestarts": 9, "activeDeadlineSeconds": 60, "workers": 3}).compute_gang_digest()
    }
    assert patch_spec({"suspend": True}).compute_gang_digest() in digests
    digests |= {patch_spec(spec).compute_gang_digest() for spec in SPEC_CHANGES}
    assert len(digests) == 1 + len(SPEC_CHANGES)
    assert patch_spec({"suspend": False, "workers": 5}).workers == 5


def test_kubectl_shows_printer_columns_and_field_descriptions(cluster, namespace):
    cluster.create(build_manifest(), namespace)
    cluster.patch("TrainingJob", "job", {"status": {"phase": "Running", "restarts": 7}}, namespace, "status")
    header, row = cluster.kubectl("get", "tj", "-n", namespace).stdout.splitlines()
    assert header.split()[:4] == ["NAME", "PHASE", "WORKERS", "RESTARTS"]
    assert row.split()[:4] == ["job", "Running", "2", "7"]
    assert "the uncompressed mean" in cluster.kubectl("explain", "tj.spec.sync.fidelity").stdout
