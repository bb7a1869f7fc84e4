"""The measurement program on links that the kernel shapes."""

import os
import shutil

import pytest
import torch.distributed as dist

from benchmarks.network import create_rack_network
from benchmarks.training import run_ranks
from rackline.cli.probe.inference import estimate_links
from rackline.worker.probe import measure_flows
from tests.probe_model import build_schedule

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() or not shutil.which("tc"), reason="shaped links need root and iproute2"),
]


def measure_on_rank(nodes, flows):
    return measure_flows(nodes, flows, 0.6, nodes[dist.get_rank()])


def test_probe_measures_shaped_nics_and_bounds_unsaturated_uplink():
    # Rack 1's single node cannot fill an uplink that rack 0's two could.
    schedule, nic, uplink = build_schedule(2, 1), 40e6, 70e6
    with create_rack_network((2, 1), nic, uplink) as network:
        for _ in range(5):  # On a loaded machine the probe correctly reports no measurement.
            estimates = estimate_links(
                schedule, run_ranks(network, measure_on_rank, schedule.node_names, schedule.flows_by_round)[0]
            )
            for estimate in estimates:
                assert estimate.bandwidth < 1.15 * (uplink if estimate.link.level else nic)
                assert not estimate.is_measured or (
                    estimate.link.level == 0 and estimate.bandwidth > 0.75 * nic
                ), estimate
            if any(estimate.is_measured for estimate in estimates):
                return
    pytest.fail(f"nothing was measured: {estimates}")
