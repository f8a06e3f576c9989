"""A small Hub on loopback, for the real huggingface_hub client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants


def _as_bytes(content):
    return content.encode() if isinstance(content, str) else content


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        listing = parts[0] == "api"
        repo = "/".join(parts[2:4] if listing else parts[:2])
        revision = (parts[5:] or ["main"])[0] if listing else parts[3]
        self.server.calls += 1
        self.server.authorization = self.headers.get("authorization")
        if self.server.fault:
            return self.answer(self.server.fault, {})
        if repo == "org/gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if repo not in self.server.repos:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in self.server.repos[repo]:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.repos[repo][revision]
        if listing and parts[4:5] == ["tree"]:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in files.items()
            ]
            return self.answer(200, {}, json.dumps(tree))
        if listing:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return self.answer(
                200, {}, json.dumps({"id": repo, "sha": commit, "siblings": siblings[:1000]})
            )
        name = "/".join(parts[4:])
        if name in self.server.broken:
            return self.answer(400, {})
        if name not in files:
            return self.answer(404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        data = _as_bytes(files[name])
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
        if "Range" in self.headers and self.server.ranges:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            return self.answer(206, headers, data[first : last + 1])
        self.answer(200, headers, data)

    do_HEAD = do_GET

    def answer(self, status, headers, body=""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(_as_bytes(body))

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.broken, self.fault, self.calls = {}, set(), None, 0
        self.sent = 0
        self.ranges = True

    def push(self, repo, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys([branch, commit], (commit, files)))
        return commit


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            url + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
