import pytest

from rackline.operator.result import JobResult, build_result_config_map
from rackline.spec.job import Spec
from rackline.spec.status import Failure
from tests.unit.lifecycle.builders import build_job, with_status

OUTCOME_CHANGES = {
    "workers": 3,
    "minWorkers": 1,
    "processesPerWorker": 2,
    "independentWorkers": True,
    "template": {"spec": {"containers": [{"name": "train", "image": "train:2"}]}},
    "sync": {"fidelity": "exact"},
    "placement": {"within": "rack"},
    "port": 31000,
    "networkPolicy": {"enabled": False},
    "maxRestarts": 9,
    "failurePolicy": {"rules": [{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [75]}}]},
    "stallTimeoutSeconds": 0,
    "startupDeadlineSeconds": 0,
    "activeDeadlineSeconds": 60,
}
NEUTRAL_CHANGES = {"suspend": True, "ttlSecondsAfterFinished": 60, "cleanPodPolicy": "All"}


def get_restored_status(**spec):
    finished_job = with_status(build_job(), phase="Succeeded")
    result = JobResult.from_config_map(build_result_config_map(finished_job))
    return result.get_restored_status(build_job(**spec))


def test_change_cases_cover_every_spec_field():
    assert {*OUTCOME_CHANGES, *NEUTRAL_CHANGES} == {field.alias for field in Spec.model_fields.values()}


@pytest.mark.parametrize(("field", "value"), OUTCOME_CHANGES.items(), ids=list(OUTCOME_CHANGES))
def test_result_is_not_restored_after_spec_change(field, value):
    assert get_restored_status(**{field: value}) is None


@pytest.mark.parametrize(
    "spec", [{}, NEUTRAL_CHANGES, {"maxRestarts": 3}, {"pod": {"nodeSelector": None}}], ids=str
)
def test_result_is_restored_for_equivalent_spec(spec):
    assert get_restored_status(**spec).phase == "Succeeded"


def test_result_omits_inline_failure_log():
    failure = Failure(cause="Error", message="Exited.", log="PASSWORD=x")
    config_map = build_result_config_map(with_status(build_job(), phase="Failed", last_failure=failure))
    stored_failure = JobResult.from_config_map(config_map).status.last_failure
    assert (stored_failure.message, stored_failure.log) == ("Exited.", None)
