"""Packs a local directory into the archive that `rackline submit --code` uploads."""

import fnmatch
import io
import os
import re
import stat
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from pathspec import GitIgnoreSpec

from rackline.plan.reasons import format_bytes
from rackline.spec.loading import InputError

MAX_ARCHIVE_BYTES = 8 * 2**20
"""The limit on the compressed size. The archive is stored in etcd, which all tenants share."""
MAX_UNCOMPRESSED_BYTES = 64 * 2**20

_GENERATED_NAMES = frozenset([".git", ".hg", ".svn", "__pycache__"])
_CREDENTIAL_PATTERNS = (
    *(".env", ".env.*", "*.env", ".envrc", "!*.example", "!*.sample", "!*.template"),
    *(".ssh/", ".aws/", ".azure/", ".kube/", ".docker/", ".gnupg/", "gcloud/", "secrets/", ".secrets"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.keytab", "*.ppk", "*.tfstate*"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "kubeconfig", "*.kubeconfig", "kubeconfig.y*ml"),
    *(".netrc", "_netrc", ".git-credentials", ".pypirc", ".npmrc", ".pgpass", ".s3cfg", ".boto"),
    *("credentials", "token", "*.token", "stored_tokens", "kaggle.json", "rclone.conf"),
    # A directory with one of these names is usually a source package.
    *("!credentials/", "!token/", "!secrets/**/*.py"),
    *(
        f"{stem}.{extension}"
        for stem in ("*credentials", "secret", "*secrets", "*_secret", "token", "*api_key", "*password")
        for extension in ("json", "yaml", "yml", "toml", "ini", "txt", "csv")
    ),
)
_CREDENTIAL_PATHS = GitIgnoreSpec.from_lines(_CREDENTIAL_PATTERNS)
_CREDENTIAL_NAME_PATTERN = re.compile(
    "|".join(fnmatch.translate(line.rstrip("/")) for line in _CREDENTIAL_PATTERNS if line[0] != "!")
)
"""Matches a component of every path in `_CREDENTIAL_PATHS`, whose own match is much slower."""
_PRIVATE_KEY_PATTERNS = (
    re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\n)+[\w+/]{5}"),
    re.compile(rb"client-key-data: \w"),
)
"""Separate patterns, because the search for a literal prefix is much faster than for an alternation."""


@dataclass(frozen=True)
class CodeArchive:
    data: bytes
    """A gzipped tar archive."""
    file_count: int
    excluded_credentials: tuple[str, ...]
    """The relative paths of the files that were excluded as possible credentials."""


class _IgnoreFile(NamedTuple):
    directory_prefix: str
    """The path of the directory that the patterns are relative to, with a trailing separator."""
    patterns: GitIgnoreSpec


def build_code_archive(directory: str | Path, include: Iterable[str | Path] = ()) -> CodeArchive:
    """Pack `directory`, without ignored files, virtual environments and credential-like files.

    `include` lists paths relative to `directory`. A listed file is always packed. A listed directory is
    packed even if it is ignored, but its credential-like files are not. Symbolic links are stored as links.
    Raises `InputError` if a path is unreadable or a size limit is exceeded.
    """
    root = Path(directory).resolve()
    if not root.is_dir():
        raise InputError(f"the code directory {directory} does not exist or is not a directory")
    included_paths = {_resolve_included_path(root, path) for path in include}
    try:
        return _pack_files(root, _stat_files(root, included_paths), set(map(str, included_paths)))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}; add it to .gitignore") from error


def _resolve_included_path(root: Path, path: str | Path) -> Path:
    unresolved = Path(os.path.normpath(root / path))
    resolved = unresolved.parent.resolve() / unresolved.name
    if not (resolved.is_relative_to(root) and resolved.exists(follow_symlinks=False)):
        raise InputError(f"cannot include {path}: it is not a file or directory in {root}")
    return resolved


def _stat_files(root: Path, included_paths: set[Path]) -> dict[str, os.stat_result]:
    """Return the status of each selected file by path, and stop as soon as the total size exceeds the limit.

    The paths of files are strings, because pathlib would take most of the time of a large directory.
    """
    paths = [_walk_files(root, _load_inherited_ignore_files(root))]
    paths += [
        _walk_files(path, None) if path.is_dir(follow_symlinks=False) else iter([str(path)])
        for path in included_paths
    ]
    statuses: dict[str, os.stat_result] = {}
    total_bytes = 0
    for path in (*group for group in paths):
        status = os.lstat(path)
        if path not in statuses and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            statuses[path] = status
            # The header and padding bound the file count.
            total_bytes += status.st_size + 2 * tarfile.BLOCKSIZE
            if total_bytes > MAX_UNCOMPRESSED_BYTES:
                _raise_size_error(root, statuses, f"{MAX_UNCOMPRESSED_BYTES >> 20} MiB before compression")
    return statuses


