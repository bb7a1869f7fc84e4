"""Tests of certificate renewal, the loopback restriction on plain HTTP, and the TLS options of `serve`."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest
from starlette.responses import PlainTextResponse
from typer.testing import CliRunner

from rackline.cli.main import app
from rackline.server.certificates import (
    RENEWAL_WINDOW,
    VALIDITY_PERIOD,
    generate_certificate,
    should_generate_certificate,
)
from rackline.server.plaintext import PlaintextRestrictionMiddleware
from tests.cluster.credentials import CertificateAuthority

NOW = datetime(2030, 1, 1, tzinfo=UTC)
RENEWAL_TIME = NOW + VALIDITY_PERIOD - RENEWAL_WINDOW


@pytest.mark.parametrize(
    ("dns_names", "start_time", "expected"),
    [
        (["api"], NOW, False),
        (["api"], RENEWAL_TIME - timedelta(days=1), False),
        (["api"], RENEWAL_TIME + timedelta(days=1), True),
        (["api", "other"], NOW, True),
    ],
)
def test_certificate_is_regenerated_near_expiration_or_for_new_name(dns_names, start_time, expected):
    secret_data = generate_certificate(["localhost", "api"], NOW)
    assert should_generate_certificate(secret_data, dns_names, start_time) is expected


def test_certificate_from_other_issuer_is_never_replaced(tmp_path):
    key_pair = CertificateAuthority(tmp_path / "ca").issue_certificate("api")
    assert not should_generate_certificate({"tls.crt": key_pair.certificate.read_bytes()}, ["api"], NOW)


@pytest.mark.parametrize(
    ("client_address", "server_address", "path", "expected_status"),
    [
        ("127.0.0.1", "127.0.0.1", "/api/v1/identity", 200),
        ("::1", "[::1]", "/", 200),
        ("::ffff:127.0.0.1", "[::ffff:127.0.0.1]", "/api/v1/identity", 200),
        ("10.244.0.2", "10.244.1.2", "/api/v1/identity", 403),
        ("::ffff:10.244.0.2", "[::ffff:10.244.1.2]", "/api/v1/identity", 403),
        ("127.0.0.6", "10.244.1.2", "/api/v1/identity", 403),
        ("10.244.0.2", "10.244.1.2", "/", 403),
        ("10.244.0.2", "10.244.1.2", "/metrics/api/v1/identity", 403),
        *[("10.244.0.2", "10.244.1.2", path, 200) for path in ("/healthz", "/readyz", "/metrics")],
    ],
)
async def test_remote_plain_http_is_limited_to_probes_and_metrics(
    client_address, server_address, path, expected_status
):
    # ASGITransport calls the middleware in this process and opens no socket.
    middleware = PlaintextRestrictionMiddleware(PlainTextResponse("ok"))
    transport = httpx.ASGITransport(middleware, client=(client_address, 40000))
    async with httpx.AsyncClient(transport=transport) as client:
        response = await client.get(f"http://{server_address}:8080{path}")
    assert response.status_code == expected_status
    assert ("Use HTTPS" in response.text) == (expected_status == 403)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--tls-port=8443"], "--tls-port needs --tls-cert or --tls-secret"),
        (["--tls-dns-name=api"], "--tls-dns-name needs --tls-secret"),
        (["--tls-secret=tls", f"--tls-cert={__file__}"], "mutually exclusive"),
        (["--tls-secret=tls", "--tls-port=8080"], "both are 8080"),
    ],
)
def test_serve_rejects_inconsistent_tls_options(options, expected_message):
    result = CliRunner().invoke(app, ["serve", *options])
    assert result.exit_code == 1
    assert expected_message in result.stderr
