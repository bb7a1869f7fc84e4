"""500 seeded faults over 50 jobs. Takes another seed as its argument."""

import sys
from collections import Counter

from benchmarks.results import Target, publish_results
from tests.integration.operator.chaos import WORKERS_PER_JOB, ChaosRun
from tests.integration.operator.harness import start_dedicated_cluster

JOB_COUNT, FAULT_COUNT = 50, 500


def main(seed):
    with start_dedicated_cluster() as cluster:
        chaos = ChaosRun(cluster, JOB_COUNT, FAULT_COUNT, seed)
        violations = chaos.run()
    publish_results(
        "chaos",
        title="Chaos",
        method=f"{FAULT_COUNT} faults (seed {seed}) over {JOB_COUNT} jobs of {WORKERS_PER_JOB} pods, on a "
        "real control plane "
        "with simulated nodes that have capacity for nine jobs in ten. Each pod runs the launcher's real "
        "endpoint, with simulated processes. Each kill of the operator or the "
        "API server follows a further crash of a worker by a random fraction of a second. In a "
        "watch gap a pod and a job are deleted while the operator is paused and the API server "
        "restarts. At the end every job must succeed with as many restarts as it had crashes, and "
        "one more job must be able to take every node.",
        rows=[{"Fault": kind, "Times": times} for kind, times in Counter(chaos.faults).most_common()],
        targets=[
            Target(f"Chaos: {kind}", "0", str(len(names)), not names) for kind, names in violations.items()
        ],
    )
    if any(violations.values()):
        sys.exit(str(violations))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
