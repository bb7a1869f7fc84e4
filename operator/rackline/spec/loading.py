"""Loads and validates TrainingJob manifests for the CLI and the API. Invalid input raises InputError."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rackline.spec.base import API_VERSION, KIND, Model, Object
from rackline.spec.documents import (
    MAX_MANIFEST_BYTES,
    InputError,
    get_source_name,
    parse_documents,
    read_documents,
)
from rackline.spec.job import TrainingJob
from rackline.spec.schema import build_structural_schema
from rackline.spec.validation import SchemaViolation, describe_unknown_field, validate_against_schema

__all__ = [
    "MAX_MANIFEST_BYTES",
    "InputError",
    "load_job",
    "load_jobs",
    "parse_documents",
    "parse_job",
    "read_documents",
    "read_job",
    "read_jobs",
    "validate_model",
]

MAX_VALUE_COUNT = 20_000
"""Bounds the memory for validation errors: pydantic creates one for every invalid value."""


def read_job(path: str | Path) -> TrainingJob:
    """Return the only TrainingJob in `path`, or in standard input for `-`. Other kinds are skipped."""
    return _require_single_job(read_jobs(path), get_source_name(path))


def read_jobs(path: str | Path) -> list[TrainingJob]:
    """Return all TrainingJobs in `path`, or in standard input for `-`."""
    return load_jobs(read_documents(path), get_source_name(path))


def parse_job(data: bytes, source: str) -> TrainingJob:
    """Return the only TrainingJob in the YAML or JSON `data`. `source` names it in errors."""
    return _require_single_job(load_jobs(parse_documents(data, source), source), source)


def load_job(manifest: Object, source: str) -> TrainingJob:
    """Validate `manifest` as strictly as the API server would validate the job and its pods."""
    job = validate_model(
        TrainingJob, {key: value for key, value in manifest.items() if key != "status"}, source
    )
    for path, problem in _find_manifest_violations(manifest, job):
        raise InputError(f"{source}: {path}: {problem}")
    return job


def validate_model[M: Model](model: type[M], data: Any, source: str) -> M:
    """Return `data` as a `model`, or raise InputError for the most relevant validation error.

    An optional field with no value gets its default, as it does in the API server.
    """
    if _count_values(data) > MAX_VALUE_COUNT:
        raise InputError(f"{source}: has more than the limit of {MAX_VALUE_COUNT} fields and list entries")
    try:
        return model.model_validate(_remove_null_fields(data, model), by_name=False)
    except ValidationError as error:
        # A misspelled field also produces a missing-field error, but the misspelling is the cause.
        cause = min(error.errors(include_url=False), key=lambda detail: detail["type"] != "extra_forbidden")
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in cause["loc"])
        raise InputError(f"{source}: {path[1:] or 'top level'}: {_describe_error(cause, model)}") from error


def _remove_null_fields(data: Any, model: type[Model] | None) -> Any:
    """Return `data` without the optional fields of `model`, and of its nested models, that are null."""
    if model and isinstance(data, list):
        return [_remove_null_fields(item, model) for item in data]
    if not (model and isinstance(data, dict)):
        return data
    fields = {field.alias: field for field in model.model_fields.values()}
    return {
        key: _remove_null_fields(value, _find_model(fields[key].annotation)) if key in fields else value
        for key, value in data.items()
        if value is not None or key not in fields or fields[key].is_required()
    }


def _find_model(annotation: Any) -> type[Model] | None:
    """Return the model in an annotation such as `M`, `M | None` or `list[M]`, if it has one."""
    if isinstance(annotation, type) and issubclass(annotation, Model):
        return annotation
    return next(filter(None, map(_find_model, get_args(annotation))), None)


def _count_values(data: Any) -> int:
    children = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return 1 + sum(map(_count_values, children))


def _find_manifest_violations(manifest: Object, job: TrainingJob) -> Iterator[SchemaViolation]:
    for field, value in (("apiVersion", API_VERSION), ("kind", KIND)):
        if not manifest.get(field):
            yield field, f"is required; add `{field}: {value}`"
    yield from validate_against_schema(manifest["metadata"], "V1ObjectMeta", "metadata")
    if not (job.name or job.metadata.generate_name):
        yield "metadata.name", "is required; add it"
    if (size := job.spec.sync.gradient_size) and size.endswith("m"):
        yield (
            "spec.sync.gradientSize",
            f"{size} is in thousandths of a byte; write {size[:-1]}M or {size[:-1]}Mi",
        )
    yield from validate_against_schema(job.spec.template, "V1PodTemplateSpec", "spec.template")


def _describe_error(error: ErrorDetails, model: type[Model]) -> str:
    found = f"found {error['input']!r:.70}"
    match error["type"]:
        case "extra_forbidden":
            schema = build_structural_schema(model)
            for part in error["loc"][:-1]:
                schema = schema["items"] if isinstance(part, int) else schema["properties"][part]
            return describe_unknown_field(str(error["loc"][-1]), schema["properties"])
        case "missing":
            return "is required; add it"
        case _ if error["input"] is None and error["type"].endswith("_type"):
            return "is empty; give it a value"
        case "value_error":
            return str(error["ctx"]["error"])
        case "model_type" | "dict_type":
            return f"expected a mapping of names to values, {found}"
        case "tuple_type":
            return f"expected a list, {found}"
        case "string_type" if isinstance(error["input"], int | float):
            return f"expected a string, {found}; put it in quotes"
        case "int_type" | "bool_type" if isinstance(error["input"], str):
            expected = "an integer" if error["type"] == "int_type" else "true or false"
            return f"expected {expected}, without quotes; {found}"
        case "string_pattern_mismatch":
            return f"use lower-case letters, digits and '-'; {found}"
    return f"{error['msg'].removeprefix('Input ').removeprefix('String ')}; {found}"


def load_jobs(documents: list[Object], source: str) -> list[TrainingJob]:
    """Return the TrainingJobs among `documents`. There must be at least one."""
    manifests = [
        document
        for document in documents
        if document.get("kind", KIND) == KIND or str(document.get("apiVersion")).startswith("rackline")
    ]
    if not manifests:
        kinds = sorted({str(document["kind"])[:40] for document in documents})
        if {"PyTorchJob", "TrainJob"} & set(kinds):
            raise InputError(f"{source}: holds a Kubeflow job; `rackline convert` makes a {KIND} of it")
        found = f"only {', '.join(kinds[:5])}" if kinds else "it is empty"
        raise InputError(f"{source}: no object has `kind: {KIND}`; {found}")
    if len(manifests) == 1:
        return [load_job(manifests[0], source)]
    return [load_job(manifest, f"{source}, job {number}") for number, manifest in enumerate(manifests, 1)]


def _require_single_job(jobs: list[TrainingJob], source: str) -> TrainingJob:
    if len(jobs) > 1:
        names = ", ".join(job.name for job in jobs[:5])
        raise InputError(f"{source}: holds {len(jobs)} {KIND}s ({names}); give one at a time")
    return jobs[0]
