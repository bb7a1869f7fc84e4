"""Ordinary DDP training scripts. Each returns its update of the weights."""

import copy
import io
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from rackline.sync import tuner
from rackline.worker.recorder import get_recorder
from tests.plans import build_placed_plan, with_codecs
from tests.ranks import install_plan

MODEL_WIDTH = 64
STEP_COUNT = 4


def build_plan(codecs=("none", "none"), racks=(2, 1)):
    return with_codecs(build_placed_plan(racks), codecs)


def use_single_step_windows():
    """Make this process's route tuners share their times, and consult their policy, after every step."""
    vars(tuner).update(
        WARM_UP_STEP_COUNT=0,
        ADAPTIVE_WARM_UP_STEP_COUNT=0,
        MIN_WINDOW_STEP_COUNT=1,
        STEADY_WINDOW_STEP_COUNT=1,
        MIN_WINDOW_SECONDS=0,
    )


def build_mlp(hidden=96):
    return nn.Sequential(nn.Linear(MODEL_WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, MODEL_WIDTH))


def generate_batch(step, dtype=torch.float32):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randn(8, MODEL_WIDTH, generator=generator).to(dtype)


def train_model(model, run_backward=None, step_count=STEP_COUNT):
    run_backward = run_backward or (lambda step: model(generate_batch(step)).square().mean().backward())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    initial_weights = get_weights(model)
    for step in range(step_count):
        run_backward(step)
        optimizer.step()
        optimizer.zero_grad()
    return get_weights(model) - initial_weights


def get_weights(model):
    reals = [
        torch.view_as_real(parameter) if parameter.is_complex() else parameter
        for parameter in model.parameters()
    ]
    return torch.cat([parameter.detach().double().flatten() for parameter in reals])


class BranchedModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(build_mlp(1100) for _ in range(4))

    def forward(self, inputs, branch):
        return {"unused": inputs, "out": self.branches[branch](inputs)}


class FunctionModule(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, inputs):
        return self.function(inputs, *self.parts)


def train_with_rebuilt_buckets():
    return train_model(DDP(nn.Sequential(*(build_mlp(2500) for _ in range(3)))))


def train_with_accumulation():
    model = DDP(build_mlp())

    def run_backward(step):
        for part in range(3):
            with nullcontext() if part == 2 else model.no_sync():
                model(generate_batch(3 * step + part)).square().mean().backward()

    return train_model(model, run_backward)


