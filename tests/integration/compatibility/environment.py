"""A cached virtual environment with the oldest Python and torch that the injected runtime supports."""

import sys
from pathlib import Path

from tests.cluster.tools import CondaBundle, ensure_cached_directory, run_command

OLDEST_PYTHON = CondaBundle("oldest-python", ("python=3.10",))
# The last releases for Python 3.10. Triton 3.0, which torch installs, imports setuptools.
OLDEST_REQUIREMENTS = ("torch==2.4.1", "numpy==2.2.6", "scipy==1.15.3", "numba", "setuptools")


def ensure_oldest_environment() -> Path:
    """Create the environment unless it is cached, and return its interpreter.

    Raises MissingPrerequisiteError if micromamba, which provides Python 3.10, is not installed.
    """
    base_python = OLDEST_PYTHON.get_program("python")

    def create_environment(directory: Path) -> None:
        uv = (sys.executable, "-m", "uv", "--quiet", "--no-config")
        run_command(*uv, "venv", "--python", base_python, directory)
        run_command(*uv, "pip", "install", "--python", directory / "bin" / "python", *OLDEST_REQUIREMENTS)

    directory = ensure_cached_directory(
        "oldest-runtime", (base_python, OLDEST_REQUIREMENTS), create_environment
    )
    return directory / "bin" / "python"
