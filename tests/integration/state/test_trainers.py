"""Unchanged Hugging Face and Lightning scripts resume from the job's snapshots."""

from collections import Counter

import pytest

from tests.integration.state.jobs import run_job

pytestmark = pytest.mark.slow

SNAPSHOT_EACH_STEP_ENV = {"RACKLINE_STATE_INTERVAL": "1"}


async def test_hf_trainer_resumes_bitwise_identically_and_preserves_user_checkpoints(tmp_path):
    # An epoch has 5 steps.
    faults = [["kill-pod", "step", 7, 0], ["suspend", "step", 8, 1]]
    job = await run_job(tmp_path, "train_trainer.py", faults=faults, env=SNAPSHOT_EACH_STEP_ENV)
    after_pod_loss, after_suspension = job.resumed_steps
    assert after_pod_loss in (6, 7)
    assert f"stopping after step {after_suspension}\n" in job.output
    digests = {
        *job.list_values("own_resume_digest"),
        *(digest for pair in job.list_values("digests") for digest in pair),
    }
    assert len(digests) == 1
    assert job.list_values("logged_steps") == [[3, 6, 9, 12, 15, 18]] * 2
    assert {path.name for path in (tmp_path / "resumed").iterdir()} == {
        "checkpoint-8",
        "checkpoint-16",
        "checkpoint-18",
    }
    assert "resumes from a checkpoint of its own" in job.status.progress.state_message
    assert job.status.progress.loss == pytest.approx(job.list_values("last_loss")[0], rel=1e-3)


async def test_lightning_resumes_bitwise_identically_within_and_between_epochs(tmp_path):
    # An epoch has 5 steps.
    faults = [["kill-process", "step", 7, 1], ["suspend", "step", 8, 0]]
    job = await run_job(tmp_path, "train_lightning.py", faults=faults, env=SNAPSHOT_EACH_STEP_ENV)
    after_kill, after_suspension = job.resumed_steps
    assert after_kill in (6, 7)
    assert f"stopping after step {after_suspension}\n" in job.output
    (resumed, uninterrupted), _ = job.list_values("digests")
    assert resumed == uninterrupted
    assert [path.name for path in (tmp_path / "resumed").iterdir()] == ["checkpoints"]
    assert job.status.progress.loss == 123.0
    assert job.list_values("probe_steps") == [1]


async def test_trainers_that_count_epochs_keep_their_position_after_resize(tmp_path):
    # An epoch has 40 rows, which is 20 steps on one worker.
    faults = [["scale-2", "trainer-step", 24, 0], ["scale-1", "lightning-step", 12, 0]]
    job = await run_job(tmp_path, "train_resized.py", faults=faults, env=SNAPSHOT_EACH_STEP_ENV, workers=1)
    assert len(job.resumed_steps) == 2

    # The last generation runs the finished Trainer again.
    batches = [batch for batch in job.list_values("trainer_batch") if batch[0] < 2]
    row_counts = Counter(row for _, rows, _ in batches for row in rows)
    assert min(row_counts[row] for row in range(40)) == 2
    assert row_counts.total() in (80, 82)
    last_rate = min(rate for generation, _, rate in batches if generation == 0)
    resumed_rates = [rate for generation, _, rate in batches if generation == 1]
    assert max(resumed_rates) == pytest.approx(last_rate, abs=0.03)
    assert min(resumed_rates) == pytest.approx(1 / 20)

    # Lightning shuffles this loader only if it has several ranks, so the rows can only be counted.
    assert sum(map(len, job.list_values("lightning_batch"))) == 80