def train_with_unused_parameters():
    model = DDP(BranchedModule(), find_unused_parameters=True)
    return train_model(
        model,
        lambda step: (
            model(generate_batch(step), (step + dist.get_rank() // 2) % 3)["out"].square().mean().backward()
        ),
    )


def train_with_alternating_freeze():
    model = DDP(BranchedModule(), find_unused_parameters=True)

    def run_backward(step):
        model.requires_grad_(False).module.branches[step % 2].requires_grad_(True)
        model(generate_batch(step), step % 2)["out"].square().mean().backward()

    return train_model(model, run_backward)


def train_with_swapped_frozen_layers():
    module = nn.Sequential(build_mlp(2500).requires_grad_(False), build_mlp(2500), build_mlp(2500))
    model = DDP(module, find_unused_parameters=True)

    def run_backward(step):
        module[0].requires_grad_(step == 0)
        module[2].requires_grad_(step > 0)
        model(generate_batch(step)).square().mean().backward()
        module[0].zero_grad()  # DDP never averages what was frozen when it was made.

    return train_model(model, run_backward)


def train_with_empty_bucket():
    module = FunctionModule(
        lambda x, a, b: a(x) + b[0].sum().float(), build_mlp(), nn.ParameterList([torch.zeros(0).double()])
    )
    return train_model(DDP(module))


def train_with_tied_weights():
    first, second = nn.Linear(MODEL_WIDTH, MODEL_WIDTH), nn.Linear(MODEL_WIDTH, MODEL_WIDTH)
    second.weight = first.weight
    return train_model(DDP(nn.Sequential(first, nn.Tanh(), second)))


def train_with_static_graph():
    module = FunctionModule(
        lambda x, a, b, unused: checkpoint(b, a(x), use_reentrant=True),
        build_mlp(2500),
        build_mlp(2500),
        build_mlp(),
    )
    return train_model(DDP(module, static_graph=True))


def train_with_bucket_views():
    return train_model(DDP(nn.Sequential(build_mlp(2500), build_mlp(2500)), gradient_as_bucket_view=True))


def train_with_sparse_gradients():
    module = FunctionModule(
        lambda x, table, rest: rest(table(x.argmax(1))),
        nn.Embedding(MODEL_WIDTH, MODEL_WIDTH, sparse=True),
        build_mlp(),
    )
    return train_model(DDP(module))


def train_in_float64():
    model = DDP(build_mlp().double())
    return train_model(
        model, lambda step: model(generate_batch(step, torch.float64)).square().mean().backward()
    )


def train_with_mixed_dtypes():
    module = FunctionModule(lambda x, a, b: b(a(x.bfloat16()).float()), build_mlp().bfloat16(), build_mlp())
    return train_model(DDP(module))


def train_with_complex_weights():
    module = FunctionModule(
        lambda x, layer: layer(x.cfloat()).abs(), nn.Linear(MODEL_WIDTH, MODEL_WIDTH, dtype=torch.cfloat)
    )
    return train_model(DDP(module))


def train_channels_last():
    convolution = nn.Conv2d(4, 64, 3).to(memory_format=torch.channels_last)
    return train_model(DDP(FunctionModule(lambda x, layer: layer(x.view(-1, 4, 4, 4)), convolution)))


def train_two_models():
    return train_model(nn.Sequential(DDP(build_mlp()), DDP(build_mlp(50))))


def train_with_join(divide_by_initial_world_size=True):
    model = DDP(nn.Sequential(build_mlp(2500), build_mlp(2500)))
    initial_weights = get_weights(model)
    with model.join(divide_by_initial_world_size):
        train_model(model, step_count=(4, 0, 2)[dist.get_rank()])
    return get_weights(model) - initial_weights


def train_with_join_divided_by_active_ranks():
    return train_with_join(divide_by_initial_world_size=False)


def train_with_collectives_in_backward():
    """Train with a collective in the backward pass, as SyncBatchNorm does, which itself needs a GPU."""
    module = FunctionModule(
        lambda x, a, b: b((y := a(x)) - all_reduce(y.mean(0)) / 3), build_mlp(2500), build_mlp(2500)
    )
    return train_model(DDP(module))


def train_single_weight():
    return train_model(DDP(FunctionModule(lambda x, layer: layer(x[:, :1]), nn.Linear(1, 1, bias=False))))


def train_after_forward_on_one_rank():
    model = DDP(build_mlp())
    if dist.get_rank() == 0:
        model(generate_batch(0))
    dist.barrier()
    return train_model(model)


def train_copied_model():
    model = DDP(build_mlp())
    train_model(model)
    torch.save(model, io.BytesIO())
    return train_model(copy.deepcopy(model))


def train_compiled_model():
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    update = train_model(
        torch.compile(DDP(FunctionModule(lambda x, a: a(x).sin(), build_mlp())), backend=record_graph)
    )
    assert len(graphs) == 1
    torch.compiler.reset()
    return update


SCRIPTS = [
    train_with_rebuilt_buckets,
    train_with_accumulation,
    train_with_unused_parameters,
    train_with_alternating_freeze,
    train_with_swapped_frozen_layers,
    train_with_empty_bucket,
    train_with_tied_weights,
    train_with_static_graph,
    train_with_bucket_views,
    train_with_sparse_gradients,
    train_in_float64,
    train_with_mixed_dtypes,
    train_channels_last,
    train_two_models,
    train_with_join,
    train_with_join_divided_by_active_ranks,
    train_with_collectives_in_backward,
    train_single_weight,
    train_after_forward_on_one_rank,
    train_copied_model,
    train_compiled_model,
]
if torch.__version__ >= "2.5":  # Before that, DDP itself cannot broadcast them on gloo.
    SCRIPTS.append(train_with_complex_weights)


def count_sent_bytes():
    return sum(traffic.sent_bytes for traffic in get_recorder().get_progress().traffic)


def run_scripts_on_each_route(scripts, exact_plan, lossy_plan):
    """Return each script's update and sent bytes, by (route, script name). Route `stock` has no runtime."""
    results = {}
    for name, plan in {"stock": None, "exact": exact_plan, "lossy": lossy_plan}.items():
        if plan:
            install_plan(plan)
        for script in scripts:
            torch.manual_seed(0)
            initial_bytes = count_sent_bytes()
            results[name, script.__name__] = (script(), count_sent_bytes() - initial_bytes)
    return results
