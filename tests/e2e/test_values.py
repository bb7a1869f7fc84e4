"""The chart with other values. This file sorts last, so the default values need no second rollout."""

import pytest

from tests.cluster.training import RELEASE_NAMESPACE

pytestmark = pytest.mark.slow


def test_chart_supports_job_namespace_custom_certificate_and_topology(
    cluster, namespace, install_custom_chart, submit_job
):
    key_pair = cluster.authority.issue_certificate("rackline-api", hosts=["DNS:rackline-api"])
    secret = ["api-tls", "-n", RELEASE_NAMESPACE, f"--cert={key_pair.certificate}", f"--key={key_pair.key}"]
    cluster.kubectl("create", "secret", "tls", *secret)
    install_custom_chart(
        f"jobNamespace={namespace}",
        "api.tlsSecretName=api-tls",
        "topology.levels[0].name=aisle,topology.levels[0].label=rackline.dev/rack",
        "api.replicas=1,operator.replicas=1",
    )
    cluster.helm("test", "rackline", "--namespace", RELEASE_NAMESPACE)
    plan = submit_job(["python", "-c", "pass"], workers=3).wait_for_success()["plan"]
    assert [level["name"] for level in plan["levels"]] == ["node", "aisle"]
