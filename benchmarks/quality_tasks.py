"""The models, optimizers and training loop of `benchmarks.quality`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from examples.char_lm import VOCABULARY_SIZE, CharTransformer, Corpus
from examples.ddp_loop import BatchSource

CONTEXT_LENGTH = 16
SCHEDULE_STEP_COUNT = 900
WARMUP_FRACTION = 0.05
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 5

AllReduce = Callable[[Sequence[Tensor]], Tensor]
"""Returns the mean of the ranks' flat gradients."""


def _get_windows(text: Tensor, length: int) -> Tensor:
    """Return the last `length` characters at each position, the most recent first."""
    return nn.functional.pad(text, (length - 1, 0)).unfold(1, length, 1).flip(-1)


class CharMlp(nn.Module):
    def __init__(self, width: int = 128, window_length: int = 8) -> None:
        super().__init__()
        self.window_length = window_length
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width // window_length)
        self.layers = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.head = nn.Linear(width, VOCABULARY_SIZE)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(_get_windows(text, self.window_length)).flatten(-2)))


class CharLstm(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width // 2)
        self.lstm = nn.LSTM(width // 2, width, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY_SIZE)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(text))[0])


class NgramTable(nn.Module):
    """Predicts a character from the hashed n-grams before it. A batch touches few of the table's rows."""

    def __init__(self, row_count: int = 4001, width: int = 16, max_length: int = 4) -> None:
        super().__init__()
        self.table = nn.Embedding(row_count, width)
        self.hidden = nn.Linear(max_length * width, 64)
        self.head = nn.Linear(64, VOCABULARY_SIZE)
        self.register_buffer("powers", VOCABULARY_SIZE ** torch.arange(max_length))
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, text: Tensor) -> Tensor:
        ngrams = (_get_windows(text, len(self.powers)) * self.powers).cumsum(-1) % self.table.num_embeddings
        return self.head(self.hidden(self.table(ngrams).flatten(-2)).relu())


def create_convnet() -> nn.Module:
    from examples.digits import ConvNet

    return ConvNet(width=16)


@cache
def load_text() -> BatchSource:
    return Corpus(CONTEXT_LENGTH)


@cache
def load_noisy_digits() -> BatchSource:
    """Return the digits dataset with noisy validation images.

    With clean images the loss ends near zero, where a few samples determine it.
    """
    from examples.digits import DigitsDataset

    noise_std, copy_count = 0.7, 16
    dataset = DigitsDataset(noise_std)
    images, labels = dataset.validation
    noise = torch.randn(copy_count * len(images), 1, 8, 8, generator=torch.Generator().manual_seed(0))
    dataset.validation = images.repeat(copy_count, 1, 1, 1) + noise_std * noise, labels.repeat(copy_count)
    return dataset


class Muon(torch.optim.Optimizer):
    """Muon with updates scaled to AdamW's size. `torch.optim.Muon` iterates in bfloat16, which is very
    slow on most CPUs, and rejects convolution kernels.
    """

    def __init__(self, parameters: Sequence[Tensor], lr: float, momentum: float = 0.95) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
        for parameter in group["params"]:
            average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
            average.lerp_(parameter.grad, 1 - group["momentum"])
            update = parameter.grad.lerp(average, group["momentum"]).flatten(1)
            is_tall = update.shape[0] > update.shape[1]
            update = (update.T if is_tall else update) / update.norm().clamp_min(1e-7)
            for _ in range(NEWTON_SCHULZ_STEP_COUNT):
                gram = update @ update.T
                polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
                update = torch.addmm(update, polynomial, update, beta=linear)
            step_size = group["lr"] * 0.2 * math.sqrt(max(update.shape))
            parameter.add_((update.T if is_tall else update).reshape_as(parameter), alpha=-step_size)


@dataclass(frozen=True)
class Task:
    create_model: Callable[[], nn.Module]
    load_data: Callable[[], BatchSource]
    batch_size: int
    """Samples in a step, over all ranks."""
    adam_learning_rate: float
    """The peak learning rate of AdamW and Muon."""
    sgd_learning_rate: float


TASKS = {
    "MLP": Task(CharMlp, load_text, 16, 6e-3, 0.2),
    "transformer": Task(lambda: CharTransformer(64, 1, CONTEXT_LENGTH), load_text, 16, 3e-3, 0.1),
    "LSTM": Task(CharLstm, load_text, 16, 1e-2, 0.5),
    "convolutional": Task(create_convnet, load_noisy_digits, 64, 2e-3, 0.03),
    "embedding": Task(NgramTable, load_text, 32, 2e-2, 0.5),
}


def create_optimizers(task: Task, optimizer_name: str, model: nn.Module) -> list[torch.optim.Optimizer]:
    """Return the optimizers for `optimizer_name`.

    Muon updates the hidden matrices, and AdamW the embeddings, the vectors and the last layer.
    """
    parameters = list(model.parameters())
    if optimizer_name == "SGD":
        return [torch.optim.SGD(parameters, task.sgd_learning_rate, momentum=0.9, fused=True)]
    if optimizer_name == "AdamW":
        return [torch.optim.AdamW(parameters, task.adam_learning_rate, fused=True)]
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    *hidden, _ = [parameter for parameter in parameters if parameter.ndim > 1 and parameter not in embeddings]
    others = [parameter for parameter in parameters if parameter not in set(hidden)]
    return [
        Muon(hidden, task.adam_learning_rate),
        torch.optim.AdamW(others, task.adam_learning_rate, fused=True),
    ]


def train_model(
    task: Task,
    model: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    all_reduce: AllReduce,
    *,
    rank_count: int,
    validation_steps: Sequence[int],
    seed: int,
) -> list[float]:
    """Return the validation loss after each of `validation_steps`, and stop at the last.

    The learning rate warms up, then decays to zero on a cosine at `SCHEDULE_STEP_COUNT`.
    `seed` fixes the batches, each of which is split evenly over `rank_count` ranks.
    """
    data, generator = task.load_data(), torch.Generator().manual_seed(seed)
    parameters = list(model.parameters())
    mean_gradient = nn.utils.parameters_to_vector(parameters).detach()
    for parameter, part in zip(parameters, mean_gradient.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = part.view_as(parameter)

    def compute_loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    losses = []
    for step in range(1, validation_steps[-1] + 1):
        batch = data.sample_batch(task.batch_size, generator)
        gradients = [
            torch.cat([part.reshape(-1) for part in torch.autograd.grad(compute_loss(*shard), parameters)])
            for shard in zip(*(tensor.chunk(rank_count) for tensor in batch), strict=True)
        ]
        reduced = all_reduce(gradients)
        torch.div(reduced, reduced.norm().clamp_min(1), out=mean_gradient)
        progress = step / (SCHEDULE_STEP_COUNT + 1)
        factor = min(progress / WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
            optimizer.step()
        if step in validation_steps:
            with torch.no_grad():
                losses.append(compute_loss(*data.validation).item())
    return losses
