"""Extracts the loss from the logs of Hugging Face's and Lightning's trainers."""

import functools
from typing import Any

LIGHTNING_LOSS_NAMES = ("loss", "train_loss", "train/loss", "training_loss", "loss/train")


def patch_trainer_log(trainer_module: Any) -> None:
    """Wrap `Trainer.log` in the module `transformers.trainer` to record the logged loss."""
    from rackline.worker.loss import record_logged_loss

    original = trainer_module.Trainer.log

    @functools.wraps(original)
    def log(trainer: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        record_logged_loss(logs.get("loss"))
        return original(trainer, logs, *args, **kwargs)

    trainer_module.Trainer.log = log


def patch_lightning_log(core_module: Any) -> None:
    """Observe `LightningModule.log`. Reading the Trainer's metrics instead would synchronize the ranks."""
    from rackline.worker.loss import record_logged_loss

    original = core_module.LightningModule.log

    @functools.wraps(original)
    def log(module: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        if name in LIGHTNING_LOSS_NAMES and module.training:
            record_logged_loss(value)
        return original(module, name, value, *args, **kwargs)

    core_module.LightningModule.log = log


def patch_deepspeed_backward(engine_module: Any) -> None:
    """Exclude DeepSpeed's float16-scaled scalars from loss observation. Takes `deepspeed.runtime.engine`."""
    from rackline.worker.loss import get_loss_observer

    original = engine_module.DeepSpeedEngine.backward

    @functools.wraps(original)
    def backward(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if engine.fp16_enabled():
            get_loss_observer().ignore_backward()
        return original(engine, *args, **kwargs)

    engine_module.DeepSpeedEngine.backward = backward
