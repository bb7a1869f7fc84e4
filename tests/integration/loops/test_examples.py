import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.integration.loops.ranks import run_workers

pytestmark = pytest.mark.slow

REPOSITORY_ROOT = Path(__file__).parents[3]
EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "workloads" / "examples"


def run_scripts(directory, *commands):
    os.chdir(directory)
    sys.path.insert(0, str(EXAMPLES_DIRECTORY))
    outputs = []
    for command in commands:
        sys.argv = list(map(str, command))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(sys.argv[0], run_name="__main__")
        outputs.append(output.getvalue())
    return outputs


def parse_metrics(output):
    return [float(value) for value in re.findall(r"^pass \d+: .* (\S+)$", output, re.MULTILINE)]


def test_documentation_examples_print_documented_output(tmp_path):
    page = (REPOSITORY_ROOT / "docs" / "loops.md").read_text()
    code, expected_output = (
        re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("python", "text")
    )
    (tmp_path / "train.py").write_text("".join(code))
    assert run_workers(2, run_scripts, tmp_path, ["train.py"])[0] == ["".join(expected_output)]


def test_examples_converge_and_factorization_resumes_exactly(tmp_path):
    factorization_script = EXAMPLES_DIRECTORY / "factorise.py"
    uninterrupted, _, resumed, topics, logistic = run_workers(
        2,
        run_scripts,
        tmp_path,
        [factorization_script, "--passes=8"],
        [factorization_script, "--passes=3", "--checkpoint=saved"],
        [factorization_script, "--passes=8", "--checkpoint=saved"],
        [EXAMPLES_DIRECTORY / "topics.py", "--passes=30"],
        [EXAMPLES_DIRECTORY / "logistic.py", "--passes=2"],
        jit_enabled=True,
    )[0]
    assert "resumed after pass 3" in resumed and parse_metrics(resumed) == parse_metrics(uninterrupted)[3:]
    assert (
        parse_metrics(uninterrupted)[-1] < 0.9
        and parse_metrics(topics)[-1] > -700_000
        and parse_metrics(logistic)[-1] < 0.6
    )
