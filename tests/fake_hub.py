"""A hub and its file server on loopback, with faults on request."""

import base64
import hashlib
import json
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_loopback"
FAULTS = (
    "429",
    "402",
    "500",
    "503",
    "drop",
    "stall",
    "wrong",
    "expired",
    "no-range",
    "other-range",
)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Repo:
    def __init__(self, private=False):
        self.private, self.commits, self.head = private, {}, None
        self.commit({})

    def commit(self, files):
        self.head = git_hash(f"{id(self)} {len(self.commits)}".encode())
        self.commits[self.head] = files

    @property
    def files(self):
        return self.commits[self.head]


class Hub:
    def __init__(self):
        self.repos, self.blobs, self.hashes = {}, {}, {}
        self.requests, self.uploads, self.injected = Counter(), Counter(), Counter()
        self.fault = lambda kind: None
        self.latency, self.rate, self.quota = 0.0, None, 10**6
        self.most_siblings, self.masked, self.small_hash = None, False, git_hash
        self.leaked, self.epoch, self.sent = [], 0, 0
        self._free, self.lock = 0.0, threading.Lock()
        self._servers = [_Server(("127.0.0.1", 0), _Handler) for _ in range(2)]
        # Some versions of the client tell the hub from its CDN by the host's name alone.
        self.url = f"http://127.0.0.1:{self._servers[0].server_port}"
        self.cdn = f"http://localhost:{self._servers[1].server_port}"
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, name, folder, private=False):
        repo = self.repos[name] = Repo(private)
        paths = (path for path in folder.rglob("*") if path.is_file())
        repo.commit({str(path.relative_to(folder)): path.read_bytes() for path in paths})
        return name

    def oid(self, name, data):
        if id(data) not in self.hashes:
            self.hashes[id(data)] = (sha256 if _is_lfs(name) else self.small_hash)(data)
            self.blobs[self.hashes[id(data)]] = data
        return self.hashes[id(data)]

    def pace(self, count):
        with self.lock:
            self.sent += count
            if self.rate:
                self._free = max(self._free, time.monotonic() - 0.005) + count / self.rate
            due = self._free
        time.sleep(max(0, due - time.monotonic()))

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()


