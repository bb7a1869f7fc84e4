"""`rackline serve` and `rackline dashboard`."""

from pathlib import Path
from typing import Annotated

import typer

from rackline.cli.errors import exit_with_error
from rackline.cli.kubectl import Context, Kubeconfig, Namespace, run_with_client
lazy from rackline.server.loopback import DashboardAddress
lazy from rackline.server.main import Endpoint, serve_cluster, serve_user_dashboard

commands = typer.Typer()

Topology = Annotated[
    Path | None,
    typer.Option(envvar="RACKLINE_TOPOLOGY", help="The operator's topology file, so that previews match."),
]


@commands.command("serve")
def serve_api(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Empty: all, of IPv4 and IPv6.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8080,
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", envvar="RACKLINE_NAMESPACE", help="Watch only this namespace."),
    ] = None,
    topology: Topology = None,
    tls_cert: Annotated[Path | None, typer.Option(exists=True, help="Serve HTTPS with this chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(exists=True, help="Its key, if in another file.")] = None,
    tls_secret: Annotated[
        str | None,
        typer.Option(help="Serve HTTPS with the certificate in this Secret, generated if it is empty."),
    ] = None,
    tls_dns_name: Annotated[
        list[str] | None,
        typer.Option(help="A DNS name for the generated certificate, besides localhost. Repeatable."),
    ] = None,
    tls_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve HTTPS on this port, and plain HTTP on --port.")
    ] = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Serve the REST API and the dashboard to a cluster's users."""
    if tls_key and not tls_cert:
        exit_with_error("--tls-key needs --tls-cert")
    if tls_cert and tls_secret:
        exit_with_error("--tls-cert and --tls-secret are mutually exclusive")
    if tls_dns_name and not tls_secret:
        exit_with_error("--tls-dns-name needs --tls-secret")
    if tls_port and not (tls_cert or tls_secret):
        exit_with_error("--tls-port needs --tls-cert or --tls-secret")
    if tls_port == port:
        exit_with_error(f"--tls-port must differ from --port, but both are {port}")
    dns_names = ["localhost", *(tls_dns_name or ())]
    endpoint = Endpoint(host, port, tls_port, tls_cert, tls_key, tls_secret, dns_names)
    try:
        run_with_client(kubeconfig, context, lambda kube: serve_cluster(kube, endpoint, namespace, topology))
    except OSError as error:
        exit_with_error(f"cannot serve on {host}:{port}: {error}")


@commands.command("dashboard")
def open_dashboard(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open it in a browser.")] = True,
    topology: Topology = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Open the dashboard on this machine, with your own kubeconfig."""

    def print_address(address: DashboardAddress) -> None:
        typer.echo(f"Dashboard: {address}\nPress Ctrl-C to stop.")
        if browser:
            typer.launch(address.url)

    try:
        run_with_client(
            kubeconfig,
            context,
            lambda kube: serve_user_dashboard(kube, port, namespace, topology, print_address),
        )
    except OSError as error:
        exit_with_error(f"cannot serve on port {port}: {error}")
