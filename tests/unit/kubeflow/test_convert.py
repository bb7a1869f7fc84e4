import copy
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from rackline.cli.kubeflow import convert_documents
from rackline.cli.kubeflow.output import dump_yaml
from rackline.cli.main import app
from rackline.spec.loading import InputError, parse_job, read_documents

MANIFEST_DIRECTORY = Path(__file__).parent / "manifests"
PYTORCH_JOB_PATH = MANIFEST_DIRECTORY / "master-and-workers.yaml"
(TRAINING_RUNTIME,) = read_documents(MANIFEST_DIRECTORY / "runtime.yaml")
FOUR_GPU_RESOURCES = {"limits": {"nvidia.com/gpu": 4}}


def build_replicas(count=1, command=("python", "train.py"), policy="OnFailure", **container):
    containers = [{"name": "pytorch", "image": "example.test/a", "command": list(command), **container}]
    return {"replicas": count, "restartPolicy": policy, "template": {"spec": {"containers": containers}}}


def build_pytorch_job(roles, **spec):
    spec = {"pytorchReplicaSpecs": roles, "runPolicy": {"backoffLimit": 2}, **spec}
    return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "job"}, "spec": spec}


def build_train_job(runtime="house-torch", **spec):
    header = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "metadata": {"name": "job"}}
    return header | {"spec": {"runtimeRef": {"name": runtime}, **spec}}


def convert_job(*documents):
    (conversion,) = convert_documents({"in.yaml": documents})
    return conversion.document["spec"], "\n".join(conversion.warnings)


def get_trainer(spec):
    return spec["template"]["spec"]["containers"][0]


def invoke_convert(*arguments, **options):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)], **options)


def test_exported_job_converts_without_warnings_and_other_kinds_are_unchanged():
    result = invoke_convert("--strict", PYTORCH_JOB_PATH)
    assert (result.exit_code, result.stderr) == (0, "")
    settings, job = yaml.safe_load_all(result.stdout)
    assert settings == read_documents(PYTORCH_JOB_PATH)[0]
    assert job["metadata"] == {"name": "resnet", "namespace": "vision", "labels": {"team": "vision"}}
    template = job["spec"].pop("template")
    assert job["spec"] == {
        "workers": 4,
        "processesPerWorker": 8,
        "port": 12345,
        "networkPolicy": {"openPorts": [6006]},
        "maxRestarts": 5,
        "startupDeadlineSeconds": 0,
        "stallTimeoutSeconds": 0,
        "activeDeadlineSeconds": 86400,
        "ttlSecondsAfterFinished": 0,
        "cleanPodPolicy": "All",
        "placement": {"delegate": "volcano", "queue": "research"},
    }
    assert [container["name"] for container in template["spec"]["containers"]] == ["pytorch", "tensorboard"]
    assert template["spec"]["priorityClassName"] == "urgent"
    assert "- |\n" in result.stdout
    assert parse_job(result.stdout.encode(), "output").spec.template == template


def test_bom_and_crlf_input_gives_same_output():
    file_bytes = b"\xef\xbb\xbf" + PYTORCH_JOB_PATH.read_bytes().replace(b"\n", b"\r\n")
    assert invoke_convert("-", input=file_bytes).stdout == invoke_convert(PYTORCH_JOB_PATH).stdout


@pytest.mark.parametrize(
    ("roles", "workers"),
    [
        ({"Master": build_replicas()}, 1),
        ({"Worker": build_replicas(3)}, 3),
        ({"master": build_replicas(), "worker": build_replicas(2)}, 3),
        ({"Master": build_replicas(), "WORKER": build_replicas(2)}, 3),
        ({"Master": build_replicas(None), "Worker": build_replicas(2, policy=None)}, 3),
        ({"Master": build_replicas(), "Worker": build_replicas(0, command=["unused"])}, 1),
    ],
)
def test_worker_count_is_sum_of_replicas(roles, workers):
    spec, warnings = convert_job(build_pytorch_job(roles))
    assert (spec["workers"], spec["port"], warnings) == (workers, 23456, "")
    assert get_trainer(spec)["command"] == ["python", "train.py"]


