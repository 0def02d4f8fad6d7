"""Stands in for `vllm serve`. Its answer to any question is what it was started with."""

import hashlib
import importlib.util
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def surroundings():
    package = Path(importlib.util.find_spec("epd_connector").origin).parent
    files = {
        str(file.relative_to(package.parent)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in package.rglob("*.py")
    }
    return {"argv": sys.argv[1:], "user": os.geteuid(), "connector": str(package), "files": files}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.respond({"data": [{"id": "/models/un modèle"}]} if self.path == "/v1/models" else {})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        message = {"role": "assistant", "content": json.dumps(surroundings())}
        self.respond({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": {}})

    def respond(self, document):
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    flags = dict(word.split("=", 1) for word in sys.argv if "=" in word)
    ThreadingHTTPServer((flags["--host"], int(flags["--port"])), Handler).serve_forever()
