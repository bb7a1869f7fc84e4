"""Runs callbacks around the import of given modules, without importing them."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

ImportCallback = Callable[[ModuleType], None]


class ImportHooks:
    """A finder for `sys.meta_path`. Each callback runs once, when its module is executed.

    A lookup alone does not run it: libraries call `find_spec("torch")` long before they import torch.
    """

    def __init__(self, before: dict[str, ImportCallback], after: dict[str, ImportCallback]) -> None:
        self._before, self._after = before, after
        self._names_in_lookup: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec from the other finders, with the callbacks added to its loader."""
        if (name not in self._before and name not in self._after) or name in self._names_in_lookup:
            return None
        # Another library's finder may delegate to `sys.meta_path` as this one does.
        self._names_in_lookup.add(name)
        try:
            specs = (
                finder.find_spec(name, path, target)
                for finder in sys.meta_path
                if hasattr(finder, "find_spec")
            )
            spec = next(filter(None, specs), None)
        finally:
            self._names_in_lookup.discard(name)
        if spec and spec.loader:
            original_exec_module = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                if callback := self._before.pop(module.__name__, None):
                    callback(module)
                original_exec_module(module)
                if callback := self._after.pop(module.__name__, None):
                    callback(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
