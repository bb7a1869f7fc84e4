import collections
import datetime
import enum
import os
import pickle

import numpy
import pytest
import torch

from rackline.worker import TrainingState
from rackline.worker.state.layout import build_layout, parse_metadata
from rackline.worker.state.records import StateError
from rackline.worker.state.serialization import deserialize_state, serialize_state


class Phase(enum.Enum):
    WARMUP = "warmup"


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_state_round_trips_with_tensors_by_reference():
    weight = torch.ones(3)
    plain = [collections.Counter({5: 1}), torch.bfloat16, Phase.WARMUP, numpy.float32(0.5), {1, 2}, b"\n"]
    data, tensors = serialize_state({"tied": (weight, weight), "plain": plain, "array": numpy.eye(2)})
    state = deserialize_state(data, tensors.__getitem__)
    assert len(tensors) == 1
    assert state["tied"][0] is state["tied"][1] is weight
    assert state["plain"] == plain
    assert state["array"].tolist() == [[1, 0], [0, 1]]


def test_deserialize_rejects_global_outside_allowlist(tmp_path):
    with pytest.raises(pickle.UnpicklingError, match=r"posix\.mkdir"):
        deserialize_state(pickle.dumps(DirectoryCreator(str(tmp_path / "created"))), lambda _: None)
    assert not (tmp_path / "created").exists()


def test_serialize_rejects_unregistered_class():
    state = {"day": datetime.date(2020, 1, 2)}
    with pytest.raises(StateError, match=r"datetime\.date.*add_safe_globals"):
        serialize_state(state)
    with torch.serialization.safe_globals([datetime.date]):
        assert deserialize_state(serialize_state(state)[0], lambda _: None) == state


def test_replicated_tensors_are_divided_independently_of_state_order():
    tensors = {f"layer{index}": torch.zeros(100 * (1 + index % 3)) for index in range(9)}
    addresses = {tensor.data_ptr() for tensor in tensors.values()}
    states = [tensors, {"buffer": torch.zeros(7), **dict(reversed(tensors.items()))}]
    first, second = (build_layout(state, list(state.values()), addresses, 3) for state in states)
    assert sorted(first.entries) == sorted(entry for entry in second.entries if entry.name != "buffer")
    assert len({first.end_offsets[part] for part in range(3)}) == 1
    assert parse_metadata(second.table + b"pickle\n") == (second.entries, b"pickle\n")


def test_sparse_tensor_raises_state_error_with_its_key():
    state = {"table": torch.eye(2).to_sparse()}
    with pytest.raises(StateError, match="table is a Tensor that is not a dense"):
        build_layout(state, list(state.values()), (), 1)


def test_training_state_outside_job_counts_steps_without_snapshots(tmp_path):
    state = TrainingState(model=torch.nn.Linear(1, 1), directory=tmp_path)
    state.commit()
    assert (state.step, list(tmp_path.iterdir())) == (1, [])
    assert TrainingState(model=torch.nn.Linear(1, 1), directory=tmp_path).step == 0


def test_training_state_rejects_object_without_state_dict():
    with pytest.raises(TypeError, match="epoch must have state_dict and load_state_dict; int does not"):
        TrainingState(epoch=3)
