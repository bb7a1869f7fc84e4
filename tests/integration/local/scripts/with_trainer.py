"""A Hugging Face Trainer script that does not import Rackline."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
rows = [(torch.arange(16) + start) % 64 for start in range(640)]
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=96, n_layer=2, n_head=2))
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=20,
    gradient_accumulation_steps=2,
    learning_rate=3e-3,
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
checksum = sum(parameter.double().sum().item() for parameter in model.parameters())
sys.stdout.write(f"result {losses[0]} {losses[-1]} {checksum}\n")
