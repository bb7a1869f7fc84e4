import argparse
import subprocess
import sys

from benchmarks import report

BENCHMARKS = [
    "headline",
    "sharded",
    "sharded_quality",
    "sharded_memory",
    "adaptation",
    "gpu",
    "kubelets",
    "restart",
    "rolling_restart",
    "sweep",
    "hierarchy",
    "parameter_server",
    "decentralized",
    "predictions",
    "codecs",
    "quality",
    "switch",
    "nic",
    "loops_convergence",
    "loops_speed",
    "loops_scaling",
    "loops_lda",
    "loops_memory",
    "placement",
    "placement_measured",
    "control_plane",
    "operator_scale",
    "operator_recovery",
    "operator_isolation",
    "chaos",
    "process_chaos",
    "goodput",
    "tracking",
    "api",
    "interfaces",
    "projection",
]

parser = argparse.ArgumentParser(description="Run benchmarks one at a time, then write docs/performance.md.")
parser.add_argument("names", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}")
parser.add_argument("--report-only", action="store_true", help="use the stored results")
options = parser.parse_args()
names = [] if options.report_only else options.names or BENCHMARKS
failed_names = [
    name for name in names if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode
]
report.write_report(BENCHMARKS)
sys.exit(f"These benchmarks failed: {', '.join(failed_names)}" if failed_names else 0)
