"""Ordinary FSDP2 training scripts for four ranks. Each returns its update of the weights."""

import functools
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from tests.integration.adapters.ddp_scripts import MODEL_WIDTH, FunctionModule, build_mlp, generate_batch

STEP_COUNT = 5
"""The cache is filled in the third step, so two steps use differences."""


@functools.cache
def get_mesh(*shape, names=None):
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def build_model(hidden=128):
    return FunctionModule(
        lambda x, head, first, second: head(second(x := first(x)) + x),
        nn.Linear(MODEL_WIDTH, MODEL_WIDTH),
        build_mlp(hidden),
        build_mlp(hidden),
    )


def shard_model(model=None, mesh=None, **options):
    model = model or build_model()
    for module in (*model.parts[1:], model):
        fully_shard(module, mesh=mesh or get_mesh(dist.get_world_size()), **options)
    return model


def get_hsdp_mesh():
    return get_mesh(2, 2, names=("replicate", "shard"))


def get_local_weights(model):
    return torch.cat([tensor.to_local().double().flatten() for tensor in model.state_dict().values()])


def gather_update(model, initial_weights):
    """Return the change of every shard in this rank's replica since `get_local_weights`, in rank order."""
    mesh = next(model.parameters()).device_mesh
    group = mesh.get_group("shard") if "replicate" in (mesh.mesh_dim_names or ()) else dist.group.WORLD
    # One collective of a fixed size is far cheaper than `full_tensor` for each parameter.
    max_numel = sum(tensor.numel() for tensor in model.state_dict().values())
    update = get_local_weights(model) - initial_weights
    updates = update.new_empty(group.size() * max_numel)
    dist.all_gather_single(updates, nn.functional.pad(update, (0, max_numel - len(update))), group)
    return updates


def compute_loss(model, step):
    return model(generate_batch(step)).float().sub(0.5).square().mean()


def train_model(model, run_backward=None, step_count=STEP_COUNT, optimizer=None):
    run_backward = run_backward or (lambda step: compute_loss(model, step).backward())
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5)
    initial_weights = get_local_weights(model)
    for step in range(step_count):
        run_backward(step)
        optimizer.step()
        optimizer.zero_grad()
    return gather_update(model, initial_weights)


def train_baseline_model():
    return train_model(shard_model())


def train_with_uneven_shards():
    model = build_model(hidden=97)
    model.parts[0] = nn.Linear(MODEL_WIDTH, 3)  # The last rank's shard is empty.
    return train_model(shard_model(model))


def train_sharded_by_columns(hidden=128):
    return train_model(
        shard_model(build_model(hidden), shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))
    )


def train_sharded_by_uneven_columns():
    return train_sharded_by_columns(hidden=97)


def train_in_mixed_precision():
    return train_model(shard_model(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))


def train_in_mixed_precision_with_bfloat16_reduction():
    return train_model(shard_model(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)))


def train_in_mixed_precision_with_float16_reduction():
    return train_model(shard_model(mp_policy=MixedPrecisionPolicy(torch.float16, torch.float16)))


def train_with_accumulation(model=None, set_sync=lambda model, is_last: None):
    model = model or shard_model()

    def run_backward(step):
        for part in range(2):
            set_sync(model, part == 1)
            (compute_loss(model, 2 * step + part) / 2).backward()

    return train_model(model, run_backward)


def train_with_unsynchronized_accumulation():
    return train_with_accumulation(set_sync=lambda model, is_last: model.set_requires_gradient_sync(is_last))


def train_with_activation_checkpointing(use_reentrant=False):
    model = build_model()
    model.function = lambda x, head, first, second: head(
        checkpoint(second, first(x), use_reentrant=use_reentrant)
    )
    return train_model(shard_model(model))


def train_with_reentrant_activation_checkpointing():
    return train_with_activation_checkpointing(use_reentrant=True)


def build_lora_model():
    """Return a LoRA model.

    Each unit has frozen bfloat16 weights and trainable float32 ones, so FSDP gathers it as bytes.
    """

    def build_layer():
        base = nn.Linear(MODEL_WIDTH, MODEL_WIDTH).bfloat16().requires_grad_(False)
        return FunctionModule(lambda x, base, adapter: base(x.bfloat16()) + adapter(x), base, build_mlp(4))

    model = build_model()
    model.parts[1], model.parts[2] = build_layer(), build_layer()
    model.parts[0].requires_grad_(False)
    return model


def train_lora_in_mixed_precision():
    return train_model(shard_model(build_lora_model()))


def train_with_late_unfreezing():
    model = shard_model()

    def run_backward(step):
        model.parts[2][0].requires_grad_(step > 2)
        compute_loss(model, step).backward()

    return train_model(model, run_backward)


def train_with_tied_weights():
    model = build_model()
    model.parts[0] = nn.Sequential(
        nn.Linear(MODEL_WIDTH, MODEL_WIDTH), nn.Tanh(), nn.Linear(MODEL_WIDTH, MODEL_WIDTH)
    )
    model.parts[0][2].weight = model.parts[0][0].weight
    return train_model(shard_model(model))


def train_with_unused_unit():
    model = shard_model()

    def run_backward(step):
        model.function = lambda x, head, *branches: head(branches[step % 2](x))
        compute_loss(model, step).backward()

    return train_model(model, run_backward)


