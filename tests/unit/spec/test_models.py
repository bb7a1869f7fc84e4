from fractions import Fraction
from pathlib import Path

import pytest

from rackline.spec import TrainingJob
from rackline.spec.crd import build_job_schema
from rackline.spec.quantity import parse_quantity
from rackline.spec.reference import render_reference
from rackline.spec.status import Phase, Status, StatusUpdate
from tests.unit.spec.manifests import build_manifest


def test_reference_page_matches_models():
    page = Path(__file__).parents[3] / "docs/trainingjob.md"
    assert page.read_text() == render_reference(), (
        "run: python -m rackline.spec.reference > docs/trainingjob.md"
    )


def test_every_spec_field_has_description():
    def find_undescribed_fields(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            if "description" not in field:
                yield f"{path}.{name}"
            if name != "template":
                yield from find_undescribed_fields(field, f"{path}.{name}")

    assert list(find_undescribed_fields(build_job_schema()["properties"]["spec"], "spec")) == []


def test_from_object_ignores_unknown_fields():
    stored = build_manifest(later=1, sync={"later": 2}) | {"status": {"later": 3}}
    stored["metadata"]["ownerReferences"] = [{"name": "owner"}]
    job = TrainingJob.from_object(stored)
    assert (
        job.spec.compute_gang_digest() == TrainingJob.from_object(build_manifest()).spec.compute_gang_digest()
    )
    assert job.to_object()["metadata"]["ownerReferences"] == [{"name": "owner"}]


@pytest.mark.parametrize(
    ("labels", "pod", "placement", "expected"),
    [
        ({}, {"schedulerName": "default-scheduler"}, {}, "none"),
        ({"kueue.x-k8s.io/queue-name": "a"}, {}, {}, "kueue"),
        ({}, {"schedulerName": "volcano"}, {}, "volcano"),
        ({}, {"schedulingGates": [{"name": "a"}]}, {}, "scheduler"),
        ({}, {"schedulerName": "binpack"}, {"delegate": "none"}, "none"),
    ],
)
def test_delegate_is_inferred_from_labels_and_pod_spec(labels, pod, placement, expected):
    stored = build_manifest(placement=placement)
    stored["metadata"]["labels"] = labels
    stored["spec"]["template"]["spec"] |= pod
    assert TrainingJob.from_object(stored).delegate == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("100m", Fraction(1, 10)),
        (0.1, Fraction(1, 10)),
        ("1.5Gi", 3 * 2**29),
        ("25G", 25 * 10**9),
        ("1E", 10**18),
        ("1E3", 1000),
        (".5k", 500),
    ],
)
def test_parse_quantity_returns_exact_value(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "G", "25g", "1K", "25Gbps", "-1", "1e999999999", "1 G", "1\n", "nan"])
def test_parse_quantity_rejects_invalid_text(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)


def test_status_preserves_unknown_enum_values():
    stored = {"phase": "Resizing", "reason": "Scaled", "lastFailure": {"cause": "Other", "message": ""}}
    status = Status.model_validate(stored)
    assert (status.phase, status.to_object()["reason"], status.last_failure.cause) == (
        "Resizing",
        "Scaled",
        "Other",
    )
    assert Status.model_validate({"phase": "Running"}).phase is Phase.RUNNING


def test_status_update_declares_every_status_field():
    assert StatusUpdate.__annotations__.keys() == Status.model_fields.keys()
