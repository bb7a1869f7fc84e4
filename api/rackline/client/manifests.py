"""Builds TrainingJob manifests from a command, and overrides the fields of existing manifests."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from rackline.spec.base import API_VERSION, KIND, Object
from rackline.spec.loading import InputError, parse_documents

_GPU_RESOURCE = "nvidia.com/gpu"
_TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec")
_PATH_SEGMENT_PATTERN = re.compile(r"\.((?:[^.\[\]\\]|\\.)+)|\[(\d+)\]")
_TRAINER_PATH = ("spec", "template", "spec", "containers", 0)

type FieldPath = tuple[str | int, ...]


@dataclass(frozen=True)
class JobOptions:
    """Changes to a manifest. None or an empty value leaves the field unchanged."""

    command: Sequence[str] = ()
    image: str | None = None
    workers: int | None = None
    gpus: int | None = None
    """The number of NVIDIA GPUs in each worker."""
    name: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Values by field path, applied last. None removes the field."""


def build_manifest(options: JobOptions) -> Object:
    """Return a manifest for `options.command`. Without `options.name`, Kubernetes generates the name."""
    manifest = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"generateName": f"{derive_job_name(options.command)}-"},
        "spec": {"template": {"spec": {"containers": [{"name": "train"}]}}},
    }
    return apply_options(manifest, options)


def derive_job_name(command: Sequence[str]) -> str:
    """Return a valid job name from the first script in `command`, or `job`."""
    script = next((argument for argument in command if argument.endswith((".py", ".sh"))), "")
    return re.sub("[^a-z0-9]+", "-", PurePosixPath(script).stem.lower())[:40].strip("-") or "job"


def apply_options(manifest: Object, options: JobOptions) -> Object:
    """Return a copy of `manifest` with `options` applied. Raises `InputError` for an invalid field path."""
    changes: dict[FieldPath, Any] = {}
    if options.command:
        # Kubernetes reads `$$` as an escaped `$`.
        changes[*_TRAINER_PATH, "command"] = [argument.replace("$$", "$$$$") for argument in options.command]
        changes[*_TRAINER_PATH, "args"] = None
    if options.image is not None:
        changes[*_TRAINER_PATH, "image"] = options.image
    if options.workers is not None:
        changes["spec", "workers"] = options.workers
    if options.gpus is not None:
        changes[*_TRAINER_PATH, "resources", "limits", _GPU_RESOURCE] = options.gpus or None
        changes[*_TRAINER_PATH, "resources", "requests", _GPU_RESOURCE] = None
    if options.name is not None:
        changes |= {("metadata", "name"): options.name, ("metadata", "generateName"): None}
    result = copy.deepcopy(manifest)
    for path, value in changes.items():
        _set_field(result, path, value)
    if options.env:
        _set_environment(result, options.env)
    for path_text, value in options.overrides.items():
        _set_field(result, _parse_field_path(path_text), value)
    return result


def apply_options_to_documents(documents: Sequence[Object], options: JobOptions) -> list[Object]:
    """Apply `options` to each TrainingJob in `documents`, and leave other kinds unchanged."""
    return [
        apply_options(document, options) if document.get("kind") == KIND else document
        for document in documents
    ]


def parse_override(assignment: str) -> tuple[str, Any]:
    """Split `PATH=VALUE`, and parse the value as YAML. Raises `InputError` if either part is malformed."""
    path, separator, text = assignment.partition("=")
    if not separator:
        raise InputError(f"--set {assignment}: expected PATH=VALUE, such as sync.fidelity=exact")
    if not text:
        return path, ""
    document = "value:\n" + "".join(f"  {line}\n" for line in text.split("\n"))
    return path, parse_documents(document.encode(), f"--set {path}")[0]["value"]


def _parse_field_path(text: str) -> FieldPath:
    if not re.fullmatch(f"(?:{_PATH_SEGMENT_PATTERN.pattern})+", f".{text}"):
        raise InputError(f"{text!r} is not a field path, such as template.spec.containers[0].image")
    path = tuple(
        int(index) if index else re.sub(r"\\(.)", r"\1", key)
        for key, index in _PATH_SEGMENT_PATTERN.findall(f".{text}")
    )
    return path if path[0] in _TOP_LEVEL_FIELDS else ("spec", *path)


def _set_field(manifest: Object, path: FieldPath, value: Any) -> None:
    """Set the field at `path`, creating its parents. None removes it. One index past a list's end appends."""
    parent: Any = manifest
    for depth, key in enumerate(path):
        _check_container_type(parent, path, depth)
        exists = key < len(parent) if isinstance(key, int) else parent.get(key) is not None
        if not exists:
            if value is None:
                return
            child: Any = [] if depth + 1 < len(path) and isinstance(path[depth + 1], int) else {}
            if isinstance(key, str):
                parent[key] = child
            elif key == len(parent):
                parent.append(child)
            else:
                raise InputError(f"cannot set {_format_path(path)}: the list has only {len(parent)} entries")
        if depth + 1 < len(path):
            parent = parent[key]
    if value is None:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value


def _check_container_type(parent: object, path: FieldPath, depth: int) -> None:
    expected_type, description = (list, "a list") if isinstance(path[depth], int) else (dict, "a mapping")
    if not isinstance(parent, expected_type):
        raise InputError(
            f"cannot set {_format_path(path)}: {_format_path(path[:depth])} is not {description}"
        )


def _set_environment(manifest: Object, env: Mapping[str, str]) -> None:
    match manifest:
        case {"spec": {"template": {"spec": {"containers": [{"env": list(entries)}, *_]}}}}:
            entries = list(entries)
        case _:
            entries = []
    names = [entry.get("name") if isinstance(entry, dict) else None for entry in entries]
    for name, value in env.items():
        entry = {"name": name, "value": value.replace("$$", "$$$$")}
        if name in names:  # Later entries may refer to it, so it keeps its index.
            entries[names.index(name)] = entry
        else:
            entries.append(entry)
    _set_field(manifest, (*_TRAINER_PATH, "env"), entries)


def _format_path(path: FieldPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")
