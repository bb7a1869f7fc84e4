"""`rackline probe`."""

from functools import partial
from typing import Annotated

import typer

from rackline.cli.commands.serve import Topology
from rackline.cli.kubectl import Context, Kubeconfig, Namespace, run_with_client
lazy from rackline.cli.probe import inference, job, labeling
lazy from rackline.kube.client import KubernetesClient
lazy from rackline.planner.files import read_settings

commands = typer.Typer()


@commands.command("probe")
def probe_network(
    image: Annotated[
        str, typer.Option(help="Any image with `python` and torch, such as your training image.")
    ],
    apply: Annotated[bool, typer.Option("--apply", help="Put the labels on the nodes.")] = False,
    selector: Annotated[str, typer.Option("--selector", "-l", help="Probe only the nodes that match.")] = "",
    tolerate: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Include nodes with this taint, besides GPU taints."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.5, max=30, help="The length of each measurement.")] = 2,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds to wait for the job to start.")] = 600,
    topology: Topology = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Measure the bandwidth of nodes and uplinks, and print their labels. This saturates the links."""
    log = partial(typer.echo, err=True)
    options = job.ProbeOptions(image, seconds, (*job.GPU_TAINTS, *(tolerate or ())), timeout)
    kubectl_flags = [
        f"--{name}={value}" for name, value in (("kubeconfig", kubeconfig), ("context", context)) if value
    ]

    async def probe_cluster(kube: KubernetesClient) -> None:
        schedule = await job.build_schedule(
            kube, read_settings(topology), selector, options.tolerated_taints, log
        )
        if apply:
            # Detect a missing permission before the network is loaded.
            await labeling.apply_labels(kube, {schedule.node_names[0]: {}}, dry_run=True)
        duration = job.estimate_duration(schedule, seconds)
        log(f"Probing {len(schedule.node_names)} nodes: about {duration} s once the pods run.")
        probe_job = job.build_probe_job(schedule, options)
        results = await job.run_probe_job(kube, namespace or kube.namespace, probe_job, timeout, log)
        estimates = inference.estimate_links(schedule, results)
        labels_by_node = labeling.build_labels(schedule.topology, estimates)
        for line in labeling.format_table(schedule.topology, estimates):
            typer.echo(f"# {line}")
        for line in labeling.format_commands(labels_by_node, kubectl_flags):
            typer.echo(line)
        if apply:
            await labeling.apply_labels(kube, labels_by_node)
            log(f"Labeled {len(labels_by_node)} nodes.")
        elif labels_by_node:
            log("Nothing was changed. Run these commands, or use --apply.")

    run_with_client(kubeconfig, context, probe_cluster)
