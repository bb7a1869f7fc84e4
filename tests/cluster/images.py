"""Container images built with buildah from Debian's packages and conda-forge's Python, with no registry."""

import os
import resource
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from tests.cluster.tools import (
    COMPILER_BUNDLE,
    CONTAINER_TOOLS,
    DEBIAN_TOOLS,
    create_conda_environment,
    ensure_cached_directory,
    lock_cache_entry,
    run_command,
)

REPOSITORY = Path(__file__).parents[2]
BASE_IMAGE = "localhost/python:test"
BUILDER_IMAGE = "localhost/python-builder:test"
RACKLINE_IMAGE = "localhost/rackline:test"
UPGRADE_TAG = "next"
"""A second tag of RACKLINE_IMAGE."""
TRAINING_IMAGE = "docker.io/library/rackline-examples:0.1.0"
"""The name that the example manifests use."""

HOST_SITE_PACKAGES = Path(distribution("torch").locate_file("torch")).resolve().parent
SITE_PACKAGES_MOUNT = "/opt/packages"
"""Every container mounts HOST_SITE_PACKAGES here, so no node needs a copy of torch. Only the training image
puts it on PYTHONPATH. Python reads no .pth file there, so the editable Rackline cannot be imported."""
STARTUP_DIRECTORY = REPOSITORY / "tests" / "startup"
STARTUP_MOUNT = "/opt/startup"
"""Every container mounts STARTUP_DIRECTORY here. It has no effect unless it is on PYTHONPATH."""

_DEBIAN_PACKAGES = ("ca-certificates", "libstdc++6", "libgomp1")
# The version and ABI must match this interpreter's, because the pods load its extension modules.
_PYTHON_PACKAGES = (
    f"python={sysconfig.get_python_version()}.*=*_cp{sys.version_info.major}{sys.version_info.minor}",
    "pip",
)
_PYTHON_PREFIX = "/opt/python"
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"

_BASE_DOCKERFILE = f"""
FROM scratch
ADD rootfs.tar /
COPY python {_PYTHON_PREFIX}
ENV PATH={_PYTHON_PREFIX}/bin:{_SYSTEM_PATH} SSL_CERT_FILE={_CA_BUNDLE}
# A layer rounds modification times, which invalidates bytecode that is checked by timestamp.
RUN python -m compileall -q -f --invalidation-mode unchecked-hash -x '/(test|tests|idlelib)/' \\
    {_PYTHON_PREFIX}/lib/python{sysconfig.get_python_version()}
"""
# This is also the sandbox image, so its default command must run forever.
_TRAINING_DOCKERFILE = f"""
FROM {BASE_IMAGE}
RUN printf '#!/bin/sh\\nexec python -m torch.distributed.run "$@"\\n' > /usr/local/bin/torchrun \\
 && chmod +x /usr/local/bin/torchrun \\
 && useradd --uid 1000 --create-home trainer
ENV PYTHONPATH={SITE_PACKAGES_MOUNT}
COPY --chown=1000 . /home/trainer/workloads/examples
WORKDIR /home/trainer
USER 1000
CMD ["sleep", "infinity"]
"""


