"""A temporary certificate authority for a test cluster, and kubeconfigs that trust it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.tools import run_command

_CURVE_FLAGS = ("-pkeyopt", "ec_paramgen_curve:P-256")


@dataclass(frozen=True)
class KeyPair:
    certificate: Path
    key: Path


class CertificateAuthority:
    def __init__(self, directory: Path):
        self.directory = directory
        self.root = self._get_key_pair("ca")
        if not directory.exists():
            directory.mkdir(mode=0o700, parents=True)
            self._create_certificate(self.root, "/CN=rackline-tests", ["keyUsage=critical,keyCertSign"])

    def issue_certificate(self, user: str, groups: Iterable[str] = (), hosts: Iterable[str] = ()) -> KeyPair:
        """Issue a certificate for client and server authentication. `hosts` are `IP:...` or `DNS:...`."""
        key_pair = self._get_key_pair(user)
        subject = "".join(f"/O={group}" for group in groups) + f"/CN={user}"
        extensions = [
            "basicConstraints=critical,CA:FALSE",
            "keyUsage=critical,digitalSignature",
            "extendedKeyUsage=serverAuth,clientAuth",
        ]
        if names := ",".join(hosts):
            extensions.append(f"subjectAltName={names}")
        self._create_certificate(
            key_pair, subject, extensions, "-CA", self.root.certificate, "-CAkey", self.root.key
        )
        return key_pair

    def write_kubeconfig(self, user: str, server: str, credential: KeyPair | str) -> Path:
        """Write a kubeconfig and return its path. `credential` is a client certificate or a bearer token."""
        if isinstance(credential, KeyPair):
            user_credentials = {
                "client-certificate": str(credential.certificate),
                "client-key": str(credential.key),
            }
        else:
            user_credentials = {"token": credential}
        cluster = {"server": server, "certificate-authority": str(self.root.certificate)}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user_credentials}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        path = self._get_key_pair(user).key.with_suffix(".kubeconfig")
        path.write_text(json.dumps(document))
        path.chmod(0o600)
        return path

    def _get_key_pair(self, user: str) -> KeyPair:
        # KUBECONFIG is a list separated by colons.
        stem = user.replace(":", "-")
        return KeyPair(self.directory / f"{stem}.crt", self.directory / f"{stem}.key")

    def _create_certificate(
        self, key_pair: KeyPair, subject: str, extensions: list[str], *signer_flags: object
    ) -> None:
        run_command(
            *("openssl", "req", "-x509", "-days", "7", "-subj", subject, *signer_flags),
            *(
                "-newkey",
                "ec",
                *_CURVE_FLAGS,
                "-nodes",
                "-keyout",
                key_pair.key,
                "-out",
                key_pair.certificate,
            ),
            *(argument for extension in extensions for argument in ("-addext", extension)),
        )