def _is_lfs(name):
    return name.endswith((".safetensors", ".npz"))


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass  # Clients hang up.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", cut=False, **headers):
        body = body if isinstance(body, (bytes, memoryview)) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            body = memoryview(body)[: len(body) // 2 if cut else None]
            for start in range(0, len(body), 65536):
                self.hub.pace(len(body[start : start + 65536]))
                self.wfile.write(body[start : start + 65536])
        self.close_connection = self.close_connection or cut

    def handle_any(self):
        self.hub = hub = self.server.hub
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if hub.cdn.endswith(f":{self.server.server_port}") and "Authorization" in self.headers:
            hub.leaked.append(self.path)
        time.sleep(hub.latency)
        for kind, pattern in ROUTES.items():
            if match := re.fullmatch(pattern, unquote(url.path)):
                with hub.lock:
                    hub.requests[kind] += 1
                    self.fault = hub.fault(kind)
                    hub.injected[self.fault] += 1
                if isinstance(self.fault, tuple):  # A status, and then pairs for its headers.
                    return self.reply(self.fault[0], **dict(self.fault[1:]))
                if self.fault == "429":
                    return self.reply(429, RateLimit='"resolvers";r=0;t=0')
                if self.fault and self.fault.isdigit():
                    return self.reply(int(self.fault))
                if self.fault == "stall":
                    time.sleep(0.4)
                if self.fault == "stall" or (self.fault == "drop" and kind != "download"):
                    self.close_connection = True
                    return None
                return getattr(self, kind)(*match.groups())
        return self.reply(404)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def snapshot(self, name, revision):
        repo = self.hub.repos.get(name)
        if repo is None or (repo.private and not self.signed_in):
            return self.reply(404 if self.signed_in else 401, X_Error_Code="RepoNotFound")
        commit = repo.head if revision in (None, "main") else revision
        if commit not in repo.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        return commit, repo.commits[commit]

    def info(self, name, revision):
        if found := self.snapshot(name, revision):
            siblings = []
            for file, data in found[1].items():
                oid = self.listed_oid(file, data)
                lfs = {"sha256": oid, "size": len(data), "pointerSize": 130}
                entry = {"rfilename": file, "size": len(data), "blobId": oid}
                siblings.append(entry | ({"lfs": lfs} if _is_lfs(file) else {}))
            siblings, private = siblings[: self.hub.most_siblings], self.hub.repos[name].private
            self.reply(200, {"id": name, "sha": found[0], "private": private, "siblings": siblings})

    def tree(self, name, revision):
        if found := self.snapshot(name, revision):
            start, entries = int(self.query.get("cursor", [0])[0]), []
            for file, data in list(found[1].items())[start : start + 50]:
                oid = self.listed_oid(file, data)
                lfs = {"lfs": {"oid": oid, "size": len(data), "pointerSize": 130}}
                entry = {"type": "file", "path": file, "size": len(data), "oid": oid}
                entries.append(entry | (lfs if _is_lfs(file) else {}))
            following = f"{self.hub.url}/api/models/{name}/tree/{revision}?cursor={start + 50}"
            more = {"Link": f'<{following}>; rel="next"'} if start + 50 < len(found[1]) else {}
            self.reply(200, entries, **more)

    def listed_oid(self, file, data):
        """A gated repository lists stars for the hashes of its large files."""
        return "*" * 64 if self.hub.masked and _is_lfs(file) else self.hub.oid(file, data)

    def resolve(self, name, revision, file):
        if not (found := self.snapshot(name, revision)):
            return None
        hub, (commit, files) = self.hub, found
        if file not in files:
            return self.reply(404, X_Error_Code="EntryNotFound")
        data, oid = files[file], hub.oid(file, files[file])
        headers = {
            "X_Repo_Commit": commit,
            "RateLimit": f'"resolvers";r={max(0, hub.quota - hub.requests["resolve"])};t=300',
            "RateLimit_Policy": f'"fixed window";"resolvers";q={hub.quota};w=300',
        }
        if not _is_lfs(file):
            return self.serve(data, ETag=f'"{oid}"', **headers)
        # As on the real hub, a URL that was resolved with a range is good for that range only.
        signed = f"{hub.cdn}/blob/{oid}?epoch={hub.epoch}&range={self.headers.get('Range', '')}"
        linked = {"X_Linked_Size": len(data), "X_Linked_Etag": f'"{oid}"'}
        return self.reply(302, Location=signed, **linked, **headers)

    def download(self, oid):
        self.hub.epoch += self.fault == "expired"
        bound = self.query.get("range", [self.headers.get("Range")])[0]
        if int(self.query["epoch"][0]) < self.hub.epoch or bound != self.headers.get("Range"):
            return self.reply(403)
        return self.serve(self.hub.blobs[oid])

    def serve(self, data, **headers):
        span, status, data = (
            re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")),
            200,
            memoryview(data),
        )
        if span and self.fault != "no-range":
            start = int(span[1]) + (self.fault == "other-range")
            end = min(int(span[2] or len(data)), len(data) - 1)
            headers["Content_Range"] = f"bytes {start}-{end}/{len(data)}"
            status, data = 206, data[start : end + 1]
        if self.fault == "wrong" and len(data):
            data = bytes(data[:-1]) + bytes([data[-1] ^ 1])
        self.reply(status, data, cut=self.fault == "drop", **headers)

    def whoami(self):
        self.reply(200, {"name": "me", "orgs": []}) if self.signed_in else self.reply(401)

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.hub.repos else 200
        private = asked.get("private") or asked.get("visibility") == "private"
        self.hub.repos.setdefault(name, Repo(bool(private)))
        self.reply(status, {"url": f"{self.hub.url}/{name}"})

    def validate(self):
        self.reply(200, {})

    def preupload(self, name):
        modes = {True: "lfs", False: "regular"}
        files = [
            {"path": f["path"], "uploadMode": modes[_is_lfs(f["path"])], "shouldIgnore": False}
            for f in json.loads(self.body)["files"]
        ]
        self.reply(200, {"files": files})

    def batch(self, name):
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            if entry["oid"] not in self.hub.blobs:
                entry["actions"] = {"upload": {"href": f"{self.hub.cdn}/upload/{entry['oid']}"}}
        self.reply(200, {"transfer": "basic", "objects": objects})

    def upload(self, oid):
        if sha256(self.body) != oid:
            return self.reply(400)
        self.hub.blobs[oid] = self.body
        self.hub.uploads[oid] += 1
        return self.reply(200)

    def commit(self, name):
        repo = self.hub.repos[name]
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.hub.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        repo.commit(files)
        url = f"{self.hub.url}/{name}/commit/{repo.head}"
        self.reply(200, {"commitUrl": url, "commitOid": repo.head})


REPO = r"([^/]+/[^/]+)"
ROUTES = {
    "whoami": "/api/whoami-v2",
    "create": "/api/repos/create",
    "validate": "/api/validate-yaml",
    "preupload": rf"/api/models/{REPO}/preupload/main",
    "commit": rf"/api/models/{REPO}/commit/main",
    "tree": rf"/api/models/{REPO}/tree/([^/]+)",
    "info": rf"/api/models/{REPO}(?:/revision/(.+))?",
    "batch": rf"/{REPO}\.git/info/lfs/objects/batch",
    "upload": r"/upload/(\w+)",
    "download": r"/blob/(\w+)",
    "resolve": rf"/{REPO}/resolve/([^/]+)/(.+)",
}