def test_master_and_worker_differences_are_reported():
    master = build_replicas(policy="Never", args=["--evaluate"], resources=FOUR_GPU_RESOURCES)
    spec, warnings = convert_job(build_pytorch_job({"Master": master, "Worker": build_replicas(2)}))
    assert "args" not in get_trainer(spec)
    for path in ("containers[0].args", "containers[0].resources", "restartPolicy"):
        assert f"{path}; every pod gets the Worker's" in warnings


@pytest.mark.parametrize(
    ("command", "requested", "resources", "expected_process_count", "warning"),
    [
        (["python", "train.py"], None, {"limits": {"cpu": 4}}, 1, None),
        (["python", "train.py"], None, FOUR_GPU_RESOURCES, 1, "set processesPerWorker: 4"),
        (["sh", "-c", "cd /x && python3 train.py"], "2", {}, 1, "set processesPerWorker: 2"),
        (["torchrun", "train.py"], None, FOUR_GPU_RESOURCES, 4, None),
        (["torchrun", "train.py"], "cpu", {"requests": {"cpu": "2500m"}}, 3, None),
        (["torchrun", "--nproc_per_node", "2", "train.py"], "auto", FOUR_GPU_RESOURCES, 2, None),
        (["python", "-m", "torch.distributed.run", "train.py"], "3", {}, 3, None),
        (["/code/start.sh"], None, FOUR_GPU_RESOURCES, 4, "assuming that the command ends in torchrun"),
        (["torchrun", "--rdzv-backend=c10d", "train.py"], "1", {}, 1, None),
        ([], None, {}, 1, "ENTRYPOINT"),
    ],
)
def test_process_count_per_pod_is_preserved(command, requested, resources, expected_process_count, warning):
    roles = {"Worker": build_replicas(2, command, resources=resources)}
    spec, warnings = convert_job(build_pytorch_job(roles, nprocPerNode=requested))
    assert spec["processesPerWorker"] == expected_process_count
    assert warning in warnings if warning else not warnings


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        (["python", "spawn.py"], [("PET_NPROC_PER_NODE", 4, 1), ("WORLD_SIZE", 12, 3)]),
        (["/code/start.sh"], [("WORLD_SIZE", 12, 3)]),
        (["accelerate", "launch", "--num_processes=$(WORLD_SIZE)", "train.py"], [("WORLD_SIZE", 12, 3)]),
        (["torchrun", "train.py"], []),
    ],
)
def test_changed_variable_is_reported_with_old_and_new_values(command, changes):
    roles = {"Master": build_replicas(1, command), "Worker": build_replicas(2, command)}
    _, warnings = convert_job(build_pytorch_job(roles, nprocPerNode="4"))
    assert [
        warning_line.rpartition(": ")[2]
        for warning_line in warnings.splitlines()
        if "and is now" in warning_line
    ] == [f"{name} was {old} under Kubeflow, and is now {new}" for name, old, new in changes]


def test_elastic_policy_converts_to_min_workers():
    elastic = {
        "minReplicas": 1,
        "maxReplicas": 8,
        "maxRestarts": 100,
        "nProcPerNode": 2,
        "rdzvBackend": "c10d",
    }
    job = build_pytorch_job({"Worker": build_replicas(4, ["torchrun", "train.py"])}, elasticPolicy=elastic)
    spec, warnings = convert_job(job)
    assert (spec["workers"], spec["processesPerWorker"], spec["maxRestarts"]) == (4, 2, 100)
    assert spec["minWorkers"] == 1
    assert "for maxReplicas, raise workers to 8" in warnings
    assert "spec.elasticPolicy.rdzvBackend is left out" in warnings


def test_restart_policies_map_to_equivalent_fields():
    assert convert_job(build_pytorch_job({"Worker": build_replicas(policy="Never")}))[0]["maxRestarts"] == 0
    (rule,) = convert_job(build_pytorch_job({"Worker": build_replicas(policy="ExitCode")}))[0][
        "failurePolicy"
    ]["rules"]
    assert (rule["action"], rule["onExitCodes"]["values"]) == ("FailJob", list(range(1, 128)))
    assert "indefinitely" in convert_job(build_pytorch_job({"Worker": build_replicas()}, runPolicy={}))[1]


