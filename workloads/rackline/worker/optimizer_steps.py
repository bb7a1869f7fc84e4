"""Observes optimizer steps, for the loss and for the step count of a script without a process group."""

from typing import Any

from rackline.worker.context import ProcessContext
from rackline.worker.log import log_message
from rackline.worker.recorder import get_recorder
from rackline.worker.resume import patch_optimizer_loading


def patch_optimizer(context: ProcessContext, optim: Any) -> None:
    """Start to observe when the first optimizer is created. Takes `torch.optim`.

    That module is imported in the middle of `import torch`, when the rest of torch cannot be patched yet.
    """
    patch_optimizer_loading(optim)
    optimizer_class = optim.Optimizer
    original = optimizer_class.add_param_group

    def add_param_group(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer_class.add_param_group is add_param_group:
            optimizer_class.add_param_group = original
            try:
                _observe_steps(context)
            except (AttributeError, ImportError) as error:
                log_message(f"the loss is not observed: {error!r:.200}")
        return original(optimizer, *args, **kwargs)

    optimizer_class.add_param_group = add_param_group


def _observe_steps(context: ProcessContext) -> None:
    import torch

    if torch.__version__ < "2.4":  # TorchVersion compares as a version.
        return
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from rackline.adapters.steps import StepCounter
    from rackline.worker.loss import get_loss_observer

    observer, steps = get_loss_observer(), StepCounter()

    def record_step(optimizer: object, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        has_process_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        if context.is_in_world and not has_process_group:
            return  # An auxiliary process would overwrite the heartbeat of the rank that started it.
        # In the planned world the adapters count the steps.
        if not context.is_in_world and steps.begins_step(id(optimizer)):
            recorder = get_recorder()
            if not has_process_group and not recorder.has_attach_status:
                recorder.record_attach_status(False, "The script runs untouched: it has no process group.")
            recorder.record_step_start()
            recorder.record_step_end(None)
        observer.end_optimizer_step(optimizer)

    observer.patch_backward()
    register_optimizer_step_post_hook(record_step)
