"""Builds JSON values directly from YAML events, interpreting scalars as kubectl does.

PyYAML's loader first composes a node graph with source positions, which takes about 40 times the size of the
file. This parser keeps only the result, in which equal scalars share one object.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import yaml

MAX_DEPTH = 100

_TAG_PREFIX = "tag:yaml.org,2002:"
_JSON_SCALAR_TAGS = frozenset(_TAG_PREFIX + name for name in ("null", "bool", "int", "float", "str"))
_COLLECTION_TAGS = (None, "!", f"{_TAG_PREFIX}seq", f"{_TAG_PREFIX}map")
_MERGE_KEY = "<<"
_NODE_SIZE = 4
"""The expanded size of each value, excluding the length of its text."""
_SCALAR_CACHE_SIZE = 4096


def parse_yaml(data: bytes, max_expanded_size: int) -> list[Any]:
    """Return the documents in `data`. Aliased values are copied, so no list or dict is shared.

    Raises yaml.YAMLError for invalid syntax. Raises ValueError for a duplicate key, for nesting beyond
    MAX_DEPTH, and for aliases that expand the input beyond `max_expanded_size` characters.
    """
    return list(_Parser(data, max_expanded_size).parse_documents())


class _Parser:
    def __init__(self, data: bytes, max_expanded_size: int) -> None:
        self._events = iter(yaml.parse(data, yaml.CSafeLoader))
        self._max_expanded_size = max_expanded_size
        self._expanded_size = 0
        self._anchors: dict[str | None, tuple[Any, int]] = {}
        """The value and expanded size of each completed anchor."""
        self._scalar_loader = yaml.SafeLoader("")
        self._convert_cached = functools.lru_cache(_SCALAR_CACHE_SIZE)(self._convert_scalar)

    def parse_documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors.clear()
                yield self._parse_value(next(self._events), depth=1)

    def _parse_value(self, event: Any, depth: int, *, is_key: bool = False) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _build_error(
                    event, f"the alias *{event.anchor} does not follow a finished &{event.anchor}"
                )
            value, size = self._anchors[event.anchor]
            self._add_size(event, size)
            return _copy_collections(value)

        initial_size = self._expanded_size
        self._anchors.pop(event.anchor, None)
        if isinstance(event, yaml.ScalarEvent):
            self._add_size(event, _NODE_SIZE + len(event.value))
            _check_tag(event, event.tag in (None, "!") or event.tag in _JSON_SCALAR_TAGS)
            try:
                value = self._convert_cached(event.value, event.tag, bool(event.implicit[0]) and not is_key)
            except (KeyError, IndexError, ValueError) as error:
                raise _build_error(event, f"not valid YAML: cannot convert {event.value!r:.40}") from error
        else:
            self._add_size(event, _NODE_SIZE)
            _check_tag(event, event.tag in _COLLECTION_TAGS)
            if depth >= MAX_DEPTH:
                raise _build_error(event, f"nested more than {MAX_DEPTH} deep")
            if isinstance(event, yaml.MappingStartEvent):
                value = self._parse_mapping(depth + 1)
            else:
                value = [self._parse_value(child, depth + 1) for child in self._iterate_children()]
        if event.anchor:
            self._anchors[event.anchor] = value, self._expanded_size - initial_size
        return value

    def _iterate_children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _parse_mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_event in self._iterate_children():
            key = self._parse_value(key_event, depth, is_key=True)
            if not isinstance(key, str):
                raise _build_error(key_event, f"not valid YAML: a key must be a string, found {key!r:.40}")
            if key in mapping:
                raise _build_error(key_event, f"the key {key!r:.80} appears twice; remove one")
            value = self._parse_value(next(self._events), depth)
            if key != _MERGE_KEY or getattr(key_event, "style", None):
                mapping[key] = value
                continue
            # In a list of merge sources, earlier ones take precedence.
            for source in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise _build_error(key_event, f"not valid YAML: << needs a mapping, found {source!r:.40}")
                merged |= source
        return merged | mapping if merged else mapping

    def _convert_scalar(self, text: str, tag: str | None, is_plain: bool) -> Any:
        """Return the JSON value of a scalar.

        As in kubectl, dates and sexagesimal numbers (`1:30`) stay strings.
        """
        loader: Any = self._scalar_loader
        if tag is None and is_plain and ":" not in text:
            tag = loader.resolve(yaml.ScalarNode, text, (True, False))
        if tag is None or tag not in _JSON_SCALAR_TAGS:
            return text
        value = loader.yaml_constructors[tag](loader, yaml.ScalarNode(tag, text))
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("JSON has no infinity or NaN")
        return value

    def _add_size(self, event: yaml.Event, size: int) -> None:
        self._expanded_size += size
        if self._expanded_size > self._max_expanded_size:
            raise _build_error(event, "its aliases expand to too much data; use fewer of them")


def _copy_collections(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_collections(item) for key, item in value.items()}
    return [_copy_collections(item) for item in value] if isinstance(value, list) else value


def _check_tag(event: Any, is_supported: bool) -> None:
    if not is_supported:
        raise _build_error(event, f"not valid YAML: the tag {event.tag!r:.80} is not supported")


def _build_error(event: yaml.Event, problem: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {problem}" if event.start_mark else problem)
