import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from rackline.client.models import JobChange, JobList
from rackline.server.job_index import JobFilter, JobIndex
from rackline.server.selector import parse_selector


def build_job(name, namespace="a", second=0, phase=None, labels=None):
    metadata = {"name": name, "namespace": namespace, "creationTimestamp": f"2027-01-01T00:00:{second:02}Z"}
    return {
        "metadata": metadata | {"labels": labels or {}},
        "spec": {"workers": 1},
        "status": {"phase": phase},
    }


def list_all_pages(index, namespace=None, job_filter=None, limit=50, between_pages=lambda: None):
    names, continue_token = [], ""
    while continue_token is not None:
        page = JobList.model_validate_json(
            index.get_page(namespace, job_filter or JobFilter(), limit, continue_token)
        )
        names += [(summary.metadata.namespace, summary.metadata.name) for summary in page.items]
        continue_token = page.continue_
        between_pages()
    return names


JOB_STRATEGY = st.tuples(
    st.sampled_from("pqrstu"),
    st.sampled_from("ab"),
    st.integers(0, 3),
    st.sampled_from(["Running", "Failed"]),
)


@given(
    st.lists(st.tuples(st.booleans(), JOB_STRATEGY), max_size=40),
    st.sampled_from([None, "a"]),
    st.integers(1, 4),
)
def test_pages_and_counts_match_any_sequence_of_changes(changes, namespace, limit):
    index, expected = JobIndex(), {}
    for should_set, (name, job_namespace, second, phase) in changes:
        if should_set:
            index.set_job(build_job(name, job_namespace, second, phase))
            expected[job_namespace, name] = second, phase
        else:
            index.remove_job(f"{job_namespace}/{name}")
            expected.pop((job_namespace, name), None)
    keys = sorted(
        (key for key in expected if namespace in (None, key[0])), key=lambda key: (-expected[key][0], key)
    )
    running = [key for key in keys if expected[key][1] == "Running"]
    counts = json.loads(index.get_page(namespace, JobFilter(), 1))["counts"]
    assert list_all_pages(index, namespace, limit=limit) == keys
    assert list_all_pages(index, namespace, JobFilter(phases=["Running"]), limit) == running
    assert (counts.get("Running", 0), sum(counts.values())) == (len(running), len(keys))


def test_changes_between_pages_neither_skip_nor_repeat_jobs():
    index = JobIndex()
    for name in "abcdef":
        index.set_job(build_job(name))

    def modify_index():
        index.remove_job("a/b")
        index.set_job(build_job("newer", second=9))

    assert [name for _, name in list_all_pages(index, limit=2, between_pages=modify_index)] == list("abcdef")


async def test_slow_subscriber_receives_only_latest_version():
    index = JobIndex()
    with index.subscribe("a", None) as subscription:
        for phase in ("Queued", "Running", "Failed"):
            index.set_job(build_job("x", phase=phase))
        index.set_job(build_job("y", namespace="b"))
        [change] = map(JobChange.model_validate_json, await subscription.receive_changes())
    assert change.job.status.phase == "Failed"


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("", "bare empty nlp vision"),
        ("team=nlp", "nlp"),
        ("team == nlp", "nlp"),
        ("team!=nlp", "bare empty vision"),
        ("team=", "empty"),
        ("team", "empty nlp vision"),
        ("!team", "bare"),
        ("team in (nlp, vision), team notin (nlp)", "vision"),
        ("example.com/tier,team", ""),
    ],
)
def test_label_selector_filters_jobs(selector, expected):
    index = JobIndex()
    for name, team in {"bare": None, "empty": "", "nlp": "nlp", "vision": "vision"}.items():
        index.set_job(build_job(name, labels={} if team is None else {"team": team}))
    assert [
        name for _, name in list_all_pages(index, job_filter=JobFilter(labels=parse_selector(selector)))
    ] == expected.split()


@pytest.mark.parametrize("selector", ["a b", "a,", ",", "a in b", "a=(b)", "!a=b", "=b"])
def test_malformed_selector_is_rejected(selector):
    with pytest.raises(HTTPException):
        parse_selector(selector)


def test_match_counts_depend_on_search_and_labels_but_not_phase():
    index = JobIndex()
    for name, phase, team in [
        ("bert-1", "Running", "nlp"),
        ("bert-2", "Failed", "nlp"),
        ("vit", "Failed", "cv"),
    ]:
        index.set_job(build_job(name, phase=phase, labels={"team": team}))
    for job_filter in (
        JobFilter(["Running"], "bert"),
        JobFilter(["Running"], labels=parse_selector("team=nlp")),
    ):
        page = JobList.model_validate_json(index.get_page(None, job_filter, 50))
        assert [summary.metadata.name for summary in page.items] == ["bert-1"]
        assert page.match_counts == {"Running": 1, "Failed": 1}
        assert page.counts == {"Running": 1, "Failed": 2}
