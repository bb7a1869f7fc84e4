"""Step and loss reporting for a script that does not import Rackline."""

import pytest

from tests.unit.worker.pods import TORCH_ENV

SINGLE_PROCESS_SCRIPT = """import torch
weight = torch.ones((), requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0)
for step in range(1, 6):
    (weight * step).backward()
    optimizer.step()"""


@pytest.mark.slow
def test_script_without_process_group_reports_steps_and_loss(pods):
    pod = pods.start_pod(["python", "-c", SINGLE_PROCESS_SCRIPT], env=TORCH_ENV)
    pod.wait_for_lines()
    progress = pod.read_final_progress()
    assert (progress.step, progress.loss, progress.attached) == (5, 5.0, False)
    assert "no process group" in progress.reason
