from rackline.cli import job_view
from rackline.client.models import PodSummary
from rackline.spec.job import TrainingJob
from tests.integration.operator.harness import build_manifest

ESCAPE_SEQUENCE = "\x1b]0;title\x07\x1b[2J"


def test_control_characters_in_messages_and_logs_are_removed():
    failure = {"cause": "Error", "message": ESCAPE_SEQUENCE}
    job = TrainingJob.model_validate(
        build_manifest() | {"status": {"message": ESCAPE_SEQUENCE, "lastFailure": failure}}
    )
    text = "\n".join(job_view.format_job(job, job_view.format_log_excerpt(f"one\n{ESCAPE_SEQUENCE}two")))
    assert "two" in text
    assert "\x1b" not in text


def test_job_description_shows_recovery_size_and_state_message():
    step = {"time": "2026-01-01T00:00:00Z", "step": 30, "workers": 3}
    recovery = {"count": 1, "lostSteps": 7, "seconds": 2.5, "goodput": 0.996}
    recovery["latestStep"] = step | {"generation": 1, "stepSeconds": 0.1}
    recovery["last"] = step | {"cause": "NodeLost", "lostSteps": 7, "seconds": 2.5, "previousWorkers": 4}
    status = {"phase": "Running", "workers": 3, "recovery": recovery, "progress": {"stateMessage": "no shm"}}
    job = TrainingJob.model_validate(build_manifest(workers=4) | {"status": status})
    assert {" ".join(line.split()) for line in job_view.format_job(job)} >= {
        "Workers: 3 (4 requested)",
        "Training state: no shm",
        "Goodput: 99.6%",
        "Lost steps: 7",
        "Recovery time: 2.50 s",
        "Last: NodeLost, continued from step 30",
    }


def test_pod_table_lists_unhealthy_pod_first_and_truncates():
    def build_pod(index, status):
        metadata = {"name": f"pod-{index}", "labels": {"rackline.dev/index": str(index)}}
        return PodSummary.from_pod(
            {"metadata": metadata, "spec": {"containers": [{"name": "c"}]}, "status": status}
        )

    unschedulable = {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": "no room",
    }
    pods = [
        *(build_pod(index, {"phase": "Running"}) for index in range(511)),
        build_pod(511, {"conditions": [unschedulable]}),
    ]
    lines = job_view.format_pods(pods)
    assert lines[0].split() == ["pod-511", "-", "Unschedulable", "no", "room"]
    assert lines[-1] == "and 492 more"
