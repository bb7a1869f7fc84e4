"""Infers the step from which a script resumes its own checkpoint, so that the step counter follows it."""

import contextlib
import functools
from typing import Any

from rackline.worker.recorder import get_recorder


def patch_optimizer_loading(optim: Any) -> None:
    """Wrap `Optimizer.load_state_dict` in the module `torch.optim`."""
    original = optim.Optimizer.load_state_dict

    @functools.wraps(original)
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        # The state of a third-party optimizer can have any form.
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            # Adam and most others count their steps. SGD does not, so its resumed step is unknown.
            steps = [int(state["step"]) for state in self.state.values() if "step" in state]
            get_recorder().record_resume(max(steps, default=None), is_inferred=True)
        return result

    optim.Optimizer.load_state_dict = load_state_dict
