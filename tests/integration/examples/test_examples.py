"""Runs the DDP examples as plain PyTorch programs, with Rackline unimportable."""

import contextlib
import io
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.cluster import find_free_port
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "workloads" / "examples"
SMALL_MODEL_ARGUMENTS = [
    "--width=32",
    "--layers=1",
    "--context=16",
    "--log-every=5",
    "--checkpoint-every=1000",
    "--steps=150",
]


class TerminatingOutput(io.StringIO):
    """Standard output that sends SIGTERM to the process group when `prefix` is printed."""

    def __init__(self, prefix):
        super().__init__()
        self.prefix = prefix

    def write(self, text):
        if self.prefix and text.startswith(self.prefix):
            os.killpg(0, signal.SIGTERM)
        return super().write(text)


def join_posix_process_group(rank):
    """Move all ranks to a new POSIX process group, so that one signal reaches them at the same time."""
    if rank == 0:
        os.setpgid(0, 0)
    dist.broadcast_object_list(group_ids := [os.getpid()])
    os.setpgid(0, group_ids[0])
    dist.barrier()


def run_char_lm_rank(rank, port, checkpoint_directory, terminate_at):
    join_posix_process_group(rank)
    dist.destroy_process_group()
    os.environ["MASTER_PORT"] = str(port)
    sys.modules["rackline.worker"] = None
    sys.path.insert(0, str(EXAMPLES_DIRECTORY))
    script = str(EXAMPLES_DIRECTORY / "char_lm.py")
    sys.argv = [script, *SMALL_MODEL_ARGUMENTS, f"--checkpoint-dir={checkpoint_directory}"]
    with contextlib.redirect_stdout(TerminatingOutput(terminate_at)) as output:
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as exit_request:
            return exit_request.code, output.getvalue()
    return 0, output.getvalue()


def run_char_lm(checkpoint_directory, terminate_at=None):
    """Return the exit codes and rank 0's output. The ranks get SIGTERM at the line `terminate_at`.

    There are three ranks, because a sum of two floats does not depend on reduction order.
    """
    results = run_ranks(3, run_char_lm_rank, find_free_port(), checkpoint_directory, terminate_at)
    exit_codes, outputs = zip(*results, strict=True)
    return list(exit_codes), outputs[0]


def parse_losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_resume_after_sigterm_produces_identical_weights(tmp_path):
    exit_codes, output = run_char_lm(tmp_path / "uninterrupted")
    assert exit_codes == [0] * 3
    uninterrupted_losses = parse_losses(output)
    assert uninterrupted_losses[-1] < 0.7 * uninterrupted_losses[0]

    exit_codes, _ = run_char_lm(tmp_path / "resumed", terminate_at="step 5 ")
    assert exit_codes == [128 + signal.SIGTERM] * 3
    exit_codes, output = run_char_lm(tmp_path / "resumed")
    assert exit_codes == [0] * 3
    assert "resumed from step" in output
    assert parse_losses(output)[-1] == uninterrupted_losses[-1]
    first, second = (
        torch.load(tmp_path / run / "checkpoint.pt")["model"] for run in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_digits_example_converges(tmp_path):
    (tmp_path / "rackline.py").write_text("raise ImportError")
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]]),
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "RANK": "0",
        "WORLD_SIZE": "1",
    }
    command = [sys.executable, EXAMPLES_DIRECTORY / "digits.py", "--width=8", "--steps=150", "--lr=5e-3"]
    assert parse_losses(subprocess.check_output(command, env=env, text=True))[-1] < 0.4
