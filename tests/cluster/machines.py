"""Machines made of Linux namespaces, and their rack network. The host's network is not modified."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from tests.cluster.processes import Daemon
from tests.cluster.tools import MissingPrerequisiteError, find_program, run_command
from tests.cluster.waiting import wait_until

CORE_ADDRESS = "10.200.0.1"
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def require_privileges() -> None:
    if (
        os.geteuid() != 0
        or run_command("unshare", "--net", "--mount", "--pid", "true", check=False).returncode
    ):
        raise MissingPrerequisiteError("real kubelets need root, with permission to create namespaces")
    if (_CGROUP_ROOT / "cgroup.controllers").exists():
        raise MissingPrerequisiteError(
            "the test kubelets need cgroup v1: boot with systemd.unified_cgroup_hierarchy=0"
        )
    find_program("tc", "install iproute2")


class ControlGroup:
    """A child of this process's cgroup in every hierarchy, so that the caller's limits still apply."""

    def __init__(self, name: str):
        memberships = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        self.directories = {
            controllers: _CGROUP_ROOT / get_hierarchy_name(controllers) / path.lstrip("/") / name
            for _, controllers, path in memberships
        }

    def create(self) -> None:
        for directory in self.directories.values():
            directory.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems"):
                if (directory / setting).exists():
                    (directory / setting).write_text((directory.parent / setting).read_text())

    def get_command_prefix(self) -> list[str]:
        procs_files = shlex.join(str(directory / "cgroup.procs") for directory in self.directories.values())
        return ["sh", "-ec", f'for file in {procs_files}; do echo $$ > "$file"; done; exec "$@"', "sh"]

    def remove(self) -> None:
        def try_remove_directories() -> bool:
            for root in self.directories.values():
                for directory, _, _ in os.walk(root, topdown=False):
                    with suppress(OSError):  # Its processes are still exiting.
                        Path(directory).rmdir()
            return not any(root.exists() for root in self.directories.values())

        wait_until(try_remove_directories, "a machine's processes to exit")


def get_hierarchy_name(controllers: str) -> str:
    return controllers.removeprefix("name=") or "unified"


class Machine:
    """A set of namespaces held open by an idle init process. Killing it kills every process inside."""

    def __init__(self, log: Path, namespaces: Iterable[str], group: ControlGroup | None = None):
        self._namespace_flags = [f"--{name}" for name in namespaces]
        self._cgroup_prefix = group.get_command_prefix() if group else []
        init_command = ["sleep", "infinity"]
        if "--pid" in self._namespace_flags:
            # bash reaps the orphans that the init process of a PID namespace inherits.
            init_command = ["--kill-child", "--mount-proc", "bash", "-c", "sleep infinity & wait"]
        self._unshare_daemon = Daemon(
            [*self._cgroup_prefix, "unshare", *self._namespace_flags, *init_command], log
        )
        self._daemons: list[Daemon] = []
        self.pid = 0

    def boot(self) -> None:
        self._unshare_daemon.start().wait_until(self._find_idle_process)

    def halt(self) -> None:
        self._unshare_daemon.kill()
        while self._daemons:
            self._daemons.pop().kill()

    def get_command_prefix(self) -> list[str]:
        return [*self._cgroup_prefix, "nsenter", f"--target={self.pid}", *self._namespace_flags]

    def run_command(self, *command: object, **options) -> subprocess.CompletedProcess[str]:
        return run_command(*self.get_command_prefix(), *command, **options)

    def run_script(self, *lines: str) -> None:
        self.run_command("sh", "-ec", "\n".join(lines))

    def start_daemon(self, command: Sequence[object], log: Path, **options) -> Daemon:
        self._daemons.append(Daemon([*self.get_command_prefix(), *command], log, **options))
        return self._daemons[-1].start()

    def _find_idle_process(self) -> bool:
        """Store the PID of `sleep` and return whether it runs yet, which means every namespace exists."""
        self.pid = self._unshare_daemon.process.pid
        while Path(f"/proc/{self.pid}/comm").read_text() != "sleep\n":
            children = run_command("pgrep", "--parent", self.pid, check=False).stdout.split()
            if not children:
                return False
            self.pid = int(children[0])
        return True


class RackNetwork(Machine):
    """One flat subnet. Each rack's bridge has one uplink to the core bridge, where the control plane is."""

    def __init__(
        self, log: Path, rack_count: int, nic_bandwidth: float | None, uplink_bandwidth: float | None
    ):
        super().__init__(log, ["net"])
        self._rack_count, self._nic_bandwidth, self._uplink_bandwidth = (
            rack_count,
            nic_bandwidth,
            uplink_bandwidth,
        )

    def boot(self) -> None:
        super().boot()
        self.run_script(
            "ip link set lo up",
            # Without a fixed address, a bridge takes a new one whenever its ports change.
            "ip link add core address 02:00:00:00:00:01 up type bridge",
            f"ip address add {CORE_ADDRESS}/24 dev core",
        )
        for rack in range(self._rack_count):
            self.run_script(
                # These also answer ARP for the core's address, so their MAC addresses are fixed too.
                f"ip link add rack{rack} address 02:00:00:00:01:{rack:02x} up type bridge",
                f"ip link add up{rack} type veth peer name down{rack}",
                f"ip link set up{rack} master rack{rack} up",
                f"ip link set down{rack} master core up",
                _build_tc_command(f"up{rack}", self._uplink_bandwidth),
                _build_tc_command(f"down{rack}", self._uplink_bandwidth),
            )

    def connect_machine(self, machine: Machine, port: str, rack: int, address: str) -> None:
        self.run_script(
            f"ip link add {port} type veth peer name eth0 netns {machine.pid}",
            f"ip link set {port} master rack{rack} up",
            f"ip neighbour flush {address}",
            _build_tc_command(port, self._nic_bandwidth),
        )
        machine.run_script(
            "ip link set lo up",
            f"ip address add {address}/24 dev eth0",
            "ip link set eth0 up",
            _build_tc_command("eth0", self._nic_bandwidth),
        )

    def disconnect_machine(self, port: str) -> None:
        self.run_command("ip", "link", "delete", port)

    def read_uplink_bytes(self) -> int:
        """Return the bytes that all racks have sent to the core, from the kernel's interface counters."""
        links = json.loads(self.run_command("ip", "-json", "-statistics", "link").stdout)
        return sum(link["stats64"]["tx"]["bytes"] for link in links if link["ifname"].startswith("up"))


def _build_tc_command(device: str, bits_per_second: float | None) -> str:
    if bits_per_second is None:
        return ""
    burst = max(65_536, int(bits_per_second / 8 * 0.002))
    return f"tc qdisc add dev {device} root tbf rate {int(bits_per_second)}bit burst {burst} latency 50ms"
