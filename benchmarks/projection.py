"""Cost model projections for large clusters. No value here is measured."""

from benchmarks.results import publish_results
from rackline.plan import RouteRequest
from rackline.plan.cost import estimate_sync_seconds
from rackline.plan.reasons import format_bandwidth
from tests.plans import build_routed_plan

GRADIENT_BYTES = 4 * 10**9
COMPUTE_SECONDS, BACKWARD_FRACTION = 1.0, 2 / 3
GPUS_PER_NODE, NODES_PER_RACK = 8, 4


def estimate_step_seconds(gpus, nic, request):
    racks = (NODES_PER_RACK,) * (gpus // GPUS_PER_NODE // NODES_PER_RACK)
    job = {"processes_per_worker": GPUS_PER_NODE, "accelerated": True, "gradient_bytes": GRADIENT_BYTES}
    exchange = estimate_sync_seconds(build_routed_plan(racks, nic, nic, request, **job))
    return COMPUTE_SECONDS + max(0.0, exchange - COMPUTE_SECONDS * BACKWARD_FRACTION)


def main():
    rows = []
    for nic in (1e10, 2.5e10, 1e11, 4e11):
        rows.append({"NIC and uplink": format_bandwidth(nic)})
        for gpus in (64, 256, 1024, 4096):
            plain = estimate_step_seconds(gpus, nic, RouteRequest("allreduce", "exact"))
            rows[-1][f"{gpus:,} GPUs"] = f"{plain / estimate_step_seconds(gpus, nic, RouteRequest()):.1f}x"
    publish_results(
        "projection",
        title="A projection to GPU clusters (not measured)",
        method=(
            "The cost model's step for plain DDP in rack order, over that of default settings. The model has "
            "a billion fp32 parameters and 1 s of compute a step, of which two thirds can hide the exchange. "
            "Nodes have 8 GPUs, and racks have 4 nodes behind an uplink as fast as one NIC. Codecs are "
            "assumed to run 30 times as fast on a GPU as on one CPU thread. Loss was never checked beyond "
            "4 racks. At 1.0x Rackline gains nothing: the exchange already hides behind backward."
        ),
        rows=rows,
    )


if __name__ == "__main__":
    main()
