"""The training loop shared by the DDP examples, with checkpointing.

An example runs under torchrun, as a TrainingJob, or as a single process. Rackline is optional.
"""

import argparse
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

report: Callable[..., None] | None
try:
    from rackline.worker import report
except ImportError:
    report = None

Batch = tuple[Tensor, Tensor]


class BatchSource(Protocol):
    validation: Batch

    def sample_batch(self, size: int, generator: torch.Generator) -> Batch: ...


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be a positive integer")
    return int(text)


def build_argument_parser(
    description: str, *, steps: int, batch_size: int, lr: float
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--steps", type=parse_positive_int, default=steps, help="total optimizer steps")
    parser.add_argument(
        "--batch-size", type=parse_positive_int, default=batch_size, help="samples per rank per step"
    )
    parser.add_argument("--lr", type=float, default=lr, help="AdamW's peak learning rate")
    parser.add_argument("--seed", type=int, default=0, help="seed for weights and batches")
    parser.add_argument("--log-every", type=parse_positive_int, default=20, help="steps between log lines")
    parser.add_argument("--checkpoint-dir", type=Path, help="directory to save to and resume from")
    parser.add_argument(
        "--checkpoint-every", type=parse_positive_int, default=50, help="steps between checkpoints"
    )
    return parser


def init_distributed() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


class Trainer:
    """Trains `model` with DDP. Steps are deterministic, so a resumed run matches an uninterrupted one."""

    def __init__(self, model: nn.Module, data: BatchSource, options: argparse.Namespace) -> None:
        self.device = init_distributed()
        self.rank = dist.get_rank()
        self.model = model.to(self.device)
        self.ddp = DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=options.lr)
        self.data = data
        self.options = options
        self.step = 0
        self.checkpoint_path: Path | None = (
            options.checkpoint_dir and options.checkpoint_dir / "checkpoint.pt"
        )

    def run(self) -> None:
        stop_requested = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
        parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        self.log_message(f"training {parameter_count:,} parameters on {dist.get_world_size()} ranks")
        self.load_checkpoint()
        try:
            while self.step < self.options.steps and not stop_requested.is_set():
                self.train_step()
        except RuntimeError:
            # The all-reduce fails if a peer handled SIGTERM first. Still save the last completed step.
            if not stop_requested.is_set():
                raise
        if self.step < self.options.steps:
            self.save_checkpoint()
            sys.exit(128 + signal.SIGTERM)
        if self.rank == 0:
            with torch.no_grad():
                validation_loss = self.compute_loss(self.model.eval(), self.data.validation)
            self.log_message(f"final validation loss {validation_loss:.6f}")
        dist.barrier()
        dist.destroy_process_group()

    def train_step(self) -> None:
        loss = self.compute_gradients()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        progress = (self.step + 1) / (self.options.steps + 1)
        for group in self.optimizer.param_groups:
            group["lr"] = self.options.lr * min(progress / 0.1, 1.0, (1 - progress) / 0.5)
        self.optimizer.step()
        self.step += 1
        if report:
            report(loss=loss, step=self.step)
        if self.step == 1 or self.step % self.options.log_every == 0:
            self.log_message(f"step {self.step} loss {loss:.4f}")
        if self.rank == 0 and (
            self.step % self.options.checkpoint_every == 0 or self.step == self.options.steps
        ):
            self.save_checkpoint()

    def compute_gradients(self) -> float:
        generator = torch.Generator().manual_seed(hash((self.options.seed, self.step, self.rank)))
        self.optimizer.zero_grad()
        loss = self.compute_loss(self.ddp, self.data.sample_batch(self.options.batch_size, generator))
        loss.backward()
        return loss.item()

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs, targets = (tensor.to(self.device) for tensor in batch)
        return nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    def save_checkpoint(self) -> None:
        """Write the checkpoint atomically. Any rank may call this, because all hold the same state."""
        if not self.checkpoint_path:
            return
        self.checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
        state = {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }
        temporary_path = self.checkpoint_path.with_suffix(f".partial{self.rank}")
        with temporary_path.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self.checkpoint_path)

    def load_checkpoint(self) -> None:
        """Broadcast and load the checkpoint of rank 0, so that all ranks resume from the same step."""
        if not self.checkpoint_path:
            return
        has_checkpoint = self.rank == 0 and self.checkpoint_path.exists()
        if not (
            serialized := self.broadcast_bytes(self.checkpoint_path.read_bytes() if has_checkpoint else b"")
        ):
            return
        state = torch.load(io.BytesIO(serialized), map_location="cpu", weights_only=True)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.step = state["step"]
        self.log_message(f"resumed from step {self.step}")
        if self.step:
            # DDP reorders its buckets after the first backward pass, which changes how sums round.
            self.compute_gradients()

    def broadcast_bytes(self, content: bytes) -> bytearray:
        size = torch.tensor(len(content), device=self.device)
        dist.broadcast(size, src=0)
        received = bytearray(content.ljust(int(size)))
        if received:
            view = torch.frombuffer(received, dtype=torch.uint8)
            dist.broadcast(device_tensor := view.to(self.device), src=0)
            view.copy_(device_tensor)
        return received

    def log_message(self, line: str) -> None:
        if self.rank == 0:
            print(line, flush=True)
