"""Large payloads, which the kernel reads from the producer's own memory."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.transport import link, splice
from epd_connector.transport.messages import Pages

PAYLOAD = random.Random(0).randbytes(link.SMALLEST_LOAN + 12_345)


@pytest.fixture
def ends(linked):
    with linked() as both:
        yield both


def borrow(consumer):
    data = consumer.receive_exactly(consumer.receive(Pages).size)
    consumer.end_exchange()
    return data


@pytest.mark.parametrize("machine", ["usual", "forbids the call", "lacks the call", "has a busy engine loop"])
def test_the_bytes_arrive_however_much_of_them_is_lent(ends, monkeypatch, machine):
    def take(pipe, memory):
        lent.append(real_take(pipe, memory))
        return lent[-1]

    lent, real_take = [], splice.Pipe.take
    monkeypatch.setattr(splice.Pipe, "take", take)
    monkeypatch.setattr(splice, "_SLOW", 0 if machine == "has a busy engine loop" else 60)
    if machine.endswith("the call"):
        monkeypatch.setattr(splice, "_vmsplice", None if machine == "lacks the call" else lambda *_: -1)
    producer, consumer = ends
    with ThreadPoolExecutor(1) as thread:
        lending = thread.submit(producer.lend, Pages(len(PAYLOAD)), memoryview(bytearray(PAYLOAD)))
        assert borrow(consumer) == PAYLOAD
        lending.result()
    assert {"usual": sum(lent) == len(PAYLOAD), "has a busy engine loop": len(lent) == 3}.get(machine, lent == [0])


def test_a_consumer_that_wakes_after_the_producer_gave_up_does_not_trust_the_bytes(ends, monkeypatch):
    monkeypatch.setattr(link, "SMALLEST_LOAN", 1)
    (producer, consumer), memory = ends, bytearray(b"a" * 8192)
    producer.deadline = time.monotonic() + 0.2
    with pytest.raises(TransferError, match="timeout"):
        producer.lend(Pages(len(memory)), memoryview(memory))
    producer.close()
    memory[:] = b"b" * len(memory)

    assert consumer.receive_exactly(consumer.receive(Pages).size) == memory, "the test lent nothing"
    with pytest.raises(TransferError) as caught:
        consumer.end_exchange()
    assert caught.value.reason == Reason.PEER_LOST


def test_a_consumer_that_hangs_up_mid_loan_is_only_an_error(ends):
    producer, consumer = ends
    threading.Thread(target=lambda: (consumer.receive(Pages), consumer.close())).start()
    with ThreadPoolExecutor(1) as thread, pytest.raises(TransferError, match="peer_lost"):
        thread.submit(producer.lend, Pages(64 << 20), memoryview(bytearray(64 << 20))).result()
