"""`rackline operator`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rackline.cli.errors import exit_with_error

commands = typer.Typer()


def _build_option(environment_variable: str, help: str, **limits: Any) -> Any:
    return typer.Option(envvar=environment_variable, help=help, **limits)


@commands.command("operator")
def start_operator(
    image: Annotated[
        str, _build_option("RACKLINE_IMAGE", "Rackline's image, from which pods copy the runtime.")
    ] = "",
    image_pull_policy: Annotated[
        str, _build_option("RACKLINE_IMAGE_PULL_POLICY", "The pull policy of --image.")
    ] = "IfNotPresent",
    image_pull_secrets: Annotated[
        str,
        _build_option(
            "RACKLINE_IMAGE_PULL_SECRETS", "Comma-separated pull Secrets of --image, in each job's namespace."
        ),
    ] = "",
    namespace: Annotated[
        str | None, _build_option("RACKLINE_NAMESPACE", "Watch the jobs and pods of this namespace only.")
    ] = None,
    topology: Annotated[
        Path | None, _build_option("RACKLINE_TOPOLOGY", "A YAML file of network levels and bandwidths.")
    ] = None,
    operator_namespace: Annotated[
        str,
        _build_option(
            "POD_NAMESPACE", "The namespace of the operator and its Lease. Default: the context's."
        ),
    ] = "",
    lease: Annotated[
        str, _build_option("RACKLINE_LEASE", "The Lease that replicas share.")
    ] = "rackline-operator",
    identity: Annotated[
        str, _build_option("POD_NAME", "This replica's unique name. Default: a random one.")
    ] = "",
    host: Annotated[
        str, _build_option("RACKLINE_HOST", "The address of the probes and metrics. Empty: all.")
    ] = "127.0.0.1",
    port: Annotated[
        int,
        _build_option(
            "RACKLINE_PORT", "The port of the probes and metrics. 0 selects a free one.", min=0, max=65535
        ),
    ] = 8080,
    node_loss_seconds: Annotated[
        float,
        _build_option("RACKLINE_NODE_LOSS_SECONDS", "A node that is not ready for this long is lost.", min=0),
    ] = 30,
    progress_seconds: Annotated[
        float,
        _build_option(
            "RACKLINE_PROGRESS_SECONDS", "The interval at which workers are polled for progress.", min=0.1
        ),
    ] = 5,
    kubeconfig: Annotated[
        str | None, _build_option("KUBECONFIG", "Default: the pod's service account.")
    ] = None,
    context: Annotated[str | None, typer.Option(help="The kubeconfig's context.")] = None,
) -> None:
    """Run the operator, which creates and manages the pods of TrainingJobs."""
    import gc
    import logging
    import uuid
    from importlib.metadata import version

    import uvloop

    from rackline.kube.client import KubernetesError
    from rackline.lifecycle.containers import RuntimeImage
    from rackline.operator.service import run_operator
    from rackline.operator.settings import OperatorSettings
    from rackline.planner.files import read_settings
    from rackline.spec.loading import InputError

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)
    # This logger warns whenever a standby stops. Actual failures are raised as exceptions.
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)
    if not image:
        image = f"rackline:{version('rackline')}"
        logging.warning("No --image was given, so pods will copy the runtime from %s", image)
    try:
        settings = OperatorSettings(
            runtime_image=RuntimeImage(
                image, image_pull_policy, tuple(filter(None, image_pull_secrets.split(",")))
            ),
            identity=identity or f"rackline-{uuid.uuid4().hex[:8]}",
            kubeconfig=kubeconfig,
            context=context,
            namespace=namespace or None,
            operator_namespace=operator_namespace,
            lease_name=lease,
            host=host,
            port=port,
            node_loss_seconds=node_loss_seconds,
            progress_seconds=progress_seconds,
            topology=read_settings(topology),
        )
        # Decoded JSON is freed by reference counting, so frequent collections would only traverse the cache.
        gc.set_threshold(20_000)
        uvloop.run(run_operator(settings))
    except (InputError, KubernetesError, OSError) as error:
        exit_with_error(error)
