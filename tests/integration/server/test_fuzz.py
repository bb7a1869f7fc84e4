"""Schemathesis, as a user who has every permission, on a job that exists."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.integration.server.harness import ALL_PERMISSIONS

SCHEMATHESIS_CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


def fuzz_operation(operation, mode, headers, path_values):
    @settings(
        max_examples=15, phases=[Phase.generate], suppress_health_check=list(HealthCheck), database=None
    )
    @given(operation.as_strategy(generation_mode=mode))
    def send_case(case):
        case.call_and_validate(headers=headers, checks=SCHEMATHESIS_CHECKS)
        if case.path_parameters:
            case.path_parameters = {name: path_values[name] for name in case.path_parameters}
            case.call_and_validate(headers=headers, checks=SCHEMATHESIS_CHECKS)

    send_case()


@pytest.mark.slow
def test_generated_requests_cause_no_server_error(api, create_user, namespace, training, logs):
    logs.ended.set()
    headers = {"Authorization": f"Bearer {create_user(ALL_PERMISSIONS).token}"}
    schema = schemathesis.openapi.from_url(f"{api}/openapi.json").exclude(
        path_regex="/(changes|follow)$"
    )  # These streams do not end.
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) >= 15
    for operation in sorted(
        operations, key=lambda operation: ("get", "post", "delete").index(operation.method.lower())
    ):
        fuzz_operation(operation, GenerationMode.POSITIVE, headers, {"namespace": namespace, "name": "train"})
        if operation.path_parameters or operation.query:
            fuzz_operation(
                operation, GenerationMode.NEGATIVE, headers, {"namespace": namespace, "name": "train"}
            )
