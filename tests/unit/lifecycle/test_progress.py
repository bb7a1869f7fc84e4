from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from rackline.lifecycle import ContainerExit, ProgressReport, compute_decision
from rackline.lifecycle.history import MAX_SAMPLES, History
from rackline.lifecycle.untrusted import read_progress
from rackline.plan import Progress, Route, Sample, Traffic
from tests.unit.lifecycle.builders import NOW, build_running_snapshot


def get_status_with_progress(snapshot, progress):
    return compute_decision(
        replace(snapshot, progress_reports={snapshot.pods[0].name: ProgressReport(progress)})
    ).status


def test_status_uses_only_routes_permitted_by_plan():
    snapshot, route = build_running_snapshot(), Route("hierarchical", ("none", "int4"), ("mesh", "mesh"))
    assert get_status_with_progress(snapshot, Progress(route=route)).plan.strategy == "allreduce"
    permitted = replace(snapshot, plan=replace(snapshot.plan, alternatives=(route,)))
    assert get_status_with_progress(permitted, Progress(route=route)).plan.levels[1].codec == "int4"


def test_traffic_across_two_levels_is_counted_once():
    traffic = (Traffic("node", 9000, 4000), Traffic("rack", 3000, 500))
    progress = get_status_with_progress(build_running_snapshot(), Progress(step=1, traffic=traffic)).progress
    assert (progress.raw_bytes, progress.sent_bytes, len(progress.traffic)) == (9000, 4000, 2)


def test_container_without_command_reports_not_attached():
    assert (
        "no command"
        in compute_decision(build_running_snapshot(container={"command": None})).status.progress.reason
    )


@given(
    st.text()
    | st.sampled_from(["[]", "null", '{"token":"","step":-1}', '{"token":"","loss":1e999}', '{"a":1}'])
)
def test_invalid_termination_message_yields_no_progress(text):
    assert read_progress(text) is None
    state = {"exitCode": 1, "message": text}
    assert ContainerExit.from_terminated_state("train", state, NOW).progress is None


@given(st.lists(st.integers(1, 256), min_size=1, max_size=20))
def test_history_is_bounded_ordered_and_keeps_endpoints(attempts):
    history = History()
    for attempt, length in enumerate(attempts):
        samples = [Sample(step, attempt * 1000.0 + step) for step in range(length)]
        history = history.merge_samples(samples[:1]).merge_samples(samples)
    times = [sample.time for sample in history.samples]
    assert len(times) <= MAX_SAMPLES
    assert times == sorted(set(times))
    assert (times[0], history.samples[-1]) == (0, samples[-1])
