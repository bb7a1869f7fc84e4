"""A script with several trainers, restarted under a real StateService."""

import os
from dataclasses import replace

import torch

from rackline.worker.context import NODE_RANK_VARIABLE, ProcessContext
from rackline.worker.state.automatic import create_checkpointer, delete_checkpoints
from tests.cluster import find_free_port
from tests.plans import build_placed_plan
from tests.ranks import run_ranks
from tests.unit.state.test_service import Launcher


def run_folds(rank, directory, finished_folds, failing_fold):
    """Train the other folds with equal settings, and return the fold whose state each one has restored."""
    os.environ[NODE_RANK_VARIABLE] = "0"
    restored_folds = {}
    for fold in sorted({0, 1, 2} - finished_folds):
        checkpointer = create_checkpointer(ProcessContext(directory), "settings", str(directory.root), "")
        state = checkpointer and checkpointer.restore_state(dict)
        restored_folds[fold] = state["fold"].item() if state else None
        if checkpointer:
            checkpointer.commit_step(lambda fold=fold: {"fold": torch.tensor(fold)})
            checkpointer.close()
        if fold == failing_fold:
            break
        if checkpointer:
            delete_checkpoints(checkpointer)
    return restored_folds


def test_script_that_skips_finished_folds_never_restores_state_of_another_fold(tmp_path):
    plan = build_placed_plan((1,))
    plan = replace(plan, workers=(replace(plan.workers[0], launcher_port=find_free_port()),))
    launcher = Launcher(tmp_path / "pod", plan, 0)

    def run_generation(generation, finished_folds, failing_fold):
        generation_plan = replace(plan, generation=generation)
        launcher.directory.reset_generation(generation_plan)
        launcher.service.start_generation(generation_plan, 0, generation)
        return run_ranks(1, run_folds, launcher.directory, finished_folds, failing_fold)[0]

    assert run_generation(0, set(), failing_fold=1) == {0: None, 1: None}
    assert run_generation(1, {0}, failing_fold=1) == {1: None}
    assert run_generation(2, {0}, failing_fold=None) == {1: 1, 2: None}
