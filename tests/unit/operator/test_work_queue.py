import asyncio

from rackline.operator.request_limiter import RequestLimiter
from rackline.operator.work_queue import WorkQueue


async def dequeue_key(queue):
    async with asyncio.timeout(30), queue.process_next() as key:
        return key


async def test_key_added_during_processing_is_requeued_afterward():
    queue = WorkQueue()
    for key in "aab":
        queue.add(key)
    async with queue.process_next() as first:
        queue.add(first)
        queue.add("c")
        assert [first, await dequeue_key(queue), await dequeue_key(queue)] == ["a", "b", "c"]
    assert (await dequeue_key(queue), len(queue)) == ("a", 0)


async def test_add_after_replaces_previous_timer():
    queue = WorkQueue()
    queue.add_after("a", 0)
    queue.add_after("a", 3600)
    queue.add_after("b", 0.01)
    assert await dequeue_key(queue) == "b"


async def test_namespaces_are_dequeued_in_round_robin_order():
    queue = WorkQueue()
    for key in ("a/1", "a/2", "a/3", "b/1", "b/2", "c/1"):
        queue.add(key)
    assert [await dequeue_key(queue) for _ in range(6)] == ["a/1", "b/1", "c/1", "a/2", "b/2", "a/3"]


async def test_add_debounced_keeps_first_deadline():
    queue = WorkQueue()
    queue.add_debounced("a", 0.01)
    queue.add_debounced("a", 3600)
    assert (len(queue), await dequeue_key(queue)) == (0, "a")


async def test_limiter_grants_slots_by_namespace_then_job_and_skips_canceled_waiters():
    limiter, granted_keys = RequestLimiter(max_in_flight=1), []

    async def send_request(key):
        async with limiter.acquire_slot(key):
            granted_keys.append(key)

    async with limiter.acquire_slot("a/1"):
        keys = ("c/1", "a/1", "a/1", "a/1", "a/2", "b/1", "b/1")
        canceled_task, *tasks = [asyncio.create_task(send_request(key)) for key in keys]
        await asyncio.sleep(0)
        canceled_task.cancel()
        assert granted_keys == []
    await asyncio.gather(*tasks)
    assert granted_keys == ["a/1", "b/1", "a/2", "b/1", "a/1", "a/1"]
