"""`rackline plan` and `rackline crd`."""

from enum import StrEnum
from typing import Annotated

import typer
lazy from rich.console import Console

from rackline.cli.commands.serve import Topology
from rackline.cli.errors import exit_with_error
from rackline.cli.kubectl import Context, Kubeconfig, Namespace, run_with_client
lazy from rackline.cli.plan_view import render_plan, report_warnings
lazy from rackline.client.cluster import ClusterJobs, check_namespace
lazy from rackline.client.preview import preview_placement
lazy from rackline.kube.client import NODE_RESOURCE, POD_RESOURCE, UNFINISHED_PODS_SELECTOR, KubernetesClient
lazy from rackline.plan import Plan
lazy from rackline.planner import Inventory, TopologySettings, Unschedulable, plan_job
lazy from rackline.planner.files import read_inventory, read_settings
lazy from rackline.spec import TrainingJob
lazy from rackline.spec.crd import dump_crd_yaml
lazy from rackline.spec.loading import InputError, read_job

commands = typer.Typer()


class OutputFormat(StrEnum):
    TREE = "tree"
    JSON = "json"


@commands.command("plan")
def show_plan(
    job: Annotated[str, typer.Argument(help="A TrainingJob manifest, or - for standard input.")],
    nodes: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="From `kubectl get nodes,pods -A -o yaml`. Default: the live cluster."
        ),
    ] = None,
    output: Annotated[
        OutputFormat, typer.Option("--output", "-o", help="json is what `launch` reads.")
    ] = OutputFormat.TREE,
    topology: Topology = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show a job's placement and gradient route. Nothing is created."""
    if job == nodes == "-":
        exit_with_error("only one of the job and --nodes can come from standard input")
    try:
        training_job, settings = read_job(job), read_settings(topology)
        if namespace:
            check_namespace(training_job, namespace)
            training_job = _with_namespace(training_job, namespace)
        if nodes is None:
            inventory, result = run_with_client(
                kubeconfig, context, lambda kube: _plan_on_cluster(kube, training_job, settings)
            )
        else:
            inventory = read_inventory(nodes, settings)
            result = plan_job(training_job, inventory.take_snapshot())
    except InputError as error:
        exit_with_error(error)
    report_warnings(inventory)

    if isinstance(result, Unschedulable):
        exit_with_error(f"{training_job.name or 'the job'} cannot be placed: {result.message}")
    if output is OutputFormat.JSON:
        typer.echo(result.to_json())
    else:
        Console().print(render_plan(result))


@commands.command("crd")
def print_crd() -> None:
    """Print the TrainingJob CustomResourceDefinition."""
    typer.echo(dump_crd_yaml(), nl=False)


async def _plan_on_cluster(
    kube: KubernetesClient, job: TrainingJob, settings: TopologySettings
) -> tuple[Inventory, Plan | Unschedulable]:
    inventory = Inventory(settings)
    async for node in kube.list_items(NODE_RESOURCE.build_path()):
        inventory.set_node(node)
    async for pod in kube.list_items(POD_RESOURCE.build_path(), UNFINISHED_PODS_SELECTOR):
        inventory.set_pod(pod)
    job = _with_namespace(job, job.metadata.namespace or kube.namespace)
    result, warnings = await preview_placement(job, inventory, ClusterJobs(kube))
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)
    return inventory, result


def _with_namespace(job: TrainingJob, namespace: str) -> TrainingJob:
    return job.model_copy(update={"metadata": job.metadata.model_copy(update={"namespace": namespace})})
