"""Default settings against the best that stock PyTorch offers, on the reference network with no labels.

The arguments select models. `--skip-hooks` runs plain DDP as the only baseline, which is much quicker.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from bisect import bisect_left
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import mean

from benchmarks.headline_script import MODELS, RACKLINE_WARM_UP_STEPS, Hook, RunMeasurements, train_model
from benchmarks.network import Network, create_rack_network
from benchmarks.results import Plot, Target, format_spread, publish_results
from benchmarks.training import run_ranks

REPOSITORY_ROOT = Path(__file__).parents[1]
NODE_FILE = REPOSITORY_ROOT / "workloads/examples/nodes.yaml"
RACKLINE_EXECUTABLE = Path(sys.executable).with_name("rackline")
STEP_COUNT, TIMED_STEP_COUNT = 200, 12
LOSS_TOLERANCE = 1.005
TARGET_LOSS_RATIO = 1.03
"""Of plain DDP's final loss."""
SKIP_HOOKS_FLAG = "--skip-hooks"
POWERSGD_RANKS = (4, 8, 16, 24, 32, 48, 64)

POWERSGD_DESCRIPTION = (
    f"PowerSGD's rank is the lowest of {POWERSGD_RANKS} that keeps the loss within {LOSS_TOLERANCE - 1:.1%}, "
    "found by bisection."
)
METHOD_DESCRIPTION = f"""\
A character-level {{model}} model with {{millions:.1f}}M parameters; AdamW, {STEP_COUNT} steps, one seed, the
same batches for every method. Two racks of two hosts in rack order, with 2 Gbit/s NICs and 100 Mbit/s
uplinks. The nodes have rack labels, and no bandwidth labels.

Rackline trains there from start to end, through `rackline plan` and `rackline launch`. {{route}}
Its step time leaves out the first {RACKLINE_WARM_UP_STEPS} steps, in which it measures the links and times a
few routes; its time to the target loss includes them. A stock method is timed for {TIMED_STEP_COUNT} steps
after its own warm-up; its losses, which do not depend on the links, come from a whole run on unshaped ones.
{{powersgd}}

A step is shown as its median with the 10th and 90th percentiles; ratios are of means. The target loss is
{TARGET_LOSS_RATIO - 1:.0%} above plain DDP's last. Uplink bytes are the kernel's, for both racks. A step
cannot be shorter than four ranks' CPU time divided by the cores."""


@dataclass(frozen=True)
class MethodResult:
    """The results of one way to reduce gradients."""

    name: str
    losses: list[tuple[int, float]]
    timing: RunMeasurements | None = None

    @property
    def final_loss(self) -> float:
        return self.losses[-1][1]

    @property
    def steady_seconds(self) -> list[float]:
        return self.timing.seconds[self.timing.warm_up_steps :]

    @property
    def step_seconds(self) -> float:
        return mean(self.steady_seconds)

    def get_loss_curve(self) -> list[tuple[float, float]]:
        """Return (seconds of training, loss) pairs. Steps beyond those that were timed count at the mean."""
        elapsed = list(accumulate(self.timing.seconds + [self.step_seconds] * STEP_COUNT))
        return [(elapsed[step - 1], loss) for step, loss in self.losses]

    def get_seconds_to_loss(self, target: float) -> float | None:
        """Return when the loss first falls to `target`, by interpolation, or None if it never does."""
        for (start, above), (end, below) in pairwise(self.get_loss_curve()):
            if below <= target < above:
                return start + (end - start) * (above - target) / (above - below)
        return None


