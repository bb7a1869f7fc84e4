"""An unchanged FSDP2 script, between real pods."""

import pytest

from tests.cluster.training import parse_final_loss
from tests.e2e.workloads import TINY_MODEL_ARGS, train_without_rackline

pytestmark = pytest.mark.slow

SCRIPT_ARGS = ["workloads/examples/char_lm_fsdp.py", *TINY_MODEL_ARGS, "--steps=30"]


def test_fsdp_job_matches_stock_loss_and_reports_its_route(cluster, submit_job):
    stock_loss = train_without_rackline(cluster, SCRIPT_ARGS)
    job = submit_job(["python", *SCRIPT_ARGS], workers=3, sync={"strategy": "hierarchical", "codec": "int8"})
    status = job.wait_for_success()
    progress = status["progress"]
    assert (status["attempt"], progress["attached"], progress["step"]) == (0, True, 30)
    assert "once a step, as int8 differences" in progress["reason"]
    assert parse_final_loss(job.read_log()) == pytest.approx(stock_loss, rel=0.005)
