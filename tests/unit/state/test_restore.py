import torch

from rackline.worker.state.hf_resize import EpochSize, rescale_trainer_state
from rackline.worker.state.layout import build_layout
from rackline.worker.state.restore import read_state
from rackline.worker.state.serialization import serialize_state


class StateReader:
    """A SnapshotReader for the `state` of a single rank."""

    step, world_size, ranks = 1, 1, (0,)

    def __init__(self, state):
        self._pickled_state, tensors = serialize_state(state)
        self._entries = build_layout(state, tensors, (), 1).entries
        self._tensors = {entry.name: tensor for entry, tensor in zip(self._entries, tensors, strict=True)}

    def read_metadata(self, rank):
        return self._entries, self._pickled_state

    def read_chunks(self, rank, requests):
        for entry, target in requests:
            target.copy_(self._tensors[entry.name])


def test_read_state_overwrites_only_module_tensors_of_same_shape():
    saved = {"model": {"weight": torch.ones(2), "grown": torch.ones(3)}, "other": {"total": torch.ones(2)}}
    current = {
        "model": {"weight": torch.zeros(2), "grown": torch.zeros(1)},
        "other": {"total": torch.zeros(2)},
    }
    restored = read_state(StateReader(saved), 0, 1, current, ["model"])
    torch.testing.assert_close(restored, saved)
    assert restored["model"]["weight"].data_ptr() == current["model"]["weight"].data_ptr()
    assert (current["model"]["grown"].tolist(), current["other"]["total"].tolist()) == ([0], [0, 0])


def test_rescale_trainer_state_clears_best_checkpoint_only_if_its_step_will_recur():
    fields = {"global_step": 27, "best_metric": 0.5, "best_model_checkpoint": "output/checkpoint-20"}
    one_rank, two_ranks = EpochSize(20, 1), EpochSize(10, 2)
    assert rescale_trainer_state(fields, one_rank, two_ranks) == dict.fromkeys(fields) | {"global_step": 13}
    assert rescale_trainer_state(fields, two_ranks, one_rank) == fields | {"global_step": 54}
