import gc
import importlib
import sys

from rackline.worker import import_gc


def test_collection_is_deferred_only_during_import(tmp_path, monkeypatch):
    (tmp_path / "large_library.py").write_text("import gc\nTHRESHOLD = gc.get_threshold()[0]")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(import_gc, "_MODULE_NAMES", ("large_library",))
    thresholds = gc.get_threshold()
    import_gc.defer_collection_during_imports()
    assert 100 * thresholds[0] < importlib.import_module("large_library").THRESHOLD
    assert (gc.get_threshold(), gc.get_freeze_count()) == (thresholds, 0)
