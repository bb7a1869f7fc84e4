from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from rackline.cli.main import app
from rackline.client.manifests import JobOptions, apply_options, derive_job_name, parse_override
from tests.integration.operator.harness import build_manifest


def apply_assignments(manifest, *assignments):
    return apply_options(manifest, JobOptions(overrides=dict(map(parse_override, assignments))))


def test_overrides_set_append_and_remove_fields_without_modifying_input():
    manifest = build_manifest(maxRestarts=5)
    result = apply_assignments(
        manifest,
        "spec.workers=8",
        "sync.fidelity=exact",
        "maxRestarts=null",
        r"metadata.labels.example\.com/team='1'",
        "template.spec.containers[0].command[2]=--rate=1e-3",
        "networkPolicy.openPorts=[80, 443]",
    )
    template = result["spec"].pop("template")
    assert result["spec"] == {
        "workers": 8,
        "sync": {"fidelity": "exact"},
        "networkPolicy": {"openPorts": [80, 443]},
    }
    assert result["metadata"]["labels"] == {"example.com/team": "1"}
    assert template["spec"]["containers"][0]["command"] == ["python", "train.py", "--rate=1e-3"]
    assert manifest == build_manifest(maxRestarts=5)


def test_options_replace_command_variables_and_gpus_of_manifest():
    container = {
        "args": ["--old"],
        "env": [{"name": "A", "valueFrom": {}}, {"name": "B", "value": "$(A)"}],
        "resources": {"requests": {"nvidia.com/gpu": 8}, "limits": {"nvidia.com/gpu": 8}},
    }
    options = JobOptions(["sh", "-c", "echo $$"], gpus=2, env={"A": "1"})
    [trainer] = apply_options(build_manifest(container=container), options)["spec"]["template"]["spec"][
        "containers"
    ]
    assert (trainer["command"], "args" in trainer) == (["sh", "-c", "echo $$$$"], False)
    assert trainer["env"] == [{"name": "A", "value": "1"}, {"name": "B", "value": "$(A)"}]
    assert trainer["resources"] == {"requests": {}, "limits": {"nvidia.com/gpu": 2}}


@pytest.mark.parametrize(
    ("command", "expected"),
    [(["python", "src/Train_GPT.py"], "train-gpt"), (["python", "-m", "a"], "job"), (["sh", "_.sh"], "job")],
)
def test_job_name_is_derived_from_script(command, expected):
    assert derive_job_name(command) == expected


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("run", "give a manifest, or --workers"),
        ("run -- python a.py", "give a manifest, or --workers"),
        ("run --workers 2", "give the training command"),
        ("run --workers 2 --set sync.fidelty=exact -- a", "spec.sync.fidelty"),
        ("run --workers 2 --set workers -- a", "expected PATH=VALUE"),
        ("run --workers 2 --set a..b=1 -- a", "not a field path"),
        ("run --workers 2 --set workers.a=1 -- a", "spec.workers is not a mapping"),
        ("run --workers 2 --set template.spec.containers[2].name=a -- a", "only 1 entries"),
        ("run --workers 2 --set metadata=null -- a", "metadata"),
        ("run --workers 2 --set port=[ -- a", "not valid YAML"),
        ("run --workers 2 --env A -- a", "expected NAME=VALUE"),
        ("submit --workers 2 -- a", "--image is required"),
        ("submit --image a --workers 2 --code missing -- a", "does not exist"),
        ("submit job.yaml --include a", "--include requires --code"),
        ("submit job.yaml --follow --dry-run", "cannot be combined"),
    ],
)
def test_invalid_options_print_one_error(line, expected_message):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert expected_message in result.stderr


def test_version_option_prints_package_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"rackline {version('rackline')}\n"
