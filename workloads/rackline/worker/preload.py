"""The Python side of the fork server, which imports torch ahead of a restart.

The server is the job's own command, suspended in `sitecustomize`. Each process that it forks returns from
there, so the interpreter runs the script exactly as it would in a new process.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

from rackline.worker.import_gc import defer_collection_during_imports
from rackline.worker.runtime_directory import Event, RuntimeDirectory

LAUNCHER_PID_VARIABLE = "RACKLINE_LAUNCHER_PID"
"""Set if the launcher can use a fork server for this command."""
SERVER_VARIABLE = "RACKLINE_FORK_SERVER"
"""Set only in the server: its socket's file descriptor, its imports' duty cycle, then the modules."""

_PRELOADED_SUBMODULES = (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "rackline.adapters",
    "rackline.worker.state.checkpointer",
)
"""Slow to import, and free of threads and child processes. Every optimizer imports the first."""
PRELOADABLE_MODULES = ("torch", *_PRELOADED_SUBMODULES)
_IMPORT_BURST_SECONDS = 0.01
_SUBMODULE_VARIABLE_PREFIXES = ("TORCH", "PYTORCH", "TRITON", "INDUCTOR")
_ORDER_SENSITIVE_MODULES = ("comet_ml", "eventlet", "gevent", "isaacgym")
"""These patch the interpreter or load libraries, and require to be imported before torch."""
_GPU_DEVICE_PREFIXES = ("/dev/nvidia", "/dev/kfd")
_FORK_SAFE_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""Makes `torch.cuda.is_available` avoid the CUDA driver, which cannot be used after a fork."""

_deferred_callbacks: list[Callable[[], None]] = []


class ImportObserver:
    """A finder for `sys.meta_path` that records the imports that are safe to preload."""

    def __init__(self, directory: RuntimeDirectory) -> None:
        self._directory = directory
        self._initial_env = dict(os.environ)
        self._initial_path = list(sys.path)
        self._module_names: list[str] = []

    def find_spec(self, name: str, *_: object) -> None:
        """Record `name` as PRELOADABLE if importing it before the script would have the same effect."""
        if name == "torch":
            # A library may look torch up long before it is imported, so only the last lookup counts.
            self._module_names = [name] if self._can_preload_torch() else []
        elif name in _PRELOADED_SUBMODULES and self._module_names and self._can_preload_submodule():
            self._module_names.append(name)
        else:
            return
        with contextlib.suppress(OSError):
            record = {"arguments": sys.orig_argv[1:], "modules": self._module_names}
            self._directory.record_event(Event.PRELOADABLE, json.dumps(record))

    def _can_preload_torch(self) -> bool:
        added_directories = [Path(entry) for entry in sys.path if entry not in self._initial_path]
        return (
            os.environ == self._initial_env
            and not any(name in sys.modules for name in _ORDER_SENSITIVE_MODULES)
            and not any((directory / "torch").exists() for directory in added_directories)
        )

    def _can_preload_submodule(self) -> bool:
        # torch sets this cache directory itself.
        names = {name for name, _ in os.environ.items() ^ self._initial_env.items()}
        return not any(
            name.startswith(_SUBMODULE_VARIABLE_PREFIXES) for name in names - {"TORCHINDUCTOR_CACHE_DIR"}
        )


class ImportThrottle:
    """A finder for `sys.meta_path` that limits imports to `duty_cycle` of a CPU, until a request arrives.

    A low scheduling priority would not do: forked ranks would inherit it, and need a capability to raise it.
    """

    def __init__(self, connection: socket.socket, duty_cycle: float) -> None:
        self._duty_cycle, self._resumed_cpu_seconds = duty_cycle, time.thread_time()
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def find_spec(self, *_: object) -> None:
        """Pause in proportion to the CPU time used since the last pause, unless the socket is readable."""
        used_seconds = time.thread_time() - self._resumed_cpu_seconds
        if used_seconds >= _IMPORT_BURST_SECONDS:
            self._poller.poll(1000 * (used_seconds / self._duty_cycle - used_seconds))
            self._resumed_cpu_seconds = time.thread_time()


