"""Writes docs/performance.md, and its plots, from the stored results."""

import json
from pathlib import Path

from benchmarks.results import RESULTS_DIRECTORY, Target, build_target_rows, format_table

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
INTRODUCTION_MARKDOWN = """# Performance

`make bench` measures all of this and writes this page; `make bench ONLY=headline` repeats one benchmark.
Shaped networks need root. Ratios come from one run with both sides in it. Unless a method says otherwise,
`12 (10-15)` is a median with its 10th and 90th percentiles.

All ranks share one small machine, with gloo over links shaped by `tc`. The links are slow so that
communication outweighs CPU compute as it outweighs GPU compute on Ethernet. Nothing here ran on a GPU,
on RDMA, or on a programmable switch or NIC. The machine's CPU speed varies by a factor of two or more within
minutes, which moves absolute times, and the ratio of a CPU-bound method to a network-bound one.

Rackline gains nothing where the network is not the bottleneck, or where gradients pass through none of DDP,
FSDP and ZeRO. There it places and supervises the job, and no more.

Some sections hold the stored results of release 4ecd25d, whose default codec between racks was ternary:
the speed-up on real kubelets, other models, hierarchies, decentralized peers, staleness, predictions, loops,
the operator's share of a restart, chaos, the API and the projection. Others were
measured with older code than today's: the LSTM and adaptation (the route tuner), goodput and the cost of a
commit, parameter servers, the NIC engine, and the switch apart from its top-k loss. `make bench` replaces
them all.
"""


def render_plot(name, plot):
    """Save `plot` as docs/images/NAME.png, and return its Markdown image link."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, points in plot["series"].items():
        axes.plot(*zip(*points, strict=True), label=label)
    axes.set(xlabel=plot["x"], ylabel=plot["y"])
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    (DOCS_DIRECTORY / "images").mkdir(exist_ok=True)
    figure.savefig(DOCS_DIRECTORY / "images" / f"{name}.png", dpi=110)
    return f"![{plot['y']} against {plot['x']}](images/{name}.png)"


def render_section(name, result):
    parts = [f"## {result['title']}", result["method"], format_table(result["rows"])]
    if result["targets"]:
        parts.append(format_table(build_target_rows([Target(**target) for target in result["targets"]])))
    if result["plot"]:
        parts.append(render_plot(name, result["plot"]))
    return "\n\n".join([*parts, f"`{result['command']}` on {result['machine']}.\n"])


def get_benchmark_name(result):
    """Return NAME from the `python -m benchmarks.NAME ...` command that produced `result`."""
    return result["command"].split()[2].rpartition(".")[2]


def write_report(benchmark_names):
    """Write docs/performance.md, with its sections in the order of `benchmark_names`."""
    results = {path.stem: json.loads(path.read_bytes()) for path in sorted(RESULTS_DIRECTORY.glob("*.json"))}
    names = sorted(sorted(results), key=lambda name: benchmark_names.index(get_benchmark_name(results[name])))
    missed_targets = [
        f"- {results[name]['title']}: {target['what']}\n"
        for name in names
        for target in results[name]["targets"]
        if not target["met"]
    ]
    summary = (
        ["Targets that are missed, each with its figure below:\n\n" + "".join(missed_targets)]
        if missed_targets
        else []
    )
    page = "\n".join(
        [INTRODUCTION_MARKDOWN, *summary, *(render_section(name, results[name]) for name in names)]
    )
    (DOCS_DIRECTORY / "performance.md").write_text(page, encoding="utf-8")
