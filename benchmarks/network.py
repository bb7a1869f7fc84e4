"""Small shaped networks of Linux network namespaces, with no route out. They need root and iproute2."""

import itertools
import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from rackline.plan import Plan

_network_ids = itertools.count()


def _run_command(*arguments: object) -> str:
    command = " ".join(map(str, arguments)).split()
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _limit_bandwidth(namespace: str, device: str, rate: float | None) -> None:
    if rate:
        # The bucket holds 2 ms of traffic, and never less than one offloaded TCP segment.
        burst = max(96_000, int(rate / 8 * 0.002))
        _run_command(
            "tc -n",
            namespace,
            "qdisc replace dev",
            device,
            f"root tbf rate {rate:.0f}bit burst {burst} latency 100ms",
        )


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    rack: int = 0
    nic: float | None = None
    coordinate: tuple[int, ...] = ()

    def wrap_command(self, *command: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *command]

    def enter_namespace(self) -> None:
        """Move the calling thread, and the threads that it starts later, into this host's namespace."""
        with Path("/run/netns", self.namespace).open() as namespace_file:
            os.setns(namespace_file, os.CLONE_NEWNET)


@dataclass
class Network:
    """Hosts and switches. Each host's first interface is eth0. Rates are bit/s each way, or None."""

    core: str
    uplink: float | None = None
    hosts: list[Host] = field(default_factory=list)

    def add_host(self, **host_fields: object) -> Host:
        index = len(self.hosts)
        host = Host(f"{self.core}-{index}", f"198.18.0.{index + 1}", **host_fields)
        _run_command("ip netns add", host.namespace)
        self.hosts.append(host)
        _run_command("ip -n", host.namespace, "link set lo up")
        return host

    def add_switch(self, name: str) -> None:
        _run_command("ip -n", self.core, "link add", name, "up type bridge")

    def connect_host(self, host: Host, device: str, switch: str) -> None:
        port = f"h{self.hosts.index(host)}{device}"
        _create_veth_pair(self.core, port, host.namespace, device, host.nic)
        _run_command("ip -n", self.core, "link set", port, "master", switch)

    def add_slow_link(self, first: int, second: int, rate: float) -> None:
        """Route the traffic between hosts `first` and `second` over a direct link of `rate` bit/s."""
        first_host, second_host = self.hosts[first], self.hosts[second]
        _create_veth_pair(first_host.namespace, f"to{second}", second_host.namespace, f"to{first}", rate)
        directions = ((first_host, second_host, f"to{second}"), (second_host, first_host, f"to{first}"))
        for source, destination, device in directions:
            _enable_forwarding(source)
            route = f"{destination.address} dev {device} src {source.address}"
            _run_command("ip -n", source.namespace, "route add", route)

    def set_uplink_bandwidth(self, bandwidth: float) -> None:
        """Change every rack's uplink to `bandwidth` bit/s."""
        for rack, end in itertools.product({host.rack for host in self.hosts}, ("up", "down")):
            _limit_bandwidth(self.core, f"{end}{rack}", bandwidth)

    def read_uplink_bytes(self) -> int:
        """Return the bytes that have left all racks, from the kernel's interface counters."""
        links = json.loads(_run_command("ip -n", self.core, "-s -j link"))
        return sum(link["stats64"]["tx"]["bytes"] for link in links if link["ifname"].startswith("up"))

    def read_received_bytes(self, host: int) -> int:
        (link,) = json.loads(_run_command("ip -n", self.hosts[host].namespace, "-s -j link show eth0"))
        return link["stats64"]["rx"]["bytes"]


def _create_veth_pair(
    local_namespace: str, local_device: str, peer_namespace: str, peer_device: str, rate: float | None
) -> None:
    _run_command(
        "ip -n",
        local_namespace,
        "link add",
        local_device,
        "type veth peer name",
        peer_device,
        "netns",
        peer_namespace,
    )
    for namespace, device in ((local_namespace, local_device), (peer_namespace, peer_device)):
        _run_command("ip -n", namespace, "link set", device, "up")
        _limit_bandwidth(namespace, device, rate)


def _enable_forwarding(host: Host) -> None:
    """Enable IP forwarding on `host`. These sysctls apply only to its network namespace."""
    script = "cd /proc/sys/net/ipv4; echo 1 >ip_forward; echo 0 | tee conf/*/rp_filter conf/*/send_redirects"
    subprocess.run(host.wrap_command("sh", "-ec", script), check=True, stdout=subprocess.DEVNULL)


@contextmanager
def _create_network(uplink: float | None = None) -> Iterator[Network]:
    if os.geteuid() or not shutil.which("tc"):
        raise SystemExit("Shaped networks need root and iproute2 (apt-get install iproute2).")
    network = Network(f"rackline{os.getpid()}x{next(_network_ids)}", uplink)
    _run_command("ip netns add", network.core)
    try:
        yield network
    finally:
        for namespace in (network.core, *(host.namespace for host in network.hosts)):
            _run_command("ip netns del", namespace)


