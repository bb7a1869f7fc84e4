"""Compiles generated modules with Numba and caches the machine code on disk."""

import functools
import hashlib
import linecache
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import binding  # type: ignore[import-untyped]

from rackline.loops.analysis.library import GENERATED_PREFIX
from rackline.loops.codegen.module import KERNEL_NAME, PRELUDE_SOURCE
from rackline.loops.errors import LoopError

Kernel = Callable[..., None]


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rackline" / "loops"


def compile_kernel(source: str, arguments: Sequence[Any]) -> Kernel:
    """Compile the kernel in `source` for the types of `arguments`. Raises LoopError if Numba fails."""
    if numba.config.DISABLE_JIT:
        interpreted: Kernel = getattr(_load_module(source, "rackline_loop_uncompiled", "<loop>"), KERNEL_NAME)
        return interpreted
    try:
        return _compile_cached_kernel(source, tuple(map(numba.typeof, arguments)))
    except Exception as error:  # Numba's own passes also fail with AttributeError and the like.
        raise LoopError(
            f"Numba cannot compile this loop for these arguments{_summarize_numba_error(error, source)}"
        ) from error


def _summarize_numba_error(error: Exception, source: str) -> str:
    """Extract the failing statement, call and reason from Numba's error report of about fifty lines."""
    report, lines = str(error), source.splitlines()
    line_numbers = map(int, re.findall(r"rackline_loop_\S+ \((\d+)\)", report))
    statements = [
        lines[line_number - 1].strip()
        for line_number in line_numbers
        if line_number > PRELUDE_SOURCE.count("\n")
    ]
    calls = re.findall(r">>> (.*)", report)
    reasons = re.findall(r"\wError: (?!Failed in)(.*)", report)
    details = [*statements[:1], *(f"no implementation of {call}" for call in calls[:1]), *reasons[:1]]
    return "".join(
        f"\n  {line.replace(GENERATED_PREFIX, '')}"
        for line in details or [f"{type(error).__name__}: {error}"]
    )


@functools.cache
def _get_platform_key() -> str:
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return repr((processor, sys.version, numba.__version__, np.__version__))


@functools.lru_cache(maxsize=256)
def _compile_cached_kernel(source: str, signature: tuple[Any, ...]) -> Kernel:
    # Use one file per source, signature and platform. Numba numbers a file's cache entries sequentially, so
    # workers that added different entries concurrently could overwrite each other's.
    name = (
        "rackline_loop_"
        + hashlib.sha256(repr((source, signature, _get_platform_key())).encode()).hexdigest()[:32]
    )
    try:
        file = str(_write_source_file(source, name))
        module = _load_module(source, name, file)
        kernel: Kernel = numba.njit(signature, cache=True, **module._rl_options)(getattr(module, KERNEL_NAME))
    except (OSError, RuntimeError):
        # The cache directory may be read-only, full or missing in a pod.
        module = _load_module(source, name, f"<{name}>")
        kernel = numba.njit(signature, **module._rl_options)(getattr(module, KERNEL_NAME))
    return kernel


def _write_source_file(source: str, name: str) -> Path:
    path = get_cache_directory() / f"{name}.py"
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent) as temporary_file:
            temporary_file.write(source)
            temporary_file.flush()
            # Link, do not rename: Numba invalidates its cache when the file's mtime changes.
            with suppress(FileExistsError):
                os.link(temporary_file.name, path)
    return path


def _load_module(source: str, name: str, file: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), vars(module))
    return module
