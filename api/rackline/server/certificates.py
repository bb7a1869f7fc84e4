"""TLS certificates for the API: loaded from files, or generated once and stored in a Secret.

The server generates the certificate because a chart cannot do so deterministically: under `helm template`,
`lookup` finds nothing and `genCA` returns a new key on every render.
"""

import base64
import logging
import ssl
import tempfile
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from rackline.kube.client import KubernetesClient, KubernetesError, Resource
from rackline.spec.loading import InputError

logger = logging.getLogger(__name__)

VALIDITY_PERIOD = timedelta(days=3650)
RENEWAL_WINDOW = timedelta(days=365)
"""The time before expiration within which a starting replica replaces the certificate."""

_MAX_CLOCK_SKEW = timedelta(hours=1)
_SECRET_RESOURCE = Resource("v1", "secrets")
_CA_NAME = x509.Name.from_rfc4514_string("CN=Rackline API CA")
_SERVER_NAME = x509.Name.from_rfc4514_string("CN=Rackline API")
_CA_KEY_USAGE = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


def load_tls_context(certificate_path: Path, key_path: Path | None = None) -> ssl.SSLContext:
    """Return a server context for a PEM chain. Without `key_path`, the key is in `certificate_path`.

    Raises InputError if the files are not PEM or the key does not match.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate_path, key_path)
    except ssl.SSLError as error:
        raise InputError(
            f"{certificate_path}: expected a PEM certificate chain, and the key that matches it"
        ) from error
    return context


async def load_tls_context_from_secret(
    kube: KubernetesClient, secret_name: str, dns_names: Sequence[str]
) -> ssl.SSLContext:
    """Return a server context for the certificate in a Secret of the client's namespace.

    The Secret must exist. If it is empty, or its generated certificate is outdated, a new certificate for
    `dns_names` is stored first. Raises KubernetesError if the Secret cannot be read or updated, and
    InputError if its data is not a certificate and key.
    """
    try:
        secret_data = await _ensure_certificate(kube, secret_name, dns_names)
        # The ssl module loads a key only from a path.
        with tempfile.NamedTemporaryFile() as pem_file:
            pem_file.write(secret_data["tls.crt"] + b"\n" + secret_data.get("tls.key", b""))
            pem_file.flush()
            return load_tls_context(Path(pem_file.name))
    except (ValueError, InputError) as error:
        raise InputError(
            f"Secret {kube.namespace}/{secret_name}: expected a PEM certificate in tls.crt and its key in "
            "tls.key; remove both entries to generate a new certificate"
        ) from error


async def _ensure_certificate(
    kube: KubernetesClient, secret_name: str, dns_names: Sequence[str]
) -> dict[str, bytes]:
    """Return the Secret's decoded data, after generating a certificate if one is required."""
    path = _SECRET_RESOURCE.build_path(kube.namespace, secret_name)
    while True:
        secret = await kube.get(path)
        secret_data = {key: base64.b64decode(value) for key, value in secret.get("data", {}).items()}
        now = datetime.now(UTC)
        if not should_generate_certificate(secret_data, dns_names, now):
            return secret_data
        secret_data |= generate_certificate(dns_names, now)
        secret["data"] = {key: base64.b64encode(value).decode() for key, value in secret_data.items()}
        try:
            await kube.replace(path, secret)
        except KubernetesError as error:
            # The update carries a resourceVersion, so one replica succeeds and the others reread.
            if error.status != HTTPStatus.CONFLICT:
                raise
        else:
            logger.info("Stored a new certificate for %s in Secret %s", ", ".join(dns_names), secret_name)
            return secret_data


def should_generate_certificate(
    secret_data: Mapping[str, bytes], dns_names: Sequence[str], now: datetime
) -> bool:
    """Return whether `secret_data` has no certificate, or a generated one that expires soon or lacks a name.

    A certificate from another issuer is never replaced. Raises ValueError if `tls.crt` is not PEM.
    """
    if not secret_data.get("tls.crt"):
        return True
    certificate = x509.load_pem_x509_certificate(secret_data["tls.crt"])
    if certificate.issuer != _CA_NAME:
        return False
    alternative_names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    has_all_names = set(dns_names) <= set(alternative_names.get_values_for_type(x509.DNSName))
    return not has_all_names or certificate.not_valid_after_utc < now + RENEWAL_WINDOW


def generate_certificate(dns_names: Sequence[str], now: datetime) -> dict[str, bytes]:
    """Return `ca.crt`, `tls.crt` and `tls.key` in PEM for a server with `dns_names`, valid from `now`.

    The CA's key is discarded, so a client that trusts `ca.crt` trusts only this one certificate.
    """
    ca_key = ec.generate_private_key(ec.SECP256R1())
    server_key = ec.generate_private_key(ec.SECP256R1())

    def create_builder(subject: x509.Name, public_key: ec.EllipticCurvePublicKey) -> x509.CertificateBuilder:
        return (
            x509.CertificateBuilder()
            .issuer_name(_CA_NAME)
            .subject_name(subject)
            .public_key(public_key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _MAX_CLOCK_SKEW)
            .not_valid_after(now + VALIDITY_PERIOD)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        )

    ca_certificate = (
        create_builder(_CA_NAME, ca_key.public_key())
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_CA_KEY_USAGE, critical=True)
        .sign(ca_key, hashes.SHA256())
    )
    server_certificate = (
        create_builder(_SERVER_NAME, server_key.public_key())
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False
        )
        .add_extension(x509.SubjectAlternativeName(map(x509.DNSName, dns_names)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(ca_key, hashes.SHA256())
    )
    return {
        "ca.crt": ca_certificate.public_bytes(serialization.Encoding.PEM),
        "tls.crt": server_certificate.public_bytes(serialization.Encoding.PEM),
        "tls.key": server_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    }
