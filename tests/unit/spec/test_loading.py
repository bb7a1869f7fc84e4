import codecs
import io
import json
import sys
import tracemalloc

import pytest
import yaml

from rackline.spec import TrainingJob
from rackline.spec.loading import InputError, load_job, parse_documents, parse_job, read_job
from tests.unit.spec.manifests import INVALID_SPECS, VALID_SPECS, build_manifest

VALID_YAML = """\
apiVersion: rackline.dev/v1alpha1
kind: TrainingJob
metadata:
  name: job
  annotations: {note: "naïve 🚀", day: 2026-01-02, at: 1:30, on: =}
spec:
  workers: 2
  template:
    spec:
      containers:
        - name: train
          command: [python, train.py]
          resources: {requests: {cpu: 0.5}, limits: {cpu: 0.5}}
"""
VALID_JSON = json.dumps(parse_documents(VALID_YAML.encode(), "")[0], indent="\t")
NAMESPACE_YAML = "apiVersion: v1\nkind: Namespace\nmetadata: {name: a}\n"

FILE_VARIANTS = {
    "crlf": VALID_YAML.replace("\n", "\r\n").encode(),
    "bom": codecs.BOM_UTF8 + VALID_YAML.encode(),
    "powershell": VALID_YAML.replace("\n", "\r\n").encode("utf-16"),
    "comments": ("# a job\n" + VALID_YAML.replace("workers: 2", "workers: 2  # two")).encode(),
    "anchors": VALID_YAML.replace("{cpu: 0.5}, limits: {cpu: 0.5}", "&r {cpu: 0.5}, limits: *r").encode(),
    "merge": VALID_YAML.replace("limits: {cpu: 0.5}", "limits: {<<: {cpu: 9}, cpu: 0.5}").encode(),
    "documents": f"---\n{NAMESPACE_YAML}---\n{VALID_YAML}---\n# nothing\n".encode(),
    "json": VALID_JSON.encode(),
    "json with bom": VALID_JSON.encode("utf-8-sig"),
    "json from powershell": VALID_JSON.encode("utf-16"),
    "list": f'{{"kind": "List", "items": [{VALID_JSON}]}}'.encode(),
    "empty keys": VALID_YAML.replace("  name: job\n", "  name: job\n  labels:\n")
    .replace("  workers: 2\n", "  workers: 2\n  maxRestarts:\n  placement:\n  sync:\n    codec:\n")
    .encode(),
    "with status": (VALID_YAML + "status: {phase: Running, ofALaterRelease: 1}\n").encode(),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_parse_to_same_job(variant):
    assert parse_job(FILE_VARIANTS[variant], "job.yaml") == parse_job(VALID_YAML.encode(), "job.yaml")


def test_dates_times_and_keys_remain_strings():
    annotations = parse_job(VALID_YAML.encode(), "job.yaml").metadata.annotations
    assert annotations == {"note": "naïve 🚀", "day": "2026-01-02", "at": "1:30", "on": "="}


def test_aliased_values_are_copied():
    resources = parse_job(FILE_VARIANTS["anchors"], "job.yaml").spec.template["spec"]["containers"][0][
        "resources"
    ]
    assert resources["requests"] is not resources["limits"]


def test_read_job_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FILE_VARIANTS["powershell"])))
    assert read_job("-").name == "job"


ALIAS_BOMB_YAML = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 30))
MERGE_BOMB_YAML = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i}: &a{i} {{<<: [{f'*a{i - 1},' * 9}]}}\n" for i in range(1, 30)
)

