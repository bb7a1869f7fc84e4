import gc
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from rackline.spec.crd import build_crd
from tests.cluster import ControlPlane, MissingPrerequisiteError, SimulatedNodes, tools
from tests.cluster.images import STARTUP_DIRECTORY

# Nothing under test may fall back on the developer's own cluster.
os.environ["KUBECONFIG"] = os.devnull
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tests start hundreds of interpreters, and each would compile Rackline again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP_DIRECTORY), os.getenv("PYTHONPATH")]))
# Kubernetes' programs then collect garbage a quarter as often.
os.environ.setdefault("GOGC", "400")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=2000)
settings.load_profile("seeded")

DIRECTORY_ORDER = (
    *("e2e", "integration"),
    # In alphabetical order, these would start `control_plane` long before any other test uses it.
    *("integration/cluster", "integration/kubeflow"),
    *("gpu", "unit/worker", "unit"),
)
FORK_SERVER_MODULES = [
    *("torch._dynamo", "torch.distributed.checkpoint.state_dict", "pytest"),
    *("rackline.adapters", "rackline.sync.offload", "tests.cluster", "tests.plans", "tests.ranks"),
]


def _get_directory_index(test_path):
    """Return the index in DIRECTORY_ORDER of the innermost directory that contains `test_path`."""
    directories = (parent.as_posix() for parent in test_path.parents)
    return next(DIRECTORY_ORDER.index(directory) for directory in directories if directory in DIRECTORY_ORDER)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign each directory to one xdist worker, so that its fixtures start once.

    The slowest directories come first, so that the workers finish together.
    """
    root = Path(__file__).parent
    items.sort(key=lambda item: _get_directory_index(item.path.relative_to(root)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group("-".join(item.path.parent.relative_to(root).parts)))


def pytest_collection_finish():
    """Select the imports of the fork server behind `run_ranks`, which take longer than most tests.

    The list is global, and a benchmark module replaces it when a test module imports that benchmark.
    """
    multiprocessing.set_forkserver_preload(FORK_SERVER_MODULES)
    # Full collections in this process then skip torch and the other libraries that the tests have imported.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except MissingPrerequisiteError as error:
        pytest.skip(str(error))


pytest_runtest_setup = pytest_runtest_call


def _fail_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Only GPU tests may skip in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _fail_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    """One cluster for the session. Create objects through `namespace` and `nodes`, which clean up."""
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as cluster:
        cluster.install_crd(build_crd())
        yield cluster


@pytest.fixture
def namespace(control_plane):
    name = control_plane.create_namespace()
    yield name
    control_plane.delete_namespace(name)


@pytest.fixture
def nodes(control_plane):
    simulated_nodes = SimulatedNodes(control_plane)
    yield simulated_nodes
    simulated_nodes.remove_all()


@pytest.fixture(scope="session")
def prometheus():
    return tools.PROMETHEUS_BUNDLE.get_program("prometheus")


@pytest.fixture(scope="session")
def promtool():
    return tools.PROMETHEUS_BUNDLE.get_program("promtool")


@pytest.fixture(scope="session")
def chromium():
    return tools.find_chromium()
