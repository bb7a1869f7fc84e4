"""Rackline's services as real processes on a test control plane, and the users who call them."""

import ssl
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx
from playwright.sync_api import sync_playwright

from tests.cluster import Daemon, find_free_port, wait_until
from tests.integration.operator import harness as operator_harness

RACKLINE_COMMAND = [sys.executable, "-m", "rackline.cli"]
XSS_MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"

# A permission is "verb resource", in the user's namespace, or "verb resource *" across the cluster.
SERVICE_PERMISSIONS = [
    *(f"{verb} {resource} *" for verb in ("list", "watch") for resource in ("trainingjobs", "pods", "nodes")),
    "create tokenreviews *",
    "create subjectaccessreviews *",
]
TENANT_PERMISSIONS = [
    *(f"{verb} trainingjobs" for verb in ("get", "list", "watch", "create", "patch", "delete")),
    *("list pods", "get pods/log", "list events", "get configmaps", "create configmaps"),
]
ALL_PERMISSIONS = [
    *TENANT_PERMISSIONS,
    "list nodes *",
    "list pods *",
    "list trainingjobs *",
    "watch trainingjobs *",
]
_DISABLED_FEATURES = [
    # These start renderers for the browser's own UI in every context, which doubles the CPU time of a test.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "InitialWebUI", "PreloadTopChromeWebUI"),
    "SpareRendererForSitePerProcess",
    # The flag replaces Playwright's own list. These would contact other hosts, or delay input.
    *("MediaRouter", "OptimizationHints", "NetworkTimeServiceQuerying", "AimEnabled", "PreconnectToSearch"),
    *("HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable", "PaintHolding"),
]
_API_GROUPS = {
    "trainingjobs": "rackline.dev",
    "tokenreviews": "authentication.k8s.io",
    "subjectaccessreviews": "authorization.k8s.io",
}


def build_manifest(name="train", workers=4, labels=None, cpu="6", **spec):
    return operator_harness.build_manifest(name, workers, cpu, **spec) | {
        "metadata": {"name": name, "labels": labels or {}}
    }


class User:
    """A ServiceAccount, or a certificate user, that has exactly these permissions."""

    def __init__(self, cluster, namespace, permissions, certificate=False):
        self.cluster, self.namespace, self.name = cluster, namespace, f"user-{uuid.uuid4().hex[:8]}"
        if certificate:
            self.subject, self.kubeconfig = self.name, cluster.create_user_kubeconfig(self.name)
        else:
            self.subject = f"system:serviceaccount:{namespace}:{self.name}"
            self.token = cluster.create_token(self.name, namespace)
            self.kubeconfig = cluster.authority.write_kubeconfig(self.name, cluster.server, self.token)
        self._grant_permissions(
            "Role",
            namespace,
            [permission.split() for permission in permissions if not permission.endswith("*")],
        )
        self._grant_permissions(
            "ClusterRole",
            None,
            [permission.split()[:2] for permission in permissions if permission.endswith("*")],
        )

    def create_http_client(self, url):
        headers = {"Authorization": f"Bearer {self.token}"}
        return httpx.Client(base_url=f"{url}/api/v1", headers=headers, timeout=60, verify=False)

    def revoke(self):
        self.cluster.delete("RoleBinding", self.name, self.namespace)
        self.cluster.delete("ClusterRoleBinding", self.name)

    def _grant_permissions(self, kind, namespace, permissions):
        if not permissions:
            return
        rules = [
            {"apiGroups": [_API_GROUPS.get(resource, "")], "resources": [resource], "verbs": [verb]}
            for verb, resource in permissions
        ]
        header = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": self.name}}
        binding = {
            "roleRef": {"kind": kind, "name": self.name},
            "subjects": [{"kind": "User", "name": self.subject}],
        }
        self.cluster.create(header | {"kind": kind, "rules": rules}, namespace)
        self.cluster.create(header | {"kind": f"{kind}Binding", **binding}, namespace)
        verb, resource = permissions[0]
        attributes = {
            "namespace": namespace,
            "verb": verb,
            "group": _API_GROUPS.get(resource, ""),
            "resource": resource,
        }
        review = {"spec": {"user": self.subject, "resourceAttributes": attributes}}
        path = self.cluster.get_resource_path("SubjectAccessReview")
        wait_until(
            lambda: self.cluster.request("POST", path, json=review)["status"]["allowed"], interval=0.01
        )


def is_responding(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, verify=False, timeout=30).is_success


@contextmanager
def start_service(command, kubeconfig, directory, *flags, scheme="http"):
    """Yield the process of `rackline COMMAND` once it is ready, with its address as `.url`."""
    port = find_free_port()
    arguments = [*RACKLINE_COMMAND, command, f"--port={port}", f"--kubeconfig={kubeconfig}", *flags]
    with Daemon(arguments, directory / f"{command}-{port}.log") as daemon:
        daemon.url = f"{scheme}://127.0.0.1:{port}"
        daemon.wait_until(lambda: is_responding(f"{daemon.url}/readyz"))
        yield daemon


def start_api_service(cluster, directory):
    """Start the API with exactly the permissions that the chart grants it."""
    return start_service("serve", User(cluster, "default", SERVICE_PERMISSIONS).kubeconfig, directory)


def start_operator_service(cluster, directory, *flags):
    lease = f"--lease=test-{uuid.uuid4().hex[:8]}"
    default_flags = ["--image=rackline", "--operator-namespace=default", "--progress-seconds=0.5", lease]
    return start_service("operator", cluster.kubeconfig, directory, *default_flags, *flags)


@contextmanager
def open_browser(chromium):
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", f"--disable-features={','.join(_DISABLED_FEATURES)}"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


class _LogRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        logs, url = self.server.logs, urlsplit(self.path)
        query = parse_qs(url.query)
        lines = [f"log of {url.path.removeprefix('/containerLogs/')}", *logs.lines]
        self._has_timestamps = query.get("timestamps") == ["true"]
        start = max(len(lines) - int(query["tailLines"][0]), 0) if "tailLines" in query else 0
        self.send_response(200)
        self.end_headers()
        with suppress(OSError):
            self._write_lines(lines[start:], start)
            sent_count = len(lines) - 1
            while query.get("follow") == ["true"]:
                has_ended, new_lines = logs.ended.wait(0.02), logs.lines[sent_count:]
                self._write_lines(new_lines, sent_count + 1)
                sent_count += len(new_lines)
                if has_ended:
                    return

    def _write_lines(self, lines, first_index):
        # All timestamps are in one second, so a request with sinceTime repeats the whole log.
        if self._has_timestamps:
            lines = [
                f"2030-01-01T00:00:00.{index:09}Z {line}" for index, line in enumerate(lines, first_index)
            ]
        self.wfile.write("".join(f"{line}\n" for line in lines).encode())

    def log_message(self, *arguments):
        pass


class FakeLogServer:
    """Simulates the kubelets' log endpoint, which the real API server calls. Every pod has the same log."""

    def __init__(self, cluster):
        self.cluster, self.lines, self.ended = cluster, [], threading.Event()

    @contextmanager
    def serve_nodes(self, nodes):
        pair = self.cluster.authority.issue_certificate("kubelet", hosts=["IP:127.0.0.1"])
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pair.certificate, pair.key)
        with ThreadingHTTPServer(("127.0.0.1", 0), _LogRequestHandler) as server:
            server.logs, server.socket = self, tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            status = {
                "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
            }
            for node in nodes:
                self.cluster.patch("Node", node, {"status": status}, subresource="status")
            try:
                yield self
            finally:
                self.ended.set()
                server.shutdown()
