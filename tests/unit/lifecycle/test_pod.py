import pytest

from rackline.lifecycle import Pod, PodSlot
from rackline.lifecycle.containers import RuntimeImage
from rackline.lifecycle.pod_builder import build_pod
from tests.integration.operator.harness import get_env
from tests.unit.lifecycle.builders import NOW, build_job

EARLY_TIMESTAMP, LATE_TIMESTAMP = "2027-01-01T00:00:00Z", "2027-01-01T00:00:40Z"


def parse_pod(metadata=None, **status):
    labels = {"rackline.dev/role": "worker", "rackline.dev/index": "0", "rackline.dev/attempt": "0"}
    spec = {
        "initContainers": [{"name": "fetch"}, {"name": "proxy", "restartPolicy": "Always"}],
        "containers": [{"name": "train"}],
    }
    body = {"metadata": {"name": "pod", "labels": labels, **(metadata or {})}, "spec": spec, "status": status}
    return Pod.from_manifest(body, NOW)


def build_terminated_status(name, code):
    return {"name": name, "state": {"terminated": {"exitCode": code, "finishedAt": EARLY_TIMESTAMP}}}


@pytest.mark.parametrize(
    ("reason", "message", "cause"),
    [
        ("Evicted", "The node was low on resource: memory.", "Evicted"),
        ("Evicted", 'Usage of EmptyDir volume "scratch" exceeds the limit "1Gi".', "LimitExceeded"),
        ("Terminated", "Pod was terminated in response to imminent node shutdown.", "Evicted"),
        ("UnexpectedAdmissionError", "Allocate failed due to no healthy devices present", "NodeRefused"),
    ],
)
def test_kubelet_failure_reason_maps_to_cause(reason, message, cause):
    assert parse_pod(phase="Failed", reason=reason, message=message).disruption.cause == cause


def test_disruption_condition_without_deletion_is_ignored():
    assert (
        parse_pod(phase="Running", conditions=[{"type": "DisruptionTarget", "status": "True"}]).disruption
        is None
    )


def test_init_container_failure_is_parsed_as_exit_and_sidecar_failure_is_ignored():
    assert (
        parse_pod(
            phase="Failed", initContainerStatuses=[build_terminated_status("fetch", 2)]
        ).container_exit.container
        == "fetch"
    )
    assert (
        parse_pod(
            phase="Running",
            initContainerStatuses=[build_terminated_status("fetch", 0), build_terminated_status("proxy", 2)],
        ).container_exit
        is None
    )


@pytest.mark.parametrize(("grace", "succeeded"), [(30, True), (40, False), (0, False)])
def test_pod_succeeds_only_if_exit_precedes_deletion(grace, succeeded):
    deleted = {"deletionTimestamp": LATE_TIMESTAMP, "deletionGracePeriodSeconds": grace}
    assert (
        parse_pod(
            deleted, phase="Succeeded", containerStatuses=[build_terminated_status("train", 0)]
        ).has_succeeded
        == succeeded
    )


def test_main_container_is_found_after_webhook_injection():
    body = build_pod(build_job(), PodSlot("worker", 0), None, RuntimeImage("rackline"))
    body["spec"]["containers"].insert(0, {"name": "mesh-proxy"})
    body["status"] = {"phase": "Running", "containerStatuses": [build_terminated_status("train", 0)]}
    assert Pod.from_manifest(body, NOW).has_succeeded


@pytest.mark.parametrize(("code", "failed"), [(1, True), (0, False), (143, False)])
def test_engine_exit_ignores_shutdown_codes(code, failed):
    restarted = {
        "name": "rackline-engine",
        "state": {"running": {}},
        "lastState": build_terminated_status("", code)["state"],
    }
    assert bool(parse_pod(phase="Running", initContainerStatuses=[restarted]).engine_exit) is failed


@pytest.mark.parametrize("reason", ["Unknown", "ContainerStatusUnknown"])
@pytest.mark.parametrize(
    ("kind", "name"), [("containerStatuses", "train"), ("initContainerStatuses", "fetch")]
)
def test_container_lost_in_reboot_is_classified_as_node_loss(reason, kind, name):
    lost = {"name": name, "state": {"terminated": {"exitCode": 255, "reason": reason}}}
    pod = parse_pod(phase="Failed", **{kind: [lost]})
    assert (pod.has_exited_undisrupted, pod.disruption.cause) == (False, "NodeLost")


@pytest.mark.parametrize("sidecars", [0, 6])
def test_termination_message_limit_is_below_kubelet_per_container_limit(sidecars):
    template = {"containers": [{"name": f"sidecar-{i}", "image": "sleep"} for i in range(sidecars)]}
    spec = build_pod(build_job(pod=template), PodSlot("worker", 0), None, RuntimeImage("rackline"))["spec"]
    share = 12 * 1024 // len(spec["containers"] + spec["initContainers"])
    assert 1000 < int(get_env(spec["containers"][0])["RACKLINE_MESSAGE_BYTES"]) < share


@pytest.mark.parametrize("state", [{"running": {}}, {"waiting": {"reason": "CrashLoopBackOff"}}])
def test_container_restart_by_kubelet_is_parsed_as_exit(state):
    last_state = build_terminated_status("train", 3)["state"]
    restarted = {"name": "train", "restartCount": 1, "state": state, "lastState": last_state}
    assert parse_pod(phase="Running", containerStatuses=[restarted]).container_exit.code == 3
