"""Reads Kubernetes objects from untrusted YAML or JSON, within size limits."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import orjson
import yaml

from rackline.spec.base import Object
from rackline.spec.yaml_parser import MAX_DEPTH, parse_yaml

MAX_MANIFEST_BYTES = 2**20


class InputError(ValueError):
    """Invalid user input. The message names the source, the field path or line, and the fix."""


def get_source_name(path: str | Path) -> str:
    """Return the name of `path` for error messages."""
    return "standard input" if str(path) == "-" else str(path)


def read_documents(path: str | Path, max_bytes: int = MAX_MANIFEST_BYTES) -> list[Object]:
    """Return the objects in the file `path`, or in standard input if it is `-`. Raises InputError."""
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(max_bytes + 1)
        else:
            with Path(path).open("rb") as file:
                data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{get_source_name(path)}: {error.strerror}") from error
    return parse_documents(data, get_source_name(path), max_bytes)


def parse_documents(data: bytes, source: str, max_bytes: int = MAX_MANIFEST_BYTES) -> list[Object]:
    """Return the objects in `data`, with Lists flattened and YAML aliases copied. Raises InputError."""
    if len(data) > max_bytes:
        raise InputError(f"{source}: larger than the limit of {max_bytes / 2**20:g} MiB")
    try:
        documents = _parse_json_or_yaml(data, min(2 * max_bytes, 2**20 + 50 * len(data)))
        orjson.dumps(documents)  # Rejects unserializable values: lone surrogates, integers over 64 bits.
        return [item for document in documents if document is not None for item in _flatten_lists(document)]
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{source}: {_describe_syntax_error(error, data)}") from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{source}: byte {error.position}: {error.reason}; save it as UTF-8") from error
    except RecursionError as error:
        raise InputError(f"{source}: nested more than {MAX_DEPTH} deep") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{source}: {error}") from error


def _parse_json_or_yaml(data: bytes, max_expanded_size: int) -> list[Any]:
    # Not all JSON is YAML 1.1, and a large cluster's JSON reads many times faster this way.
    try:
        return [json.loads(data, object_pairs_hook=_build_unique_mapping)]
    except json.JSONDecodeError, UnicodeDecodeError:
        pass  # The error holds a decoded copy of the input, so it is released before parsing again.
    return parse_yaml(data, max_expanded_size)


def _describe_syntax_error(error: yaml.MarkedYAMLError, data: bytes) -> str:
    """Return the message for `error`, with the failing line and the line before it.

    Lines are quoted with repr, which exposes tabs and non-breaking spaces.
    """
    problem = " ".join(filter(None, ["not valid YAML:", error.problem, error.context]))
    if not error.problem_mark:
        return problem
    line_index = error.problem_mark.line
    lines = data.decode(json.detect_encoding(data), "replace").splitlines()
    excerpt = [line[:80] for line in lines[max(line_index - 1, 0) : line_index + 1]]
    return f"line {line_index + 1}: {problem}; check {' and '.join(map(repr, excerpt))}"


def _build_unique_mapping(pairs: list[tuple[str, Any]]) -> Object:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.80} appears twice in one object; remove one")
    return mapping


def _flatten_lists(document: Any) -> list[Object]:
    match document:
        case {"kind": str(kind), "items": list(items)} if kind.endswith("List"):
            # The API server leaves the kind out of the items of a NodeList.
            implied = {"kind": kind.removesuffix("List")} if kind != "List" else {}
            return [implied | entry for item in items for entry in _flatten_lists(item)]
        case dict():
            return [document]
        case list():
            return [entry for item in document for entry in _flatten_lists(item)]
    raise ValueError(f"expected a Kubernetes object with apiVersion and kind, found {document!r:.40}")
