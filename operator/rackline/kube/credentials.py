"""The API server's address and the client's credentials. The official client only parses the files."""

import asyncio
import os
import ssl
import time
from pathlib import Path
from typing import Any

import aiohttp
import yaml
from kubernetes.aio import client, config

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_DEFAULT_KUBECONFIG = "~/.kube/config"
_REFRESH_INTERVAL_SECONDS = 60


class CredentialsError(Exception):
    """There is no usable kubeconfig or service account."""


def _has_default_kubeconfig() -> bool:
    try:
        return Path(_DEFAULT_KUBECONFIG).expanduser().is_file()
    except OSError, RuntimeError:  # A container's user may have no readable home directory.
        return False


class Credentials:
    """The connection settings of one kubeconfig context or service account."""

    def __init__(self, configuration: Any, namespace: str, kubeconfig_loader: Any = None) -> None:
        self._configuration = configuration
        self._loader = kubeconfig_loader
        self._refresh_time = time.monotonic()
        self.server: str = configuration.host
        self.namespace = namespace
        self.server_name: str | None = configuration.tls_server_name
        self.proxy: str | None = configuration.proxy

    @classmethod
    async def load(cls, kubeconfig: str | None, context: str | None) -> Credentials:
        """Load credentials from `kubeconfig`, KUBECONFIG, ~/.kube/config or the pod's service account.

        The precedence is kubectl's. Raises `CredentialsError`.
        """
        path = kubeconfig or os.environ.get("KUBECONFIG")
        configuration = client.Configuration()
        if (
            not path
            and not context
            and "KUBERNETES_SERVICE_HOST" in os.environ
            and not _has_default_kubeconfig()
        ):
            try:
                config.load_incluster_config(configuration)
            except config.ConfigException as error:
                raise CredentialsError(f"cannot use the pod's service account: {error}") from error
            return cls(configuration, await asyncio.to_thread(_NAMESPACE_FILE.read_text))
        path = path or _DEFAULT_KUBECONFIG
        try:
            loader = await config.load_kube_config(path, context, configuration, persist_config=False)
        except (config.ConfigException, yaml.YAMLError, OSError, ValueError) as error:
            raise CredentialsError(f"cannot use the kubeconfig {path}: {error}") from error
        except (TypeError, AttributeError) as error:  # The loader raises these for a missing or empty file.
            raise CredentialsError(f"{path} is missing or is not a kubeconfig") from error
        return cls(configuration, loader.current_context["context"].get("namespace", "default"), loader)

    def create_ssl_context(self, *, client_certificate: bool) -> ssl.SSLContext:
        """Return a context that verifies the server, with or without the client certificate."""
        configuration = self._configuration
        context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Many cluster CAs fail it, and Go accepts them.
        if not configuration.verify_ssl:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        if client_certificate and configuration.cert_file:
            context.load_cert_chain(configuration.cert_file, configuration.key_file)
        return context

    async def authorize_request(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Add the bearer token, as an aiohttp middleware. Tokens expire, so they are reloaded."""
        if time.monotonic() - self._refresh_time > _REFRESH_INTERVAL_SECONDS:
            self._refresh_time = time.monotonic()
            if self._loader:
                await self._loader.load_and_set(self._configuration)
            else:
                self._configuration.refresh_api_key_hook(self._configuration)
        if authorization := self._configuration.api_key.get("BearerToken"):
            request.headers["Authorization"] = authorization.strip()
        return await send(request)
