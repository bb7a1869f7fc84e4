import pytest

from tests.integration.recovery.chaos import FAULT_KINDS, ProcessChaosRun


@pytest.mark.slow
async def test_each_fault_and_resize_from_4_to_2_and_back_keep_training_state(tmp_path):
    faults = ["resize", *(fault for fault in FAULT_KINDS if fault != "resize"), "resize"]
    chaos = ProcessChaosRun(tmp_path, faults, seed=1)
    assert {kind: entries for kind, entries in (await chaos.run()).items() if entries} == {}
    assert (chaos.outcomes[0], chaos.outcomes[-1]) == (("resize", 2, 0), ("resize", 4, 0))
    assert chaos.job.status.attempt == 0