def prepare_interpreter() -> None:
    """Serve forks in the server, or observe the imports of the command. `sitecustomize` calls this last."""
    defer_collection_during_imports()
    if is_fork_server():
        _serve_forks()
    elif is_command_process() and (directory := RuntimeDirectory.from_environment()):
        sys.meta_path.insert(0, ImportObserver(directory))


def is_command_process() -> bool:
    """Return whether the launcher has started this process, for a command that can use a fork server."""
    return os.environ.get(LAUNCHER_PID_VARIABLE) == str(os.getppid())


def is_fork_server() -> bool:
    """Return whether this process is the server, and not one that it has forked."""
    return SERVER_VARIABLE in os.environ


def call_in_script_process(callback: Callable[[], None]) -> None:
    """Call `callback` now or, in the server, in each forked process. Use it to read the Plan or the rank."""
    if is_fork_server():
        _deferred_callbacks.append(callback)
    else:
        callback()


def _serve_forks() -> None:
    """Import the modules, and fork for each request. Returns only in a forked process.

    The server exits if an import fails or makes forking unsafe. The launcher then starts interpreters.
    """
    descriptor, duty_cycle, *module_names = os.environ[SERVER_VARIABLE].split()
    initial_env = dict(os.environ)
    try:
        with socket.socket(fileno=int(descriptor)) as connection:
            sys.meta_path.insert(0, throttle := ImportThrottle(connection, float(duty_cycle)))
            _import_modules(module_names)
            sys.meta_path.remove(throttle)
            env = _fork_on_request(connection)
        _initialize_process(initial_env, env)
        for callback in _deferred_callbacks:
            callback()
    except BaseException:
        # `site` would print the error and then run the script.
        os._exit(1)


def _import_modules(module_names: list[str]) -> None:
    is_check_configured = _FORK_SAFE_CUDA_CHECK in os.environ
    os.environ.setdefault(_FORK_SAFE_CUDA_CHECK, "1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The first generation has already printed these.
        for name in module_names:
            importlib.import_module(name)
    # A collection in a forked process would write to every inherited object, and so copy its page.
    gc.freeze()
    if not is_check_configured:
        del os.environ[_FORK_SAFE_CUDA_CHECK]
    open_files = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    if threading.active_count() > 1 or any(path.startswith(_GPU_DEVICE_PREFIXES) for path in open_files):
        raise RuntimeError("an import started a thread or opened a GPU")


def _fork_on_request(connection: socket.socket) -> dict[str, str]:
    """Return the requested environment in each forked process. The server raises EOFError at the end."""
    with connection.makefile("rb") as requests, warnings.catch_warnings():
        # Python warns about native threads, such as those of OpenBLAS, which has its own fork handlers.
        warnings.simplefilter("ignore", DeprecationWarning)
        for request in requests:
            if child_pid := os.fork():
                os.waitpid(child_pid, 0)
                connection.sendall(b"\n")
            else:
                _fork_orphan(connection)
                return dict(json.loads(request))
    raise EOFError


def _fork_orphan(connection: socket.socket) -> None:
    """Fork, send the new pid and exit. The new process returns once the launcher, a subreaper, adopts it."""
    parent_pid = os.getpid()
    if pid := os.fork():
        connection.sendall(str(pid).encode())
        os._exit(0)
    while os.getppid() == parent_pid:
        time.sleep(0.001)


def _initialize_process(initial_env: Mapping[str, str], env: Mapping[str, str]) -> None:
    """Apply the difference between the two environments, and reseed the generators that were inherited."""
    for name in initial_env.keys() - env.keys():
        os.environ.pop(name, None)
    os.environ.update(env.items() - initial_env.items())
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
