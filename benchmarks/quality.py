"""Validation loss against exact training: the evidence that admits a codec to `fidelity: high`.

Finished runs are stored in results/quality-runs.jsonl. Only runs that are missing, or whose codec's
fingerprint has changed, are trained, so the command can be interrupted and repeated.
"""

import argparse
import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from math import inf, sqrt
from operator import itemgetter
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch

from benchmarks.quality_fingerprint import compute_fingerprint, is_current_fingerprint
from benchmarks.quality_tasks import SCHEDULE_STEP_COUNT, TASKS, create_optimizers, train_model
from benchmarks.results import RESULTS_DIRECTORY, Target, publish_results
from rackline.codecs import Parameter
from rackline.codecs.precision import get_error_bound
from rackline.plan import Plan, Route
from rackline.plan.codec_registry import CODECS
from rackline.sync.simulator import SimulatedJob
from tests.plans import build_placed_plan

RUNS_PATH = RESULTS_DIRECTORY / "quality-runs.jsonl"
FINGERPRINTS_PATH = RESULTS_DIRECTORY / "quality-fingerprints.jsonl"
OPTIMIZERS = ("AdamW", "Muon", "SGD")
RACK_COUNTS = (2, 4)
SEEDS = (0, 1, 2)
EARLY_STEP = 300
TUNING_TASKS = ("MLP", "transformer")
DEFAULT_CODEC = "adaptive"
LOSSY_CODECS = [name for name in CODECS if name != "none"]
LOSS_TOLERANCE, TARGET_LOSS_CHANGE = 0.005, 0.0025

METHOD_DESCRIPTION = f"""Each figure is the change in validation loss against exact training: the mean and \
standard error of three paired seeds (same weights, same batches). A mean above {LOSS_TOLERANCE:.1%} is \
bold. The learning rate warms up and then decays to zero at step {SCHEDULE_STEP_COUNT}, where the loss stops \
changing; a longer schedule would reach a lower loss. Gradients are clipped to norm 1, and SGD has \
momentum 0.9.

The models have 0.04M to 0.08M parameters: a character MLP, a one-block transformer, an LSTM, a \
convolutional network on noisy digits, and a hashed n-gram model whose batches touch few rows of its \
embedding table. The error bounds were chosen on the first two. Bits count the scales and the exact tensors, \
whose share is far larger in these models than in real ones.

The ranks are simulated in one process, with the real Communicators, schedule and precision controller. \
On the reference network the default route sums exactly inside a rack and uses `{DEFAULT_CODEC}` between \
racks, so one rank stands for each rack. Two racks round a value once, and four racks twice."""
COMPARISON_METHOD = f"""The method of the previous table, on two racks, after {EARLY_STEP} steps. With two \
hosts in each rack, the codec compresses both levels."""


class Setting(NamedTuple):
    codec: str
    task: str
    optimizer: str
    rack_count: int
    hosts_per_rack: int = 1
    step_count: int = SCHEDULE_STEP_COUNT

    @property
    def baseline(self) -> "Setting":
        """The exact-training setting for this task.

        An exact mean does not depend on how the batch is split, so it uses one rank.
        """
        return Setting("none", self.task, self.optimizer, rack_count=1)

    @property
    def validation_steps(self) -> list[int]:
        return [step for step in (EARLY_STEP, SCHEDULE_STEP_COUNT) if step <= self.step_count]


class Result(NamedTuple):
    losses: list[float]
    """At each of the setting's validation steps."""
    bits_per_value: float
    """Between racks, over the whole run, with scales and exact tensors."""


