"""The steps of `rackline submit --code` and `--follow`."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, suppress
from pathlib import Path

import typer

from rackline.cli import job_view
from rackline.client.cluster import ClusterJobs, parse_stored_job
from rackline.client.failure_log import open_failure_log
from rackline.kube.client import KubernetesError
from rackline.plan.reasons import format_bytes
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
lazy from rackline.client.code_archive import build_code_archive
lazy from rackline.client.code_volume import add_code_volume
lazy from rackline.client.follow import follow_job_log

_FAILURE_EXCERPT_LINES = 20


def pack_code(directory: Path, include: Iterable[str]) -> bytes:
    """Return the archive of `directory`, and report its size and omitted credentials on standard error."""
    archive = build_code_archive(directory, include)
    for path in archive.excluded_credentials:
        message = f"warning: {path} looks like a credential and is not uploaded; --include {path} uploads it"
        typer.echo(job_view.sanitize_text(message), err=True)
    typer.echo(f"Code: {archive.file_count} files, {format_bytes(len(archive.data))} compressed", err=True)
    return archive.data


async def create_job_with_code(
    cluster: ClusterJobs, job: TrainingJob, namespace: str, archive: bytes, *, dry_run: bool
) -> Object:
    """Create `job` and upload `archive` for it. If the upload fails, delete the job and raise."""
    created = await cluster.create(add_code_volume(job, archive), namespace, dry_run=dry_run)
    if not dry_run:
        try:
            await cluster.upload_code(parse_stored_job(created), archive)
        except KubernetesError, asyncio.CancelledError:
            with suppress(KubernetesError):
                await cluster.delete(namespace, created["metadata"]["name"])  # Its pods could never start.
            raise
    return created


async def follow_job(cluster: ClusterJobs, job: TrainingJob) -> bool:
    """Print the job's log, and its status changes on standard error. Return whether it succeeded."""
    latest_job, printed_status = job, ""

    def print_status(current: TrainingJob) -> None:
        nonlocal latest_job, printed_status
        latest_job, status = current, job_view.format_status(current)
        # The log of a finished job may still have unread lines, so its status is printed after them.
        if status != printed_status and not current.status.finished:
            typer.echo(printed_status := status, err=True)

    try:
        async with aclosing(follow_job_log(cluster, job, print_status)) as chunks:
            await write_chunks(chunks)
    except asyncio.CancelledError:
        typer.echo(f"\nThe job continues. To reattach: rackline wait {job.name} -n {job.namespace}", err=True)
        raise
    has_succeeded = latest_job.status.phase == "Succeeded"
    if not has_succeeded:
        for line in await read_failure_excerpt(cluster, latest_job):
            typer.echo(line, err=True)
    typer.echo(job_view.format_status(latest_job), err=True)
    return has_succeeded


async def read_failure_excerpt(cluster: ClusterJobs, job: TrainingJob) -> list[str]:
    """Return the tail of the last failure's log as sanitized lines, or the reason that it is unreadable."""
    failure = job.status.last_failure
    if not failure or not failure.pod:
        return []
    try:
        pods = await cluster.list_pods(job)
        async with open_failure_log(job, pods, cluster.open_log, _FAILURE_EXCERPT_LINES) as chunks:
            log = b"".join([chunk async for chunk in chunks])
    except KubernetesError as error:
        return [job_view.sanitize_text(f"No log: {error.message}")]
    return [
        f"End of the log of {job_view.sanitize_text(failure.pod)} (rackline logs {job.name} --last-failure):",
        *job_view.format_log_excerpt(log.decode(errors="replace")),
    ]


async def write_chunks(chunks: AsyncIterator[bytes]) -> None:
    """Copy `chunks` to standard output, unbuffered."""
    async for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
