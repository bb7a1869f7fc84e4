"""Delivers a code archive to pods: ConfigMaps store its parts, and an init container extracts them.

The job owns the ConfigMaps, so every attempt mounts the same code and deleting the job deletes it.
"""

import base64
import copy
import math
import secrets
from collections.abc import Iterator, Sequence

from rackline.spec.base import API_VERSION, KIND, Object
from rackline.spec.job import TrainingJob
from rackline.spec.loading import InputError, load_job
from rackline.worker.commands import is_python

CODE_DIRECTORY = "/rackline/code"
PART_BYTES = 1_000_000
"""The size of one archive part, which must fit in a ConfigMap's limit of 1 MiB."""

_CODE_VOLUME_NAME = "rackline-code"
"""The name of the init container, and of the volume with the extracted files."""
_ARCHIVE_VOLUME_NAME = "rackline-code-archive"
_ARCHIVE_DIRECTORY = "/rackline/code-archive"
_PART_KEY = "part"
_INHERITED_FIELDS = ("image", "imagePullPolicy", "env", "securityContext")
# Runs on the image's Python. The default filter of Python 3.14 and later rejects links to mounted volumes.
_EXTRACT_SCRIPT = """\
import io, pathlib, sys, tarfile
parts = sorted(pathlib.Path(sys.argv[1]).glob("part-*"))
archive = tarfile.open(fileobj=io.BytesIO(b"".join(part.read_bytes() for part in parts)))
archive.extraction_filter = lambda member, path: member
archive.extractall(sys.argv[2])
"""


def add_code_volume(job: TrainingJob, archive: bytes) -> TrainingJob:
    """Return a copy of `job` whose first container starts in a directory with the files of `archive`."""
    manifest = copy.deepcopy(job.to_manifest())
    pod_spec = manifest["spec"]["template"]["spec"]
    trainer = pod_spec["containers"][0]
    # The job has no UID yet, and the ConfigMaps of a deleted job with the same name may still exist.
    prefix = f"{_CODE_VOLUME_NAME}-{secrets.token_hex(6)}"
    sources = [
        {
            "configMap": {
                "name": f"{prefix}-{index}",
                "items": [{"key": _PART_KEY, "path": f"part-{index:03}"}],
            }
        }
        for index in range(_count_parts(archive))
    ]
    volumes = [
        {"name": _CODE_VOLUME_NAME, "emptyDir": {}},
        {"name": _ARCHIVE_VOLUME_NAME, "projected": {"sources": sources}},
    ]
    _prepend_entries(pod_spec, "volumes", volumes)
    _prepend_entries(pod_spec, "initContainers", [_build_extraction_container(trainer)])
    _prepend_entries(trainer, "volumeMounts", [{"name": _CODE_VOLUME_NAME, "mountPath": CODE_DIRECTORY}])
    trainer["workingDir"] = CODE_DIRECTORY
    return load_job(manifest, "the job with its code")


def build_code_config_maps(job: TrainingJob, archive: bytes) -> Iterator[Object]:
    """Yield the ConfigMaps that the stored `job` mounts. Raises `InputError` on a part count mismatch."""
    names = list(_list_config_map_names(job))
    if not names or len(names) != _count_parts(archive):
        raise InputError(
            f"{job.name} mounts {len(names)} code parts, but the archive has {_count_parts(archive)}"
        )
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": job.metadata.uid}
    for index, name in enumerate(names):
        part = archive[index * PART_BYTES : (index + 1) * PART_BYTES]
        yield {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "ownerReferences": [owner]},
            "immutable": True,
            "binaryData": {_PART_KEY: base64.b64encode(part).decode()},
        }


def _count_parts(archive: bytes) -> int:
    return math.ceil(len(archive) / PART_BYTES)


def _list_config_map_names(job: TrainingJob) -> Iterator[str]:
    for volume in job.spec.template["spec"].get("volumes") or ():
        match volume:
            case {"name": name, "projected": {"sources": list(sources)}} if name == _ARCHIVE_VOLUME_NAME:
                yield from (source["configMap"]["name"] for source in sources if "configMap" in source)


def _build_extraction_container(trainer: Object) -> Object:
    """Return the init container. With the trainer's CPU and memory, it leaves the pod's request unchanged."""
    program = (trainer.get("command") or [""])[0]
    python = program if is_python(program) else "python3"
    resources = {
        kind: {name: amount for name, amount in amounts.items() if name in ("cpu", "memory")}
        for kind in ("requests", "limits")
        if (amounts := (trainer.get("resources") or {}).get(kind))
    }
    return {field: trainer[field] for field in _INHERITED_FIELDS if field in trainer} | {
        "name": _CODE_VOLUME_NAME,
        "command": [python, "-c", _EXTRACT_SCRIPT, _ARCHIVE_DIRECTORY, CODE_DIRECTORY],
        "resources": resources,
        "volumeMounts": [
            {"name": _CODE_VOLUME_NAME, "mountPath": CODE_DIRECTORY},
            {"name": _ARCHIVE_VOLUME_NAME, "mountPath": _ARCHIVE_DIRECTORY, "readOnly": True},
        ],
    }


def _prepend_entries(parent: Object, field: str, entries: Sequence[Object]) -> None:
    """Prepend `entries` to `parent[field]`, replacing same-named entries, as an exported job has."""
    names = {entry["name"] for entry in entries}
    parent[field] = [*entries, *(entry for entry in parent.get(field) or () if entry["name"] not in names)]
