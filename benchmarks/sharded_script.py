"""The training scripts of `benchmarks.sharded`: plain FSDP2 and DeepSpeed, with the baselines as options."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from benchmarks.network import Network
from examples.char_lm import CharTransformer, Corpus
from rackline.plan import Plan
from rackline.worker.recorder import get_recorder
from tests.ranks import install_plan

MODEL_WIDTH, BATCH_SIZE, LEARNING_RATE = 224, 1, 1e-3


class _Collective:
    def allocate(self, size: tuple[int, ...], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class RingReduceScatter(_Collective):
    """A ring reduce-scatter that sends the same bytes as NCCL's. Gloo implements it as a full all-reduce."""

    def __init__(self) -> None:
        self._group = dist.new_group()

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        shards = input_tensor.view(world_size, -1).div_(world_size)
        for hop in range(1, world_size):
            receive = dist.irecv(output_tensor, (rank - 1) % world_size, self._group)
            dist.send(shards[rank - hop], (rank + 1) % world_size, self._group)
            receive.wait()
            shards[rank - hop - 1].add_(output_tensor)
        output_tensor.copy_(shards[rank])


class LocalCollective(_Collective):
    """A collective without communication, which gives a lower bound on the step time."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        if len(output_tensor) < len(input_tensor):
            output_tensor.copy_(input_tensor[: len(output_tensor)])
        else:
            output_tensor.view(-1, len(input_tensor)).copy_(input_tensor.clone())


def compute_loss(model: Callable[[Tensor], Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


def shard_model(model: nn.Module, mesh: DeviceMesh | None = None) -> FSDPModule:
    """Apply FSDP2 to each of `model.blocks`, and to the model."""
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh or init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def create_fsdp_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[Tensor, Tensor], None]:
    def run_step(inputs: Tensor, targets: Tensor) -> None:
        compute_loss(model, inputs, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def create_hybrid_mesh() -> DeviceMesh:
    """Return HSDP's mesh for two racks of two ranks, with a replica in each rack."""
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


def create_deepspeed_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, **zero_options: int
) -> Callable[[Tensor, Tensor], None]:
    import deepspeed

    # It would compile an extension that only inference uses.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    config = {"train_micro_batch_size_per_gpu": BATCH_SIZE, "zero_optimization": zero_options}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def run_step(inputs: Tensor, targets: Tensor) -> None:
        engine.backward(compute_loss(engine, inputs, targets))
        engine.step()

    return run_step


def _create_step(script: str) -> Callable[[Tensor, Tensor], None]:
    torch.manual_seed(0)
    model = CharTransformer(MODEL_WIDTH)
    if script.startswith("ZeRO"):
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
        return create_deepspeed_step(model, optimizer, stage=int(script[-1]))
    shard_model(model, create_hybrid_mesh() if script == "HSDP" else None)
    collective = {"FSDP2 with a ring": RingReduceScatter, "FSDP2 with no network": LocalCollective}.get(
        script
    )
    for module in (*model.blocks, model) if collective else ():
        module.set_custom_reduce_scatter(collective())
        if collective is LocalCollective:
            module.set_custom_all_gather(collective())
    return create_fsdp_step(model, torch.optim.AdamW(model.parameters(), LEARNING_RATE))


@dataclass(frozen=True)
class RunMeasurements:
    seconds: list[float]
    cpu_seconds_per_step: float
    uplink_bytes_per_step: float
    reason: str


def time_script(
    network: Network, script: str, plan: Plan | None, warm_up_count: int, step_count: int
) -> RunMeasurements:
    """For `run_ranks`: time `step_count` steps of `script`, with the runtime if there is a `plan`."""
    if plan:
        install_plan(plan)
    run_step, corpus = _create_step(script), Corpus()
    generator, seconds = torch.Generator().manual_seed(dist.get_rank()), []
    for step in range(-warm_up_count, step_count):
        if step == 0:
            initial_bytes, initial_cpu_seconds = _count_uplink_bytes(network), time.process_time()
        start = time.perf_counter()
        run_step(*corpus.sample_batch(BATCH_SIZE, generator))
        seconds.append(time.perf_counter() - start)
    cpu_seconds = time.process_time() - initial_cpu_seconds
    uplink_bytes = _count_uplink_bytes(network) - initial_bytes
    reason = get_recorder().get_progress().reason
    return RunMeasurements(
        seconds[warm_up_count:], cpu_seconds / step_count, uplink_bytes / step_count, reason
    )


def _count_uplink_bytes(network: Network) -> int:
    dist.barrier()
    count = network.read_uplink_bytes() if dist.get_rank() == 0 else 0
    dist.barrier()
    return count
