"""The command against a real API server. There are no kubelets, so a model network gives the measurements."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from rackline.cli.main import app
from rackline.cli.probe import job
from rackline.planner import Inventory, plan_job
from rackline.spec import labels
from tests.probe_model import build_schedule, simulate_measurements


@pytest.fixture
def run_probe(control_plane, namespace):
    def invoke_command(*flags, kubeconfig=control_plane.env["KUBECONFIG"]):
        return CliRunner().invoke(
            app, ["probe", "--image=train", f"--kubeconfig={kubeconfig}", f"-n{namespace}", *flags]
        )

    return invoke_command


@pytest.fixture
def simulated_network(monkeypatch, control_plane):
    """25G nodes in three racks of three. The uplink of r2 is faster than its nodes together."""

    async def run_probe_job(kube, namespace, probe_job, timeout_seconds, log):
        plan = plan_job(
            probe_job,
            Inventory.from_objects(
                {"kind": "Node", **manifest} for manifest in control_plane.list("Node")
            ).take_snapshot(),
        )
        names = json.loads(probe_job.spec.template["spec"]["containers"][0]["command"][-1])["nodes"]
        assert sorted(worker.node for worker in plan.workers) == sorted(names)
        rates = {"r0": 10e9, "r1": 8e9, "r2": 400e9}
        return simulate_measurements(
            build_schedule(3, 3, 3, node_names=names), lambda link: rates.get(link.name, 25e9)
        )

    monkeypatch.setattr(job, "run_probe_job", run_probe_job)


def get_bandwidth_labels(control_plane):
    keys = labels.NIC_BANDWIDTH, labels.UPLINK_BANDWIDTH
    return {
        manifest["metadata"]["name"]: tuple(map(manifest["metadata"]["labels"].get, keys))
        for manifest in control_plane.list("Node")
    }


def test_probe_prints_valid_commands_without_changing_nodes(
    control_plane, nodes, run_probe, simulated_network
):
    nodes.add_racks(3, 3, 3)
    result = run_probe()
    assert result.exit_code == 0, result.output
    assert set(get_bandwidth_labels(control_plane).values()) == {(None, None)}
    assert any("r2  " in line and "at least" in line for line in result.stdout.splitlines())
    control_plane.kubectl(*shlex.split(result.stdout.splitlines()[-1])[1:])
    assert get_bandwidth_labels(control_plane)["r2-n2"] == ("25G", None)


def test_apply_labels_measured_links(control_plane, nodes, run_probe, simulated_network):
    nodes.add_racks(
        3,
        3,
        3,
        labels={labels.UPLINK_BANDWIDTH: "1G"},
        taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}],
    )
    control_plane.patch("Node", "r0-n2", {"spec": {"taints": [{"key": "reserved", "effect": "NoSchedule"}]}})
    result = run_probe("--apply")
    assert result.exit_code == 0, result.output
    labels_by_node = get_bandwidth_labels(control_plane)
    assert [labels_by_node[name] for name in ("r0-n0", "r0-n2", "r1-n0", "r2-n0")] == [
        ("25G", "10G"),
        (None, "10G"),
        ("25G", "8G"),
        ("25G", "1G"),
    ]
    assert "--tolerate reserved" in result.stderr and "its label is too low" in result.stdout


def test_fewer_than_two_nodes_is_rejected(nodes, run_probe):
    nodes.add_racks(1, 2)
    result = run_probe(f"--selector={labels.RACK}=r0")
    assert result.exit_code == 1 and "found 1" in result.stderr


def test_probe_job_startup_timeout_is_reported_and_job_is_deleted(control_plane, namespace, nodes, run_probe):
    nodes.add_racks(2)
    result = run_probe("--timeout=1")
    assert result.exit_code == 1 and "no operator" in result.stderr
    assert control_plane.list("TrainingJob", namespace) == []
