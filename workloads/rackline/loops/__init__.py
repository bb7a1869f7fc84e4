"""Dependence-aware parallel loops: distribute a serial training loop across workers. Based on Orion."""

from rackline.loops.checkpoint import load, save
from rackline.loops.distarray import DistArray
from rackline.loops.errors import DependenceError, LoopError, UnsupportedError
from rackline.loops.loop import Loop, parallel_for
from rackline.loops.randomness import uniform
from rackline.loops.relaxed import Accumulator, WriteBuffer
from rackline.loops.transport import workers

__all__ = [
    "Accumulator",
    "DependenceError",
    "DistArray",
    "Loop",
    "LoopError",
    "UnsupportedError",
    "WriteBuffer",
    "load",
    "parallel_for",
    "save",
    "uniform",
    "workers",
]
