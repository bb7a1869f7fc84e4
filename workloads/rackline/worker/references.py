"""Kubernetes-style `$(NAME)` references, including those to rank variables.

The kubelet expands references before the launcher has assigned ranks, and afterwards an unresolved
`$(RANK)` looks the same as an escaped `$$(RANK)` or as text from a Secret. The operator therefore rewrites
the references in the manifest to `$(rackline:RANK)`, which the kubelet leaves alone, and the launcher
resolves only that form.
"""

import re
from collections.abc import Mapping
from typing import Any

from rackline.worker.environment import RANK_VARIABLE_NAMES

_ESCAPE_OR_REFERENCE_PATTERN = re.compile(r"\$\$|\$\((?P<name>[^)]*)\)")
_DEFERRED_REFERENCE = re.compile(r"\$\(rackline:(?P<name>\w+)\)")


def expand_references(text: str, variables: Mapping[str, str]) -> str:
    """Expand `text` as the kubelet does: `$$` becomes `$`, and a reference to an unknown name stays."""

    def get_replacement(match: re.Match[str]) -> str:
        return "$" if match["name"] is None else variables.get(match["name"], match[0])

    return _ESCAPE_OR_REFERENCE_PATTERN.sub(get_replacement, text)


def defer_rank_references(container: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `container` whose references to rank variables are left for the launcher.

    Covers `command`, `args` and the values in `env`. A reference to a name that `env` has already defined
    is not changed, so the kubelet expands it.
    """
    deferred_names = set(RANK_VARIABLE_NAMES)

    def get_replacement(match: re.Match[str]) -> str:
        return f"$(rackline:{match['name']})" if match["name"] in deferred_names else match[0]

    result = dict(container)
    if container.get("env"):
        result["env"] = [dict(entry) for entry in container["env"]]
        for entry in result["env"]:
            if entry.get("value"):
                entry["value"] = _ESCAPE_OR_REFERENCE_PATTERN.sub(get_replacement, entry["value"])
            deferred_names.discard(entry["name"])
    for field in ("command", "args"):
        if container.get(field):
            result[field] = [
                _ESCAPE_OR_REFERENCE_PATTERN.sub(get_replacement, word) for word in container[field]
            ]
    return result


def has_rank_reference(text: str) -> bool:
    """Return whether `text` contains a reference that `defer_rank_references` rewrote."""
    return _DEFERRED_REFERENCE.search(text) is not None


def resolve_rank_references(text: str, rank_environment: Mapping[str, str]) -> str:
    """Replace the references that `defer_rank_references` rewrote with values from `rank_environment`."""
    return _DEFERRED_REFERENCE.sub(lambda match: rank_environment.get(match["name"], match[0]), text)
