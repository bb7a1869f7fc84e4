"""Formats benchmark results and stores them for docs/performance.md."""

import json
import os
import platform
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

RESULTS_DIRECTORY = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Target:
    """A goal and its measured value.

    Example: `Target("Step against plain DDP", "at least 4x", f"{ratio:.1f}x", ratio >= 4)`
    """

    what: str
    goal: str
    measured: str
    met: bool


@dataclass(frozen=True)
class Plot:
    """A line plot. `x` and `y` are the axis labels, and each series is a list of (x, y) points."""

    x: str
    y: str
    series: Mapping[str, Sequence[tuple[float, float]]]


def format_spread(values: Sequence[float], scale: float = 1, digits: int = 0) -> str:
    """Format the median, then the 10th and 90th percentiles (the extremes, for ten values or fewer)."""
    sorted_values = sorted(value * scale for value in values)
    trim_count = (len(sorted_values) - 1) // 10
    lower, upper = sorted_values[trim_count], sorted_values[-1 - trim_count]
    return f"{statistics.median(sorted_values):.{digits}f} ({lower:.{digits}f}-{upper:.{digits}f})"


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def build_target_rows(targets: Sequence[Target]) -> list[dict[str, object]]:
    return [
        {
            "Target": target.what,
            "Goal": target.goal,
            "Measured": target.measured,
            "Met": "yes" if target.met else "**no**",
        }
        for target in targets
    ]


def _describe_congestion_control() -> str:
    """Return the host's TCP congestion control, which shaped networks inherit, as a text suffix."""
    sysctl_path = Path("/proc/sys/net/ipv4/tcp_congestion_control")
    return f", TCP {sysctl_path.read_text().strip()}" if sys.platform == "linux" else ""


def publish_results(
    name: str,
    *,
    title: str,
    method: str,
    rows: Sequence[Mapping[str, object]],
    targets: Sequence[Target] = (),
    plot: Plot | None = None,
    gpu_name: str | None = None,
) -> None:
    """Print one table and store it as a section of docs/performance.md. A benchmark may publish several.

    `method` is Markdown: the set-up, the baseline, the limit and what the spread means.
    """
    spec = sys.modules["__main__"].__spec__
    operating_system = platform.system() + _describe_congestion_control()
    gpu = gpu_name or "no GPU used"
    result = {
        "title": title,
        "method": method,
        "command": " ".join(["python -m", spec.name if spec else "benchmarks", *sys.argv[1:]]),
        "machine": f"{os.cpu_count()} {platform.machine()} cores, {operating_system}, {gpu}",
        "rows": list(rows),
        "targets": [asdict(target) | {"met": bool(target.met)} for target in targets],
        "plot": asdict(plot) if plot else None,
    }
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    (RESULTS_DIRECTORY / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    print(f"\n{title}\n\n{format_table(rows)}\n", flush=True)
    if targets:
        print(format_table(build_target_rows(targets)), flush=True)