def test_kubeflow_hostnames_and_labels_are_replaced_or_reported():
    label = {"fieldRef": {"fieldPath": "metadata.labels['training.kubeflow.org/replica-index']"}}
    pod = build_replicas(
        args=["--url=tcp://job-master-0.team.svc:23456", "--out=/logs/job-master-0"],
        env=[{"name": "PEER", "value": "job-worker-1"}, {"name": "INDEX", "valueFrom": label}],
    )
    spec, warnings = convert_job(build_pytorch_job({"Master": pod, "Worker": pod}))
    assert get_trainer(spec)["args"] == ["--url=tcp://$(MASTER_ADDR):23456", "--out=/logs/job-master-0"]
    assert "no pod will be called job-worker-1" in warnings
    assert "does not set training.kubeflow.org/replica-index" in warnings


def test_unknown_fields_are_reported_and_fail_strict_mode():
    job = build_pytorch_job({"Worker": build_replicas() | {"replica": 3}}, future=True)
    job["metadata"]["finalizers"] = ["example.test/keep"]
    lenient, strict = (
        invoke_convert("-", input=yaml.dump(job)),
        invoke_convert("--strict", "-", input=yaml.dump(job)),
    )
    assert (lenient.exit_code, strict.exit_code, lenient.stdout) == (0, 1, strict.stdout)
    for path in ("spec.future", "Specs.Worker.replica", "metadata.finalizers"):
        assert f"{path} is left out" in lenient.stderr


def test_train_job_is_merged_with_runtime():
    settings = {"numNodes": 4, "command": ["torchrun", "mine.py"], "resourcesPerNode": FOUR_GPU_RESOURCES}
    job = build_train_job(
        trainer=settings | {"env": [{"name": "TOKEN", "value": "mine"}]},
        labels={"team": "a"},
        initializer={"dataset": {"storageUri": "hf://example"}},
    )
    original_runtime = copy.deepcopy(TRAINING_RUNTIME)
    (conversion,) = convert_documents({"job.yaml": [job], "runtime.yaml": [TRAINING_RUNTIME]})
    spec, warnings = conversion.document["spec"], "\n".join(conversion.warnings)
    assert conversion.document["metadata"] == {"name": "job", "labels": {"team": "a"}}
    assert (spec["workers"], spec["processesPerWorker"], spec["maxRestarts"]) == (4, 4, 7)
    assert get_trainer(spec) == {
        "name": "node",
        "image": "example.test/torch",
        "command": ["torchrun", "mine.py"],
        "env": [{"name": "KEPT", "value": "1"}, {"name": "TOKEN", "value": "mine"}],
        "resources": FOUR_GPU_RESOURCES,
    }
    for dropped_field in ("spec.initializer", "spec.podGroupPolicy", "job dataset-initializer"):
        assert f"{dropped_field} is left out" in warnings
    assert original_runtime == TRAINING_RUNTIME


