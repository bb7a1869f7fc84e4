"""The synchronous client of the REST API."""

import math
import re
import ssl
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import httpx
import orjson
from httpx_sse import EventSource
from pydantic import ValidationError

from rackline.client import models
from rackline.client.code_archive import build_code_archive
from rackline.client.code_volume import add_code_volume
from rackline.client.manifests import JobOptions, apply_options_to_documents, build_manifest
from rackline.plan import Plan
from rackline.plan.progress import Sample
from rackline.spec.base import Model
from rackline.spec.job import TrainingJob
from rackline.spec.loading import parse_documents, parse_job

type Manifest = TrainingJob | dict[str, Any] | str | bytes
"""A model, plain JSON, or the text of a YAML or JSON file."""

_POLL_INTERVAL_SECONDS = 1.0
_MAX_OUTAGE_SECONDS = 300.0


class ApiError(Exception):
    """An error response from the server. Connection failures raise httpx's `TransportError` instead."""

    def __init__(self, problem: models.Problem) -> None:
        super().__init__(problem.message)
        self.code, self.reason, self.message = problem.code, problem.reason, problem.message


class Client:
    """A client for the jobs in `namespace`. `token` is a Kubernetes bearer token.

    Every request raises `ApiError` for an error response. Fields that a later server adds are ignored.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        namespace: str = "default",
        verify: ssl.SSLContext | bool = True,
        timeout: float = 30,
    ) -> None:
        self.namespace = namespace
        self._http = httpx.Client(
            base_url=f"{url.rstrip('/')}/api/v1/",
            headers={"Authorization": f"Bearer {token.strip()}"} if token else {},
            verify=verify,
            timeout=timeout,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the client's connections."""
        self._http.close()

    def jobs(
        self,
        *,
        all_namespaces: bool = False,
        phases: Iterable[str] = (),
        search: str = "",
        selector: str = "",
        page_size: int = 500,
    ) -> Iterator[models.JobSummary]:
        """Yield the matching jobs, newest first, fetching pages on demand."""
        path = "trainingjobs" if all_namespaces else self._build_path("trainingjobs")
        query = {"phase": list(phases), "search": search, "labelSelector": selector, "limit": page_size}
        while True:
            page = self._request_model(models.JobList, "GET", path, params=query)
            yield from page.items
            if page.continue_ is None:
                return
            query["continue"] = page.continue_

    def get(self, name: str) -> TrainingJob:
        """Return the job, with its status."""
        return self._request_job("GET", self._build_job_path(name))

    def create(
        self,
        manifest: Manifest,
        *,
        overrides: Mapping[str, Any] | None = None,
        code: str | Path | None = None,
        include: Iterable[str | Path] = (),
    ) -> TrainingJob:
        """Create a job from `manifest` and return it.

        `overrides` maps field paths to values, like `--set`. `code` is a directory to upload, and `include`
        lists ignored or credential-like paths in it to upload too. Invalid arguments raise `ValueError`.
        """
        path = self._build_path("trainingjobs")
        if not overrides and code is None:
            return self._request_job("POST", path, content=_serialize_manifest(manifest))
        documents = parse_documents(_serialize_manifest(manifest), "manifest")
        documents = apply_options_to_documents(documents, JobOptions(overrides=overrides or {}))
        job = parse_job(orjson.dumps(documents), "manifest")
        if code is None:
            return self.create(job)
        archive = build_code_archive(code, include)
        if archive.excluded_credentials:
            paths = ", ".join(archive.excluded_credentials)
            warnings.warn(f"Credential-like files were not uploaded: {paths}", stacklevel=2)
        created = self.create(add_code_volume(job, archive.data))
        try:
            _raise_for_status(
                self._http.post(self._build_job_path(created.name, "code"), content=archive.data)
            )
        except BaseException:
            with suppress(ApiError, httpx.TransportError):
                self.delete(created.name)  # Its pods could never start.
            raise
        return created

    def submit(
        self,
        command: Sequence[str],
        *,
        image: str,
        workers: int,
        gpus: int | None = None,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        overrides: Mapping[str, Any] | None = None,
        code: str | Path | None = None,
        include: Iterable[str | Path] = (),
    ) -> TrainingJob:
        """Create a job that runs `command`, like `rackline submit --image`. See `create` for the rest."""
        if isinstance(command, str):
            raise TypeError(f"command must be a list of arguments, such as {command.split()}")
        options = JobOptions(command, image, workers, gpus, name, env or {}, overrides or {})
        return self.create(build_manifest(options), code=code, include=include)

    def wait(self, name: str, *, timeout: float | None = None) -> TrainingJob:
        """Return the job once it has succeeded or failed, or raise `TimeoutError` after `timeout` seconds.

        Outages of up to 5 minutes, such as a restart of the server, are retried.
        """
        last_success_time = time.monotonic()
        deadline = math.inf if timeout is None else last_success_time + timeout
        while True:
            try:
                job = self.get(name)
            except (ApiError, httpx.TransportError) as error:
                is_transient = not isinstance(error, ApiError) or error.code >= 500
                if not is_transient or time.monotonic() > min(
                    deadline, last_success_time + _MAX_OUTAGE_SECONDS
                ):
                    raise
            else:
                if job.status.finished:
                    return job
                last_success_time = time.monotonic()
                if last_success_time >= deadline:
                    raise TimeoutError(f"{name} is still {job.status.phase or 'Queued'} after {timeout} s")
            time.sleep(max(min(_POLL_INTERVAL_SECONDS, deadline - time.monotonic()), 0))

    def preview(self, manifest: Manifest) -> models.PlanPreview:
        """Return the placement that `manifest` would get now. Nothing is created."""
        content = _serialize_manifest(manifest)
        return self._request_model(models.PlanPreview, "POST", self._build_path("plans"), content=content)

    def suspend(self, name: str) -> TrainingJob:
        """Suspend the job and return it."""
        return self._request_job("POST", self._build_job_path(name, "suspend"))

    def resume(self, name: str) -> TrainingJob:
        """Resume the job and return it."""
        return self._request_job("POST", self._build_job_path(name, "resume"))

    def delete(self, name: str) -> None:
        """Delete the job, with its pods and logs."""
        _raise_for_status(self._http.delete(self._build_job_path(name)))

    def pods(self, name: str) -> tuple[models.PodSummary, ...]:
        """Return the job's pods, latest attempt first."""
        return self._request_model(models.PodList, "GET", self._build_job_path(name, "pods")).items

    def events(self, name: str) -> tuple[models.EventSummary, ...]:
        """Return the job's events, oldest first."""
        return self._request_model(models.EventList, "GET", self._build_job_path(name, "events")).items

    def plan(self, name: str) -> Plan | None:
        """Return the Plan of the job's current attempt, or None if it is not placed."""
        return self._request_model(models.JobPlan, "GET", self._build_job_path(name, "plan")).plan

    def history(self, name: str) -> tuple[Sample, ...]:
        """Return the job's loss and step time samples, oldest first."""
        return self._request_model(
            models.ProgressHistory, "GET", self._build_job_path(name, "history")
        ).samples

    def topology(self) -> models.Topology:
        """Return the cluster's nodes, with their links and free capacity."""
        return self._request_model(models.Topology, "GET", "topology")

    def logs(
        self,
        name: str,
        *,
        pod: str | None = None,
        container: str | None = None,
        follow: bool = False,
        tail: int | None = None,
    ) -> Iterator[str]:
        """Yield the log lines of one pod, by default the first worker."""
        query = {"pod": pod, "container": container, "follow": follow, "tail": tail}
        yield from self._read_lines(self._build_job_path(name, "logs"), query)

    def get_failure_log(self, name: str, *, tail: int | None = None) -> str:
        """Return the log of the pod that `status.lastFailure.pod` names."""
        lines = self._read_lines(self._build_job_path(name, "logs", "last-failure"), {"tail": tail})
        return "".join(f"{line}\n" for line in lines)

    def follow_logs(self, name: str) -> Iterator[str]:
        """Yield the first worker's log lines across restarts, until the job finishes."""
        yield from self._read_lines(self._build_job_path(name, "logs", "follow"), {})

    def watch(self, name: str | None = None, *, all_namespaces: bool = False) -> Iterator[models.JobChange]:
        """Yield changes until the server stops or the permission is revoked. httpx raises if interrupted."""
        if name and all_namespaces:
            raise ValueError(f"name={name!r} belongs to one namespace, so all_namespaces must be False")
        path = "changes" if all_namespaces else self._build_path("changes")
        with self._open_stream(path, {"name": name}) as response:
            for event in EventSource(response).iter_sse():
                yield models.JobChange.model_validate_json(event.data, extra="ignore")

    def _build_path(self, collection: str) -> str:
        return f"namespaces/{_validate_name(self.namespace)}/{collection}"

    def _build_job_path(self, name: str, *segments: str) -> str:
        return "/".join([self._build_path("trainingjobs"), _validate_name(name), *segments])

    def _request_model[M: Model](self, model: type[M], method: str, path: str, **options: Any) -> M:
        response = _raise_for_status(self._http.request(method, path, **options))
        return model.model_validate_json(response.content, extra="ignore")

    def _request_job(self, method: str, path: str, **options: Any) -> TrainingJob:
        return TrainingJob.from_object(_raise_for_status(self._http.request(method, path, **options)).json())

    @contextmanager
    def _open_stream(self, path: str, query: dict[str, Any]) -> Iterator[httpx.Response]:
        params = {key: value for key, value in query.items() if value is not None}
        timeout = httpx.Timeout(self._http.timeout.connect, read=None)
        with self._http.stream("GET", path, params=params, timeout=timeout) as response:
            yield _raise_for_status(response)

    def _read_lines(self, path: str, query: dict[str, Any]) -> Iterator[str]:
        """Yield the response's lines, split only at line feeds.

        httpx's `iter_lines` also splits at U+2028, which a log may contain.
        """
        partial_line = ""
        with self._open_stream(path, query) as response:
            for text in response.iter_text():
                *lines, partial_line = (partial_line + text).split("\n")
                yield from lines
        if partial_line:
            yield partial_line


def _validate_name(name: str) -> str:
    if not re.fullmatch(models.NAME_PATTERN, name):
        raise ValueError(f"{name!r} is not a Kubernetes name")
    return name


def _serialize_manifest(manifest: Manifest) -> bytes:
    match manifest:
        case bytes():
            return manifest
        case str():
            return manifest.encode()
        case TrainingJob():
            return orjson.dumps(manifest.to_manifest())
    return orjson.dumps(manifest)


def _raise_for_status(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    try:
        problem = models.Problem.model_validate_json(response.read(), extra="ignore")
    except ValidationError:  # The response came from a proxy.
        reason = response.reason_phrase.replace(" ", "")
        problem = models.Problem(code=response.status_code, reason=reason, message=response.text[:200])
    raise ApiError(problem)
