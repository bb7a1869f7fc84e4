import numba
import pytest


@pytest.fixture(autouse=True)
def configure_jit(request, monkeypatch, tmp_path):
    """Run generated code as plain Python unless the test requests `jit_enabled`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "DISABLE_JIT", "jit_enabled" not in request.fixturenames)


@pytest.fixture
def jit_enabled():
    """Enable Numba compilation for the requesting test."""
