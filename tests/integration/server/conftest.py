import pytest
from playwright.sync_api import expect

from tests.integration.server import harness
from tests.integration.server.simulated_training import BANDWIDTH_LABELS, SimulatedTraining


@pytest.fixture(scope="package")
def api(control_plane, tmp_path_factory):
    with harness.start_api_service(control_plane, tmp_path_factory.mktemp("api")) as process:
        yield process.url
    assert "Traceback" not in process.log.read_text()


@pytest.fixture(scope="package")
def operator(control_plane, tmp_path_factory):
    with harness.start_operator_service(control_plane, tmp_path_factory.mktemp("operator")) as process:
        yield process.url


@pytest.fixture
def create_user(control_plane, namespace):
    """Return a factory for users with the given permissions."""
    return lambda permissions, **options: harness.User(control_plane, namespace, permissions, **options)


@pytest.fixture
def logs(control_plane, nodes):
    """Two racks of two nodes, whose pods have logs."""
    with harness.FakeLogServer(control_plane).serve_nodes(
        nodes.add_racks(2, 2, labels=BANDWIDTH_LABELS)
    ) as server:
        yield server


@pytest.fixture
def training(control_plane, operator, namespace, nodes, logs):
    """The job `train`, running on all four nodes."""
    control_plane.create(harness.build_manifest(), namespace)
    with SimulatedTraining(nodes, namespace, "train", 4).run() as simulation:
        yield simulation


@pytest.fixture(scope="module")
def browser(chromium):
    """Chromium. It is module-scoped, because Playwright's event loop blocks asynchronous tests."""
    expect.set_options(timeout=60_000)
    with harness.open_browser(chromium) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, opens an alert or breaks the Content Security Policy."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        yield page
    assert errors == []
