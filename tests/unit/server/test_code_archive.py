import io
import os
import random
import subprocess
import sys
import tarfile

import pytest

from rackline.client.code_archive import MAX_ARCHIVE_BYTES, build_code_archive
from rackline.client.code_volume import CODE_DIRECTORY, add_code_volume
from rackline.spec.job import TrainingJob
from rackline.spec.loading import InputError
from tests.integration.operator.harness import build_manifest

PRIVATE_KEY_JSON = '{"private_key": "-----BEGIN PRIVATE KEY-----\\nAAAAAAAAAAAA\\n"}'


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode())


def list_archived_names(archive):
    with tarfile.open(fileobj=io.BytesIO(archive.data)) as tar:
        return tar.getnames()


def test_selected_files_match_git(tmp_path):
    paths = (
        "a.py a.log keep.log data/x src/data/x src/b.tmp src/c.log src/deep/d.py build/keep.log é.py local"
    )
    write_files(tmp_path, {f"project/{path}": "" for path in paths.split()})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    ignore_files = {
        ".git/info/exclude": "local\n",
        ".gitignore": "*.log\nbuild/\n",
        "project/.gitignore": "\ufeff/data\r\n!keep.log\r\n# comment\r\n",
        "project/src/.gitignore": "*.tmp\n!c.log\ndeep/**\n",
    }
    write_files(tmp_path, ignore_files)
    command = ["git", "-c", "core.excludesFile=", "ls-files", "-z", "--others", "--exclude-standard"]
    expected = subprocess.check_output(command, cwd=tmp_path / "project", text=True).split("\0")[:-1]
    assert len(expected) == 7
    assert sorted(list_archived_names(build_code_archive(tmp_path / "project"))) == sorted(expected)


def test_credentials_are_excluded_unless_explicitly_included(tmp_path):
    credentials = [".aws/config", ".env", "conf/.env.prod", "conf/Secrets.YAML", "conf/id_rsa", "tls.key"]
    sources = [".env.example", "credentials/api.py", "secrets.py", "secrets/vault.py", "tokenizer.json"]
    write_files(tmp_path, dict.fromkeys([*credentials, *sources], "") | {"account.json": PRIVATE_KEY_JSON})
    archive = build_code_archive(tmp_path)
    assert sorted(list_archived_names(archive)) == sources
    assert sorted(archive.excluded_credentials) == sorted([*credentials, "account.json"])
    assert sorted(list_archived_names(build_code_archive(tmp_path, [".env", "conf"]))) == [".env", *sources]


def test_include_overrides_gitignore_and_environments_are_skipped(tmp_path):
    files = ["train.py", "data/small.csv", "env/pyvenv.cfg", "env/lib/a.py", "__pycache__/a.pyc"]
    write_files(tmp_path, dict.fromkeys(files, "") | {".gitignore": "data\n.gitignore\n"})
    os.mkfifo(tmp_path / "pipe")
    assert list_archived_names(build_code_archive(tmp_path)) == ["train.py"]
    assert list_archived_names(build_code_archive(tmp_path, ["data/"])) == ["data/small.csv", "train.py"]
    for path in ("missing", "../"):
        with pytest.raises(InputError, match="cannot include"):
            build_code_archive(tmp_path, [path])


def test_oversized_directory_is_rejected_with_largest_entry(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with (tmp_path / "checkpoints" / "model.pt").open("wb") as file:
        file.truncate(2**36)  # Reading this sparse file would exceed the test's timeout.
    with pytest.raises(InputError, match=r"64 MiB before compression.*checkpoints \("):
        build_code_archive(tmp_path)
    (tmp_path / "checkpoints" / "model.pt").write_bytes(random.Random(0).randbytes(MAX_ARCHIVE_BYTES))
    with pytest.raises(InputError, match="8 MiB after compression"):
        build_code_archive(tmp_path)


def test_init_container_restores_files_modes_and_links(tmp_path):
    source, parts, destination = (tmp_path / name for name in ("source", "parts", "destination"))
    write_files(source, {"bin/run.sh": "echo"})
    (source / "bin" / "run.sh").chmod(0o700)
    (source / "data").symlink_to("/mnt/data")
    data = build_code_archive(source).data
    parts.mkdir()
    (parts / "part-000").write_bytes(data[:50])
    (parts / "part-001").write_bytes(data[50:])
    job = add_code_volume(add_code_volume(TrainingJob.model_validate(build_manifest()), data), data)
    [extractor] = job.spec.template["spec"]["initContainers"]
    subprocess.run([sys.executable, *extractor["command"][1:3], parts, destination], check=True)
    assert job.spec.template["spec"]["containers"][0]["workingDir"] == CODE_DIRECTORY
    assert (destination / "bin" / "run.sh").read_text() == "echo"
    assert (destination / "bin" / "run.sh").stat().st_mode & 0o777 == 0o755
    assert str((destination / "data").readlink()) == "/mnt/data"
