"""Leader election, shutdown and namespace scope."""

import subprocess
import sys

from rackline.spec.crd import build_crd
from tests.cluster import wait_until
from tests.integration.operator.harness import (
    JobHandle,
    OperatorProcess,
    build_manifest,
    pause_process,
    start_dedicated_cluster,
)


def test_standby_acquires_lease_of_paused_leader(control_plane, namespace, nodes):
    nodes.add_racks(2)
    lease = f"--operator-namespace={namespace}"
    with OperatorProcess(control_plane, lease, identity="first") as first:
        first.wait_for_role("leader")
        with OperatorProcess(control_plane, lease, identity="second") as second:
            second.wait_for_role("standby")
            assert [replica.get_metric("rackline_operator_leader") for replica in (first, second)] == [1, 0]
            with pause_process(first):
                # A standby waits for the duration that the Lease states.
                patch = {"spec": {"leaseDurationSeconds": 1}}
                control_plane.patch("Lease", "rackline-operator", patch, namespace)
                second.wait_for_role("leader")
            first.wait_for_role("standby")
            assert first.get_text("/healthz") == "ok"
            assert second.stop() == 0
        JobHandle(control_plane, namespace, build_manifest()).wait_for_bound_pods()
        assert control_plane.get("Lease", "rackline-operator", namespace)["spec"]["leaseTransitions"] == 2


def test_namespaced_operator_needs_no_permissions_in_other_namespaces(
    control_plane, namespace, nodes, request
):
    nodes.add_racks(2)
    other = control_plane.create_namespace()
    request.addfinalizer(lambda: control_plane.delete_namespace(other))
    kubeconfig = control_plane.create_service_account_kubeconfig("operator", namespace)
    flags = [f"--namespace={namespace}", f"--operator-namespace={namespace}"]
    with OperatorProcess(control_plane, *flags, kubeconfig=kubeconfig) as operator:
        wait_until(lambda: operator.get_text("/readyz") == "cannot read the Lease")
        account = f"--serviceaccount={namespace}:operator"
        for command in (
            f"rolebinding all --clusterrole=cluster-admin {account} -n {namespace}",
            f"clusterrole {namespace} --verb=list,watch --resource=nodes,priorityclasses",
            f"clusterrolebinding {namespace} --clusterrole={namespace} {account}",
        ):
            control_plane.kubectl("create", *command.split())
        operator.wait_for_role("leader")
        outside = JobHandle(control_plane, other, build_manifest())
        JobHandle(control_plane, namespace, build_manifest()).wait_for_bound_pods()
        assert outside.status == {}


def test_invalid_kubeconfig_exits_without_traceback(tmp_path):
    (path := tmp_path / "config").write_text("clusters: [")
    command = [sys.executable, "-m", "rackline.cli", "operator", "--image=x", f"--kubeconfig={path}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: cannot use the kubeconfig {path}")
    assert "Traceback" not in result.stderr


def test_operator_recovers_from_fatal_watch_error_and_standby_stops_cleanly():
    """Deleting the CRD makes Kopf's watch fail with 404, which ends its run."""
    with start_dedicated_cluster() as cluster, OperatorProcess(cluster) as operator:
        operator.wait_for_role("leader")
        with OperatorProcess(cluster, identity="standby") as standby:
            assert standby.wait_for_role("standby").stop() == 0
        assert "Traceback" not in standby.log.read_text(), standby.read_log_tail()
        crd = build_crd()
        cluster.kubectl("delete", "crd", crd["metadata"]["name"])
        operator.wait_until(lambda: "Is the CRD installed?" in operator.read_log_tail())
        assert "Restarting the controller" in operator.log.read_text()
        cluster.install_crd(crd)
        operator.wait_for_role("leader")
        job = JobHandle(cluster, cluster.create_namespace(), build_manifest())
        job.wait_for_phase("Queued", reason="WaitingForRoom")
        assert operator.stop() == 0
