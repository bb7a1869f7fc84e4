"""Makes Hugging Face's and Lightning's trainers take snapshots, and resume from the job's last one."""

import functools
import inspect
from typing import Any

from rackline.worker.context import ProcessContext


def patch_trainer_train(context: ProcessContext, trainer_module: Any) -> None:
    """Wrap `Trainer.train`. Takes `transformers.trainer`."""
    original = trainer_module.Trainer.train
    signature = inspect.signature(original)

    @functools.wraps(original)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from rackline.worker.state.hf_trainer import train_with_snapshots

        call = signature.bind(trainer, *args, **kwargs)

        def run_training(checkpoint: str | None) -> Any:
            if checkpoint:
                call.arguments["resume_from_checkpoint"] = checkpoint
            return original(*call.args, **call.kwargs)

        return train_with_snapshots(context, trainer, call.arguments, run_training)

    trainer_module.Trainer.train = train


def patch_checkpoint_connector(context: ProcessContext, connector_module: Any) -> None:
    """Wrap the method in which Lightning's Trainer loads the checkpoint that it resumes from, if any."""
    connector_class = connector_module._CheckpointConnector
    original = connector_class.resume_start

    @functools.wraps(original)
    def resume_start(connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        original(connector, checkpoint_path, *args, **kwargs)
        if connector.trainer.state.fn == "fit":
            from rackline.worker.state.lightning import attach_snapshots

            attach_snapshots(context, connector, has_own_checkpoint=bool(checkpoint_path))

    connector_class.resume_start = resume_start
