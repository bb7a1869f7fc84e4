"""Runs at the start of every Python process in a worker, and patches modules as they are imported."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType

from rackline.import_hooks import ImportCallback, ImportHooks
from rackline.plan import Plan
from rackline.worker.commands import is_launcher_command
from rackline.worker.comparison import install_comparison_hooks
from rackline.worker.context import ProcessContext
from rackline.worker.integrations import (
    accelerate,
    deepspeed,
    lightning,
    logged_loss,
    resume,
    spawn,
    torchrun,
)
from rackline.worker.link_emulation import install_link_emulation
from rackline.worker.log import log_message
from rackline.worker.optimizer_steps import patch_optimizer
from rackline.worker.recorder import get_recorder
from rackline.worker.runtime_directory import Event, RuntimeDirectory
from rackline.worker.state.termination import patch_worker_signals
from rackline.worker.world import WorldGuard

_patch_trainer = functools.partial(lightning.patch_constructor, class_name="Trainer")
_patch_fabric = functools.partial(lightning.patch_constructor, class_name="Fabric")


def install_import_hooks() -> None:
    """Register the runtime's import hooks, if a Rackline launcher started this process."""
    directory = RuntimeDirectory.from_environment()
    if directory is None:
        return
    context = ProcessContext(directory)
    guard = WorldGuard(context, _attach_adapters)
    patches: dict[str, ImportCallback] = {
        "torch.distributed.distributed_c10d": guard.patch_init_process_group,
        "torch.optim.optimizer": guard.register_optimizer_hook,
        "torch.optim": functools.partial(patch_optimizer, context),
        "transformers.trainer": functools.partial(_patch_transformers, context),
        "lightning.pytorch.core.module": logged_loss.patch_lightning_log,
        "pytorch_lightning.core.module": logged_loss.patch_lightning_log,
        "deepspeed.runtime.engine": logged_loss.patch_deepspeed_backward,
    }
    if context.is_in_pod:
        integrations: dict[str, Callable[[ProcessContext, ModuleType], None]] = {
            "torch.distributed.launcher.api": torchrun.patch_launch_agent,
            "torch.distributed.elastic.multiprocessing.api": torchrun.patch_shutdown_timeout,
            "torch.multiprocessing.spawn": spawn.patch_start_processes,
            "accelerate.utils.launch": accelerate.patch_launch_utilities,
            "deepspeed.launcher.runner": deepspeed.patch_runner,
            "lightning.pytorch.trainer.trainer": _patch_trainer,
            "pytorch_lightning.trainer.trainer": _patch_trainer,
            "lightning.pytorch.trainer.connectors.checkpoint_connector": resume.patch_checkpoint_connector,
            "pytorch_lightning.trainer.connectors.checkpoint_connector": resume.patch_checkpoint_connector,
            "torch.utils.data._utils.signal_handling": patch_worker_signals,
            "lightning.fabric.fabric": _patch_fabric,
            "lightning_fabric.fabric": _patch_fabric,
        }
        patches |= {name: functools.partial(patch, context) for name, patch in integrations.items()}
    hooks = ImportHooks(
        before={"torch": lambda _: _report_torch_import(context)},
        after={name: functools.partial(_apply_patch, patch) for name, patch in patches.items()},
    )
    sys.meta_path.insert(0, hooks)
    install_comparison_hooks()
    install_link_emulation()


def _patch_transformers(context: ProcessContext, trainer_module: ModuleType) -> None:
    logged_loss.patch_trainer_log(trainer_module)
    if context.is_in_pod:
        resume.patch_trainer_train(context, trainer_module)


def _report_torch_import(context: ProcessContext) -> None:
    if context.copy_rank == 0 and not is_launcher_command(sys.orig_argv):
        # A full disk must not fail the import.
        with contextlib.suppress(OSError):
            context.directory.record_event(Event.TORCH_IMPORTED)


def _apply_patch(patch: ImportCallback, module: ModuleType) -> None:
    """Apply `patch`. An incompatible release stays unpatched, and the import succeeds."""
    try:
        patch(module)
    except Exception as error:
        log_message(f"{module.__name__} runs unpatched: {error!r:.200}")


def _attach_adapters(plan: Plan) -> None:
    """Install the adapters for `plan`, or record why the script runs without them."""
    version = sys.modules["torch"].__version__
    if version < "2.4":  # TorchVersion compares as a version.
        reason = f"torch {version} is older than 2.4"
    else:
        try:
            from rackline.adapters import install

            install(plan, get_recorder())
            return
        except Exception as error:
            reason = f"the runtime does not support torch {version} ({error!r:.200})"
    get_recorder().record_attach_status(False, f"The script runs untouched: {reason}.")
