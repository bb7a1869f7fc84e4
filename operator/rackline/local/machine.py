"""Local substitutes for a pod's image, network and node resources."""

import contextlib
import importlib.util
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rackline.plan import Plan
from rackline.spec.base import Object
from rackline.worker.references import expand_references

LOOPBACK_ADDRESS = "127.0.0.1"


def reserve_ports(stack: contextlib.ExitStack, count: int = 1) -> int:
    """Reserve `count` consecutive loopback ports until `stack` closes, and return the first.

    A server can still listen on them: it sets SO_REUSEADDR, and the reserving sockets never listen.
    """
    while True:
        first_port = 0
        with contextlib.suppress(OSError, OverflowError):
            for offset in range(count):
                reserving_socket = stack.enter_context(socket.socket())
                reserving_socket.bind((LOOPBACK_ADDRESS, first_port and first_port + offset))
                reserving_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                first_port = first_port or reserving_socket.getsockname()[1]
            return first_port
        if not first_port:
            raise OSError("no free port on loopback")


def bind_to_loopback(plan: Plan, stack: contextlib.ExitStack, previous: Plan | None = None) -> Plan:
    """Return `plan` with reserved loopback ports, reusing those of the same attempt's `previous` Plan."""
    port = previous.port if previous else reserve_ports(stack, 2)
    workers = tuple(
        replace(worker, host=LOOPBACK_ADDRESS, launcher_port=worker.launcher_port or reserve_ports(stack))
        for worker in plan.workers
    )
    fabric = plan.fabric and replace(
        plan.fabric, interfaces=(_get_loopback_interface(),) * len(plan.fabric.shape)
    )
    return replace(plan, workers=workers, port=port, fabric=fabric)


def _get_loopback_interface() -> str:
    return socket.if_indextoname(1)


def build_environment(container: Object, plan: Plan, index: int) -> dict[str, str]:
    """Return the process environment for `container` in the pod with `index`."""
    env = dict(os.environ)
    env.setdefault("GLOO_SOCKET_IFNAME", _get_loopback_interface())
    env["CUDA_VISIBLE_DEVICES"] = _get_visible_gpus(plan, index)
    # Resolve `python` to Rackline's own environment, even if that is not activated.
    if importlib.util.find_spec("torch"):
        env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    env |= resolve_container_env(container)
    env["RACKLINE_CPUS"] = str((os.cpu_count() or 1) / len(plan.members))
    return env


def resolve_container_env(container: Object) -> dict[str, str]:
    """Return the container's literal env values, with references to earlier ones expanded."""
    values: dict[str, str] = {}
    for entry in container.get("env") or ():
        if "valueFrom" not in entry:
            values[entry["name"]] = expand_references(entry.get("value") or "", values)
    return values


def _get_visible_gpus(plan: Plan, index: int) -> str:
    """Return CUDA_VISIBLE_DEVICES for the worker with `index`, limited to the GPUs that it requested."""
    count = plan.processes_per_worker if plan.accelerated else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = list(map(str, range(plan.world_size))) if visible is None else visible.split(",")
    return ",".join(devices[index * count : (index + 1) * count])


def list_unsupported_fields(pod_spec: Object) -> Iterator[str]:
    """Yield the parts of `pod_spec`, besides the image, that a local run ignores."""
    main, *sidecars = pod_spec["containers"]
    yield from (
        f"container {container['name']}" for container in (*(pod_spec.get("initContainers") or ()), *sidecars)
    )
    yield from (f"the mount at {mount['mountPath']}" for mount in main.get("volumeMounts") or ())
    yield from (f"valueFrom of {entry['name']}" for entry in main.get("env") or () if "valueFrom" in entry)
    yield from (field for field in ("envFrom", "workingDir") if main.get(field))
