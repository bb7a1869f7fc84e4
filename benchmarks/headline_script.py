"""The training script of `benchmarks.headline`: plain PyTorch DDP, with the stock hooks as options."""

import json
import sys
import time
from dataclasses import asdict, dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks.network import Network
from examples.char_lm import VOCABULARY_SIZE, CharTransformer, Corpus

BATCH_SIZE = 4
EVALUATION_INTERVAL = 20
RACKLINE_WARM_UP_STEPS = 25
"""Without labels, these measure the links and time a few routes."""
UNCOMPRESSED_STEPS = 10
"""PowerSGD's own warm-up, which helps its loss. Its default of 1000 would outlast the run."""

Hook = str | int | None


class CharLstm(nn.Module):
    """A character LSTM. No codec was tuned on it, but it was used to compare chunk and bucket sizes."""

    def __init__(self, width: int = 320) -> None:
        super().__init__()
        self.characters = nn.Embedding(VOCABULARY_SIZE, 96)
        self.layers = nn.LSTM(96, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY_SIZE)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.layers(self.characters(text))[0])


class CharConvNet(nn.Module):
    """Causal convolutions over characters. Nothing was tuned on this model."""

    def __init__(self, width: int = 384, kernel_size: int = 3, layer_count: int = 3) -> None:
        super().__init__()
        self.characters = nn.Embedding(VOCABULARY_SIZE, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.ZeroPad1d((kernel_size - 1, 0)), nn.Conv1d(width, width, kernel_size), nn.GELU())
            for _ in range(layer_count)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY_SIZE))

    def forward(self, text: Tensor) -> Tensor:
        states = self.characters(text).transpose(1, 2)
        for layer in self.layers:
            states = states + layer(states)
        return self.head(states.transpose(1, 2))


MODELS = {"transformer": CharTransformer, "LSTM": CharLstm, "convolutional": CharConvNet}


def wrap_in_ddp(module: nn.Module, hook: Hook) -> DistributedDataParallel:
    """Return `module` in DDP with the stock `hook`.

    An integer `hook` is a PowerSGD rank. PowerSGD hangs on gloo unless it has a single bucket.
    """
    model = DistributedDataParallel(module, bucket_cap_mb=1024 if isinstance(hook, int) else None)
    if isinstance(hook, int):
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=hook, start_powerSGD_iter=UNCOMPRESSED_STEPS
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif hook:
        hooks = {"fp16": default_hooks.fp16_compress_hook, "noop": debugging_hooks.noop_hook}
        model.register_comm_hook(None, hooks[hook])
    return model


def compute_loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


@torch.no_grad()
def compute_validation_loss(module: nn.Module, corpus: Corpus) -> float:
    rows = slice(dist.get_rank(), None, dist.get_world_size())
    loss = compute_loss(module, *(tensor[rows] for tensor in corpus.validation))
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


@dataclass
class RunMeasurements:
    """The measurements of one training run."""

    warm_up_steps: int
    """These first steps count towards the time to a loss, but not towards the time or bytes of a step."""
    seconds: list[float] = field(default_factory=list)
    losses: list[tuple[int, float]] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    """Of all threads of one rank, for each step."""
    uplink_bytes_per_step: float = 0.0


def train_model(
    network: Network, model_name: str, hook: Hook, steps: int, evaluate: bool, warm_up_steps: int = 2
) -> RunMeasurements:
    """Train `model_name` and return the measurements.

    Evaluation is not timed. If `evaluate` is false, `steps` counts from the end of the warm-up.
    """
    torch.manual_seed(0)
    corpus, module = Corpus(), MODELS[model_name]()
    model = wrap_in_ddp(module, hook)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    generator = torch.Generator().manual_seed(1 + dist.get_rank())
    run = RunMeasurements(warm_up_steps + (UNCOMPRESSED_STEPS if isinstance(hook, int) else 0))
    steps += 0 if evaluate else run.warm_up_steps
    for step in range(1, steps + 1):
        start, cpu_start = time.perf_counter(), time.process_time()
        optimizer.zero_grad()
        compute_loss(model, *corpus.sample_batch(BATCH_SIZE, generator)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        progress = step / (steps + 1)
        optimizer.param_groups[0]["lr"] = 2e-3 * min(progress / 0.1, 1.0, (1 - progress) / 0.5)
        optimizer.step()
        run.seconds.append(time.perf_counter() - start)
        run.cpu_seconds.append(time.process_time() - cpu_start)
        if step == run.warm_up_steps:
            initial_bytes = read_uplink_bytes(network)
        if evaluate and step % EVALUATION_INTERVAL == 0:
            run.losses.append((step, compute_validation_loss(module, corpus)))
    run.uplink_bytes_per_step = (read_uplink_bytes(network) - initial_bytes) / (steps - run.warm_up_steps)
    return run


def read_uplink_bytes(network: Network) -> int:
    dist.barrier()
    count = network.read_uplink_bytes()
    dist.barrier()
    return count


if __name__ == "__main__":
    namespace, model_name, step_count = sys.argv[1:]
    dist.init_process_group("gloo")
    result = train_model(Network(namespace), model_name, None, int(step_count), True, RACKLINE_WARM_UP_STEPS)
    print(json.dumps(asdict(result)))
    dist.destroy_process_group()
