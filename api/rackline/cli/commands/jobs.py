"""The commands that manage a cluster's jobs. Like kubectl, they need only the user's kubeconfig."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

from rackline.cli.completion import complete_job_name
from rackline.cli.errors import exit_with_error
from rackline.cli.job_options import Env, Gpus, Overrides, TrainingCommand, Workers, parse_job_options
from rackline.cli.kubectl import Context, Kubeconfig, Namespace, run_with_client
lazy from rackline.cli.job_actions import JobActions
lazy from rackline.cli.submission import pack_code
lazy from rackline.spec.loading import InputError

commands = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", autocompletion=complete_job_name)]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", autocompletion=complete_job_name)]
Output = Annotated[
    Literal["json", "yaml", "name"] | None, typer.Option("--output", "-o", help="Default: text.")
]


def _run_action(
    namespace: str | None,
    context: str | None,
    kubeconfig: str | None,
    action: Callable[[JobActions], Awaitable[None]],
) -> None:
    run_with_client(kubeconfig, context, lambda kube: action(JobActions(kube, namespace)))


@commands.command("submit", cls=TrainingCommand)
def submit_jobs(
    ctx: typer.Context,
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="The same as -f.")] = None,
    filename: Annotated[
        list[str] | None, typer.Option("--filename", "-f", metavar="FILE", help="YAML or JSON; - for stdin.")
    ] = None,
    image: Annotated[
        str | None, typer.Option(help="The container image. Required without a manifest.")
    ] = None,
    workers: Workers = None,
    gpus: Gpus = None,
    name: Annotated[str | None, typer.Option(help="Default: the manifest's, or one from the script.")] = None,
    env: Env = None,
    overrides: Overrides = None,
    code: Annotated[
        Path | None,
        typer.Option(
            metavar="DIRECTORY", help="Upload this directory (8 MiB compressed at most) and run in it."
        ),
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Also upload this ignored or credential-like path in --code."),
    ] = None,
    follow: Annotated[
        bool,
        typer.Option("--follow", help="Stream the log across restarts; exit 0 only if the job succeeds."),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Validate on the server; create nothing.")
    ] = False,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Create TrainingJobs from manifests, or one from an image and a command."""
    if include and code is None:
        exit_with_error("--include requires --code")
    if follow and (dry_run or output):
        exit_with_error("--follow cannot be combined with --dry-run or --output")
    try:
        paths, options = parse_job_options(
            ctx,
            [*(files or ()), *(filename or ())],
            workers=workers,
            gpus=gpus,
            env=env,
            overrides=overrides,
            image=image,
            name=name,
        )
        if not (paths or image):
            exit_with_error("--image is required without a manifest")
        archive = None if code is None else pack_code(code, include or ())
    except InputError as error:
        exit_with_error(error)
    _run_action(
        namespace,
        context,
        kubeconfig,
        lambda actions: actions.submit_jobs(
            paths, options, archive, dry_run=dry_run, follow=follow, output=output
        ),
    )


@commands.command("list")
def list_jobs(
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A")] = False,
    selector: Annotated[str, typer.Option("--selector", "-l", help="Labels, such as team=nlp.")] = "",
    output: Annotated[
        Literal["wide", "json", "yaml", "name"] | None,
        typer.Option("--output", "-o", help="Default: a table."),
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """List TrainingJobs."""
    _run_action(
        namespace, context, kubeconfig, lambda actions: actions.list_jobs(all_namespaces, selector, output)
    )


@commands.command("describe")
def describe_job(
    name: Name,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show a job's status, progress, plan, pods and events."""
    _run_action(namespace, context, kubeconfig, lambda actions: actions.describe_job(name, output))


@commands.command("diagnose")
def diagnose_job(
    name: Name, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Show the breakdown of each rank's step time, and the likely bottleneck."""
    _run_action(namespace, context, kubeconfig, lambda actions: actions.diagnose_job(name))


@commands.command("logs")
def print_logs(
    name: Name,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for the pod, then stream.")] = False,
    last_failure: Annotated[
        bool, typer.Option("--last-failure", help="Print the log of the pod that caused the last failure.")
    ] = False,
    index: Annotated[int, typer.Option("--index", "-i", min=0, help="The pod's index.")] = 0,
    role: Literal["worker", "server", "aggregator"] = "worker",
    container: Annotated[str | None, typer.Option("--container", "-c", help="Default: the first.")] = None,
    tail: Annotated[int, typer.Option(help="Only this many lines from the end. -1 prints all.")] = -1,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print the log of one of a job's pods."""
    if last_failure and (follow or index or container or role != "worker"):
        exit_with_error("--last-failure cannot be combined with --follow, --index, --role or --container")
    line_count = tail if tail >= 0 else None

    def print_log(actions: JobActions) -> Awaitable[None]:
        if last_failure:
            return actions.print_failure_log(name, line_count)
        return actions.print_pod_log(name, role, index, container, follow=follow, tail=line_count)

    _run_action(namespace, context, kubeconfig, print_log)


@commands.command("wait")
def wait_for_job(
    name: Name, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Stream a job's log across restarts, and exit 0 only if it succeeds."""
    _run_action(namespace, context, kubeconfig, lambda actions: actions.wait_for_job(name))


@commands.command("suspend")
def suspend_jobs(
    names: Names, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Stop jobs' pods and release their nodes."""
    _run_action(namespace, context, kubeconfig, lambda actions: actions.set_suspended(names, True))


@commands.command("resume")
def resume_jobs(
    names: Names, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Queue suspended jobs again."""
    _run_action(namespace, context, kubeconfig, lambda actions: actions.set_suspended(names, False))


@commands.command("delete")
def delete_jobs(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", autocompletion=complete_job_name)
    ] = None,
    filename: Annotated[
        list[str] | None, typer.Option("--filename", "-f", metavar="FILE", help="The jobs in this manifest.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Delete jobs, with their pods and logs."""
    if not (names or filename):
        exit_with_error("give a job name, or a manifest with -f")
    _run_action(
        namespace, context, kubeconfig, lambda actions: actions.delete_jobs(names or [], filename or [])
    )
