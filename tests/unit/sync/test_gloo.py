import os
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from rackline.sync.gloo import create_gloo_group


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduling policies")
def test_gloo_threads_use_batch_scheduling_and_the_caller_does_not(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    tasks, policy = Path("/proc/self/task"), os.sched_getscheduler(0)
    existing_tasks = set(tasks.iterdir())
    group = create_gloo_group(dist.HashStore(), 0, 1, timedelta(seconds=60))
    policies = set()
    for task in set(tasks.iterdir()) - existing_tasks:
        with suppress(ProcessLookupError):  # Another test's thread may be exiting.
            policies.add(os.sched_getscheduler(int(task.name)))
    assert (policies, os.sched_getscheduler(0), group.size()) == ({os.SCHED_BATCH}, policy, 1)
