"""A running `epd run`, seen as a user sees it: through what it prints."""

import re
import signal
import socket
import subprocess
import threading
from pathlib import Path

from rig.wait import until

PORTS = range(10_000, 14_000)
"""Below the ports that the kernel picks by itself, and apart from those of pods."""
_claims = []


def free_port():
    """A port for a server that may bind it minutes later. No process of the rig gets it again while this one lives."""
    for port in PORTS:
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0epd-rig-port-{port}")
            with socket.socket() as listener:
                listener.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise OSError(f"No port in {PORTS} is free")


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


class Logged:
    """A process whose output is kept. Leaving the `with` block stops it."""

    def __init__(self, argv, environment=None):
        self.process = subprocess.Popen(
            argv, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        self._output, self._errors = [], []
        self._readers = [
            threading.Thread(target=self._read, args=pair, daemon=True)
            for pair in ((self.process.stdout, self._output), (self.process.stderr, self._errors))
        ]
        for reader in self._readers:
            reader.start()

    @staticmethod
    def _read(pipe, lines):
        with pipe:
            for line in pipe:
                lines.append(line.decode(errors="replace"))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        try:
            self.stop()
        finally:
            self.process.kill()

    @property
    def output(self):
        return "".join(self._output)

    @property
    def errors(self):
        return "".join(self._errors)

    def wait(self, timeout=60):
        """The exit status, once all output is in."""
        status = self.process.wait(timeout)
        for reader in self._readers:
            reader.join(10)
        return status

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()

    def until(self, condition, what, timeout=30):
        """As `rig.wait.until`, but it fails at once, with the log, if the process ends first."""

        def met():
            if self.process.poll() is not None:
                raise AssertionError(f"exit status {self.wait()} while waiting for {what}")
            return condition()

        try:
            return until(met, what, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.output[-5000:]}\n{self.errors[-5000:]}") from None


class Run(Logged):
    def until_serving(self, timeout=30):
        """The base URL."""
        return self.until(lambda: re.search(r"(?m)^epd: serving on (\S+)/v1$", self.output), "the endpoint", timeout)[1]

    def starts(self, pod=r"\S+"):
        """The address and pid of each start so far."""
        found = re.findall(rf"(?m)^epd: started {pod} at (\S+), pid (\d+)$", self.output)
        return [(address, int(pid)) for address, pid in found]

    def is_ready(self, pod):
        return re.findall(rf"(?m)^epd: {pod} is (ready|not ready)$", self.output)[-1:] == ["ready"]

    def log(self, pod):
        return "".join(re.findall(rf"(?m)^{pod} \| (.*\n)", self.output))
