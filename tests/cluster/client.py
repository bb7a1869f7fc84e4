"""A cluster-admin client for test clusters. It shares no code with the product under test."""

import json
import os
import ssl
import subprocess
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import httpx

from tests.cluster.credentials import CertificateAuthority
from tests.cluster.tools import KUBERNETES_BUNDLE, run_command
from tests.cluster.waiting import wait_until

Object = dict[str, Any]

_DISCOVERY_HEADERS = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"}


class ApiError(Exception):
    def __init__(self, response: httpx.Response):
        super().__init__(f"{response.request.method} {response.url.path}: {response.text}")
        self.status = response.status_code


class Cluster:
    """A Kubernetes client on plain dicts. A `kind` is written as in a manifest: "Pod", "TrainingJob"."""

    def __init__(self, directory: Path, port: int):
        self.directory = directory
        self.server = f"https://127.0.0.1:{port}"
        self.authority = CertificateAuthority(directory / "credentials")
        admin = self.authority.issue_certificate("admin", ["system:masters"])
        self.kubeconfig = self.authority.write_kubeconfig("admin", self.server, admin)
        tls_context = ssl.create_default_context(cafile=self.authority.root.certificate)
        tls_context.load_cert_chain(admin.certificate, admin.key)
        self.http = httpx.Client(base_url=self.server, verify=tls_context, timeout=60, trust_env=False)
        self._collections: dict[str, tuple[str, str]] = {}

    @property
    def env(self) -> dict[str, str]:
        """The environment variables with which a program uses this cluster as cluster-admin."""
        directory_variables = ("KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME")
        return {
            **os.environ,
            **{name: str(self.directory / name.lower()) for name in directory_variables},
            "KUBECONFIG": str(self.kubeconfig),
            "PATH": f"{os.environ['PATH']}:{KUBERNETES_BUNDLE.ensure_installed() / 'bin'}",
            "NO_PROXY": "127.0.0.1",
        }

    def kubectl(self, *arguments: object, **options) -> subprocess.CompletedProcess[str]:
        """Run kubectl as cluster-admin. `options` go to `run_command`, such as `input` or `check`."""
        return run_command(KUBERNETES_BUNDLE.get_program("kubectl"), *arguments, env=self.env, **options)

    def helm(self, *arguments: object, **options) -> subprocess.CompletedProcess[str]:
        return run_command(KUBERNETES_BUNDLE.get_program("helm"), *arguments, env=self.env, **options)

    def is_ready(self) -> bool:
        try:
            return self.http.get("/readyz").is_success
        except httpx.TransportError:
            return False

    def request(self, method: str, path: str, **options) -> Object:
        response = self.http.request(method, path, **options)
        if response.is_error:
            raise ApiError(response)
        return response.json()

    def get_resource_path(self, kind: str, name: str | None = None, namespace: str | None = None) -> str:
        if kind not in self._collections:
            wait_until(lambda: kind in self._discover_resources(), f"the API server to serve {kind}")
        prefix, plural = self._collections[kind]
        return "/".join(filter(None, [prefix, namespace and f"namespaces/{namespace}", plural, name]))

    def get(self, kind: str, name: str, namespace: str | None = None) -> Object | None:
        return self._request_ignoring_not_found("GET", self.get_resource_path(kind, name, namespace))

    def list(
        self, kind: str, namespace: str | None = None, labels: str = "", fields: str = ""
    ) -> list[Object]:
        selectors = {"labelSelector": labels, "fieldSelector": fields}
        return self.request("GET", self.get_resource_path(kind, None, namespace), params=selectors)["items"]

    def create(self, manifest: Object, namespace: str | None = None) -> Object:
        path = self.get_resource_path(
            manifest["kind"], None, namespace or manifest["metadata"].get("namespace")
        )
        return self.request("POST", path, json=manifest, params={"fieldValidation": "Strict"})

    def patch(
        self,
        kind: str,
        name: str,
        changes: Object,
        namespace: str | None = None,
        subresource: str | None = None,
        patch_type: str = "merge",
    ) -> Object:
        """Return the patched object. `patch_type` is "merge" or, for built-in kinds, "strategic-merge"."""
        path = self.get_resource_path(kind, name, namespace) + (f"/{subresource}" if subresource else "")
        headers = {"Content-Type": f"application/{patch_type}-patch+json"}
        return self.request("PATCH", path, content=json.dumps(changes), headers=headers)

    def delete(
        self, kind: str, name: str | None, namespace: str | None = None, grace_seconds: int | None = None
    ) -> None:
        """Delete an object, or the whole collection if `name` is None. A 404 is ignored."""
        options = {"gracePeriodSeconds": grace_seconds, "propagationPolicy": "Background"}
        self._request_ignoring_not_found(
            "DELETE", self.get_resource_path(kind, name, namespace), json=options
        )

    def create_namespace(self, labels: dict[str, str] | None = None) -> str:
        """Create a namespace with a random name, and return that name once pods can be created in it."""
        name = f"test-{uuid.uuid4().hex[:8]}"
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        wait_until(lambda: self.get("ServiceAccount", "default", name), "a ServiceAccount", interval=0.02)
        return name

    def delete_namespace(self, name: str) -> None:
        """Delete a namespace, and its jobs and pods immediately, so that the next test has empty nodes."""
        self.delete("Namespace", name)
        if "TrainingJob" in self._discover_resources():
            self.delete("TrainingJob", None, name)
        self.delete("Pod", None, name, grace_seconds=0)

    def create_token(self, service_account: str, namespace: str) -> str:
        """Return a bearer token for `service_account`, which is created if it does not exist."""
        if self.get("ServiceAccount", service_account, namespace) is None:
            account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": service_account}}
            self.create(account, namespace)
        path = self.get_resource_path("ServiceAccount", service_account, namespace) + "/token"
        return self.request("POST", path, json={"spec": {"expirationSeconds": 86_400}})["status"]["token"]

    def create_service_account_kubeconfig(self, service_account: str, namespace: str) -> Path:
        token = self.create_token(service_account, namespace)
        return self.authority.write_kubeconfig(f"{namespace}-{service_account}", self.server, token)

    def create_user_kubeconfig(self, user: str, groups: Iterable[str] = ()) -> Path:
        """Return a kubeconfig with a client certificate for `user`, who has no permissions until bound."""
        return self.authority.write_kubeconfig(
            user, self.server, self.authority.issue_certificate(user, groups)
        )

    def _request_ignoring_not_found(self, method: str, path: str, **options) -> Object | None:
        try:
            return self.request(method, path, **options)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _discover_resources(self) -> dict[str, tuple[str, str]]:
        # The core group comes last, so that "Event" resolves to core/v1.
        self._collections = {
            resource["responseKind"]["kind"]: (
                "/".join(filter(None, [root, group["metadata"].get("name"), version["version"]])),
                resource["resource"],
            )
            for root in ("/apis", "/api")
            for group in self.request("GET", root, headers=_DISCOVERY_HEADERS)["items"]
            for version in group["versions"][:1]
            for resource in version.get("resources", [])
        }
        return self._collections