@contextmanager
def create_rack_network(
    sizes: Sequence[int],
    nic: float | None,
    uplink: float | None = None,
    extra: Sequence[tuple[int, float | None]] = (),
) -> Iterator[Network]:
    """Create racks of `sizes` hosts under one spine. `extra` appends hosts, each as (rack, NIC rate)."""
    host_specs = [(rack, nic) for rack, size in enumerate(sizes) for _ in range(size)] + list(extra)
    with _create_network(uplink) as network:
        network.add_switch("spine")
        for rack in range(len(sizes)):
            network.add_switch(f"rack{rack}")
            _create_veth_pair(network.core, f"up{rack}", network.core, f"down{rack}", uplink)
            _run_command("ip -n", network.core, f"link set up{rack} master rack{rack}")
            _run_command("ip -n", network.core, f"link set down{rack} master spine")
        for rack, rate in host_specs:
            host = network.add_host(rack=rack, nic=rate)
            network.connect_host(host, "eth0", f"rack{rack}")
            _run_command("ip -n", host.namespace, "addr add", f"{host.address}/24", "dev eth0")
        yield network


@contextmanager
def create_plan_network(plan: Plan) -> Iterator[tuple[Network, Plan]]:
    """Create the tree of links between the workers of `plan`. Yield it, and `plan` with addresses."""
    with _create_network() as network:
        network.add_switch("spine")
        switches, addresses = {(): "spine"}, {}
        for path in dict.fromkeys(worker.domains for worker in plan.workers):
            for depth in reversed(range(1, len(path))):
                if path[depth:] not in switches:
                    switch = switches[path[depth:]] = f"s{len(switches)}"
                    network.add_switch(switch)
                    rate = plan.levels[depth].bandwidths.get(path[depth])
                    _create_veth_pair(network.core, f"up{switch}", network.core, f"down{switch}", rate)
                    _run_command("ip -n", network.core, f"link set up{switch} master {switch}")
                    parent = switches[path[depth + 1 :]]
                    _run_command("ip -n", network.core, f"link set down{switch} master {parent}")
            host = network.add_host(nic=plan.levels[0].bandwidths.get(path[0]))
            network.connect_host(host, "eth0", switches[path[1:]])
            _run_command("ip -n", host.namespace, "addr add", f"{host.address}/24", "dev eth0")
            addresses[path] = host.address
        workers = tuple(replace(worker, host=addresses[worker.domains]) for worker in plan.workers)
        yield network, replace(plan, workers=workers)


@contextmanager
def create_fabric_network(kind: str, shape: Sequence[int], port: float) -> Iterator[Network]:
    """Create a BCube or a torus whose hosts forward for each other on shortest paths.

    Dimension N has the interface `eth<N>`; a torus also has `eth<N>m`, to the lower neighbor.
    Hosts are in ring order: each is adjacent to the next.
    """
    with _create_network() as network:
        hosts = {
            coordinate: network.add_host(nic=port, coordinate=coordinate)
            for coordinate in _iterate_ring_order(shape)
        }
        for (coordinate, host), dimension in itertools.product(hosts.items(), range(len(shape))):
            if kind == "torus":
                upper_neighbor = hosts[
                    _replace_digit(coordinate, dimension, (coordinate[dimension] + 1) % shape[dimension])
                ]
                _create_veth_pair(
                    host.namespace, f"eth{dimension}", upper_neighbor.namespace, f"eth{dimension}m", port
                )
            elif coordinate[dimension] == 0:
                network.add_switch(switch := f"s{dimension}x{network.hosts.index(host)}")
                for digit in range(shape[dimension]):
                    network.connect_host(
                        hosts[_replace_digit(coordinate, dimension, digit)], f"eth{dimension}", switch
                    )
        for coordinate, host in hosts.items():
            _enable_forwarding(host)
            lines = [
                f"addr add {_get_address(host, dimension)}/32 dev eth{dimension}"
                for dimension in range(len(shape))
            ]
            for target in (target for target in hosts if target != coordinate):
                device, next_hop = _select_next_hop(kind, shape, coordinate, target)
                lines += [
                    f"route add {_get_address(hosts[target], dimension)} via {hosts[next_hop].address} "
                    f"dev {device} onlink src {_get_address(host, dimension)}"
                    for dimension in range(len(shape))
                ]
            subprocess.run(
                ["ip", "-n", host.namespace, "-batch", "-"], input="\n".join(lines), text=True, check=True
            )
        yield network


def _get_address(host: Host, dimension: int) -> str:
    return host.address.replace(".0.", f".{dimension}.")


def _replace_digit(coordinate: tuple[int, ...], dimension: int, digit: int) -> tuple[int, ...]:
    return (*coordinate[:dimension], digit, *coordinate[dimension + 1 :])


def _iterate_ring_order(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield coordinates in modular Gray code order, which is a cycle when all dimensions are equal."""
    for digits in itertools.product(*map(range, shape)):
        yield tuple(
            (digit - previous_digit) % size
            for digit, previous_digit, size in zip(digits, (0, *digits), shape, strict=False)
        )


def _select_next_hop(
    kind: str, shape: Sequence[int], coordinate: tuple[int, ...], target: tuple[int, ...]
) -> tuple[str, tuple[int, ...]]:
    differing_dimensions = [
        dimension for dimension in range(len(shape)) if coordinate[dimension] != target[dimension]
    ]
    # Paths start in different dimensions, so that a flat server's traffic uses all its ports.
    dimension = differing_dimensions[(sum(coordinate) + sum(target)) % len(differing_dimensions)]
    if kind == "bcube":
        return f"eth{dimension}", _replace_digit(coordinate, dimension, target[dimension])
    if (target[dimension] - coordinate[dimension]) % shape[dimension] <= shape[dimension] // 2:
        return f"eth{dimension}", _replace_digit(
            coordinate, dimension, (coordinate[dimension] + 1) % shape[dimension]
        )
    return f"eth{dimension}m", _replace_digit(
        coordinate, dimension, (coordinate[dimension] - 1) % shape[dimension]
    )
