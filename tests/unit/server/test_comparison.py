from rackline.cli.comparison import format_comparison, format_speedup
from rackline.cli.trial import RunResult
from rackline.plan import Sample


def compare_losses(exact_losses, configured_losses, configured_first_step=1, codec="int4"):
    def build_samples(losses, first_step, step_seconds):
        return [Sample(step, 0, step_seconds, loss) for step, loss in enumerate(losses, first_step)]

    exact = RunResult("exact", ["none"], build_samples(exact_losses, 1, 0.2))
    configured = RunResult(codec, [codec], build_samples(configured_losses, configured_first_step, 0.1))
    return "\n".join(" ".join(line.split()) for line in format_comparison(exact, configured))


def test_summary_averages_last_tenth_of_samples():
    output = compare_losses([9.0] * 18 + [1.0, 3.0], [9.0] * 18 + [1.0, 3.2])
    assert "\n20 3 3.2 +6.67% 200 ms 100 ms\nmean 19-20 2 2.1 +5.00% 200 ms 100 ms\n" in output
    assert "warning" not in output


def test_comparison_warns_about_unpaired_runs_and_missing_data():
    assert "not paired" in compare_losses([2.0, 1.0], [1.0, 0.5])
    assert "no step in common" in compare_losses([2.0, 1.0], [1.0, 0.5], configured_first_step=3)
    assert "not finite" in compare_losses([2.0, 1.0], [2.0, None])
    assert "No loss was reported" in compare_losses([None], [None])
    assert "used no codec" in compare_losses([2.0], [2.0], codec="none")


def test_speedup_uses_final_step_times_and_is_labeled_as_emulated():
    baseline = RunResult("own", [], [Sample(2, 0, 2.0), Sample(3, 0, 0.8)], is_emulated=True)
    configured = RunResult("int4", ["int4"], [Sample(9, 0, 0.2)], is_emulated=True)
    assert [" ".join(line.split()) for line in format_speedup(baseline, configured)] == [
        "Step time on this machine, over emulated links:",
        "Plain DDP 800 ms own",
        "Rackline 200 ms int4",
        "Rackline is 4.0x as fast as plain DDP (emulated).",
    ]
    assert "No speedup" in next(format_speedup(baseline, RunResult("", [], [])))
