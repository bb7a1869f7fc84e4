"""StateServices behind real endpoints on loopback."""

import contextlib
import math
from dataclasses import replace

import pytest

from rackline.plan import Progress
from rackline.worker.control import ControlChannel
from rackline.worker.endpoint import Endpoint
from rackline.worker.runtime_directory import Event, RuntimeDirectory
from rackline.worker.state.connection import SECRET_FILE_NAME, StateClient
from rackline.worker.state.records import DATA_OFFSET, RecordHeader, SharedBuffer, StateError
from rackline.worker.state.service import StateService
from rackline.worker.state.store import BufferStore
from tests.cluster import find_free_port
from tests.plans import build_placed_plan

RECORD_HEADER = RecordHeader(0, 7, 3, 0, 0, DATA_OFFSET, DATA_OFFSET + 5, False, False)


class Launcher:
    def __init__(self, root, plan, node_rank):
        root.mkdir()
        self.directory, self.node_rank = RuntimeDirectory(root), node_rank
        self.service = StateService(self.directory)
        self.service.start_generation(plan, node_rank, 0)
        self.client = StateClient(plan, node_rank, (root / SECRET_FILE_NAME).read_text())
        endpoint = Endpoint(Progress, ControlChannel(plan, lambda: None), [self.service])
        endpoint.start_server(*plan.get_launcher_address(node_rank))

    def connect(self, node_rank):
        return contextlib.closing(self.client.connect(node_rank))

    def publish_record(self):
        with self.connect(self.node_rank) as connection:
            response = connection.call_operation("allocate", run="run", capacity=4096)
            buffer = SharedBuffer.open_path(response["path"])
            buffer.memory[DATA_OFFSET : RECORD_HEADER.end_offset] = b"state"
            buffer.write_header(RECORD_HEADER)
            connection.call_operation(
                "publish", run="run", buffer_id=response["buffer_id"], retained_steps=[7], durable_step=None
            )

    def read_records(self, node_rank):
        contents = []
        with self.connect(node_rank) as connection:
            for buffer_id, _ in connection.call_operation("list", run="run")["records"]:
                contents.append(bytearray(5))
                connection.call_operation(
                    "read", buffer_id=buffer_id, start=DATA_OFFSET, stop=RECORD_HEADER.end_offset
                )
                connection.receive_range(memoryview(contents[-1]))
        return contents


@pytest.fixture
def launchers(tmp_path):
    plan = build_placed_plan((3,))
    plan = replace(
        plan, workers=tuple(replace(worker, launcher_port=find_free_port()) for worker in plan.workers)
    )
    return [Launcher(tmp_path / str(node_rank), plan, node_rank) for node_rank in range(3)]


def test_published_record_is_copied_to_backup_worker_only(launchers):
    launchers[0].publish_record()
    assert [launchers[2].read_records(node_rank) for node_rank in range(3)] == [[b"state"], [b"state"], []]


@pytest.mark.parametrize("node_rank", [0, 1, 9])
def test_client_without_job_secret_is_rejected(launchers, node_rank):
    with pytest.raises(ConnectionError, match="403"):
        StateClient(launchers[0].client.plan, node_rank, "another job's").connect(0)


@pytest.mark.parametrize("exit_order", [(0, 1), (1, 0)])
def test_terminating_pods_transfer_records_to_remaining_pod(launchers, exit_order):
    launchers[0].publish_record()
    for node_rank in exit_order:
        launchers[node_rank].directory.record_event(Event.POD_STOPPING)
        launchers[node_rank].service.close()
    assert launchers[2].read_records(2) == [b"state"]


def test_store_allocates_at_most_half_of_memory_headroom():
    store = BufferStore(lambda: 40960 - sum(entry.buffer.capacity for entry in store.list_entries()))
    store.allocate_buffer("run", 16384, None)
    with pytest.raises(StateError, match="the pod's memory limit leaves 20"):
        store.allocate_buffer("run", 8192, None)


def test_store_frees_mapped_buffers_under_memory_pressure():
    headroom = math.inf
    store = BufferStore(lambda: headroom)
    entry = store.allocate_buffer("run", 4096, None)
    mapped = SharedBuffer.open_path(entry.buffer.path)
    mapped.memory[DATA_OFFSET] = 1
    headroom = 100
    store.evict_under_pressure()
    mapped.write_header(RECORD_HEADER)
    assert (mapped.memory[DATA_OFFSET], mapped.read_header(), store.list_entries()) == (0, None, [])
