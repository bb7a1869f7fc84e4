import pytest

from rackline.worker import injection
from tests.unit.worker.pods import PodFactory


@pytest.fixture(scope="session")
def runtime_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runtime")
    injection.copy_runtime(directory)
    return directory


@pytest.fixture
def pods(runtime_directory, tmp_path):
    with PodFactory(runtime_directory, tmp_path) as factory:
        yield factory
