"""A model hub on loopback. Like the real one, it redirects large files to another server."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

PIECE = 1 << 16


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def etag(name, content):
    return hashlib.sha256(content).hexdigest() if is_large(name) else git_hash(content)


def tree_entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": git_hash(content)}
    if is_large(name):
        entry["lfs"] = {"oid": etag(name, content), "size": len(content), "pointerSize": 134}
    return entry


@dataclass
class Request:
    method: str
    path: str
    at_storage: bool
    authorization: str | None
    first_byte: int
    last_byte: int | None
    connection: object
    n_sent: int = 0  # bytes of the reply's body


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""
    cut_after: int | None = None  # bytes of the body to send before hanging up


def refusal(status, code):
    return Reply(status, {"X-Error-Code": code})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keeps connections open
    disable_nagle_algorithm = True

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            pass  # the client gave up, as some tests want it to

    def respond(self):
        hub = self.server.hub
        first, last = re.search(r"(\d+)-(\d*)", self.headers.get("Range", "0-")).groups()
        request = Request(
            self.command,
            urlsplit(self.path).path,
            self.server is hub.storage,
            self.headers["Authorization"],
            int(first),
            int(last) if last else None,
            self.connection,
        )
        hub.requests.append(request)
        reply = hub.answer(request)
        hub.tamper(request, reply)
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection |= reply.cut_after is not None
        body = memoryview(reply.body)[: reply.cut_after if self.command == "GET" else 0]
        for start in range(0, len(body), PIECE):
            request.n_sent += len(body[start : start + PIECE])
            self.wfile.write(body[start : start + PIECE])

    do_GET = do_HEAD = respond

    def log_message(self, *arguments):
        pass


class MockHub:
    def __init__(self):
        self.refs = {}  # (model, revision) -> commit
        self.commits = {}  # commit -> {file name: content}
        self.required_token = None
        self.requests = []
        self.tamper = lambda request, reply: None  # may change a reply before it is sent
        self.front, self.url = self.serve("127.0.0.1")
        self.storage, self.storage_url = self.serve("localhost")

    def serve(self, host_name):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server, f"http://{host_name}:{server.server_port}"

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def publish(self, model, files, revision="main"):
        commit = git_hash(repr((model, files)).encode())
        self.commits[commit] = files
        self.refs[model, revision] = self.refs[model, commit] = commit
        return commit

    def downloads(self):
        """The first byte asked of storage, for each request."""
        return [r.first_byte for r in self.requests if r.at_storage and r.method == "GET"]

    def answer(self, request):
        if match := re.fullmatch(r"/content/(\w+)/(.+)", request.path):
            return self.content(match[1], unquote(match[2]), request)
        api = r"/api/models/([^/]+/[^/]+)/(revision|tree)/([^/]+)()"
        match = re.fullmatch(api, request.path) or re.fullmatch(
            r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", request.path
        )
        if not match or not any(model == match[1] for model, _ in self.refs):
            return refusal(401, "RepoNotFound")
        model, action, revision, name = map(unquote, match.groups())
        commit = self.refs.get((model, revision))
        if not commit:
            return refusal(404, "RevisionNotFound")
        files = self.commits[commit]
        if action == "revision":
            listing = {"id": model, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return Reply(200, {}, json.dumps(listing).encode())
        if action == "tree":
            return Reply(200, {}, json.dumps([tree_entry(*f) for f in files.items()]).encode())
        if self.required_token and request.authorization != f"Bearer {self.required_token}":
            return refusal(401, "GatedRepo")
        return self.redirect(commit, name)

    def redirect(self, commit, name):
        headers = {"X-Repo-Commit": commit}
        content = self.commits[commit].get(name)
        if content is None:
            return Reply(404, {**headers, "X-Error-Code": "EntryNotFound"})
        headers["X-Linked-Etag"] = f'"{etag(name, content)}"'
        headers["Location"] = f"/content/{commit}/{quote(name)}"
        if is_large(name):
            headers["X-Linked-Size"] = len(content)
            headers["Location"] = self.storage_url + headers["Location"]
        return Reply(302 if is_large(name) else 307, headers, b"Redirecting")

    def content(self, commit, name, request):
        content = self.commits[commit][name]
        tag = "of-the-storage" if is_large(name) else etag(name, content)
        headers = {"X-Repo-Commit": commit, "ETag": f'W/"{tag}"'}
        if not request.first_byte and request.last_byte is None:
            return Reply(200, headers, content)
        first, last = request.first_byte, request.last_byte
        part = content[first : None if last is None else last + 1]
        headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        return Reply(206, headers, part)
