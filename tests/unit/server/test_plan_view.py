from pathlib import Path

from typer.testing import CliRunner

from rackline.cli.main import app

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "workloads" / "examples"


def test_plan_of_loops_job_shows_placement_without_gradient_route():
    arguments = [
        "plan",
        str(EXAMPLES_DIRECTORY / "factorise.yaml"),
        f"--nodes={EXAMPLES_DIRECTORY / 'nodes.yaml'}",
    ]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert "rack b  uplink 100 Mbit/s" in output
    assert not [word for word in ("gradient", "codec", "int8", "reduce", "DDP") if word in output]


def test_plan_prints_non_ascii_node_name_in_ascii_locale():
    nodes = (EXAMPLES_DIRECTORY / "nodes.yaml").read_text().replace("node-a1", "nœud")
    arguments = ["plan", str(EXAMPLES_DIRECTORY / "char-lm.yaml"), "--nodes=-"]
    result = CliRunner(charset="ascii").invoke(app, arguments, nodes.encode(), catch_exceptions=False)
    assert "nœud" in result.stdout_bytes.decode()
