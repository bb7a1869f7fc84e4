"""A real etcd, kube-apiserver, kube-controller-manager and kube-scheduler, on free ports."""

from collections.abc import Sequence
from pathlib import Path

from tests.cluster.client import Cluster, Object
from tests.cluster.processes import Daemon, find_free_port
from tests.cluster.tools import KUBERNETES_BUNDLE, run_command
from tests.cluster.waiting import wait_until

SERVICE_CIDR = "10.96.0.0/16"
API_SERVICE_ADDRESS = "10.96.0.1"


class ControlPlane(Cluster):
    """A context manager that runs the control plane, with data, credentials and logs in `directory`."""

    def __init__(
        self,
        directory: Path,
        *,
        requests_per_second: int | None = 500,
        api_server_flags: Sequence[str] = (),
        node_address: str | None = None,
        command_prefix: Sequence[object] = (),
    ):
        """Configure the components without starting them.

        requests_per_second: the controllers' and scheduler's rate limit. None keeps Kubernetes' defaults.
        node_address: where real kubelets reach the API server. Without it, nodes need no heartbeats.
        command_prefix: prepended to each component's command, for example to enter a network namespace.
        """
        self.port = find_free_port()
        super().__init__(directory, self.port)
        (directory / "logs").mkdir(exist_ok=True)
        self._etcd_port = find_free_port()
        self._signing_key = self.authority.issue_certificate("service-accounts")
        self._node_address = node_address
        self._command_prefix = command_prefix
        self._client_flags = ["--secure-port=0", "--leader-elect=false"]
        if requests_per_second:
            self._client_flags += [f"--kube-api-{limit}={requests_per_second}" for limit in ("qps", "burst")]
        self.etcd = self._create_daemon("etcd", *self._build_etcd_flags())
        self.api_server = self._create_daemon(
            "kube-apiserver", *self._build_api_server_flags(), *api_server_flags
        )
        self.controllers = self._create_client_daemon(
            "kube-controller-manager", *self._build_controller_flags()
        )
        self.scheduler = self._create_client_daemon("kube-scheduler")

    def __enter__(self) -> ControlPlane:
        try:
            self.etcd.start().wait_until(
                lambda: "serving insecure client requests" in self.etcd.read_log_tail()
            )
            self.start_api_server()
            self.scheduler.start()
            self.controllers.start().wait_until(lambda: self.get("ServiceAccount", "default", "default"))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception_info: object) -> None:
        for daemon in (self.scheduler, self.controllers, self.api_server, self.etcd):
            daemon.kill()
        self.http.close()

    def stop_api_server(self) -> None:
        self.api_server.kill()

    def start_api_server(self) -> None:
        self.api_server.start().wait_until(self.is_ready)

    def restart_api_server(self) -> None:
        """Kill and restart the API server: every watch closes, and older resource versions return 410."""
        self.stop_api_server()
        self.start_api_server()

    def install_crd(self, crd: Object) -> None:
        """Create `crd` and wait until it is served, unless a CRD with its name exists."""
        name = crd["metadata"]["name"]
        if self.get("CustomResourceDefinition", name):
            return
        self.create(crd)
        collection = self.get_resource_path(crd["spec"]["names"]["kind"])
        wait_until(lambda: self.http.get(collection).is_success, f"{name} to be served")
        # The garbage collector would otherwise take up to 30 s to notice the new kind.
        self.controllers.kill()
        self.controllers.start()
        self.delete_namespace(self.create_namespace())

    def _create_daemon(self, program: str, *flags: str) -> Daemon:
        command = [*self._command_prefix, KUBERNETES_BUNDLE.get_program(program), *flags]
        return Daemon(command, self.directory / "logs" / f"{program}.log")

    def _create_client_daemon(self, program: str, *flags: str) -> Daemon:
        kubeconfig = self.create_user_kubeconfig(f"system:{program}")
        return self._create_daemon(program, f"--kubeconfig={kubeconfig}", *self._client_flags, *flags)

    def _build_etcd_flags(self) -> list[str]:
        client_url, peer_url = f"http://127.0.0.1:{self._etcd_port}", f"http://127.0.0.1:{find_free_port()}"
        return [
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
        ]

    def _build_api_server_flags(self) -> list[str]:
        address = self._node_address or "127.0.0.1"
        addresses = {"127.0.0.1", address, API_SERVICE_ADDRESS}
        hosts = [*(f"IP:{address}" for address in addresses), "DNS:kubernetes.default.svc"]
        key_pair = self.authority.issue_certificate("kube-apiserver", ["system:masters"], hosts)
        public_key = self.authority.directory / "service-accounts.pub"
        run_command("openssl", "pkey", "-in", self._signing_key.key, "-pubout", "-out", public_key)
        return [
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            # With real kubelets, 0.0.0.0 covers only the cluster's private network namespace.
            f"--bind-address={'0.0.0.0' if self._node_address else address}",
            f"--advertise-address={address}",
            f"--endpoint-reconciler-type={'lease' if self._node_address else 'none'}",
            f"--secure-port={self.port}",
            f"--tls-cert-file={key_pair.certificate}",
            f"--tls-private-key-file={key_pair.key}",
            f"--client-ca-file={self.authority.root.certificate}",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
            # A Node created through the API is then schedulable immediately.
            "--disable-admission-plugins=TaintNodesByCondition",
            f"--service-cluster-ip-range={SERVICE_CIDR}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={public_key}",
            f"--service-account-signing-key-file={self._signing_key.key}",
            f"--kubelet-client-certificate={key_pair.certificate}",
            f"--kubelet-client-key={key_pair.key}",
            f"--kubelet-certificate-authority={self.authority.root.certificate}",
            "--kubelet-preferred-address-types=InternalIP",
            # etcd 3.4 does not report the progress of a watch, which streamed lists need.
            "--feature-gates=WatchList=false",
        ]

    def _build_controller_flags(self) -> list[str]:
        return [
            "--use-service-account-credentials",
            f"--service-account-private-key-file={self._signing_key.key}",
            f"--root-ca-file={self.authority.root.certificate}",
            f"--flex-volume-plugin-dir={self.directory / 'volume-plugins'}",
            "--node-monitor-period=2s",
            f"--node-monitor-grace-period={'20s' if self._node_address else '24h'}",
        ]
