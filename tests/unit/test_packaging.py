"""The image's lock file and Python version agree with pyproject.toml."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY_ROOT = Path(__file__).parents[2]
PROJECT_METADATA = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]


def test_lock_file_satisfies_project_dependencies():
    locked_versions = dict(
        re.findall(r"(?m)^([\w-]+)==(\S+)", (REPOSITORY_ROOT / "requirements.lock").read_text())
    )
    unsatisfied = [
        str(requirement)
        for requirement in map(Requirement, PROJECT_METADATA["dependencies"])
        if locked_versions.get(canonicalize_name(requirement.name), "0") not in requirement.specifier
    ]
    assert unsatisfied == [], "run `make lock`"


def test_dockerfile_uses_required_python_version():
    python_version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert PROJECT_METADATA["requires-python"] == f">={python_version}"
    assert set(re.findall(r"=python:([\d.]+)", (REPOSITORY_ROOT / "Dockerfile").read_text())) == {
        python_version
    }
