import asyncio
import contextlib

from epd_operator.controller.queue import Key, Retry, WorkQueue
from rig.wait import eventually

A, B = Key("default", "a"), Key("default", "b")


async def test_events_during_a_pass_cause_one_more_and_hold_up_no_other_cluster():
    passes, finished, gate = [], [], asyncio.Event()

    async def reconcile(key):
        passes.append(key)
        if key == A:
            await gate.wait()
        finished.append(key)
        return True

    async with contextlib.aclosing(WorkQueue(reconcile)) as queue:
        queue.add(A)
        await eventually(lambda: passes, "the first pass")
        for key in A, A, A, B:
            queue.add(key)
        await eventually(lambda: finished == [B], "the other cluster's pass")
        gate.set()
        await eventually(lambda: len(finished) >= 3, "the second pass")
    assert passes == [A, B, A]


async def test_a_failed_pass_is_repeated_without_an_event_and_waits_for_no_turn(caplog):
    failures = [Retry("the API server is away"), KeyError("a bug")]

    async def reconcile(key):
        if failures:
            raise failures.pop(0)
        done.set()
        return True

    done = asyncio.Event()
    async with contextlib.aclosing(WorkQueue(reconcile, first_retry=0.001, resync=600)) as queue:
        queue.add(A)
        await eventually(done.is_set, "a pass that succeeds", 10)
    assert [bool(record.exc_info) for record in caplog.records] == [False, True]


async def test_a_cluster_is_looked_at_again_until_it_is_gone():
    exists = [True, True, False]

    async def reconcile(key):
        return exists.pop(0)

    tasks = asyncio.all_tasks()
    WorkQueue(reconcile, resync=0.001).add(A)
    await eventually(lambda: asyncio.all_tasks() == tasks, "the cluster's task to end")
    assert exists == []
