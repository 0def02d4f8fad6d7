"""Sends a soak's requests, and sorts what comes back."""

import collections
import contextlib
import json
import random
import socket
import threading
import time
from urllib.parse import urlsplit

from rig.asking import CHAT


class Clients:
    def __init__(self, stack, questions):
        self._stack, self._questions = stack, questions
        self._lock = threading.Lock()
        self.may_send = threading.Event()
        self.may_send.set()
        self.outcomes = collections.Counter()
        self.wrong, self.errors = [], []

    @property
    def done(self):
        with self._lock:
            return self.outcomes.total()

    def send(self, number):
        self.may_send.wait()
        chance = random.Random(number)
        how = chance.choices(["ask", "stream", "hang up"], [9, 9, 2])[0]
        asked, expected = chance.choice(self._questions)
        if how == "hang up":
            outcome = self._hang_up(asked | {"stream": True}, after=chance.uniform(0, 1))
        else:
            outcome = self._compare(getattr(self._stack, how), asked, expected)
        with self._lock:
            self.outcomes[outcome] += 1

    def _compare(self, ask, asked, expected):
        start = time.monotonic()
        try:
            answer = ask(asked)
        except AssertionError as error:
            self.errors.append((start, time.monotonic(), str(error)))
            return "error"
        try:
            answer.assert_same_as(expected)
        except AssertionError as error:
            self.wrong.append(str(error))
            return "wrong"
        return "right, " + ", ".join(f"{stage}={value}" for stage, value in answer.route.items())

    def _hang_up(self, asked, after):
        body, server = json.dumps(asked).encode(), urlsplit(self._stack.url)
        head = f"POST {CHAT} HTTP/1.1\r\nHost: soak\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        with socket.create_connection((server.hostname, server.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n".encode() + body)
            connection.settimeout(after)
            with contextlib.suppress(TimeoutError):
                connection.recv(1)
        return "hung up"
