"""Calls a real engine as the router does for a stream that can be continued."""

import http.client
import json
import urllib.parse
from contextlib import closing

from epd_connector.contracts.journal import CLOSING, JOURNAL_HEADER, MARK
from rig.asking import Response
from rig.stack import TOKEN


class MarkedStream:
    """One call. `events` are without their marks, and `marks` has one for each event before the closing ones."""

    def __init__(self, pod, path, body, journal=b""):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {TOKEN}", JOURNAL_HEADER: len(journal)}
        server = urllib.parse.urlsplit(pod.url)
        with closing(http.client.HTTPConnection(server.netloc)) as connection:
            connection.sock = pod.network.new_socket()
            connection.sock.settimeout(120)
            connection.sock.connect((server.hostname, server.port))
            connection.request("POST", path, journal + json.dumps(body | {"stream": True}).encode(), headers)
            response = connection.getresponse()
            self.status, self.headers, data = response.status, response.headers, response.read()
        self.marks = MARK.findall(data.partition(CLOSING)[0])
        self.events = [event + b"\n\n" for event in MARK.sub(b"", data).split(b"\n\n") if event]

    def after(self, *earlier):
        """Return what a client has, if it got those events first."""
        return Response(self.status, self.headers, b"".join([*earlier, *self.events]).decode())
