"""The Triton kernels without a GPU. Triton reads its mode at import, so each check is a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rackline.codecs import dispatch

REPOSITORY_ROOT = Path(__file__).parents[3]


def run_check(command, **variables):
    pytest.importorskip("triton", reason="needs Triton: pip install triton")
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernel_checks", command],
        cwd=REPOSITORY_ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_interpreted_kernels_match_eager_path():
    run_check("interpret", TRITON_INTERPRET="1")


@pytest.mark.slow
def test_kernels_compile_for_sm80_and_sm90(tmp_path):
    run_check("compile", TRITON_CACHE_DIR=str(tmp_path))


def test_missing_triton_selects_eager_path(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "rackline.codecs.fused", None)
    assert not dispatch.can_use_fused_kernels.__wrapped__(torch.device("cpu"))
    assert "without fused kernels: ModuleNotFoundError" in caplog.text
