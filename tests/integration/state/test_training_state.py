"""TrainingState in real processes, through the launchers and the lifecycle."""

import sys

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.integration.compatibility.environment import ensure_oldest_environment
from tests.integration.state.jobs import run_job

pytestmark = pytest.mark.slow

# Measured intervals depend on the machine's load.
SNAPSHOT_EACH_STEP_ENV = {"RACKLINE_STATE_INTERVAL": "1"}


def assert_bitwise_identical_to_uninterrupted_run(job, rank_count):
    digests = job.list_values("digests")
    assert len(digests) == rank_count
    assert [resumed for resumed, _ in digests] == [uninterrupted for _, uninterrupted in digests]


def assert_no_step_is_repeated(job):
    steps = [step for rank, step, *_ in job.list_values("trained") if rank == 0]
    assert steps == list(range(1, len(steps) + 1))


async def test_ddp_repeats_at_most_one_step_per_fault_and_is_bitwise_identical(tmp_path):
    faults = [
        ["kill-process", "commit", 5, 2],
        ["kill-process", "restore", 1, 1],
        ["kill-pod", "step", 9, 0],
        ["raise-error", "restore", 3, 2],
    ]
    job = await run_job(
        tmp_path, "train_state.py", "ddp", faults=faults, env=SNAPSHOT_EACH_STEP_ENV, workers=3
    )
    after_torn_commit, *_, after_pod_loss = job.resumed_steps
    assert after_torn_commit == 4
    assert after_pod_loss in (8, 9)
    assert len(list(tmp_path.glob("fault-*"))) == len(faults)
    assert_bitwise_identical_to_uninterrupted_run(job, 3)
    assert "not kept" not in job.output


async def test_fsdp_resumes_bitwise_identically_from_backup_and_directory(tmp_path):
    directory = tmp_path / "checkpoints"
    (directory / "step-1-own").mkdir(parents=True)
    faults = [["kill-pod", "step", 9, 0], ["suspend", "step", 14, 1]]
    arguments = ["fsdp", f"--directory={directory}"]
    job = await run_job(
        tmp_path, "train_state.py", *arguments, faults=faults, env={"RACKLINE_STATE_INTERVAL": "3"}
    )
    after_pod_loss, after_suspension = job.resumed_steps
    assert 9 - 3 <= after_pod_loss <= 9
    assert f"stopping after step {after_suspension}\n" in job.output
    assert_bitwise_identical_to_uninterrupted_run(job, 2)

    assert (directory / "step-1-own").exists()
    (checkpoint,) = directory.glob("training-state-0/*")
    dcp_to_torch_save(checkpoint, tmp_path / "whole.pt")
    assert torch.load(tmp_path / "whole.pt")["model.3.weight"].shape == (257, 257)


async def test_fsdp_reshards_on_resize_without_lost_step(tmp_path):
    faults = [["scale-1", "step", 4, 0], ["scale-2", "step", 12, 0]]
    env = {"RACKLINE_STATE_INTERVAL": "5"}
    job = await run_job(tmp_path, "train_state.py", "fsdp", faults=faults, env=env, workers=3, minWorkers=1)
    trained = {step: digest for _, step, digest, _ in job.list_values("trained")}
    restored = job.list_values("restored")
    assert sorted(rank for rank, *_ in restored) == [0, 0, 1]
    assert all(digest == trained[step] for _, step, digest, _ in restored)
    assert_no_step_is_repeated(job)


async def test_each_rank_restores_its_error_feedback_residuals(tmp_path):
    faults = [["kill-pod", "step", 5, 1]]
    sync = {"strategy": "hierarchical", "codec": "int4"}
    job = await run_job(
        tmp_path, "train_state.py", "ddp", "--steps=7", faults=faults, env=SNAPSHOT_EACH_STEP_ENV, sync=sync
    )
    trained, restored = job.list_values("trained"), job.list_values("restored")
    assert len(restored) == 2
    assert all(row in trained and row[3] > 0 for row in restored)


async def test_state_over_memory_budget_is_reported_and_written_to_directory_on_oldest_torch(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "executable", str(ensure_oldest_environment()))
    arguments = ["ddp", "--steps=8", f"--directory={tmp_path / 'checkpoints'}"]
    env = {"RACKLINE_STATE_MEMORY_BYTES": "100000", "RACKLINE_PRELOAD_AT_START": "false"}
    job = await run_job(
        tmp_path, "train_state.py", *arguments, faults=[["suspend", "step", 3, 0]], env=env, workers=1
    )
    assert "RACKLINE_STATE_MEMORY_BYTES leaves" in job.status.progress.state_message
    assert_no_step_is_repeated(job)
    assert_bitwise_identical_to_uninterrupted_run(job, 1)
