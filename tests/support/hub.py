"""A model hub on loopback, for the real huggingface_hub to talk to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

INFO = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/revision/(?P<revision>.+))?")
FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        match = INFO.fullmatch(path) or FILE.fullmatch(path)
        if not match:
            return self.answer(404)
        self.server.asked.append(path)
        revision = match["revision"] or "main"
        commit = self.server.refs.get((match["name"], revision), revision)
        files = self.server.commits.get(commit)
        if self.server.status or files is None:
            return self.answer(self.server.status or 404)
        if match.re is INFO:
            siblings = [{"rfilename": name} for name in files]
            if "blobs" in self.path:
                siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            return self.answer(200, json.dumps({"id": match["name"], "sha": commit, "siblings": siblings}).encode())
        return self.answer(200, files[match["file"]], commit)

    do_HEAD = do_GET

    def answer(self, status, content=b"", commit=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """It has the paths that were `asked` for. If `status` is set, that is its answer to everything."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked, self.refs, self.commits, self.status = [], {}, {}, None

    def push(self, name, files, branch="main"):
        """Makes a commit of a folder's files, or of contents by their names, and returns its hash."""
        if not isinstance(files, dict):
            files = {file.name: file.read_bytes() for file in files.iterdir()}
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[name, branch] = commit
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(cache, monkeypatch, tmp_path):
    """The hub that this process and those that it starts ask, with an empty cache of the hub's client."""
    # The client reads its variables when it is imported, which must be after the fixture `cache` has set them.
    from huggingface_hub import constants, hf_api

    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    yield server
    server.stop()
