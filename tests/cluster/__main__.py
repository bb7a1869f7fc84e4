"""Runs a test cluster until Ctrl-C: `python -m tests.cluster --racks 2 2`."""

import argparse
import signal
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.cluster import ControlPlane, SimulatedNodes
from tests.cluster.kubelet_cluster import KubeletCluster
from tests.cluster.tools import KUBERNETES_BUNDLE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.cluster", description=__doc__)
    parser.add_argument("--racks", type=int, nargs="*", default=[2, 2], help="the node count of each rack")
    parser.add_argument("--kubelets", action="store_true", help="use real nodes instead of simulated ones")
    parser.add_argument(
        "--shaped", action="store_true", help="with --kubelets: limit links to their labeled bandwidth"
    )
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rackline-cluster-")))
        if arguments.kubelets:
            cluster = stack.enter_context(
                KubeletCluster(directory, arguments.racks, is_shaped=arguments.shaped)
            )
        else:
            cluster = stack.enter_context(ControlPlane(directory))
            stack.enter_context(SimulatedNodes(cluster).run_kubelet_loop()).add_racks(*arguments.racks)
        print(
            f"export KUBECONFIG={cluster.kubeconfig} PATH={KUBERNETES_BUNDLE.ensure_installed()}/bin:$PATH",
            flush=True,
        )
        signal.pause()


if __name__ == "__main__":
    main()
