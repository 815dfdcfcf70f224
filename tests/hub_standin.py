"""A stand-in for the Hugging Face Hub on loopback, with the endpoints that huggingface_hub uses to upload a model."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_" + "StandIn0" * 4
USER = "someone"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0

    @property
    def sha(self):
        return f"{self.commits:040x}"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.large_files = {}
        self.requests = []
        self.failing = None
        """Requests whose path holds this text fail."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        hub = self.server
        path = self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        hub.requests.append(path)
        if hub.failing and hub.failing in path:
            return self.answer({"error": "The storage is full."}, 400)
        if path.startswith("/storage/"):
            hub.large_files[path.removeprefix("/storage/")] = body
            return self.answer({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials in Authorization header"}, 401)
        if path == "/api/whoami-v2":
            return self.answer({"name": USER})
        if path == "/api/validate-yaml":
            return self.answer({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/(.*))?", path)
        repository = found and hub.repositories.get(found[1])
        if not repository:
            return self.answer({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        return getattr(self, found[2] or "describe")(found[1], repository, found[3], body)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def answer(self, content, status=200, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def create(self, request):
        name = f"{request['organization']}/{request['name']}"
        status = 409 if name in self.server.repositories else 200
        private = request.get("visibility") == "private" or bool(request.get("private"))
        self.server.repositories.setdefault(name, Repository(private))
        self.answer({"url": f"{self.server.address}/{name}"}, status)

    def describe(self, name, repository, *_):
        siblings = [{"rfilename": file} for file in repository.files]
        self.answer({"id": name, "private": repository.private, "sha": repository.sha, "siblings": siblings})

    def resolve(self, _, repository, rest, __):
        content = repository.files[rest.partition("/")[2]]
        self.answer(content, headers={"X-Repo-Commit": repository.sha, "ETag": hashlib.sha256(content).hexdigest()})

    def preupload(self, _, __, ___, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.answer({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def info(self, _, __, ___, body):
        """Git LFS asks where to put each large file."""
        objects = json.loads(body)["objects"]
        for large in objects:
            large["actions"] = {"upload": {"href": f"{self.server.address}/storage/{large['oid']}"}}
        self.answer({"transfer": "basic", "objects": objects})

    def commit(self, name, repository, _, body):
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                repository.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repository.files[value["path"]] = self.server.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del repository.files[value["path"]]
        repository.commits += 1
        self.answer({"commitUrl": f"{self.server.address}/{name}/commit/{repository.sha}", "commitOid": repository.sha})


@contextmanager
def serving():
    with Hub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
