from tests.integration.operator.chaos import ChaosRun
from tests.integration.operator.harness import start_dedicated_cluster


def test_short_chaos_run_violates_no_invariant():
    with start_dedicated_cluster() as cluster:
        chaos = ChaosRun(cluster, jobs=10, faults=25, seed=1)
        assert {kind: names for kind, names in chaos.run().items() if names} == {}
        assert "Traceback" not in chaos.operator.log.read_text(), chaos.operator.read_log_tail()
