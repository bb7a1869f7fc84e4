"""A complete cluster on one machine: a control plane, DNS and real kubelets, in racks."""

import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster.control_plane import ControlPlane
from tests.cluster.image_store import ImageStore
from tests.cluster.images import RACKLINE_IMAGE, UPGRADE_TAG, build_images
from tests.cluster.machines import CORE_ADDRESS, RackNetwork, require_privileges
from tests.cluster.node import Node
from tests.cluster.tools import CONTAINER_TOOLS
from tests.cluster.waiting import wait_until


class KubeletCluster(ControlPlane):
    """A cluster whose nodes, named r0-n0, r0-n1, r1-n0 and so on, have the test images preloaded.

    All of it runs in private namespaces. The host sees only the API server, on loopback.
    """

    def __init__(
        self,
        directory: Path,
        racks: Sequence[int] = (2, 2),
        *,
        nic_bandwidth: int = 2 * 10**9,
        uplink_bandwidth: int = 10**8,
        is_shaped: bool = False,
        training_env: Mapping[str, str] = frozendict(),
    ):
        """Label the nodes with both bandwidths, in bit/s. `tc` enforces them only if `is_shaped`.

        `training_env` is added to the environment of the training image.
        """
        require_privileges()
        (directory / "logs").mkdir(parents=True, exist_ok=True)
        link_rates = (nic_bandwidth, uplink_bandwidth) if is_shaped else (None, None)
        self.network = RackNetwork(directory / "logs" / "network.log", len(racks), *link_rates)
        self.network.boot()
        super().__init__(
            directory, node_address=CORE_ADDRESS, command_prefix=self.network.get_command_prefix()
        )
        bandwidth_labels = {"rackline.dev/nic-bandwidth": f"{nic_bandwidth // 10**6}M"}
        bandwidth_labels["rackline.dev/uplink-bandwidth"] = f"{uplink_bandwidth // 10**6}M"
        node_racks = [
            (f"r{rack}-n{position}", rack) for rack, size in enumerate(racks) for position in range(size)
        ]
        self._training_env = training_env
        self._image_store = ImageStore(directory / "images" / "store")
        self.nodes = {
            name: Node(self, index, name, rack, bandwidth_labels | {"rackline.dev/rack": f"r{rack}"})
            for index, (name, rack) in enumerate(node_racks)
        }

    def __enter__(self) -> KubeletCluster:
        try:
            self._relay_api_server()
            self._image_store.import_images(
                build_images(self.directory / "images", self._training_env),
                aliases={RACKLINE_IMAGE.replace(":test", f":{UPGRADE_TAG}"): RACKLINE_IMAGE},
                log=self.directory / "logs" / "image-store.log",
            )
            super().__enter__()
            self._start_dns()
            with ThreadPoolExecutor() as pool:
                list(pool.map(self._power_on, self.nodes))
            for node in self.nodes.values():
                self.network.run_command("ip", "route", "add", node.pod_cidr, "via", node.address)
                self._wait_until_ready(node.name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception_info: object) -> None:
        """Stop every process, and delete the images and etcd data. The logs are kept."""
        for node in self.nodes.values():
            node.power_off()
        super().__exit__()
        self.network.halt()
        for name in ("images", "etcd"):
            shutil.rmtree(self.directory / name, ignore_errors=True)

    def fail_node(self, name: str) -> None:
        """Simulate a power failure. The link is removed first, so that peers receive no TCP reset."""
        self.network.disconnect_machine(name)
        self.nodes[name].power_off()

    def restore_node(self, name: str) -> None:
        self._power_on(name)
        self._wait_until_ready(name)

    def _power_on(self, name: str) -> None:
        self.nodes[name].power_on(self.network, self.nodes.values(), self._image_store)

    def _wait_until_ready(self, name: str) -> None:
        def is_schedulable() -> bool:
            node = self.get("Node", name)
            if node is None:
                return False
            conditions = {
                condition["type"]: condition["status"] for condition in node["status"]["conditions"]
            }
            return conditions.get("Ready") == "True" and not node["spec"].get("taints")

        wait_until(is_schedulable, f"node {name}; see {self.directory / 'logs'}", timeout=180, interval=0.25)

    def _relay_api_server(self) -> None:
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            relay = [sys.executable, "-I", Path(__file__).with_name("relay.py"), listener.fileno(), self.port]
            self.network.start_daemon(
                relay, self.directory / "logs" / "relay.log", pass_fds=[listener.fileno()]
            )

    def _start_dns(self) -> None:
        corefile = self.directory / "Corefile"
        corefile.write_text(f""".:53 {{
            bind {CORE_ADDRESS}
            errors
            kubernetes cluster.local in-addr.arpa ip6.arpa {{
                kubeconfig {self.kubeconfig} test
            }}
        }}""")
        coredns = [CONTAINER_TOOLS.get_program("coredns"), "-conf", corefile]
        self.network.start_daemon(coredns, self.directory / "logs" / "coredns.log")
