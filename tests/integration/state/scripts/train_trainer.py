"""A Hugging Face Trainer script with no resume code. It trains twice, the second time without faults."""

import torch
from faults import TEST_DIRECTORY, compute_digest, inject_faults, print_value
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 1))
        # As in a quantized model, the state_dict has a key that load_state_dict does not expect.
        self.register_state_dict_post_hook(lambda _, state, *__: state.update(absmax=torch.ones(1)))

    def forward(self, inputs):
        return {"loss": (self.layers(inputs) - inputs[:, :1]).square().mean()}


class FaultCallback(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        inject_faults("step", state.global_step)


def create_trainer(name):
    set_seed(0)
    arguments = TrainingArguments(
        str(TEST_DIRECTORY / name),
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=18,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        logging_steps=3,
        save_steps=8,
        disable_tqdm=True,
    )
    rows = [{"inputs": row} for row in torch.randn(40, 8)]
    return Trainer(Regressor(), arguments, train_dataset=rows, callbacks=[FaultCallback()])


trainers = []
for name in ("resumed", "uninterrupted"):
    trainers.append(create_trainer(name))
    trainers[-1].train()
print_value("digests", [compute_digest(trainer.model.parameters()) for trainer in trainers])
print_value("logged_steps", [entry["step"] for entry in trainers[0].state.log_history if "loss" in entry])

trainer = create_trainer("own-resume")
trainer.train(resume_from_checkpoint=str(TEST_DIRECTORY / "resumed" / "checkpoint-16"))
print_value("own_resume_digest", compute_digest(trainer.model.parameters()))
print_value("last_loss", [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1])
torch.distributed.barrier()
