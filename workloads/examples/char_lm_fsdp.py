"""Train the character transformer with FSDP2, or with HSDP if `--replicas` is given.

torchrun --nproc-per-node 4 workloads/examples/char_lm_fsdp.py
"""

import argparse

import torch
import torch.distributed as dist
from char_lm import CharTransformer, Corpus
from ddp_loop import Batch, init_distributed, parse_positive_int, report
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Train a character transformer with FSDP2.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--steps", type=parse_positive_int, default=300, help="total optimizer steps")
    parser.add_argument("--batch-size", type=parse_positive_int, default=4, help="samples per rank per step")
    parser.add_argument("--lr", type=float, default=2e-3, help="AdamW's peak learning rate")
    parser.add_argument("--width", type=parse_positive_int, default=192, help="a multiple of 32")
    parser.add_argument("--layers", type=parse_positive_int, default=3, help="transformer blocks")
    parser.add_argument("--context", type=parse_positive_int, default=64, help="sequence length")
    parser.add_argument("--replicas", type=parse_positive_int, default=1, help="copies of the sharded model")
    return parser.parse_args()


def shard_model(model: CharTransformer, device: torch.device, replica_count: int) -> None:
    shape = (replica_count, dist.get_world_size() // replica_count)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh if replica_count > 1 else mesh["shard"])


def main() -> None:
    options, device = parse_options(), init_distributed()
    torch.manual_seed(0)
    model, corpus = CharTransformer(options.width, options.layers, options.context), Corpus(options.context)
    shard_model(model, device, options.replicas)
    optimizer = torch.optim.AdamW(model.parameters())
    generator = torch.Generator().manual_seed(dist.get_rank())

    def compute_loss(batch: Batch) -> Tensor:
        inputs, targets = (tensor.to(device) for tensor in batch)
        return nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    for step in range(1, options.steps + 1):
        loss = compute_loss(corpus.sample_batch(options.batch_size, generator))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        progress = step / (options.steps + 1)
        optimizer.param_groups[0]["lr"] = options.lr * min(progress / 0.1, 1.0, (1 - progress) / 0.5)
        optimizer.step()
        optimizer.zero_grad()
        if report:
            report(loss=loss.item(), step=step)
        if dist.get_rank() == 0 and (step == 1 or step % 20 == 0):
            print(f"step {step} loss {loss.item():.4f}", flush=True)

    model.eval()
    with torch.no_grad():
        loss = compute_loss(corpus.validation)
    if dist.get_rank() == 0:
        print(f"final validation loss {loss.item():.6f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
