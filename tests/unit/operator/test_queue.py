import asyncio
import contextlib

from epd_operator.controller.queue import Key, Retry, WorkQueue
from rig.wait import eventually

A, B = Key("default", "a"), Key("default", "b")


async def test_events_during_a_reconcile_cause_one_more_and_hold_up_no_other_cluster():
    started, finished, gate = [], [], asyncio.Event()

    async def reconcile(key, quiet_for):
        started.append(key)
        if key == A:
            await gate.wait()
        finished.append(key)
        return True

    async with contextlib.aclosing(WorkQueue(reconcile)) as queue:
        queue.add(A)
        await eventually(lambda: started, "the first reconcile")
        for key in A, A, A, B:
            queue.add(key)
        await eventually(lambda: finished == [B], "the other cluster's reconcile")
        gate.set()
        await eventually(lambda: len(finished) >= 3, "the second reconcile")
    assert started == [A, B, A]


async def test_a_failed_reconcile_is_repeated_without_an_event_and_waits_for_no_turn(caplog):
    failures = [Retry("the API server is away"), KeyError("a bug")]

    async def reconcile(key, quiet_for):
        if failures:
            raise failures.pop(0)
        done.set()
        return True

    done = asyncio.Event()
    async with contextlib.aclosing(WorkQueue(reconcile, first_retry=0.001, resync=600)) as queue:
        queue.add(A)
        await eventually(done.is_set, "a reconcile that succeeds", 10)
    assert [bool(record.exc_info) for record in caplog.records] == [False, True]


async def test_a_cluster_is_looked_at_again_until_it_is_gone():
    exists = [True, True, False]

    async def reconcile(key, quiet_for):
        return exists.pop(0)

    tasks = asyncio.all_tasks()
    WorkQueue(reconcile, resync=0.001).add(A)
    await eventually(lambda: asyncio.all_tasks() == tasks, "the cluster's task to end")
    assert exists == []


async def test_a_reconcile_is_told_how_long_the_cluster_has_been_quiet():
    quiet = []

    async def reconcile(key, quiet_for):
        quiet.append(quiet_for)
        if len(quiet) == 3:
            queue.add(A)
        return True

    async with contextlib.aclosing(WorkQueue(reconcile, resync=0.01)) as queue:
        queue.add(A)
        await eventually(lambda: len(quiet) >= 4, "two resyncs and an event")
    assert quiet[0] == quiet[3] == 0 < quiet[1] < quiet[2]


async def test_an_event_that_comes_after_the_term_starts_nothing():
    queue, tasks = WorkQueue(None), asyncio.all_tasks()
    await queue.aclose()
    queue.add(A)
    assert asyncio.all_tasks() == tasks
