"""The training script of the goodput benchmark. It prints one JSON object for each measurement."""

import argparse
import ctypes
import itertools
import json
import math
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from rackline.worker import TrainingState

sys.path.insert(0, str(Path(__file__).parents[1] / "workloads" / "examples"))
from char_lm import CharTransformer, Corpus

COST_CASES = (("DDP", 4), ("DDP", 16), ("DDP", 32), ("FSDP2", 16))
"""The wrapper and the batch size of each rank."""
WARMUP_STEPS = 4
TRAINING_BATCH_SIZE = 16


class TrainingLoop:
    def __init__(self, wrapper, batch_size):
        torch.manual_seed(0)
        self.corpus, self.batch_size, self.model = Corpus(), batch_size, CharTransformer()
        if wrapper == "DDP":
            self.model = nn.parallel.DistributedDataParallel(self.model)
        else:
            from torch.distributed.fsdp import fully_shard

            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            for module in (*self.model.blocks, self.model):
                fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-3)
        torch.manual_seed(dist.get_rank())

    def run_step(self):
        """Train on one batch, and return the seconds that it took."""
        started_at = time.perf_counter()
        inputs, targets = self.corpus.sample_batch(self.batch_size, torch.default_generator)
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten()).backward()
        self.optimizer.step()
        return time.perf_counter() - started_at


class PeriodicCheckpoints:
    """The baseline: rank 0 saves at Young's optimal interval, sqrt(2 * save time * time between faults)."""

    def __init__(self, training, path, fault_seconds):
        self._objects = {"model": training.model, "optimizer": training.optimizer}
        self._path, self._fault_seconds = path, fault_seconds
        self.step = self._due_at = 0
        if path.exists():
            saved = torch.load(path)
            self.step = saved["step"]
            for name, value in self._objects.items():
                value.load_state_dict(saved[name])

    def commit(self):
        self.step += 1
        if dist.get_rank() == 0 and (started_at := time.monotonic()) >= self._due_at:
            saved = {name: value.state_dict() for name, value in self._objects.items()} | {"step": self.step}
            with self._path.with_suffix(".partial").open("wb") as file:
                torch.save(saved, file)
                file.flush()
                os.fsync(file.fileno())
            self._path.with_suffix(".partial").replace(self._path)
            now = time.monotonic()
            self._due_at = now + math.sqrt(2 * (now - started_at) * self._fault_seconds)


def print_measurement(**fields):
    sys.stdout.write(json.dumps(fields) + "\n")


def train_until_stopped(options):
    training = TrainingLoop("DDP", TRAINING_BATCH_SIZE)
    if options.checkpoint:
        state = PeriodicCheckpoints(training, options.checkpoint, options.fault_seconds)
    else:
        state = TrainingState(model=training.model, optimizer=training.optimizer)
    print_measurement(rank=dist.get_rank(), pid=os.getpid(), launcher_pid=os.getppid())
    for step in itertools.count(state.step + 1):
        seconds = training.run_step()
        if dist.get_rank() == 0:
            print_measurement(step=step, seconds=seconds, time=time.monotonic())
        state.commit()


def read_launcher_cpu_seconds():
    clock_id = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(os.getppid(), ctypes.byref(clock_id))
    return time.clock_gettime(clock_id.value)


def measure_commit_cost(wrapper, batch_size, seconds):
    training = TrainingLoop(wrapper, batch_size)
    state = TrainingState(model=training.model, optimizer=training.optimizer)
    for _ in range(WARMUP_STEPS):
        step_seconds = training.run_step()
        state.commit()
    step_count = torch.tensor(math.ceil(seconds / step_seconds))
    dist.broadcast(step_count, 0)
    launcher_seconds, step_seconds, commit_seconds = -read_launcher_cpu_seconds(), 0, 0
    intervals = []
    for _ in range(step_count):
        step_seconds += training.run_step()
        started_at = time.perf_counter()
        state.commit()
        commit_seconds += time.perf_counter() - started_at
        intervals.append(state._checkpointer._schedule.interval)
    totals = torch.tensor([step_seconds, commit_seconds, launcher_seconds + read_launcher_cpu_seconds()])
    dist.all_reduce(totals)
    if dist.get_rank() == 0:
        step, commit, launcher = (totals / step_count / dist.get_world_size()).tolist()
        case = f"{wrapper}, batch {batch_size}"
        print_measurement(case=case, step=step, commit=commit, launcher=launcher, intervals=intervals)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--cost-seconds", type=float)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--fault-seconds", type=float)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    if options.cost_seconds:
        for cost_case in COST_CASES:
            measure_commit_cost(*cost_case, options.cost_seconds)
        dist.barrier()
    else:
        train_until_stopped(options)
