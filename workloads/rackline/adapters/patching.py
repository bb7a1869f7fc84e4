"""Wraps the functions and methods of a training framework."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

Wrapper = Callable[..., Any]


def patch_attributes(wrappers: Iterable[tuple[Any, str, Wrapper]]) -> None:
    """For each (owner, name, wrapper), make `owner.name(...)` call `wrapper(original, ...)`, untraced.

    Raises AttributeError, and patches nothing, if an owner lacks its attribute.
    """
    patches = [
        (owner, name, _bind_wrapper(wrapper, getattr(owner, name))) for owner, name, wrapper in wrappers
    ]
    for owner, name, patched in patches:
        setattr(owner, name, patched)


def _bind_wrapper(wrapper: Wrapper, original: Wrapper) -> Wrapper:
    # Unlike a partial, a function binds as a method does.
    def call_wrapper(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    untraced: Wrapper = torch._disable_dynamo(call_wrapper)
    return untraced
