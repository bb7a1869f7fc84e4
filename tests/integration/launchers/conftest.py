from tests.unit.worker.conftest import pods, runtime_directory

__all__ = ["pods", "runtime_directory"]
