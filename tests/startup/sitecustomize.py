"""Speeds up the interpreters that tests start, which have this directory on PYTHONPATH.

With torch loaded, the garbage collections at exit take about a second, and the C++ static destructors almost
half a second. A test of interpreter shutdown with torch must override PYTHONPATH.
"""

import atexit
import gc
import sys

gc.set_threshold(10_000)  # Importing torch then triggers no full collection.


@atexit.register
def _skip_torch_teardown():
    if "torch" not in sys.modules:
        return
    gc.freeze()

    import ctypes

    # After Python's finalization, glibc calls this handler first, with the exit code as its first argument.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
