"""The implementation of the commands in `commands.jobs`, which import it lazily."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import orjson
import typer
import yaml

from rackline.cli import job_view
from rackline.cli.diagnosis_view import format_diagnosis
from rackline.cli.errors import exit_with_error
from rackline.cli.kubectl import describe_error
from rackline.client.cluster import ClusterJobs, check_namespace, parse_stored_job
from rackline.kube.client import JOB_RESOURCE, KubernetesClient, KubernetesError
from rackline.spec import labels
from rackline.spec.base import GROUP, KIND, Object
from rackline.spec.documents import get_source_name, read_documents
from rackline.spec.job import TrainingJob
lazy from rackline.cli.submission import create_job_with_code, follow_job, read_failure_excerpt, write_chunks
lazy from rackline.client.failure_log import open_failure_log, redact_failure_log
lazy from rackline.client.manifests import JobOptions, apply_options_to_documents, build_manifest
lazy from rackline.client.models import PodSummary, remove_managed_fields
lazy from rackline.spec.loading import load_job, load_jobs

_POLL_INTERVAL_SECONDS = 1.0


class JobActions:
    """The implementations of the job commands. `namespace` is the value of `--namespace`."""

    def __init__(self, kube: KubernetesClient, namespace: str | None) -> None:
        self._cluster = ClusterJobs(kube)
        self._explicit_namespace = namespace
        self._namespace = namespace or kube.namespace
        self._has_errors = False

    async def submit_jobs(
        self,
        paths: Sequence[str],
        options: JobOptions,
        archive: bytes | None,
        *,
        dry_run: bool,
        follow: bool,
        output: str | None,
    ) -> None:
        """Create the jobs in `paths`, or without paths the job that `options` defines."""
        jobs = (
            _read_jobs(paths, options) if paths else [load_job(build_manifest(options), "the command line")]
        )
        if follow and len(jobs) > 1:
            exit_with_error(f"--follow takes one job, but the manifests contain {len(jobs)}")
        created_jobs = []
        for namespace, job in self._assign_namespaces(jobs):
            with self._continue_on_error():
                if archive is None:
                    created = await self._cluster.create(job, namespace, dry_run=dry_run)
                else:
                    created = await create_job_with_code(
                        self._cluster, job, namespace, archive, dry_run=dry_run
                    )
                created_jobs.append(created)
                if not output:
                    _print_result(created["metadata"]["name"], "created (dry run)" if dry_run else "created")
        if output:
            await self._print_jobs(created_jobs, output, as_list=len(created_jobs) != 1)
        self._exit_on_errors()
        if follow and not await follow_job(self._cluster, parse_stored_job(created_jobs[0])):
            raise typer.Exit(1)

    async def wait_for_job(self, name: str) -> None:
        if not await follow_job(self._cluster, await self._get_job(name)):
            raise typer.Exit(1)

    async def list_jobs(self, all_namespaces: bool, selector: str, output: str | None) -> None:
        path = JOB_RESOURCE.build_path(None if all_namespaces else self._namespace)
        jobs = [job async for job in self._cluster.kube.list_items(path, {"labelSelector": selector})]
        if output and output != "wide":
            await self._print_jobs(jobs, output, as_list=True)
        elif jobs:
            _print_lines(
                job_view.format_job_table(jobs, show_namespace=all_namespaces, wide=output == "wide")
            )
        else:
            typer.echo(
                "No jobs found." if all_namespaces else f"No jobs found in {self._namespace}.", err=True
            )

    async def describe_job(self, name: str, output: str | None) -> None:
        body = await self._cluster.get(self._namespace, _strip_kind(name))
        if output:
            await self._print_jobs([body], output, as_list=False)
            return
        job = parse_stored_job(body)
        failure_excerpt, pods, events = await asyncio.gather(
            read_failure_excerpt(self._cluster, job),
            _load_section("Pods", self._cluster.list_pods(job), job_view.format_pods),
            _load_section("Events", self._cluster.list_events(job), job_view.format_events),
        )
        _print_lines([*job_view.format_job(job, failure_excerpt), *pods, *events])

    async def diagnose_job(self, name: str) -> None:
        _print_lines(format_diagnosis(await self._get_job(name)))

    async def print_pod_log(
        self, name: str, role: str, index: int, container: str | None, *, follow: bool, tail: int | None
    ) -> None:
        pod = await self._find_pod(name, role, index, wait=follow)
        async with self._cluster.open_log(
            self._namespace, pod.name, container or pod.container, follow=follow, tail=tail
        ) as chunks:
            await write_chunks(chunks)

    async def print_failure_log(self, name: str, tail: int | None) -> None:
        job = await self._get_job(name)
        pods = await self._cluster.list_pods(job)
        async with open_failure_log(job, pods, self._cluster.open_log, tail) as chunks:
            await write_chunks(chunks)

    async def set_suspended(self, names: Sequence[str], suspended: bool) -> None:
        for name in map(_strip_kind, names):
            with self._continue_on_error():
                await self._cluster.set_suspended(self._namespace, name, suspended)
                _print_result(name, "suspended" if suspended else "resumed")
        self._exit_on_errors()

    async def delete_jobs(self, names: Sequence[str], paths: Sequence[str]) -> None:
        targets = [(self._namespace, _strip_kind(name)) for name in names]
        targets += [
            (namespace, job.name)
            for namespace, job in self._assign_namespaces(_read_jobs(paths, JobOptions()))
        ]
        for namespace, name in targets:
            with self._continue_on_error():
                await self._cluster.delete(namespace, name)
                _print_result(name, "deleted")
        self._exit_on_errors()

    async def _get_job(self, name: str) -> TrainingJob:
        return parse_stored_job(await self._cluster.get(self._namespace, _strip_kind(name)))

    def _assign_namespaces(self, jobs: Sequence[TrainingJob]) -> list[tuple[str, TrainingJob]]:
        """Pair each job with its namespace. All are checked before any request is sent."""
        pairs = [(self._explicit_namespace or job.metadata.namespace or self._namespace, job) for job in jobs]
        for namespace, job in pairs:
            check_namespace(job, namespace)
        return pairs

    async def _find_pod(self, name: str, role: str, index: int, *, wait: bool) -> PodSummary:
        """Return the latest pod with `role` and `index`. With `wait`, poll until the current one starts."""
        printed_status = None
        while True:
            job = await self._get_job(name)
            pods = await self._cluster.list_pods(job, f"{labels.ROLE}={role},{labels.INDEX}={index}")
            pod = pods[0] if pods else None
            should_wait = wait and not job.status.finished and job.status.phase != "Running"
            if pod and not (should_wait and (pod.attempt < job.status.attempt or pod.phase == "Pending")):
                return pod
            status = job_view.format_status(job)
            if not should_wait:
                exit_with_error(f"there is no pod for {role} {index}. {status}")
            if status != printed_status:
                typer.echo(printed_status := status, err=True)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def _print_jobs(self, jobs: Sequence[Object], output: str, *, as_list: bool) -> None:
        if output != "name":
            for job in jobs:
                await redact_failure_log(job, self._cluster.can_read_log)
        _print_objects(jobs, output, as_list=as_list)

    @contextmanager
    def _continue_on_error(self) -> Iterator[None]:
        """Report a rejected request and continue with the remaining jobs, as kubectl does."""
        try:
            yield
        except KubernetesError as error:
            if not error.status:
                raise
            typer.echo(f"error: {describe_error(error)}", err=True)
            self._has_errors = True

    def _exit_on_errors(self) -> None:
        if self._has_errors:
            raise typer.Exit(1)


def _read_jobs(paths: Sequence[str], options: JobOptions) -> list[TrainingJob]:
    jobs = []
    for path in paths:
        documents, source = read_documents(path), get_source_name(path)
        jobs += load_jobs(apply_options_to_documents(documents, options), source)
        if other_kinds := sorted({str(document["kind"]) for document in documents} - {KIND}):
            kinds = job_view.sanitize_text(", ".join(other_kinds))
            typer.echo(f"warning: {source}: skipped {kinds}; use kubectl for other kinds", err=True)
    return jobs


def _strip_kind(name: str) -> str:
    """Remove the kind prefix from a job name, so that the output of `-o name` is accepted."""
    return name.removeprefix(_qualify_name("")).removeprefix("trainingjob/").removeprefix("tj/")


def _qualify_name(name: str) -> str:
    return f"{KIND.lower()}.{GROUP}/{name}"


def _print_result(name: str, result: str) -> None:
    typer.echo(f"{_qualify_name(name)} {result}")


def _print_lines(lines: Iterable[str]) -> None:
    typer.echo("".join(f"{line}\n" for line in lines), nl=False)


def _print_objects(jobs: Sequence[Object], output: str, *, as_list: bool) -> None:
    items = [remove_managed_fields(job) for job in jobs]
    document = {"apiVersion": "v1", "kind": "List", "items": items} if as_list else items[0]
    if output == "name":
        _print_lines(_qualify_name(job["metadata"]["name"]) for job in jobs)
    elif output == "json":
        typer.echo(orjson.dumps(document, option=orjson.OPT_INDENT_2))
    else:
        typer.echo(yaml.dump(document, Dumper=yaml.CSafeDumper), nl=False)


async def _load_section[T](
    title: str, request: Awaitable[T], format_lines: Callable[[T], list[str]]
) -> list[str]:
    """Return a section of `describe`. If the request is forbidden, the section shows that error."""
    try:
        return job_view.format_section(title, format_lines(await request))
    except KubernetesError as error:
        if error.status != 403:
            raise
        return job_view.format_section(title, [error.message])
