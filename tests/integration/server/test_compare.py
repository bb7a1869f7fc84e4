"""`rackline compare`, with real training processes."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.server.harness import RACKLINE_COMMAND

pytestmark = pytest.mark.slow

NODE_FILE = Path(__file__).parents[3] / "workloads" / "examples" / "nodes.yaml"
UNSEEDED_SCRIPT = """
import itertools, random, sys, numpy, torch, rackline.worker
torch.distributed.init_process_group("gloo")
sys.stdout.write(f"draws {sys.argv[1]} {random.random()} {numpy.random.rand()} {torch.rand(1).item()}\\n")
layers = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in itertools.count(1):
    optimizer.zero_grad()
    loss = model(torch.randn(16, 512)).square().mean()
    loss.backward()
    optimizer.step()
    rackline.worker.report(loss=loss, step=step)
"""


def test_compare_pairs_unseeded_runs_and_stops_at_step_limit():
    options = ["--workers=2", f"--nodes={NODE_FILE}", "--steps=10"]
    options.append(
        "--set=template.spec.containers[0].resources.requests.memory=1Gi"
    )  # One worker on each node.
    command = [sys.executable, "-c", UNSEEDED_SCRIPT, "$(RACKLINE_COMPARE_VARIANT)"]
    result = subprocess.run(
        [*RACKLINE_COMMAND, "compare", *options, "--", *command], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    draws = {
        (fields[0], fields[3]): fields[4:]
        for fields in map(str.split, result.stderr.splitlines())
        if "draws" in fields
    }
    for worker in ("worker-0", "worker-1"):
        assert draws[worker, "exact"] == draws[worker, "configured"]
    assert set(draws["worker-0", "exact"]).isdisjoint(draws["worker-1", "exact"])
    rows = [line.split() for line in result.stdout.splitlines() if line[:1].isdecimal()]
    assert [int(row[0]) for row in rows] == list(range(1, 11))
    assert rows[0][1] == rows[0][2]
    assert any(row[1] != row[2] for row in rows), result.stdout
    assert "used no codec" not in result.stdout
    assert "warning" not in result.stdout
