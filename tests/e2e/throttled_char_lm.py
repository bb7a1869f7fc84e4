"""Runs the character transformer in a pod, throttled until the file `unthrottled` exists next to this one."""

import sys
import time
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, "workloads/examples")
    import char_lm
    from ddp_loop import Trainer

    original_train_step = Trainer.train_step

    def train_step_with_delay(trainer):
        if not Path(__file__).with_name("unthrottled").exists():
            # The longer delay keeps the job running until a slow machine has finished its rollout.
            time.sleep(0.5 if trainer.options.steps - trainer.step > 30 else 5)
        original_train_step(trainer)

    Trainer.train_step = train_step_with_delay
    char_lm.main()
