import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from rackline.cli.main import app
from rackline.plan import Plan
from rackline.spec.crd import build_crd
from tests.cluster import wait_until
from tests.unit.planner.clusters import build_job, build_node, build_pod, build_rack

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "workloads/examples"
JOB_FILE, NODE_FILE = EXAMPLES_DIRECTORY / "char-lm.yaml", EXAMPLES_DIRECTORY / "nodes.yaml"


def run_cli(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def write_file(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def test_plan_renders_example_tree_and_routes():
    result = run_cli("plan", JOB_FILE, "--nodes", NODE_FILE)
    assert result.exit_code == 0
    for text in (
        "rack b  uplink 100 Mbit/s, adaptive",
        "node-b2  NIC 2 Gbit/s  rank 3",
        "DDP's own all-reduce",
        "Why",
    ):
        assert text in result.stdout


def test_json_output_is_independent_of_input_encoding():
    expected = run_cli("plan", JOB_FILE, "--nodes", NODE_FILE, "-o", "json").stdout
    assert [worker.node for worker in Plan.from_json(expected).workers] == [
        "node-a1",
        "node-a2",
        "node-b1",
        "node-b2",
    ]
    items = yaml.safe_load(NODE_FILE.read_text())["items"]
    encodings = [
        NODE_FILE.read_text().replace("\n", "\r\n").encode("utf-16"),
        yaml.safe_dump_all(reversed(items)).encode("utf-8-sig"),
        json.dumps(
            {"kind": "NodeList", "items": [{k: v for k, v in n.items() if k != "kind"} for n in items]}
        ).encode(),
    ]
    for encoded in encodings:
        assert run_cli("plan", JOB_FILE, "--nodes", "-", "-o", "json", stdin=encoded).stdout == expected


def test_large_job_is_rendered_by_rack_with_markup_escaped(tmp_path):
    nodes = [manifest for name in ("[red]a", "b\x1b[0m") for manifest in build_rack(name, [1] * 40)]
    result = run_cli(
        "plan",
        write_file(tmp_path / "j", build_job(80).to_manifest()),
        "--nodes",
        write_file(tmp_path / "n", nodes),
    )
    assert "rack [red]a  ranks 0-39" in result.stdout
    assert "\x1b" not in result.stdout


def test_unschedulable_job_exits_1_with_reason(tmp_path):
    nodes = write_file(
        tmp_path / "nodes.json", [*build_rack("a", [1, 1], nic="fast"), build_pod("other", "a0")]
    )
    result = run_cli("plan", "-", "--nodes", nodes, stdin=json.dumps(build_job(2).to_manifest()))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "warning: Node a0 has an unreadable label" in result.stderr
    assert "needs 2 workers; the cluster fits 1; 1 node short of nvidia.com/gpu" in result.stderr


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([], "no object has `kind: Node`"),
        ([{"metadata": {"name": "a"}}], "object 1: kind: should be List, Node or Pod"),
        (
            [build_node("a"), build_node("b") | {"kind": "Nodes"}],
            "object 2: kind: should be List, Node or Pod, found 'Nodes'",
        ),
        ([build_node("")], "object 1: metadata.name: is required"),
        ([{"kind": "Node"}], "object 1: metadata.name: is required"),
        ([build_node("a"), build_node("a")], "Node a is listed twice"),
        ([build_node("a", memory="4GB")], "Node a: status.allocatable.memory: '4GB' is not a quantity"),
        ([build_node("a", spec={"taints": [{"key": "k"}]})], "Node a: spec.taints[0].effect: is required"),
        ([{"kind": "Node", "metadata": {"name": "a"}}], "Node a: status.allocatable: is required"),
        (
            NODE_FILE.read_text().replace("labels", "lables"),
            "metadata.lables: unknown field; did you mean labels?",
        ),
        (
            [build_node("a"), build_pod("p", "a", {"cpu": "one"})],
            "Pod p: spec.containers[0].resources.requests.cpu: 'one'",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_node_file_gives_one_error_line(tmp_path, nodes, expected):
    result = run_cli("plan", JOB_FILE, "--nodes", path := write_file(tmp_path / "nodes.yaml", nodes))
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1
    assert line.startswith(f"error: {path}: ")
    assert expected in line


def test_topology_file_is_applied_and_validated(tmp_path):
    slow = write_file(tmp_path / "topology.yaml", "bandwidths: [{level: node, bandwidth: 10M}]")
    nodes = write_file(tmp_path / "nodes.json", build_rack("a", [0] * 4, memory="1Gi"))
    assert "NIC 10 Mbit/s" in run_cli("plan", JOB_FILE, "--nodes", nodes, "--topology", slow).stdout
    write_file(slow, "bandwidth: []")
    assert (
        "did you mean bandwidths?" in run_cli("plan", JOB_FILE, "--nodes", nodes, "--topology", slow).stderr
    )


def test_live_cluster_and_its_dump_give_same_plan(control_plane, nodes, tmp_path):
    nodes.add_racks(2, 3, resources={"cpu": "1"})

    def plan_live():
        return run_cli("plan", JOB_FILE, "--kubeconfig", control_plane.kubeconfig, "-o", "json").stdout

    wait_until(
        lambda: not any(manifest["spec"].get("taints") for manifest in control_plane.list("Node")),
        "ready nodes",
    )
    dump = write_file(
        tmp_path / "dump.yaml", control_plane.kubectl("get", "nodes,pods", "-A", "-o", "yaml").stdout
    )
    assert [worker.node for worker in Plan.from_json(plan_live()).workers] == [
        "r0-n0",
        "r0-n1",
        "r1-n0",
        "r1-n1",
    ]
    assert run_cli("plan", JOB_FILE, "--nodes", dump, "-o", "json").stdout == plan_live()


def test_crd_command_prints_definition():
    assert yaml.safe_load(run_cli("crd").stdout) == build_crd()
