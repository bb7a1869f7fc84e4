"""Shell completion of job names."""

lazy import asyncio

import typer

from rackline.cli.kubectl import defer_kubernetes_imports
lazy from rackline.kube.client import JOB_RESOURCE, METADATA_LIST_CONTENT_TYPE, KubernetesError, connect

_TIMEOUT_SECONDS = 3


def complete_job_name(ctx: typer.Context, incomplete: str) -> list[str]:
    """Return the job names that start with `incomplete`, or none if the cluster cannot be listed in time."""
    defer_kubernetes_imports()
    # This resolves the lazy import, which must not count toward the timeout.
    connection = connect(ctx.params.get("kubeconfig"), ctx.params.get("context"))

    async def list_names() -> list[str]:
        async with connection as kube:
            path = JOB_RESOURCE.build_path(ctx.params.get("namespace") or kube.namespace)
            pages = kube.list_pages(path, accept=METADATA_LIST_CONTENT_TYPE)
            return [job["metadata"]["name"] async for page in pages for job in page["items"] or ()]

    try:
        names = asyncio.run(asyncio.wait_for(list_names(), _TIMEOUT_SECONDS))
    except KubernetesError, TimeoutError:
        return []
    return [name for name in names if name.startswith(incomplete)]