VOLUME_MOUNT = {"name": "data", "mountPath": "/data"}
POD_SPEC = {"nodeSelector": {"pool": "a"}, "containers": [{"name": "node", "volumeMounts": [VOLUME_MOUNT]}]}
PATCHED_JOBS = {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": {"spec": POD_SPEC}}}}]}


@pytest.mark.parametrize(
    "overrides",
    [
        {"podSpecOverrides": [{"targetJobs": [{"name": "node"}], **POD_SPEC}]},
        {"podTemplateOverrides": [{"targetJobs": [{"name": "node"}], "spec": POD_SPEC}]},
        {"runtimePatches": [{"manager": "me", "trainingRuntimeSpec": {"template": {"spec": PATCHED_JOBS}}}]},
    ],
)
def test_override_fields_of_each_release_are_applied(overrides):
    spec, _ = convert_job(build_train_job(**overrides), TRAINING_RUNTIME)
    assert spec["workers"] == 2
    assert spec["template"]["spec"]["nodeSelector"] == {"pool": "a"}
    assert (get_trainer(spec)["image"], get_trainer(spec)["volumeMounts"]) == (
        "example.test/torch",
        [VOLUME_MOUNT],
    )


def test_default_runtime_may_be_omitted():
    spec, warnings = convert_job(
        build_train_job("torch-distributed", trainer={"image": "a", "command": ["torchrun", "b"]})
    )
    assert (spec["workers"], spec["port"]) == (1, 29500)
    assert "as Kubeflow ships it" in warnings


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"kind": "TFJob"}, "no PyTorchJob or TrainJob; found TFJob"),
        (build_pytorch_job({}), "needs a Master or a Worker"),
        (
            build_pytorch_job({"Master": build_replicas(), "Workers": build_replicas(3)}),
            "expected at most one Master and one Worker, found ['Master', 'Workers']",
        ),
        (build_pytorch_job({"Worker": build_replicas("many")}), "Worker.replicas"),
        (
            build_pytorch_job({"Worker": build_replicas(comand=["x"])}),
            "containers[0].comand: unknown field; did you mean",
        ),
        (
            build_pytorch_job({"Worker": build_replicas()}, nprocPerNode="lots"),
            "expected a number, auto, cpu or gpu",
        ),
        (build_train_job(), "kubectl get clustertrainingruntime house-torch"),
    ],
)
def test_invalid_input_prints_one_error_and_no_output(document, message):
    result = invoke_convert("-", input=yaml.dump(document))
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("error: standard input: ")
    assert message in result.stderr


def list_field_locations(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from list_field_locations(value[key])


def test_invalid_value_in_any_field_raises_only_input_error():
    overridden = build_train_job(podTemplateOverrides=[{"targetJobs": [{"name": "node"}], "spec": POD_SPEC}])
    for documents in copy.deepcopy([read_documents(PYTORCH_JOB_PATH)[1:], [overridden, TRAINING_RUNTIME]]):
        for parent, key in [
            location for document in documents for location in list_field_locations(document)
        ]:
            original = parent[key]
            for parent[key] in (None, -1, "text", [None], {"a": []}):
                with suppress(InputError):
                    assert dump_yaml(
                        conversion.document
                        for conversion in convert_documents({"in": copy.deepcopy(documents)})
                    )
            parent[key] = original


@pytest.mark.parametrize(
    "resources",
    [
        {"requests": {"cpu": 16}, "claims": [{"name": "gpus"}]},
        {"limits": {"cpu": 16, "deviceclass.resource.kubernetes.io/gpu.example.com": 2}},
    ],
)
def test_process_count_is_unset_for_dra_gpus(resources):
    def convert_command(*command):
        return convert_job(build_pytorch_job({"Worker": build_replicas(2, command, resources=resources)}))

    spec, _ = convert_command("torchrun", "train.py")
    assert "processesPerWorker" not in spec
    spec, warnings = convert_command("python", "train.py")
    assert spec["processesPerWorker"] == 1
    assert "one per claimed GPU" in warnings


@pytest.mark.parametrize(("is_queued", "expected_suspend"), [(True, None), (False, True)])
def test_suspend_is_dropped_only_for_kueue_jobs(is_queued, expected_suspend):
    job_labels = {"kueue.x-k8s.io/priority-class": "high"}
    if is_queued:
        job_labels["kueue.x-k8s.io/queue-name"] = "team-a"
    job = build_pytorch_job({"Worker": build_replicas(2)}, runPolicy={"suspend": True, "backoffLimit": 3})
    job["metadata"]["labels"] = job_labels
    result = invoke_convert("--strict", "-", input=yaml.safe_dump(job))
    assert (result.exit_code, result.stderr) == (0, "")
    converted = yaml.safe_load(result.stdout)
    assert (converted["spec"].get("suspend"), converted["metadata"]["labels"]) == (
        expected_suspend,
        job_labels,
    )
