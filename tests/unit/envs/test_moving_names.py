"""Releases and branches that appear between two commands. Each `Command` stands for one call of the API."""

import functools
import os
import sys
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lora_parity.core.cache import Cache
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.envs.git import GitError, Repository
from lora_parity.envs.history import releases_between
from lora_parity.envs.index import Index
from lora_parity.envs.lock import Target
from lora_parity.envs.resolve import LockRequest, Resolver
from support.index import publish
from support.notes import Notes
from support.repository import Repository as Original

TARGET = Target("{}.{}".format(*sys.version_info), None)
NEW_VLLM = ("vllm", "1.3.0", "2024-10-01", ["torch==2.5.0", "transformers==5.3.0"])
NEW_TRANSFORMERS = ("transformers", "5.3.0", "2024-09-30", [])


class Command(Notes):
    def __init__(self, *, offline=False):
        super().__init__()
        self.cache = Cache.default(offline=offline)

    @property
    def index(self):
        return Index(self.cache, self)

    def lock(self, **pins):
        request = LockRequest(("vllm",), pins, (), "cpu", True)
        return Resolver(self.cache, self.index, self).lock(request, [TARGET], "test")

    def commit(self, url, revision):
        return Repository(url, self.cache, self).commit(revision)


@pytest.fixture
def release(index_server, monkeypatch, tmp_path):
    # uv keeps the index's pages for an hour, and no other test may see these releases.
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    return functools.partial(publish, index_server, monkeypatch)


@pytest.fixture(params=["--offline", "UV_OFFLINE", "down"])
def cut_off(request, index_server, monkeypatch):
    """Returns a function that takes the index away in one of these ways, and returns the next command."""

    def cut():
        index_server.asked.clear()
        if request.param == "UV_OFFLINE":
            monkeypatch.setenv("UV_OFFLINE", "true")
        if request.param == "down":
            monkeypatch.setitem(index_server.failing, "/simple/vllm/", 503)
        return Command(offline=request.param == "--offline")

    yield cut
    assert len(index_server.asked) == (2 if request.param == "down" else 0)


def test_a_command_keeps_to_one_newest_release_and_the_next_sees_a_new_one(release, index_server):
    first = Command()
    index_server.asked.clear()
    assert first.index.newest("vllm") == "1.2.0"
    release(NEW_VLLM)
    assert (first.index.newest("vllm"), first.index.meant_by("vllm", ">=1.1")) == ("1.2.0", ["1.1.0", "1.2.0"])
    assert first.texts == ["The newest vllm is 1.2.0.", "vllm `>=1.1` stands for 1.1.0 and 1.2.0."]
    assert index_server.asked == ["/simple/vllm/"]
    assert Command().index.newest("vllm") == "1.3.0"


def test_the_stable_releases_end_with_one_that_has_come_out_since(release):
    assert str(Command().index.stable("vllm")[-1]) == "1.2.0"
    release(NEW_VLLM)
    assert str(Command().index.stable("vllm")[-1]) == "1.3.0"


def test_a_range_and_a_search_take_in_a_release_that_has_come_out_since(release):
    assert Command().index.meant_by("vllm", "<1.2") == ["1.0.0", "1.1.0"]
    release(("vllm", "1.1.1", "2024-10-01", []))
    assert Command().index.meant_by("vllm", "<1.2") == ["1.0.0", "1.1.1"]
    release(("vllm", "1.1.2", "2024-10-02", []))
    assert releases_between(Command().index, "vllm", "1.1.0", "1.2.0").points == ["1.1.0", "1.1.1", "1.1.2", "1.2.0"]


@pytest.mark.parametrize("pins", [{}, {"vllm": "1.3.0"}])
def test_a_new_release_resolves_although_uv_has_kept_the_indexs_pages(release, index_server, pins):
    pinned = Command().lock(vllm="1.2.0")
    assert Command().lock().pins["vllm"] == "1.2.0"
    release(NEW_VLLM, NEW_TRANSFORMERS)
    assert Command().lock(**pins).pins.items() >= {"vllm": "1.3.0", "transformers": "5.3.0"}.items()
    index_server.asked.clear()
    assert (Command().lock(vllm="1.2.0"), index_server.asked) == (pinned, [])


def test_without_the_index_the_kept_releases_are_used_and_their_age_is_told(cache, cut_off):
    lock = Command().lock()
    then = time.time() - 5 * 3600 - 60
    for file in cache.root.glob("releases/*"):
        os.utime(file, (then, then))
    command = cut_off()
    assert (command.lock(), command.index.meant_by("vllm", ">=1.2")) == (lock, ["1.2.0"])
    (note,) = [text for text in command.texts if " ago" in text]
    assert note.startswith("The releases of vllm are those of 5 hours ago, since ")


def test_without_the_index_no_release_is_called_absent(cut_off):
    Command().index.releases("vllm")
    command = cut_off()
    with pytest.raises(RunFailure, match=r"vllm 1\.3\.0 is not among the releases in the cache") as raised:
        command.lock(vllm="1.3.0")
    assert raised.value.status == "not_run"
    with pytest.raises(JobError, match="is not among the releases in the cache"):
        releases_between(command.index, "vllm", "1.1.0", "1.3.0")


def test_no_kept_list_stands_in_for_an_index_that_refuses(index_server, monkeypatch):
    Command().index.releases("vllm")
    monkeypatch.setitem(index_server.failing, "/simple/vllm/", 401)
    with pytest.raises(JobError, match="HTTP 401"):
        Command().index.newest("vllm")


@pytest.fixture
def remote(tmp_path):
    """A git repository that is served on loopback. `push` adds a commit, and `asked` has the requests' paths."""
    original = Original(tmp_path / "original")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.asked.append(self.path)

    def push():
        commit = original.commit("More")
        original.git("update-server-info")
        return commit

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=original.folder)) as server:
        server.asked, server.push, server.url = [], push, f"http://127.0.0.1:{server.server_port}/.git"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_branch_is_fetched_once_by_each_command_and_a_hash_never(remote):
    old = remote.push()
    first = Command()
    assert first.commit(remote.url, "main") == old
    new = remote.push()
    assert (first.commit(remote.url, "main"), first.commit(remote.url, "HEAD")) == (old, old)
    assert first.texts[0] == f"{remote.url}@main is at commit {old[:12]}."
    assert Command().commit(remote.url, "main") == new
    remote.asked.clear()
    pinned = Command()
    assert (pinned.commit(remote.url, old[:8]), remote.asked, pinned.texts) == (old, [], [])


@pytest.mark.parametrize("offline", [True, False])
def test_without_the_repository_a_branch_is_taken_from_its_copy(remote, offline):
    commit = remote.push()
    Command().commit(remote.url, "main")
    remote.shutdown()
    remote.server_close()
    command = Command(offline=offline)
    assert command.commit(remote.url, "main") == commit
    assert command.texts[0].endswith(f"commit {commit[:12]}, as of less than a minute ago.")
    with pytest.raises(GitError, match="its copy in the cache has no `other`"):
        command.commit(remote.url, "other")
