"""Container images that are unpacked once and shared by all nodes, because each import takes many seconds."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from tests.cluster.machines import Machine
from tests.cluster.tools import DEBIAN_TOOLS

CONTAINERD_SOCKET = "/run/containerd/containerd.sock"

_SNAPSHOTTER = "io.containerd.snapshotter.v1.overlayfs"
_CONTAINERD_CONFIG = """
version = 2
disabled_plugins = [
    "io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"
]
"""


def run_ctr(machine: Machine, *arguments: object) -> str:
    """Run containerd's client on `machine`, in the kubelet's namespace, and return its output."""
    return machine.run_command(DEBIAN_TOOLS.get_program("ctr"), "--namespace=k8s.io", *arguments).stdout


def has_containerd_socket(machine: Machine) -> bool:
    return machine.run_command("test", "-S", CONTAINERD_SOCKET, check=False).returncode == 0


class ImageStore:
    """A containerd root in `directory`, from which each node's own root is initialized."""

    def __init__(self, directory: Path):
        self._directory = directory.absolute()

    def import_images(self, archives: Iterable[Path], aliases: dict[str, str], log: Path) -> None:
        """Unpack `archives` with a temporary containerd. `aliases` maps each extra tag to its image."""
        self._directory.mkdir(parents=True)
        config_path = self._directory / "config.toml"
        config_path.write_text(_CONTAINERD_CONFIG)
        machine = Machine(log, ("net", "mount", "pid"))
        try:
            machine.boot()
            machine.run_script("mount -t tmpfs none /run")
            flags = [f"--config={config_path}", f"--root={self._directory}"]
            containerd = machine.start_daemon([DEBIAN_TOOLS.get_program("containerd"), *flags], log)
            containerd.wait_until(lambda: has_containerd_socket(machine))
            for archive in archives:
                run_ctr(machine, "images", "import", archive)
            for alias, image in aliases.items():
                run_ctr(machine, "images", "tag", image, alias)
        finally:
            machine.halt()

    def initialize_root(self, machine: Machine) -> None:
        """Fill /var/lib/containerd on `machine`: copy the databases, and link the immutable data."""
        source = shlex.quote(str(self._directory))
        machine.run_script(
            "cd /var/lib/containerd",
            f"cp --recursive {source}/io.containerd.metadata.v1.bolt .",
            f"cp --recursive --symbolic-link {source}/io.containerd.content.v1.content .",
            f"mkdir --parents {_SNAPSHOTTER}/snapshots",
            f"cp {source}/{_SNAPSHOTTER}/metadata.db {_SNAPSHOTTER}",
            f"ln --symbolic {source}/{_SNAPSHOTTER}/snapshots/* {_SNAPSHOTTER}/snapshots",
        )
