import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from rackline.loops import DistArray, LoopError, load, save


def test_save_replaces_checkpoint_and_preserves_unrelated_files(tmp_path):
    assert load(tmp_path / "none") is None
    (tmp_path / "notes").mkdir()
    for step in (1, 2):
        save(
            tmp_path,
            **{"../a": DistArray((3, 2), np.int8, step)},
            b=np.array(2.5),
            empty=np.ones((0, 4)),
            step=np.int64(step),
        )
    saved = load(tmp_path)
    assert saved["../a"].gather().tolist() == [[2, 2]] * 3 and saved["../a"].dtype == np.int8
    assert (saved["b"], saved["empty"].shape, saved["step"]) == (2.5, (0, 4), 2)
    assert len(list(tmp_path.glob("arrays-*"))) == 1 and (tmp_path / "notes").exists()


def test_failed_save_preserves_previous_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError("no space left")

    save(tmp_path, a=np.ones(3))
    with pytest.raises(TypeError):
        save(tmp_path, a=np.zeros(3), other=object())
    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        save(tmp_path, a=np.zeros(3))
    assert load(tmp_path)["a"].tolist() == [1, 1, 1]


def test_load_reads_version_1_and_reports_corruption(tmp_path):
    (tmp_path / "f").mkdir()
    np.save(tmp_path / "f/0-0.npy", [1.0])
    np.save(tmp_path / "f/0-1.npy", [2.0, 3.0])
    stored = {"shape": [3], "dtype": "<f8", "sharded": True, "cuts": [0, 1, 3]}
    manifest = {"version": 1, "folder": "f", "arrays": {"a": stored}, "values": {}}
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    assert load(tmp_path)["a"].gather().tolist() == [1, 2, 3]

    (tmp_path / "f/0-1.npy").write_bytes((tmp_path / "f/0-1.npy").read_bytes()[:-4])
    for text, message in (
        (json.dumps(manifest), "0-1.npy is missing or corrupt"),
        ('{"version": 2}', "version 2"),
        ("{", "corrupt"),
    ):
        (tmp_path / "checkpoint.json").write_text(text)
        with pytest.raises(LoopError, match=message):
            load(tmp_path)


def test_from_npy_loads_big_endian_fortran_order_file(tmp_path):
    values = np.asfortranarray(np.arange(6, dtype=">f4").reshape(3, 2))
    np.save(tmp_path / "a.npy", values)
    assert np.array_equal(DistArray.from_npy(tmp_path / "a.npy").gather(), values)


def test_distarray_rejects_invalid_parts_rows_and_conversion():
    with pytest.raises(IndexError, match="of part 'b"):
        DistArray.sparse((2, 2), ["b.npz"], lambda _: ([0], [2], [1.0]))
    with pytest.raises(ValueError, match="shape"):
        DistArray.from_rows((4, 2), lambda start, stop: np.ones(2))
    with pytest.raises(IndexError):
        DistArray(3).take([3])
    with pytest.raises(TypeError, match="gather"):
        np.asarray(DistArray(3))


def list_data_directories(directory):
    return sorted(path.name for path in directory.glob("arrays-*"))


def save_until_killed(directory, function_name):
    """Run `save` in a child process that gets SIGKILL when it first calls `function_name`."""
    script = f"""
import os, pathlib, signal, sys
import numpy as np
from rackline.loops import save
{function_name} = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
save(sys.argv[1], a=np.zeros(3))
"""
    assert subprocess.run([sys.executable, "-c", script, directory]).returncode == -signal.SIGKILL


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_failed_save_deletes_its_partial_data(tmp_path, monkeypatch, error_type):
    save(tmp_path, a=np.ones(3))
    committed = list_data_directories(tmp_path)
    monkeypatch.setattr(np, "save", Mock(side_effect=error_type))
    with pytest.raises(error_type):
        save(tmp_path, a=np.zeros(3))
    assert list_data_directories(tmp_path) == committed
    assert load(tmp_path)["a"].tolist() == [1, 1, 1]


def test_killed_saves_do_not_accumulate_data_directories(tmp_path):
    save(tmp_path, a=np.ones(3))
    for function_name in ("np.save", "pathlib.Path.replace", "np.save"):
        save_until_killed(tmp_path, function_name)
        assert len(list_data_directories(tmp_path)) == 2
        assert load(tmp_path)["a"].tolist() == [1, 1, 1]


def test_save_interrupted_after_commit_keeps_new_checkpoint(tmp_path, monkeypatch):
    save(tmp_path, a=np.ones(3))
    monkeypatch.setattr(shutil, "rmtree", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, a=np.zeros(3))
    assert load(tmp_path)["a"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_save_deletes_unreferenced_data_before_writing(tmp_path, monkeypatch, has_checkpoint):
    if has_checkpoint:
        save(tmp_path, a=np.ones(3))
    committed = list_data_directories(tmp_path)
    unreferenced = tmp_path / f"arrays-{0:032x}"
    unreferenced.mkdir()
    np.save(unreferenced / "0-0.npy", np.ones(3))
    monkeypatch.setattr(np, "save", Mock(side_effect=OSError))
    with pytest.raises(OSError):
        save(tmp_path, a=np.zeros(3))
    assert list_data_directories(tmp_path) == committed


@pytest.mark.parametrize("manifest_text", ["{", '{"version": 2}'])
def test_failed_save_keeps_data_of_unreadable_manifest(tmp_path, monkeypatch, manifest_text):
    save(tmp_path, a=np.ones(3))
    committed = list_data_directories(tmp_path)
    (tmp_path / "checkpoint.json").write_text(manifest_text)
    monkeypatch.setattr(np, "save", Mock(side_effect=OSError))
    with pytest.raises(OSError):
        save(tmp_path, a=np.zeros(3))
    assert list_data_directories(tmp_path) == committed


def test_concurrent_saves_produce_loadable_checkpoint(tmp_path, monkeypatch):
    def save_before_commit(path, target):
        monkeypatch.undo()
        save(tmp_path, a=np.ones(3))
        path.replace(target)

    monkeypatch.setattr(Path, "replace", save_before_commit)
    with pytest.raises(FileNotFoundError):
        save(tmp_path, a=np.zeros(3))
    assert load(tmp_path)["a"].tolist() == [1, 1, 1]
    assert len(list_data_directories(tmp_path)) == 1
