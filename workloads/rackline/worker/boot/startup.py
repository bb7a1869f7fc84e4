"""Linked as `sitecustomize` on the workers' PYTHONPATH, so every Python process there runs it first."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_shadowed_sitecustomize() -> None:
    """Run the image's own `sitecustomize`, which this module shadows."""
    runtime_path = str(Path(__file__).parent)
    search_path = [entry for entry in sys.path if entry != runtime_path]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", search_path)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    # A shell command may run an older Python for a setup step.
    if sys.hexversion < 0x030A0000:
        _run_shadowed_sitecustomize()
    else:
        from rackline.worker.autoload import install_import_hooks
        from rackline.worker.exit_notice import register_exit_notice
        from rackline.worker.preload import prepare_interpreter

        try:
            register_exit_notice()
            install_import_hooks()
            _run_shadowed_sitecustomize()
        finally:
            # `site` ignores errors, and a fork server must never run the script itself.
            prepare_interpreter()