INVALID_INPUTS = [
    (VALID_YAML.replace("workers", "worker"), "spec.worker: unknown field; did you mean workers?"),
    (VALID_YAML + "  max_restarts: 1\n", "spec.max_restarts: unknown field; did you mean maxRestarts?"),
    (VALID_YAML + "  sync: {colour: 1}\n", "spec.sync.colour: unknown field; the fields here are strategy, "),
    (VALID_YAML.replace("command", "comand"), "containers[0].comand: unknown field; did you mean command?"),
    (VALID_YAML.replace("limits", "limit"), "resources.limit: unknown field; did you mean limits?"),
    (VALID_YAML.replace("annotations", "anotations"), "metadata.anotations: unknown field; did you mean"),
    (VALID_YAML.replace("containers", "container"), "spec.template: needs spec.containers"),
    (VALID_YAML.replace("[python, train.py]", "python train.py"), "command: expected a list"),
    (
        VALID_YAML.replace("train.py]", "train.py, 3]"),
        "command[2]: expected a string, found 3; put it in quotes",
    ),
    (VALID_YAML + "          env: [{value: a}]\n", "env[0].name: is required"),
    (VALID_YAML.replace("{cpu: 0.5}}", "{memory: 4GB}}"), "limits.memory: '4GB' is not a quantity"),
    (VALID_YAML.replace("workers: 2", 'workers: "2"'), "spec.workers: expected an integer, without quotes"),
    (VALID_YAML.replace("name: job", "name: My_Job"), "metadata.name: use lower-case letters"),
    (VALID_YAML.replace("  name: job\n", ""), "metadata.name: is required"),
    (VALID_YAML.replace("kind: TrainingJob\n", ""), "kind: is required; add `kind: TrainingJob`"),
    (VALID_YAML.replace("TrainingJob", "Trainingjob"), "kind: should be 'TrainingJob'"),
    (VALID_YAML + "  workers: 3\n", "line 14: the key 'workers' appears twice"),
    ('{"kind": "TrainingJob", "kind": "Pod"}', "the key 'kind' appears twice"),
    (VALID_YAML.replace("  workers", "\tworkers"), "line 7: not valid YAML"),
    (VALID_YAML.replace("workers: 2", "workers:\xa02"), r"check '  workers:\xa02' and '  template:'"),
    (VALID_YAML.replace("2\n", "!!python/object:os.system {}\n"), "not valid YAML"),
    (f"{VALID_YAML}---\n{VALID_YAML}", "holds 2 TrainingJobs"),
    ("apiVersion: kubeflow.org/v1\nkind: PyTorchJob\n", "`rackline convert`"),
    (VALID_YAML.replace("name: job", "name:"), "metadata.name: is required; add it"),
    (VALID_YAML.replace("workers: 2", "workers:"), "spec.workers: is empty; give it a value"),
    (VALID_YAML + "  snyc:\n", "spec.snyc: unknown field; did you mean sync?"),
    (VALID_YAML + "  sync: {gradientSize: 400m}\n", "400m is in thousandths of a byte; write 400M or 400Mi"),
    (NAMESPACE_YAML, "only Namespace"),
    ("# nothing\n", "it is empty"),
    ("just some words", "expected a Kubernetes object"),
    ("? [a]\n: b\n", "not valid YAML"),
    ("a: &a [*a]\n", "does not follow a finished &a"),
    (ALIAS_BOMB_YAML, "aliases expand to too much"),
    (MERGE_BOMB_YAML, "aliases expand to too much"),
    ("[" * 200_000, "nested more than 100 deep"),
    ("- " * 200_000, "nested more than 100 deep"),
    ("#" * (2**20 + 1), "larger than the limit of 1 MiB"),
]


@pytest.mark.parametrize(
    ("text", "expected"), INVALID_INPUTS, ids=[expected for _, expected in INVALID_INPUTS]
)
def test_invalid_input_error_includes_source_field_path_and_fix(text, expected):
    with pytest.raises(InputError) as error:
        parse_job(text.encode(), "job.yaml")
    message = str(error.value)
    assert message.startswith("job.yaml: ")
    assert expected in message
    assert "\n" not in message


def test_unsupported_encoding_error_suggests_utf8():
    with pytest.raises(InputError, match="save it as UTF-8"):
        parse_job(VALID_YAML.encode("cp1252", "ignore"), "job.yaml")


def test_missing_file_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: No such file"):
        read_job(tmp_path / "absent.yaml")


@pytest.mark.parametrize("spec", VALID_SPECS)
def test_job_round_trips_through_manifest(spec):
    job = load_job(build_manifest(**spec), "test")
    assert parse_job(yaml.safe_dump(job.to_manifest()).encode(), "test") == job
    assert TrainingJob.from_object(job.to_object()) == job


@pytest.mark.parametrize(("spec", "cause"), INVALID_SPECS)
def test_load_job_rejects_invalid_specs(spec, cause):
    with pytest.raises(InputError, match=cause):
        load_job(build_manifest(**spec), "test")


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_oversized_list_is_rejected_with_bounded_memory():
    manifest = build_manifest(networkPolicy={"openPorts": [0] * 520_000})

    def assert_rejected():
        with pytest.raises(InputError, match="limit of 20000 fields and list entries"):
            load_job(manifest, "job.json")

    assert measure_peak_bytes(assert_rejected) < 2**20


def test_yaml_peak_memory_is_below_ten_times_file_size():
    def build_node(index):
        conditions = [{"type": f"Condition{number}", "status": "False"} for number in range(5)]
        labels = {"kubernetes.io/hostname": f"node-{index}", "rackline.dev/rack": f"rack-{index // 16}"}
        metadata = {"name": f"node-{index}", "labels": labels}
        return {"kind": "Node", "metadata": metadata, "status": {"conditions": conditions}}

    nodes = [build_node(index) for index in range(1000)]
    data = yaml.dump({"kind": "List", "items": nodes}, Dumper=yaml.CSafeDumper).encode()
    assert parse_documents(data, "nodes.yaml") == nodes
    assert measure_peak_bytes(lambda: parse_documents(data, "nodes.yaml")) < 10 * len(data)
