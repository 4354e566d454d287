"""A stand-in for the part of the Hugging Face hub that takes uploads, on a loopback port."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "a-token-that-may-write"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.troubles:
            return self._answer({"error": "Try again"}, self.server.troubles.pop(0))
        name, is_listing, _ = self.path.partition("?")[0].removeprefix("/api/models/").partition("/tree/")
        if name not in self.server.repositories:
            return self._answer({"error": "Repository not found"}, 401)
        if not is_listing:
            return self._answer({"id": name, "private": self.server.repositories[name]["private"]})
        files = self.server.repositories[name]["files"]
        self._answer(
            [{"type": "file", "path": path, "size": len(each), "oid": "0"} for path, each in files.items()]
        )

    def do_PUT(self):
        self.server.large[self.path.removeprefix("/large/")] = self._body()
        self._answer({})

    def do_POST(self):
        body, server, path = self._body(), self.server, self.path.partition("?")[0]
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._answer({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            is_private = asked.get("private") or asked.get("visibility") == "private"
            server.repositories.setdefault(name, {"private": bool(is_private), "files": {}})
            return self._answer({"url": f"{server.url}/{name}"})
        if path.endswith("/preupload/main"):
            paths = [each["path"] for each in json.loads(body)["files"]]
            modes = ["lfs" if each.endswith(".safetensors") else "regular" for each in paths]
            entries = zip(paths, modes, strict=True)
            return self._answer(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in entries]}
            )
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{server.url}/large/{each['oid']}"}}
            return self._answer({"transfer": "basic", "objects": objects})
        if path.endswith("/commit/main"):
            return self._commit(path.removeprefix("/api/models/").removesuffix("/commit/main"), body)
        self._answer({"errors": [], "warnings": []}, 200 if path == "/api/validate-yaml" else 404)

    def _commit(self, name, body):
        files = self.server.repositories[name]["files"]
        for line in map(json.loads, body.splitlines()):
            entry = line["value"]
            if line["key"] == "file":
                files[entry["path"]] = base64.b64decode(entry["content"])
            elif line["key"] == "lfsFile":
                files[entry["path"]] = self.server.large[entry["oid"]]
            elif line["key"] == "deletedFile":
                del files[entry["path"]]
        commit = hashlib.sha1(body).hexdigest()
        self._answer({"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit})

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _answer(self, value, status=200):
        content = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Yield the server, which has its `url`, `repositories` by name, and statuses to answer first."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.repositories, server.large = f"http://127.0.0.1:{server.server_port}", {}, {}
        server.troubles = []
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
