from typer.testing import CliRunner

from rackline.cli.main import app
from tests.unit.kubeflow.test_convert import PYTORCH_JOB_PATH


def test_kubectl_applies_output_and_preserves_string_values(control_plane, namespace):
    manifests = PYTORCH_JOB_PATH.read_text().replace("namespace: vision", f"namespace: {namespace}")
    output = CliRunner().invoke(app, ["convert", "-"], input=manifests).stdout
    control_plane.kubectl("apply", "--namespace", namespace, "--filename", "-", input=output)
    assert control_plane.get("TrainingJob", "resnet", namespace)["spec"]["workers"] == 4
    settings = control_plane.get("ConfigMap", "settings", namespace)
    assert settings["data"] == {"rate": "1e-3", "resume": "y", "mask": "0o17"}
