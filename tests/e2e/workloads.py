"""Commands and chart settings that the end-to-end tests share."""

from tests.cluster.images import SITE_PACKAGES_MOUNT, STARTUP_MOUNT
from tests.cluster.training import SHARED_MOUNT, parse_final_loss, run_pod

CHART_SETTINGS = ("operator.nodeLossSeconds=3", "operator.progressSeconds=1")
TRAINING_ENV = {
    "PYTHONPATH": f"{SITE_PACKAGES_MOUNT}:{STARTUP_MOUNT}",
    # The fork server then starts only for a restart. tests/integration/recovery covers an earlier start.
    "RACKLINE_PRELOAD_DELAY_SECONDS": "3600",
}

CHAR_LM_SCRIPT = "workloads/examples/char_lm.py"
TINY_MODEL_ARGS = ["--width=32", "--layers=1", "--context=16"]
SHORT_RUN_ARGS = [CHAR_LM_SCRIPT, *TINY_MODEL_ARGS, "--steps=30"]
LONG_RUN_ARGS = [*TINY_MODEL_ARGS, "--steps=120"]
THROTTLED_COMMAND = [
    "python",
    f"{SHARED_MOUNT}/throttled_char_lm.py",
    *LONG_RUN_ARGS,
    "--log-every=1",
    "--checkpoint-every=2",
]
"""Takes at least 0.5 s per step until the test calls `disable_throttling`."""

_FORKING_LAUNCHER = """
import os, runpy, sys, torch, torch._dynamo
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
def run_rank(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    torch.set_num_threads(1)
    runpy.run_path(sys.argv[0], run_name="__main__")
torch.multiprocessing.start_processes(run_rank, nprocs=3, start_method="fork")
"""
"""Imports torch once, where torchrun would import it four times."""


def train_without_rackline(cluster, script_arguments):
    """Return the final loss of a script on three ranks in one standalone pod."""
    return parse_final_loss(run_pod(cluster, ["python", "-c", _FORKING_LAUNCHER, *script_arguments]))


def disable_throttling(shared_directory):
    (shared_directory / "unthrottled").touch()
