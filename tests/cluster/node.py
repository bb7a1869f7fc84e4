"""One real node: containerd, the kubelet and kube-proxy, in their own namespaces."""

import json
import os
import resource
import shlex
import uuid
from collections.abc import Iterable
from pathlib import Path

from tests.cluster import images
from tests.cluster.client import Object
from tests.cluster.control_plane import SERVICE_CIDR, ControlPlane
from tests.cluster.credentials import KeyPair
from tests.cluster.image_store import CONTAINERD_SOCKET, ImageStore, has_containerd_socket, run_ctr
from tests.cluster.machines import CORE_ADDRESS, ControlGroup, Machine, RackNetwork, get_hierarchy_name
from tests.cluster.processes import Daemon
from tests.cluster.tools import CONTAINER_TOOLS, DEBIAN_TOOLS, KUBERNETES_BUNDLE

ALLOCATABLE_MILLICORES = 1800
"""On any host, a node has capacity for one worker that requests 1 CPU, plus a few small pods."""

_GLOBAL_SYSCTLS = (
    *("vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops"),
    *("kernel/keys/root_maxbytes", "kernel/keys/root_maxkeys"),
)


class Node:
    def __init__(self, cluster: ControlPlane, index: int, name: str, rack: int, labels: dict[str, str]):
        self.name, self.rack = name, rack
        self.address = f"10.200.0.{10 + index}"
        self.pod_cidr = f"10.244.{index}.0/24"
        self.is_running = False
        self._cluster, self._labels = cluster, labels
        self._directory = cluster.directory / name
        self._cgroup = ControlGroup(f"rackline-{name}-{uuid.uuid4().hex[:8]}")
        namespaces = ("net", "mount", "pid", "uts", "ipc", "cgroup")
        self.machine = Machine(self._get_log_path("machine"), namespaces, self._cgroup)

    def power_on(self, network: RackNetwork, peers: Iterable[Node], image_store: ImageStore) -> None:
        self._cgroup.create()
        self.is_running = True
        self.machine.boot()
        network.connect_machine(self.machine, self.name, self.rack, self.address)
        self.machine.run_script(
            f"hostname {self.name}",
            "echo 1 > /proc/sys/net/ipv4/ip_forward",
            f"ip route add {SERVICE_CIDR} dev eth0",
            *(f"ip route add {peer.pod_cidr} via {peer.address}" for peer in peers if peer is not self),
        )
        self._mount_private_directories()
        image_store.initialize_root(self.machine)
        self._start_containerd()
        self._start_kube_proxy()
        self._start_kubelet()

    def power_off(self) -> None:
        if self.is_running:
            self.is_running = False
            self.machine.halt()
            self._cgroup.remove()

    def _mount_private_directories(self) -> None:
        for name in ("lib", "log", "cni"):
            (self._directory / name).mkdir(parents=True, exist_ok=True)
        commands = [
            "mount -t tmpfs none /run",
            *(
                f"mount --bind {shlex.quote(str(self._directory / name))} /var/{name}"
                for name in ("lib", "log")
            ),
            # In memory, the containers' layers leave nothing to delete.
            "mount --mkdir -t tmpfs none /var/lib/containerd",
            # A new sysfs shows this machine's interfaces, and new cgroup mounts begin at its own group.
            "umount --recursive /sys",
            "mount -t sysfs none /sys",
            "mount -o remount,bind,ro /sys",
            "mount -t tmpfs none /sys/fs/cgroup",
        ]
        for controllers in self._cgroup.directories:
            options = f"none,{controllers}" if controllers.startswith("name=") else controllers
            filesystem_type = f"cgroup -o {options}" if controllers else "cgroup2"
            commands.append(
                f"mount --mkdir -t {filesystem_type} none /sys/fs/cgroup/{get_hierarchy_name(controllers)}"
            )
        # The kubelet overwrites these sysctls, which are not namespaced, so copies are mounted over them.
        for index, sysctl in enumerate(_GLOBAL_SYSCTLS):
            commands.append(f"cat /proc/sys/{sysctl} > /run/sysctl{index}")
            commands.append(f"mount --bind /run/sysctl{index} /proc/sys/{sysctl}")
        self.machine.run_script(*commands, "mount --make-rshared /")

    def _start_containerd(self) -> None:
        bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True}
        ipam = {"type": "host-local", "subnet": self.pod_cidr, "dataDir": "/run/pod-addresses"}
        plugins = [bridge | {"ipam": ipam}]
        self._write_json("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": plugins})
        runtime_spec_path = self._write_json("oci.json", self._build_base_runtime_spec())
        config_path = self._directory / "containerd.toml"
        config_path.write_text(f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{images.TRAINING_IMAGE}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni.bin_dir = "{CONTAINER_TOOLS.ensure_installed()}/lib/cni"
            cni.conf_dir = "{self._directory}/cni"
            containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
            containerd.runtimes.runc.base_runtime_spec = "{runtime_spec_path}"
        """)
        containerd = self._start_daemon(DEBIAN_TOOLS.get_program("containerd"), f"--config={config_path}")
        containerd.wait_until(lambda: has_containerd_socket(self.machine))

    def _build_base_runtime_spec(self) -> Object:
        spec = json.loads(run_ctr(self.machine, "oci", "spec"))
        del spec["process"]["rlimits"]
        for source, destination in (
            (images.HOST_SITE_PACKAGES, images.SITE_PACKAGES_MOUNT),
            (images.STARTUP_DIRECTORY, images.STARTUP_MOUNT),
        ):
            mount = {"source": str(source), "destination": destination}
            spec["mounts"].append(mount | {"type": "bind", "options": ["rbind", "ro"]})
        return spec

    def _start_kube_proxy(self) -> None:
        user = f"system:kube-proxy:{self.name}"
        kubeconfig = self._write_kubeconfig(
            user, self._cluster.authority.issue_certificate(user, ["system:masters"])
        )
        config = {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": str(kubeconfig)},
            "mode": "nftables",
            "oomScoreAdj": 0,
            # Zero leaves the host's connection tracking as it is.
            "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        }
        libraries = ":".join(map(str, DEBIAN_TOOLS.ensure_installed().glob("usr/lib/*-linux-gnu")))
        config_path = self._write_json("kube-proxy.json", config)
        self._start_daemon(
            KUBERNETES_BUNDLE.get_program("kube-proxy"), f"--config={config_path}", LD_LIBRARY_PATH=libraries
        )

    def _start_kubelet(self) -> None:
        user, authority = f"system:node:{self.name}", self._cluster.authority
        key_pair = authority.issue_certificate(user, ["system:nodes"], [f"IP:{self.address}"])
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
            "authentication": {"x509": {"clientCAFile": str(authority.root.certificate)}},
            "tlsCertFile": str(key_pair.certificate),
            "tlsPrivateKeyFile": str(key_pair.key),
            "clusterDNS": [CORE_ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "systemReserved": {"cpu": f"{os.cpu_count() * 1000 - ALLOCATABLE_MILLICORES}m"},
            "nodeLeaseDurationSeconds": 16,
            "volumePluginDir": "/run/volume-plugins",
            # These fields stop the kubelet from validating or modifying the shared host.
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            "makeIPTablesUtilChains": False,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }
        self._start_daemon(
            KUBERNETES_BUNDLE.get_program("kubelet"),
            f"--config={self._write_json('kubelet.json', config)}",
            f"--kubeconfig={self._write_kubeconfig(user, key_pair)}",
            f"--node-ip={self.address}",
            f"--node-labels={','.join(f'{key}={value}' for key, value in self._labels.items())}",
        )

    def _write_kubeconfig(self, user: str, key_pair: KeyPair) -> Path:
        server = f"https://{CORE_ADDRESS}:{self._cluster.port}"
        return self._cluster.authority.write_kubeconfig(user, server, key_pair)

    def _start_daemon(self, program: Path, *flags: str, **env: str) -> Daemon:
        debian = DEBIAN_TOOLS.ensure_installed() / "usr"
        path = f"{CONTAINER_TOOLS.ensure_installed()}/bin:{debian}/bin:{debian}/sbin:{os.environ['PATH']}"
        env |= {"PATH": path, "GOGC": os.environ.get("GOGC", "")}
        return self.machine.start_daemon([program, *flags], self._get_log_path(program.name), env=env)

    def _get_log_path(self, program: str) -> Path:
        return self._cluster.directory / "logs" / f"{self.name}-{program}.log"

    def _write_json(self, name: str, document: Object) -> Path:
        (self._directory / name).write_text(json.dumps(document))
        return self._directory / name
