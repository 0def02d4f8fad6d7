"""A stand-in for the Hugging Face hub, with one repository, for the real client and for vLLM."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

SIGNATURE = "a-signature-that-no-log-may-show"

_ROUTES = {
    "info": re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/revision/(?P<revision>.+))?"),
    "tree": re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)(/(?P<path>.*))?"),
    "resolve": re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)"),
    "store": re.compile(r"/store/(?P<revision>[^/]+)/(?P<path>.+)"),
}


class Hub:
    """Serves `folder` as the repository `name`. Give `url` to clients as HF_ENDPOINT.

    With a `token` it is gated as on the real hub: anyone may list it, and only that token may read its files.
    The thread that enters it makes the socket, so it listens in that thread's network namespace.
    """

    def __init__(self, folder, name="rig/model", *, token=None, host="127.0.0.1"):
        self.name = name
        self.token = token
        self.downloads = []
        """The files that were asked for whole, once for each time."""
        self.outage = None
        """An HTTP status with which to answer everything."""
        self.stalled = set()
        """Files that stop halfway, until the hub closes."""
        self.refused = {}
        """The HTTP status, by file, with which to answer its signed URL."""
        self.copies = set()
        """The names of other repositories, which have the latest commit and no earlier one."""
        self._address = (host, 0)
        self._closing = threading.Event()
        self._commits = {}
        self.push(folder)

    def push(self, folder):
        """Moves main to a commit with the files of `folder`. Earlier commits stay."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path for path in paths}
        hashes = {name: _hash(path) for name, path in files.items()}
        commit = hashlib.sha1(json.dumps(hashes).encode()).hexdigest()
        self._commits[commit] = files, hashes
        self.commit = commit

    def __enter__(self):
        self._server = ThreadingHTTPServer(self._address, _Handler, bind_and_activate=False)
        self._server.hub = self
        self._server.socket.bind(self._address)  # HTTPServer's own would look the address up in DNS
        self._server.socket.listen(128)
        self.url = "http://{}:{}".format(*self._server.socket.getsockname())
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        self._thread.join(10)


def _hash(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


class _Handler(BaseHTTPRequestHandler):
    timeout = 60

    def do_GET(self):
        self.hub = hub = self.server.hub
        routes = ((kind, route.fullmatch(urlsplit(self.path).path)) for kind, route in _ROUTES.items())
        kind, match = next(((kind, match) for kind, match in routes if match), (None, None))
        if hub.outage or not match:
            return self._respond(hub.outage or 404)
        parts = {key: unquote(value) for key, value in match.groupdict().items() if value}
        if (name := parts.get("name", hub.name)) not in (hub.name, *hub.copies):
            return self._respond(404 if "Authorization" in self.headers else 401, {"X-Error-Code": "RepoNotFound"})
        self.commit = hub.commit if parts.get("revision", "main") == "main" else parts["revision"]
        if self.commit not in (hub._commits if name == hub.name else [hub.commit]):
            return self._respond(404, {"X-Error-Code": "RevisionNotFound"})
        self.files, self.hashes = hub._commits[self.commit]
        try:
            return getattr(self, f"_{kind}")(parts.get("path", ""))
        except ConnectionError:  # a test has ended the client
            return None

    do_HEAD = do_GET

    def _info(self, _):
        hub = self.hub
        siblings = [{"rfilename": name} for name in self.files]
        self._json({"id": hub.name, "sha": self.commit, "gated": bool(hub.token) and "auto", "siblings": siblings})

    def _tree(self, folder):
        recursive = parse_qs(urlsplit(self.path).query).get("recursive", [""])[0].lower() in ("true", "1")
        entries = {}
        for name, path in self.files.items():
            entries[name] = {"type": "file", "oid": self.hashes[name], "size": path.stat().st_size}
            entries |= {str(parent): {"type": "directory", "oid": "0" * 40} for parent in Path(name).parents[:-1]}
        listed = [
            {"path": name, **entry}
            for name, entry in entries.items()
            if Path(folder) in (Path(name).parents if recursive else [Path(name).parent])
        ]
        if folder and not listed:
            return self._respond(404, {"X-Error-Code": "EntryNotFound"})
        return self._json(listed)

    def _resolve(self, name):
        hub = self.hub
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self._respond(403 if "Authorization" in self.headers else 401, {"X-Error-Code": "GatedRepo"})
        if name not in self.files:
            return self._respond(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit})
        headers = {
            "X-Repo-Commit": self.commit,
            "X-Linked-ETag": f'"{self.hashes[name]}"',
            "X-Linked-Size": self.files[name].stat().st_size,
        }
        return self._respond(302, {**headers, "Location": f"/store/{self.commit}/{quote(name)}?signature={SIGNATURE}"})

    def _store(self, name):
        hub = self.hub
        if name not in self.files or SIGNATURE not in self.path:
            self._respond(403)
            return
        if self.command == "GET" and name in hub.refused:
            self._respond(hub.refused[name])
            return
        size = self.files[name].stat().st_size
        start, end = 0, size
        headers = {"X-Repo-Commit": self.commit, "ETag": f'"{self.hashes[name]}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(part[1]), min(size, int(part[2] or size) + 1)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self._respond(206 if part else 200, headers, end - start)
        if self.command == "HEAD":
            return
        if not part:  # vLLM reads the headers of weights by range, whatever is cached
            hub.downloads.append(name)
        count = (end - start) // 2 if name in hub.stalled else end - start
        if count:
            with self.files[name].open("rb") as file:
                self.connection.sendfile(file, start, count)
        if name in hub.stalled:
            hub._closing.wait(self.timeout)

    def _json(self, value):
        body = json.dumps(value).encode()
        self._respond(200, {"Content-Type": "application/json"}, len(body))
        if self.command == "GET":
            self.wfile.write(body)

    def _respond(self, status, headers=None, length=0):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        """Quiet, because tests read standard error."""
