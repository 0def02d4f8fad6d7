"""Large payloads, which the kernel reads from the producer's own memory."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from epd_connector.contracts.failures import Reason, TransferError
from epd_connector.transport import link, stream
from epd_connector.transport.messages import Pages

PAYLOAD = random.Random(0).randbytes(link.SMALLEST_ZERO_COPY + 12_345)


@pytest.fixture
def ends(linked):
    with linked() as both:
        yield both


def receive(consumer):
    data = consumer.receive_exactly(consumer.receive(Pages).size)
    consumer.end_exchange()
    return data


@pytest.mark.parametrize("machine", ["usual", "forbids the call", "lacks the call", "has a busy engine loop"])
def test_the_bytes_arrive_however_much_of_them_is_sent_zero_copy(ends, monkeypatch, machine):
    def take(pipe, memory):
        spliced.append(real_take(pipe, memory))
        return spliced[-1]

    spliced, real_take = [], stream.Pipe.take
    monkeypatch.setattr(stream.Pipe, "take", take)
    monkeypatch.setattr(stream, "_SLOW", 0 if machine == "has a busy engine loop" else 60)
    if machine.endswith("the call"):
        monkeypatch.setattr(stream, "_vmsplice", None if machine == "lacks the call" else lambda *_: -1)
    producer, consumer = ends
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(producer.send_zero_copy, Pages(len(PAYLOAD)), memoryview(bytearray(PAYLOAD)))
        assert receive(consumer) == PAYLOAD
        sending.result()
    assert {"usual": sum(spliced) == len(PAYLOAD), "has a busy engine loop": len(spliced) == 3}.get(
        machine, spliced == [0]
    )


def test_a_consumer_that_wakes_after_the_producer_gave_up_does_not_trust_the_bytes(ends, monkeypatch):
    monkeypatch.setattr(link, "SMALLEST_ZERO_COPY", 1)
    (producer, consumer), memory = ends, bytearray(b"a" * 8192)
    producer.deadline = time.monotonic() + 0.2
    with pytest.raises(TransferError, match="timeout"):
        producer.send_zero_copy(Pages(len(memory)), memoryview(memory))
    producer.close()
    memory[:] = b"b" * len(memory)

    assert consumer.receive_exactly(consumer.receive(Pages).size) == memory, "the test sent nothing zero-copy"
    with pytest.raises(TransferError) as caught:
        consumer.end_exchange()
    assert caught.value.reason == Reason.PEER_LOST


def test_a_consumer_that_hangs_up_mid_send_is_only_an_error(ends):
    producer, consumer = ends
    threading.Thread(target=lambda: (consumer.receive(Pages), consumer.close())).start()
    with ThreadPoolExecutor(1) as thread, pytest.raises(TransferError, match="peer_lost"):
        thread.submit(producer.send_zero_copy, Pages(64 << 20), memoryview(bytearray(64 << 20))).result()
