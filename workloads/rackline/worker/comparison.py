"""The runtime's part of `rackline compare`: seeds the random generators, and pauses after a step limit."""

import os
import random
import sys
import threading
import zlib
from collections import Counter
from pathlib import Path
from types import ModuleType

from rackline.import_hooks import ImportHooks
from rackline.worker.recorder import get_recorder

SEED_VARIABLE = "RACKLINE_COMPARE_SEED"
STEP_LIMIT_VARIABLE = "RACKLINE_COMPARE_STEPS"
RESULT_PATH_VARIABLE = "RACKLINE_COMPARE_RESULT"
"""The file in which rank 0 writes its Progress when it reaches the step limit."""


def install_comparison_hooks() -> None:
    """Seed torch, NumPy and `random` as they are imported, if `rackline compare` started this process."""
    if SEED_VARIABLE in os.environ:
        hooks = ImportHooks(before={}, after={"torch": _configure_torch, "numpy.random": _seed_numpy})
        sys.meta_path.insert(0, hooks)
        random.seed(_compute_seed())


def _compute_seed() -> int:
    """Return a seed that is the same in both runs, and differs between ranks as unseeded generators do."""
    # The processes of `mp.spawn` inherit one RANK, but have distinct names.
    multiprocessing = sys.modules.get("multiprocessing")
    process_name = multiprocessing.current_process().name if multiprocessing else "MainProcess"
    return zlib.crc32(f"{os.environ[SEED_VARIABLE]}/{os.environ.get('RANK')}/{process_name}".encode())


def _seed_numpy(module: ModuleType) -> None:
    module.seed(_compute_seed())


def _configure_torch(torch: ModuleType) -> None:
    torch.manual_seed(_compute_seed())
    if STEP_LIMIT_VARIABLE not in os.environ:
        return
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    step_limit = int(os.environ[STEP_LIMIT_VARIABLE])
    step_counts: Counter[int] = Counter()

    # The hook runs before step N + 1, so that the script has already reported the loss of step N.
    def count_step(optimizer: object, *_: object) -> None:
        step_counts[id(optimizer)] += 1
        if step_counts[id(optimizer)] > step_limit:
            _pause_at_step_limit(torch)

    register_optimizer_step_pre_hook(count_step)


def _pause_at_step_limit(torch: ModuleType) -> None:
    """Block until killed. Exiting would fail the peers' collectives, and run the script's cleanup code."""
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        result_path = Path(os.environ[RESULT_PATH_VARIABLE])
        temporary_path = result_path.with_suffix(f".{os.getpid()}")
        temporary_path.write_text(get_recorder().get_progress().to_json(), encoding="utf-8")
        temporary_path.replace(result_path)
    threading.Event().wait()