@dataclass
class Study:
    results: dict[tuple[Setting, int], Result] = field(default_factory=dict)
    """By setting and seed."""

    @classmethod
    def load(cls) -> "Study":
        """Return the stored results, without those that used a codec whose fingerprint has changed."""
        current_codecs = {"none"} | {
            record["codec"]
            for record in _read_records(FINGERPRINTS_PATH)
            if record["codec"] in CODECS and is_current_fingerprint(record["codec"], record["fingerprint"])
        }
        return cls(
            {
                (setting, record["seed"]): Result(record["losses"], record["bits_per_value"])
                for record in _read_records(RUNS_PATH)
                if (setting := Setting(*record["setting"])).codec in current_codecs
            }
        )

    def save(self) -> None:
        runs = sorted(self.results.items())
        _write_records(
            RUNS_PATH,
            ({"setting": setting, "seed": seed, **result._asdict()} for (setting, seed), result in runs),
        )
        _write_records(
            FINGERPRINTS_PATH,
            ({"codec": codec, "fingerprint": compute_fingerprint(codec)} for codec in LOSSY_CODECS),
        )

    def is_complete(self, setting: Setting) -> bool:
        return all(key in self.results for key in product((setting, setting.baseline), SEEDS))

    def get_loss_changes(self, setting: Setting, step: int) -> list[float]:
        """Return each seed's relative change of the loss at `step`, against exact training."""
        index = setting.validation_steps.index(step)
        return [
            self.results[setting, seed].losses[index] / self.results[setting.baseline, seed].losses[index] - 1
            for seed in SEEDS
        ]

    def format_change(self, setting: Setting, step: int) -> str:
        if not self.is_complete(setting):
            return "not run"
        changes = self.get_loss_changes(setting, step)
        text = f"{fmean(changes):+.2%} ± {100 * stdev(changes) / sqrt(len(changes)):.2f}"
        return text if fmean(changes) <= LOSS_TOLERANCE else f"**{text}**"

    def format_bits(self, setting: Setting) -> str:
        if not self.is_complete(setting):
            return "not run"
        return f"{fmean(self.results[setting, seed].bits_per_value for seed in SEEDS):.1f}"


