"""External programs that the tests run, installed on first use into the user's cache directory."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rackline-tests"
KUBERNETES_VERSION = "1.34.3"


class MissingPrerequisiteError(Exception):
    """A program or privilege that a test requires is missing. The message says how to get it."""


def find_program(name: str, install_hint: str) -> Path:
    """Return the path of `name` on PATH, or raise MissingPrerequisiteError with `install_hint`."""
    path = shutil.which(name)
    if path is None:
        raise MissingPrerequisiteError(f"{name} is not on PATH: {install_hint}")
    return Path(path)


def run_command(*command: object, check: bool = True, **options) -> subprocess.CompletedProcess[str]:
    """Run `command` and capture its output. With `check`, a failure raises RuntimeError with that output."""
    argv = [str(argument) for argument in command]
    result = subprocess.run(argv, capture_output=True, text=True, check=False, **options)
    if check and result.returncode:
        raise RuntimeError(f"{' '.join(argv)} exited {result.returncode}:\n{result.stdout}{result.stderr}")
    return result


@contextmanager
def lock_cache_entry(name: str) -> Iterator[Path]:
    """Yield the path of cache entry `name` while holding an exclusive lock on it."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (CACHE_DIRECTORY / f"{name}.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield CACHE_DIRECTORY / name


def ensure_cached_directory(name: str, cache_key: object, build: Callable[[Path], object]) -> Path:
    """Return a directory that `build` creates once per `cache_key`, even across concurrent test runs."""
    digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:8]
    with lock_cache_entry(f"{name}-{digest}") as directory:
        completion_marker = directory.with_suffix(".complete")
        if not (completion_marker.exists() and directory.exists()):
            completion_marker.unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
            build(directory)
            completion_marker.touch()
    return directory


def create_conda_environment(prefix: Path, *arguments: str) -> None:
    """Create an environment at `prefix` from conda-forge. `arguments` are packages and micromamba options."""
    micromamba = find_program("micromamba", "install it from https://mamba.readthedocs.io")
    options = ["--yes", "--override-channels", "--channel", "conda-forge", "--prefix", prefix]
    # Parallel test workers share the package cache.
    with lock_cache_entry("mamba") as root_prefix:
        run_command(micromamba, "--root-prefix", root_prefix, "create", *options, *arguments)


@dataclass(frozen=True)
class Bundle(ABC):
    """Packages that are installed together under one prefix."""

    name: str
    packages: tuple[str, ...]

    def ensure_installed(self) -> Path:
        """Install the packages unless they are cached, and return their prefix."""
        return ensure_cached_directory(self.name, self.packages, self.install_packages)

    @abstractmethod
    def install_packages(self, prefix: Path) -> None:
        """Install the packages into `prefix`, which does not exist yet."""


class CondaBundle(Bundle):
    def install_packages(self, prefix: Path) -> None:
        create_conda_environment(prefix, *self.packages)

    def get_program(self, name: str) -> Path:
        return self.ensure_installed() / "bin" / name


class DebianBundle(Bundle):
    """Debian packages, only extracted, so that no service starts and no system file changes."""

    def install_packages(self, prefix: Path) -> None:
        apt_get = find_program("apt-get", "these tests take programs from Debian 12")
        prefix.mkdir()
        download = run_command(apt_get, "download", *self.packages, cwd=prefix, check=False)
        if download.returncode:
            raise MissingPrerequisiteError(f"run `apt-get update` first: {download.stderr.strip()}")
        for package in prefix.glob("*.deb"):
            run_command("dpkg", "--extract", package, prefix)
            package.unlink()

    def get_program(self, name: str) -> Path:
        return self.ensure_installed() / "usr" / "bin" / name


KUBERNETES_BUNDLE = CondaBundle(
    "kubernetes",
    (
        *(f"kubernetes-{component}={KUBERNETES_VERSION}" for component in ("server", "client", "node")),
        "kubernetes-helm=4.2.0",
        "etcd=3.4.16",
    ),
)
PROMETHEUS_BUNDLE = DebianBundle("prometheus", ("prometheus",))
CONTAINER_TOOLS = CondaBundle(
    "container-tools", ("buildah=1.43.0", "cni-plugins=1.3.0", "coredns=1.8.4", "runc=1.4.1")
)
COMPILER_BUNDLE = CondaBundle("compilers", ("binutils", "gcc", "rust=1.96.0"))
DEBIAN_TOOLS = DebianBundle(
    "debian-tools",
    (
        *("containerd", "mmdebstrap", "netavark"),
        *("nftables", "libnftables1", "libnftnl11", "libjansson4", "libedit2"),
    ),
)


def find_chromium() -> Path:
    """Return the path of Chromium, or raise MissingPrerequisiteError."""
    return find_program("chromium", "install it, for example with `apt-get install chromium`")
