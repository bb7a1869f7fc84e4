"""A YAML dumper whose output is readable, and whose strings kubectl parses as strings."""

import re
from collections.abc import Iterable

import yaml

from rackline.spec.base import Object

# PyYAML would leave the strings 1e-3, 0o17 and y unquoted, but kubectl parses them as numbers and a boolean.
_KUBECTL_NON_STRING_PATTERN = re.compile(r"[-+]?\.?\d[\w.+-]*|[yYnN]")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_string(dumper: _Dumper, text: str) -> yaml.Node:
    style = "|" if "\n" in text else '"' if _KUBECTL_NON_STRING_PATTERN.fullmatch(text) else None
    return dumper.represent_scalar(dumper.DEFAULT_SCALAR_TAG, text, style)


def _represent_list(dumper: _Dumper, items: list[object]) -> yaml.Node:
    use_flow_style = all(isinstance(item, int) for item in items)
    return dumper.represent_sequence(dumper.DEFAULT_SEQUENCE_TAG, items, use_flow_style)


_Dumper.add_representer(str, _represent_string)
_Dumper.add_representer(list, _represent_list)


def dump_yaml(documents: Iterable[Object]) -> str:
    """Return `documents` as one multi-document YAML stream."""
    return yaml.dump_all(list(documents), Dumper=_Dumper, sort_keys=False, width=110, allow_unicode=True)
