import json
from dataclasses import replace

import pytest

from rackline.plan import Aggregator, DocumentError, Fabric, Plan, Progress
from tests.plans import build_placed_plan, build_routed_plan

# Stored by operators of format 1. Never edit: every later release must read every key.
FORMAT_1_PLAN = """{"version":1,"job":"j","attempt":2,"token":"t","port":29500,"strategy":"hierarchical",
"offload":"none","fidelity":"high","staleness":0,"processesPerWorker":2,"accelerated":false,
"gradientBytes":null,"levels":[{"name":"node","codec":"int8","stage":"mesh","bandwidths":{"a":1e9}}],
"workers":[{"node":"a","index":1,"host":"h1","domains":["a"]},{"node":"b","index":0,"host":"h0","domains":["b"]}],
"servers":[],"aggregators":[],"engineCores":0,"fabric":null,
"alternatives":[{"strategy":"allreduce","codecs":["none"],"stages":["mesh"],"offload":"none"}],
"env":{"NCCL_DEBUG":"WARN"},"reasons":["Because."]}"""


def test_format_1_plan_loads_with_every_key():
    stored, loaded = json.loads(FORMAT_1_PLAN), Plan.from_json(FORMAT_1_PLAN).to_dict()
    for stored_worker, loaded_worker in zip(stored.pop("workers"), loaded["workers"], strict=True):
        assert stored_worker.items() <= loaded_worker.items()
    assert stored.items() <= loaded.items()


def test_plan_round_trips_through_json():
    plan = replace(
        build_routed_plan(nic=2e9, uplink=1e8),
        aggregators=(Aggregator("a", domains=("a", "r0"), memory=1 << 20, workers=(0, 1)),),
        fabric=Fabric("torus", (2, 2), ((0, 0), (0, 1), (1, 0), (1, 1)), ("eth0", "eth1")),
    )
    assert Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plan_loads_from_powershell_encodings(encoding):
    assert Plan.from_json(FORMAT_1_PLAN.encode(encoding)) == Plan.from_json(FORMAT_1_PLAN)


def test_unknown_fields_are_ignored():
    assert Progress.from_dict({"step": 3, "novel": 1}) == Progress(step=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Plan.version: expected 1, found 2"),
        ({"workers": [{"node": 7}]}, r"Plan.workers\[0\].node: expected str"),
        ({"workers": []}, "at least one worker"),
        ({"levels": []}, "one domain for each level"),
        ({"port": True}, "Plan.port: expected int"),
    ],
)
def test_invalid_plan_error_includes_field_path(change, message):
    with pytest.raises(DocumentError, match=message):
        Plan.from_dict(build_placed_plan().to_dict() | change)


@pytest.mark.parametrize(
    "text", ['{"loss": NaN}', '{"loss": 1e999}', '{"step": 1%s}' % ("0" * 400), "[" * 10**5]
)
def test_malformed_progress_is_rejected(text):
    with pytest.raises(DocumentError):
        Progress.from_json(text)