def _walk_files(directory: Path, ignore_files: list[_IgnoreFile] | None) -> Iterator[str]:
    """Yield the files under `directory`. If `ignore_files` is None, .gitignore files have no effect."""
    if ignore_files is not None:
        ignore_files = [*ignore_files, *_load_ignore_file(directory, directory / ".gitignore")]
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        is_directory = entry.is_dir(follow_symlinks=False)
        matched_path = entry.path + os.sep if is_directory else entry.path
        if entry.name in _GENERATED_NAMES or _is_ignored(matched_path, ignore_files or []):
            continue
        if not is_directory:
            yield entry.path
        elif not (Path(entry, "pyvenv.cfg").exists() or Path(entry, "conda-meta").exists()):
            yield from _walk_files(Path(entry), ignore_files)


def _get_prefix(directory: Path) -> str:
    return str(directory).removesuffix(os.sep) + os.sep


def _load_inherited_ignore_files(root: Path) -> list[_IgnoreFile]:
    """Return the rules that the enclosing Git repository applies to `root`, lowest precedence first."""
    repository = next((path for path in (root, *root.parents) if (path / ".git").exists()), None)
    if repository is None:
        return []
    ancestors = [path for path in reversed(root.parents) if path.is_relative_to(repository)]
    ignore_files = [
        *_load_ignore_file(repository, repository / ".git" / "info" / "exclude"),
        *[*_load_ignore_file(path, path / ".gitignore") for path in ancestors],
    ]
    # The user named `root`, so a rule that ignores all of it does not apply.
    return [
        file
        for file in ignore_files
        if file.directory_prefix == _get_prefix(root) or not _is_ignored(_get_prefix(root), [file])
    ]


def _load_ignore_file(directory: Path, path: Path) -> list[_IgnoreFile]:
    if not path.is_file():
        return []
    lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    try:
        return [_IgnoreFile(_get_prefix(directory), GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _is_ignored(path: str, ignore_files: list[_IgnoreFile]) -> bool:
    """Return whether `path` is ignored. A directory's path must end with a separator.

    As in Git, the deepest file with a matching pattern takes precedence.
    """
    for directory_prefix, patterns in reversed(ignore_files):
        is_ignored = patterns.check_file(path.removeprefix(directory_prefix)).include
        if is_ignored is not None:
            return is_ignored
    return False


def _pack_files(root: Path, statuses: dict[str, os.stat_result], included_paths: set[str]) -> CodeArchive:
    buffer, excluded_credentials, root_prefix = io.BytesIO(), [], _get_prefix(root)
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=6) as archive:
        for path, status in sorted(statuses.items()):
            member = tarfile.TarInfo(path.removeprefix(root_prefix).replace(os.sep, "/"))
            if stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, str(Path(path).readlink())
                archive.addfile(member)
                continue
            with io.FileIO(path) as file:
                content = file.readall()
            if path not in included_paths and _is_credential(member.name, content):
                excluded_credentials.append(member.name)
                continue
            member.size, member.mtime = len(content), int(status.st_mtime)
            member.mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
            archive.addfile(member, io.BytesIO(content))
            if buffer.tell() > MAX_ARCHIVE_BYTES:
                break
    if buffer.tell() > MAX_ARCHIVE_BYTES:
        _raise_size_error(root, statuses, f"{MAX_ARCHIVE_BYTES >> 20} MiB after compression")
    file_count = len(statuses) - len(excluded_credentials)
    if not file_count:
        raise InputError(f"{root} has no files to upload; check its .gitignore")
    return CodeArchive(buffer.getvalue(), file_count, tuple(excluded_credentials))


def _is_credential(relative_path: str, content: bytes) -> bool:
    path = relative_path.lower()
    if any(map(_CREDENTIAL_NAME_PATTERN.match, path.split("/"))) and _CREDENTIAL_PATHS.match_file(path):
        return True
    return any(pattern.search(content) for pattern in _PRIVATE_KEY_PATTERNS)


def _raise_size_error(root: Path, statuses: dict[str, os.stat_result], limit: str) -> NoReturn:
    entry_sizes: Counter[str] = Counter()
    for path, status in statuses.items():
        entry_sizes[path.removeprefix(_get_prefix(root)).partition(os.sep)[0]] += status.st_size
    largest = ", ".join(f"{name} ({format_bytes(size)})" for name, size in entry_sizes.most_common(3))
    raise InputError(
        f"the code in {root} exceeds the limit of {limit}. The largest entries so far are {largest}. "
        "Add data and checkpoints to .gitignore, and mount them from a volume"
    )