def build_images(output_directory: Path, training_env: Mapping[str, str]) -> list[Path]:
    """Build a training image and the project's Dockerfile; return their archives in `output_directory`.

    `training_env` is added to the environment of the training image.
    """
    base_context = ensure_cached_directory(
        "base-image", (_DEBIAN_PACKAGES, _PYTHON_PACKAGES), _create_base_context
    )
    compilers_prefix = COMPILER_BUNDLE.ensure_installed()
    # The compilers are mounted during the build, which keeps them out of the layer store.
    builder_dockerfile = f"FROM {BASE_IMAGE}\nENV PATH=$PATH:{compilers_prefix}/bin\n"
    output_directory.mkdir(parents=True)
    with lock_cache_entry("image-layers") as layer_store:
        buildah = _Buildah(layer_store, output_directory)
        buildah.build_image(BASE_IMAGE, _BASE_DOCKERFILE, base_context)
        buildah.build_image(BUILDER_IMAGE, builder_dockerfile, base_context)
        buildah.build_image(
            TRAINING_IMAGE,
            _TRAINING_DOCKERFILE,
            REPOSITORY / "workloads" / "examples",
            *(f"--env={name}={value}" for name, value in training_env.items()),
        )
        buildah.build_image(
            RACKLINE_IMAGE,
            (REPOSITORY / "Dockerfile").read_text(),
            REPOSITORY,
            f"--build-arg=BASE={BASE_IMAGE}",
            f"--build-arg=BUILDER={BUILDER_IMAGE}",
            f"--volume={compilers_prefix}:{compilers_prefix}:ro",
        )
        return [buildah.save_image(TRAINING_IMAGE), buildah.save_image(RACKLINE_IMAGE)]


def _create_base_context(directory: Path) -> None:
    directory.mkdir()
    create_conda_environment(directory / "python", f"--relocate-prefix={_PYTHON_PREFIX}", *_PYTHON_PACKAGES)
    run_command(
        *("unshare", "--mount", DEBIAN_TOOLS.get_program("mmdebstrap"), "--quiet", "--variant=required"),
        f"--include={','.join(_DEBIAN_PACKAGES)}",
        *(f"--dpkgopt=path-exclude=/usr/share/{unused}/*" for unused in ("doc", "locale", "man")),
        *("bookworm", directory / "rootfs.tar"),
        env={**os.environ, "PATH": f"{DEBIAN_TOOLS.ensure_installed()}/usr/bin:{_SYSTEM_PATH}"},
    )


@dataclass
class _Buildah:
    layer_store: Path
    output_directory: Path

    def __post_init__(self) -> None:
        self.policy_path = self.output_directory / "policy.json"
        self.policy_path.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        self.config_path = self.output_directory / "containers.conf"
        self.config_path.write_text(
            '[network]\nnetwork_backend = "netavark"\n'
            f'[engine]\nhelper_binaries_dir = ["{DEBIAN_TOOLS.ensure_installed()}/usr/lib/podman"]\n'
        )

    def build_image(self, tag: str, dockerfile_text: str, context: Path, *options: str) -> None:
        dockerfile = self.output_directory / "Dockerfile"
        dockerfile.write_text(dockerfile_text)
        self._run_subcommand(
            *("build", "--layers", "--isolation=chroot", "--pull=never", *_get_ulimit_flags(), *options),
            # During the build only, pip trusts the host's certificate authorities.
            f"--volume={_CA_BUNDLE}:{_CA_BUNDLE}:ro",
            *(f"--file={dockerfile}", f"--tag={tag}", context),
        )

    def save_image(self, tag: str) -> Path:
        archive = self.output_directory / f"{Path(tag).name.partition(':')[0]}.tar"
        self._run_subcommand("push", tag, f"docker-archive:{archive}:{tag}")
        return archive

    def _run_subcommand(self, subcommand: str, *arguments: object) -> None:
        # buildah writes caches and locks under these two directories regardless of its options.
        mount_script = 'mount -t tmpfs none /var/lib && mount -t tmpfs none /run/lock && exec "$@"'
        run_command(
            *("unshare", "--mount", "sh", "-c", mount_script, "sh", CONTAINER_TOOLS.get_program("buildah")),
            f"--root={self.layer_store}",
            f"--runroot={self.output_directory / 'run'}",
            "--storage-driver=overlay",
            *(subcommand, f"--signature-policy={self.policy_path}", *arguments),
            env={
                **os.environ,
                "CONTAINERS_CONF": str(self.config_path),
                "TMPDIR": str(self.output_directory),
            },
        )


def _get_ulimit_flags() -> list[str]:
    """Return flags that keep the current limits: raising them needs a capability that CI sandboxes lack."""
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    return [f"--ulimit={name}={resource.getrlimit(limit)[1]}" for name, limit in limits.items()]
