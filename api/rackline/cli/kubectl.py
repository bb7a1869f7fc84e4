"""kubectl's connection options, for the commands that use a cluster."""

import importlib
import sys
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer
lazy import uvloop

from rackline.cli.errors import exit_with_error
lazy from rackline.kube.client import KubernetesClient, KubernetesError, connect
lazy from rackline.spec.loading import InputError

Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="Default: the context's namespace.")]
Context = Annotated[str | None, typer.Option(help="The kubeconfig context. Default: the current one.")]
Kubeconfig = Annotated[
    str | None, typer.Option(metavar="FILE", help="Default: $KUBECONFIG, or ~/.kube/config.")
]


def defer_kubernetes_imports() -> None:
    """Import the package `kubernetes` with its own imports lazy. Call it before `rackline.kube` is imported.

    Only `kubernetes.aio` is used, but its parent imports the synchronous client, `requests` and `oauthlib`,
    which take a quarter of a command's time.
    """
    previous_mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    try:
        importlib.import_module("kubernetes")
    finally:
        sys.set_lazy_imports(previous_mode)


def run_with_client[T](
    kubeconfig: str | None, context: str | None, action: Callable[[KubernetesClient], Awaitable[T]]
) -> T:
    """Connect and return the result of `action`. Exit with one message on a failed request or bad input."""

    async def connect_and_run() -> T:
        async with connect(kubeconfig, context) as kube:
            return await action(kube)

    defer_kubernetes_imports()
    try:
        return uvloop.run(connect_and_run())
    except KubernetesError as error:
        exit_with_error(describe_error(error))
    except InputError as error:
        exit_with_error(error)


def describe_error(error: KubernetesError) -> str:
    """Return the message to show for a failed request."""
    # The 404 of a missing object has a reason. That of an unknown API path has none.
    if error.status == 404 and not error.reason:
        return "this cluster has no TrainingJob CRD; install Rackline's chart, or choose another --context"
    return error.message
