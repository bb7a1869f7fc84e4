import pytest

from tests.integration.operator.harness import JobHandle, OperatorProcess, build_manifest

_OPERATOR_KEY = pytest.StashKey[OperatorProcess]()


@pytest.fixture
def operator(control_plane, pytestconfig):
    """One operator process for all consecutive tests that use it."""
    if _OPERATOR_KEY not in pytestconfig.stash:
        process = OperatorProcess(control_plane, "--node-loss-seconds=1", "--progress-seconds=0.2")
        pytestconfig.stash[_OPERATOR_KEY] = process.start()
    return pytestconfig.stash[_OPERATOR_KEY].wait_for_role("leader")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Stop the operator before any test that does not use it, whose jobs it would otherwise reconcile."""
    is_reused = nextitem and nextitem.path.parent == item.path.parent and "operator" in nextitem.fixturenames
    try:
        if not is_reused and (process := item.config.stash.get(_OPERATOR_KEY, None)):
            del item.config.stash[_OPERATOR_KEY]
            assert process.stop() == 0
            assert "Traceback" not in process.log.read_text(), process.read_log_tail()
    finally:
        yield


@pytest.fixture
def submit_job(control_plane, namespace, nodes, operator):
    return lambda *arguments, **options: JobHandle(
        control_plane, namespace, build_manifest(*arguments, **options)
    )


@pytest.fixture
def kubelets(nodes):
    """Simulated kubelets that start bound pods and remove deleted ones."""
    with nodes.run_kubelet_loop():
        yield nodes