def _read_records(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def _write_records(path: Path, records: Iterable[dict[str, Any]]) -> None:
    temporary_path = path.with_suffix(".partial")
    temporary_path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    temporary_path.replace(path)


def list_default_settings() -> list[Setting]:
    return [
        Setting(DEFAULT_CODEC, task, optimizer, rack_count)
        for rack_count, optimizer, task in product(RACK_COUNTS, OPTIMIZERS, TASKS)
    ]


def list_comparison_settings(codec: str) -> list[Setting]:
    """Return the settings on which `codec` is compared.

    `high` may select its codecs for any level, so they are measured on two levels at once.
    """
    hosts_per_rack = 2 if CODECS[codec].fidelity == "high" else 1
    return [
        Setting(codec, task, optimizer, 2, hosts_per_rack, EARLY_STEP)
        for task, optimizer in product(TUNING_TASKS, ("AdamW", "Muon"))
    ]


def build_plan(setting: Setting) -> Plan:
    node_codec = setting.codec if setting.hosts_per_rack > 1 else "none"
    route = Route("hierarchical", (node_codec, setting.codec), ("mesh", "mesh"))
    return build_placed_plan((setting.hosts_per_rack,) * setting.rack_count).with_route(route)


def run_training(setting: Setting, seed: int) -> Result:
    """Train one model on simulated ranks. `seed` fixes the initial weights and the batches."""
    task, plan = TASKS[setting.task], build_plan(setting)
    torch.manual_seed(seed)
    model = task.create_model()
    optimizers = create_optimizers(task, setting.optimizer, model)
    parameters = tuple(Parameter(key, tuple(tensor.shape)) for key, tensor in enumerate(model.parameters()))
    job = SimulatedJob(
        plan, error_bound=get_error_bound(type(optimizer).__name__ for optimizer in optimizers)
    )
    is_exact = setting.codec == "none"
    losses = train_model(
        task,
        model,
        optimizers,
        itemgetter(0) if is_exact else partial(job.all_reduce, parameters=parameters),
        rank_count=plan.world_size,
        validation_steps=setting.validation_steps,
        seed=seed,
    )
    bits_per_value = 32.0
    if not is_exact:
        uplinks = [communicator.get_traffic()[-1] for communicator in job.communicators]
        bits_per_value *= sum(link.sent_bytes for link in uplinks) / sum(link.raw_bytes for link in uplinks)
    return Result([round(loss, 5) for loss in losses], round(bits_per_value, 2))


def train_missing_runs(study: Study, settings: Sequence[Setting], time_limit_seconds: float) -> None:
    deadline = time.monotonic() + time_limit_seconds
    for requested in settings:
        for setting, seed in product((requested.baseline, requested), SEEDS):
            if (setting, seed) not in study.results and time.monotonic() < deadline:
                start = time.monotonic()
                result = study.results[setting, seed] = run_training(setting, seed)
                study.save()
                print(*setting, seed, *result, f"{time.monotonic() - start:.0f} s", flush=True)


def build_target(study: Study, description: str, settings: Sequence[Setting], tolerance: float) -> Target:
    changes = [
        max(fmean(study.get_loss_changes(setting, step)) for step in setting.validation_steps)
        for setting in settings
        if study.is_complete(setting)
    ]
    pass_count = sum(change <= tolerance for change in changes)
    measured = f"{pass_count} of {len(settings)} settings; worst {max(changes, default=0):+.2%}"
    if len(changes) < len(settings):
        measured += f"; {len(settings) - len(changes)} not run"
    return Target(description, f"within {tolerance:.2%}", measured, pass_count == len(settings))


def publish_default_codec(study: Study) -> None:
    settings = list_default_settings()
    rows = [
        {
            "Model": setting.task if setting.task in TUNING_TASKS else f"{setting.task} (held out)",
            "Optimizer": setting.optimizer,
            "Racks": setting.rack_count,
            "Bits a value": study.format_bits(setting),
            **{f"Step {step}": study.format_change(setting, step) for step in setting.validation_steps},
        }
        for setting in settings
    ]
    tuning = [setting for setting in settings if setting.task in TUNING_TASKS]
    held_out = [setting for setting in settings if setting.task not in TUNING_TASKS]
    publish_results(
        "quality",
        title="Validation loss with the default codec",
        method=METHOD_DESCRIPTION,
        rows=rows,
        targets=[
            build_target(study, "Loss on the two tuning models", tuning, LOSS_TOLERANCE),
            build_target(study, "Loss on the three held-out models", held_out, LOSS_TOLERANCE),
            build_target(study, "Loss on all models, the stricter aim", settings, TARGET_LOSS_CHANGE),
        ],
    )


def publish_comparison(study: Study) -> None:
    rows = []
    for codec in LOSSY_CODECS:
        settings = list_comparison_settings(codec)
        changes = {
            f"{setting.task}, {setting.optimizer}": study.format_change(setting, EARLY_STEP)
            for setting in settings
        }
        rows.append(
            {
                "Codec": codec,
                "Hosts a rack": settings[0].hosts_per_rack,
                "Bits a value": study.format_bits(settings[0]),
                **changes,
            }
        )
    publish_results(
        "quality-codecs",
        title="Validation loss with each codec",
        method=COMPARISON_METHOD,
        rows=rows,
        targets=[
            build_target(
                study,
                f"Loss with {codec}, which `high` may select",
                list_comparison_settings(codec),
                LOSS_TOLERANCE,
            )
            for codec in LOSSY_CODECS
            if CODECS[codec].fidelity == "high"
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-limit", type=float, default=inf, help="start no run after this many seconds")
    options = parser.parse_args()
    torch.set_num_threads(1)
    study = Study.load()
    comparisons = [setting for codec in LOSSY_CODECS for setting in list_comparison_settings(codec)]
    # The evidence for `high` comes first, and within it the cheaper runs.
    settings = sorted(
        list_default_settings() + comparisons,
        key=lambda setting: (CODECS[setting.codec].fidelity != "high", setting.rack_count),
    )
    train_missing_runs(study, settings, options.time_limit)
    publish_default_codec(study)
    publish_comparison(study)


if __name__ == "__main__":
    main()