def train_with_resharding():
    return train_model(shard_model(reshard_after_forward=True))


def train_without_resharding():
    return train_model(shard_model(reshard_after_forward=False))


def train_with_resharding_to_two_ranks():
    return train_model(shard_model(reshard_after_forward=2))


def train_with_explicit_prefetch():
    model = shard_model()
    model.parts[1].set_modules_to_forward_prefetch([model.parts[2]])

    def run_backward(step):
        if step:
            model.unshard(async_op=True)
        compute_loss(model, step).backward()

    return train_model(model, run_backward)


def train_compiled_model():
    model = build_model()
    for block in model.parts[1:]:
        block.compile(backend="aot_eager")
    return train_model(torch.compile(shard_model(model), backend="aot_eager"))


def train_with_cpu_offload():
    return train_model(shard_model(offload_policy=CPUOffloadPolicy(pin_memory=False)))


def train_with_gradient_clipping():
    model = shard_model()

    def run_backward(step):
        compute_loss(model, step).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.05).full_tensor() > 0.05

    return train_model(model, run_backward)


def train_with_summed_gradients():
    model = shard_model()
    for module in (*model.parts[1:], model):
        module.set_gradient_divide_factor(2.0)
        module.set_force_sum_reduction_for_comms(True)
    return train_model(model)


def train_with_optimizer_in_backward():
    model = shard_model()
    optimizers = {parameter: torch.optim.SGD([parameter], lr=0.5) for parameter in model.parameters()}

    def update_parameter(parameter):
        optimizers[parameter].step()
        parameter.grad = None

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update_parameter)
    return train_model(model)


def train_with_step_skipped_on_one_rank():
    model = shard_model()
    optimizer, initial_weights = torch.optim.SGD(model.parameters(), lr=0.5), get_local_weights(model)
    for step in range(STEP_COUNT):
        compute_loss(model, step).backward()
        if (dist.get_rank(), step % 3) != (1, 1):
            optimizer.step()
        optimizer.zero_grad()
    return gather_update(model, initial_weights)


def train_with_weights_changed_in_forward():
    """Train a model that modifies weights in its forward pass, as a momentum encoder does."""
    model = build_model()
    model.parts[2].requires_grad_(False)

    def run_forward(x, head, online, momentum):
        with torch.no_grad():
            for parameter in momentum.parameters():
                parameter.data.mul_(-0.9)
        return head(online(x) + momentum(x))

    model.function = run_forward
    return train_model(shard_model(model))


def train_across_distributed_checkpoint():
    model = shard_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
    initial_weights = get_local_weights(model)
    with tempfile.TemporaryDirectory() as directory:
        dist.broadcast_object_list(paths := [directory])
        train_model(model, step_count=3, optimizer=optimizer)
        saved_weights = get_local_weights(model)
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=paths[0])
        train_model(model, step_count=2, optimizer=optimizer)
        model_state, optimizer_state = get_state_dict(model, optimizer)
        dcp.load(dict(enumerate((model_state, optimizer_state))), checkpoint_id=paths[0])
        set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
        assert torch.equal(get_local_weights(model), saved_weights)
        train_model(model, step_count=2, optimizer=optimizer)
    return gather_update(model, initial_weights)


def train_hsdp():
    return train_model(shard_model(mesh=get_hsdp_mesh()))


def train_hsdp_with_accumulation():
    model = shard_model(build_model(hidden=97), mesh=get_hsdp_mesh())
    return train_with_accumulation(model, lambda model, is_last: model.set_requires_all_reduce(is_last))


def train_with_tensor_parallelism():
    mesh, model = get_mesh(2, 2, names=("data", "tensor")), build_model()
    for block in model.parts[1:]:
        parallelize_module(block, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    shard_model(model, mesh["data"])

    def run_backward(step):
        generator = torch.Generator().manual_seed(10 * step + mesh["data"].get_local_rank())
        model(torch.randn(8, MODEL_WIDTH, generator=generator)).sub(0.5).square().mean().backward()

    return train_model(model, run_backward)


SCRIPTS = [
    train_baseline_model,
    train_with_uneven_shards,
    train_sharded_by_columns,
    train_sharded_by_uneven_columns,
    train_in_mixed_precision,
    train_in_mixed_precision_with_bfloat16_reduction,
    train_in_mixed_precision_with_float16_reduction,
    train_with_accumulation,
    train_with_unsynchronized_accumulation,
    train_with_activation_checkpointing,
    train_with_reentrant_activation_checkpointing,
    train_lora_in_mixed_precision,
    train_with_late_unfreezing,
    train_with_tied_weights,
    train_with_unused_unit,
    train_with_resharding,
    train_without_resharding,
    train_with_resharding_to_two_ranks,
    train_with_explicit_prefetch,
    train_compiled_model,
    train_with_cpu_offload,
    train_with_gradient_clipping,
    train_with_summed_gradients,
    train_with_optimizer_in_backward,
    train_with_step_skipped_on_one_rank,
    train_with_weights_changed_in_forward,
    train_across_distributed_checkpoint,
    train_hsdp,
    train_hsdp_with_accumulation,
    train_with_tensor_parallelism,
]
