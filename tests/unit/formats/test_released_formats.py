"""Tests that documents written by release 0.1.0 load without losing a key or a value.

The files in `released/` were written by that release, with every field set to a non-default value. Never
regenerate them: when a test here fails, restore the stored key. Later releases may add keys.
"""

import base64
import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from rackline import loops
from rackline.lifecycle.children import build_plan_config_map, read_plan
from rackline.lifecycle.history import build_history_config_map, read_history
from rackline.plan import Plan, Progress
from rackline.spec import TrainingJob

FIXTURE_DIRECTORY = Path(__file__).parent / "released"
JOB_FIXTURES = ["training-job.json", "training-job-parameter-server.json"]


def read_fixture(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_text())


def assert_preserved(stored, dumped, path="$"):
    """Assert that `dumped` has every key and value of `stored`. It may have additional keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in dumped, f"{path}.{key} is missing"
            assert_preserved(value, dumped[key], f"{path}.{key}")
    elif isinstance(stored, list):
        assert len(dumped) == len(stored), path
        for index, item in enumerate(stored):
            assert_preserved(item, dumped[index], f"{path}[{index}]")
    else:
        assert dumped == stored, path


def decode_config_map(config_map):
    """Return `config_map` with its JSON and gzip-compressed JSON entries parsed."""
    return config_map | {
        "data": {key: json.loads(text) for key, text in config_map.get("data", {}).items()},
        "binaryData": {
            key: json.loads(gzip.decompress(base64.b64decode(encoded)))
            for key, encoded in config_map.get("binaryData", {}).items()
        },
    }


@pytest.fixture
def job():
    return TrainingJob.from_object(read_fixture("training-job.json"))


@pytest.mark.parametrize("name", JOB_FIXTURES)
def test_training_job_round_trip_preserves_spec_and_status(name):
    stored = read_fixture(name)
    assert_preserved(stored, TrainingJob.from_object(stored).to_object())


@pytest.mark.parametrize("name", JOB_FIXTURES)
def test_gang_digest_matches_stored_digest(name):
    """Check that the digest is stable, since a change would restart every running job after an upgrade."""
    stored = read_fixture(name)
    assert TrainingJob.from_object(stored).spec.has_gang_digest(stored["status"]["gangDigest"])


@pytest.mark.parametrize(("document_type", "name"), [(Plan, "plan.json"), (Progress, "progress.json")])
def test_json_document_round_trip_preserves_all_keys(document_type, name):
    document = document_type.from_json((FIXTURE_DIRECTORY / name).read_text())
    assert_preserved(read_fixture(name), json.loads(document.to_json()))


def test_plan_config_map_round_trip_preserves_metadata_and_plan(job):
    stored = read_fixture("plan-config-map.json")
    rebuilt = build_plan_config_map(job, read_plan(stored))
    assert_preserved(decode_config_map(stored), decode_config_map(rebuilt))


def test_history_config_map_round_trip_preserves_metadata_and_samples(job):
    stored = read_fixture("history-config-map.json")
    rebuilt = build_history_config_map(job, read_history(stored))
    assert_preserved(decode_config_map(stored), decode_config_map(rebuilt))


def test_checkpoint_from_two_workers_loads_all_arrays_and_values():
    loaded = loops.load(FIXTURE_DIRECTORY / "checkpoint")
    assert isinstance(loaded["weights"], loops.DistArray)
    loaded["weights"] = loaded["weights"].gather()
    expected_arrays = {
        "weights": np.arange(15, dtype=np.float32).reshape(5, 3) / 4,
        "counts": np.array([[1, -2], [3, 4]], np.int16),
        "scalar": np.array(2.5),
        "empty": np.ones((0, 4)),
    }
    for name, expected in expected_arrays.items():
        np.testing.assert_array_equal(loaded.pop(name), expected, strict=True)
    assert loaded == {"step": 7, "options": {"rate": 0.05, "tags": ["a", None]}}