def train_with_rackline(network: Network, model: str) -> tuple[RunMeasurements, str]:
    """Run a job with no `sync` settings on nodes with no bandwidth labels. Return it and its last route."""
    command = [sys.executable, "-m", "benchmarks.headline_script", network.core, model, str(STEP_COUNT)]
    container = {
        "name": "train",
        "image": "unused",
        "command": command,
        "resources": {"requests": {"memory": "1Gi"}},
    }
    job = {
        "apiVersion": "rackline.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": "headline"},
        "spec": {"workers": len(network.hosts), "template": {"spec": {"containers": [container]}}},
    }
    env = os.environ | {
        "WORLD_SIZE": str(len(network.hosts)),
        "MASTER_ADDR": network.hosts[0].address,
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        plan_file, node_file = Path(directory, "plan.json"), Path(directory, "nodes.yaml")
        node_file.write_text(re.sub(r".*-bandwidth: .*\n", "", NODE_FILE.read_text()))
        plan_command = [RACKLINE_EXECUTABLE, "plan", "-", "--nodes", node_file, "-o", "json"]
        plan_file.write_bytes(subprocess.check_output(plan_command, input=json.dumps(job).encode()))
        workers = []
        for rank, host in enumerate(network.hosts):
            launch = host.wrap_command(
                str(RACKLINE_EXECUTABLE), "launch", "--plan", str(plan_file), "--", *command
            )
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            worker = subprocess.Popen(launch, env=env | {"RANK": str(rank)}, cwd=REPOSITORY_ROOT, **pipes)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.terminate)
        outputs = [worker.communicate(timeout=600)[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        raise SystemExit("\n".join(outputs))
    lines = outputs[0].splitlines()
    *_, route = (line.removeprefix("rackline: ") for line in lines if line.startswith("rackline: The ranks"))
    return RunMeasurements(**json.loads(next(line for line in lines if line.startswith("{")))), route


def compare_methods(shaped: Network, unshaped: Network, model: str, should_run_hooks: bool) -> None:
    @cache
    def get_losses(hook: Hook) -> list[tuple[int, float]]:
        return run_ranks(unshaped, train_model, unshaped, model, hook, STEP_COUNT, True)[0].losses

    def time_hook(hook: Hook, step_count: int = TIMED_STEP_COUNT) -> RunMeasurements:
        return run_ranks(shaped, train_model, shaped, model, hook, step_count, False)[0]

    def is_loss_within_tolerance(rank: int) -> bool:
        tried_ranks.add(rank)
        return get_losses(rank)[-1][1] <= LOSS_TOLERANCE * get_losses(None)[-1][1]

    tried_ranks: set[int] = set()
    hooks: dict[str, Hook] = {"plain DDP": None}
    if should_run_hooks:
        # If no rank keeps the loss, the highest is timed all the same.
        index = bisect_left(POWERSGD_RANKS, True, key=is_loss_within_tolerance)
        rank = POWERSGD_RANKS[min(index, len(POWERSGD_RANKS) - 1)]
        hooks |= {"DDP, fp16 hook": "fp16", f"DDP, PowerSGD rank {rank}": rank}
    stock = [MethodResult(name, get_losses(hook), time_hook(hook)) for name, hook in hooks.items()]
    others = [
        MethodResult(f"DDP, PowerSGD rank {other}", get_losses(other))
        for other in sorted(tried_ranks.difference(hooks.values()))
    ]
    run, route = train_with_rackline(shaped, model)
    floor = MethodResult("no communication (the floor)", [], time_hook("noop", 50))
    publish_comparison(
        model, route, stock, MethodResult("Rackline, default settings", run.losses, run), [*others, floor]
    )


def build_row(method: MethodResult, plain: MethodResult) -> dict[str, object]:
    cells: dict[str, object] = {"Method": method.name}
    if method.timing:
        cells["Step (ms)"] = format_spread(method.steady_seconds, 1000)
        cells["Against DDP"] = f"{plain.step_seconds / method.step_seconds:.1f}x"
        cpu_seconds = method.timing.cpu_seconds[method.timing.warm_up_steps :]
        cells["CPU a rank (ms)"] = f"{1000 * mean(cpu_seconds):.0f}"
        cells["Uplinks (MB a step)"] = f"{method.timing.uplink_bytes_per_step / 1e6:.2f}"
    if method.losses:
        cells["Validation loss"] = (
            f"{method.final_loss:.3f} ({method.final_loss / plain.final_loss - 1:+.1%})"
        )
    if method.timing and method.losses:
        seconds = method.get_seconds_to_loss(TARGET_LOSS_RATIO * plain.final_loss)
        cells["To the target loss (s)"] = f"{seconds:.0f}" if seconds else "not reached"
    return cells


def publish_comparison(
    model: str, route: str, stock: list[MethodResult], rackline: MethodResult, others: list[MethodResult]
) -> None:
    plain, has_hooks = stock[0], len(stock) > 1
    accurate = [method for method in stock if method.final_loss <= LOSS_TOLERANCE * plain.final_loss]
    best = min(accurate, key=lambda method: method.step_seconds)
    speedup, lead = (method.step_seconds / rackline.step_seconds for method in (plain, best))
    loss_ratio = rackline.final_loss / plain.final_loss
    parameter_count = sum(parameter.numel() for parameter in MODELS[model]().parameters())
    lead_target = Target(
        f"Step against the best stock option that keeps the loss, {model}",
        "at least 2.5x",
        f"{lead:.1f}x ({best.name})",
        lead >= 2.5,
    )
    publish_results(
        "headline" if model == "transformer" else f"headline-{model.lower()}",
        title=f"Default settings on the reference network: {model}",
        method=METHOD_DESCRIPTION.format(
            model=model,
            millions=parameter_count / 1e6,
            route=route,
            powersgd=POWERSGD_DESCRIPTION if has_hooks else "DDP's compression hooks were not run.",
        ),
        rows=[build_row(method, plain) for method in (rackline, *stock, *others)],
        targets=[
            Target(f"Step against plain DDP, {model}", "at least 8x", f"{speedup:.1f}x", speedup >= 8),
            *([lead_target] if has_hooks else []),
            Target(
                f"Validation loss against plain DDP, {model}",
                "within 0.5%",
                f"{loss_ratio - 1:+.1%}",
                loss_ratio <= LOSS_TOLERANCE,
            ),
        ],
        plot=Plot(
            "Seconds of training",
            "Validation loss",
            {method.name: method.get_loss_curve() for method in (rackline, *stock)},
        ),
    )


if __name__ == "__main__":
    with (
        create_rack_network((2, 2), nic=2e9, uplink=100e6) as reference,
        create_rack_network((2, 2), nic=None) as fast,
    ):
        for name in [argument for argument in sys.argv[1:] if argument != SKIP_HOOKS_FLAG] or MODELS:
            compare_methods(reference, fast, name, SKIP_HOOKS_FLAG not in sys.argv)
