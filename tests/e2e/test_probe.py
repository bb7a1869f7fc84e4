import re

import pytest
from typer.testing import CliRunner

from rackline.cli.main import app
from tests.cluster import images

pytestmark = pytest.mark.slow


def test_probe_measures_node_bandwidth_and_deletes_its_job(cluster, namespace):
    flags = [
        f"--image={images.TRAINING_IMAGE}",
        f"--kubeconfig={cluster.env['KUBECONFIG']}",
        f"-n{namespace}",
    ]
    result = CliRunner().invoke(app, ["probe", *flags, "--selector=rackline.dev/rack=r0", "--seconds=0.5"])
    assert result.exit_code == 0, result.output
    assert re.findall(r"# node +(\S+) +(?:at least )?[\d.]+ [MG]bit/s", result.stdout) == ["r0-n0", "r0-n1"]
    assert cluster.list("TrainingJob", namespace) == []
