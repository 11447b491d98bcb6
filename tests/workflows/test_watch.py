"""`watch`, against an index on loopback that gains releases, with a fake engine whose faults each test plants."""

import functools
import json
from xml.etree import ElementTree

import pytest

from lora_parity import api
from lora_parity.runner.process import LocalProcess
from lora_parity.workflows.watch import breaks
from support.fixtures import REFERENCE
from support.index import publish

ATOM = {"": "http://www.w3.org/2005/Atom"}


@pytest.fixture
def started(monkeypatch):
    """For each engine that has been started, its release of `other`. The reference has None."""
    releases = []
    start = LocalProcess.start

    def noted(process):
        releases.append(process._run.lock.pins.get("other"))
        return start(process)

    monkeypatch.setattr(LocalProcess, "start", noted)
    return releases


@pytest.fixture
def release(index_server, monkeypatch):
    """Gives a function that adds releases of the package `other`, of which the index has 1.0 to 1.2."""
    return lambda *versions: publish(index_server, monkeypatch, *(("other", v, "2024-05-02", []) for v in versions))


@pytest.fixture
def watch(command, project, started):
    def call(faults="base if False", *arguments, releases=">=1.1", adapter="good", more="", code=0):
        entry = {"engine": "hf", "packages": {"peft": "0.5.0", "other": releases}, "env": {"FAULTS": faults}}
        checks = "" if "checks" in more else "checks: [base, adapter]\n"
        spec = project.spec(
            f"{REFERENCE}adapters: {{a: {adapter}}}\n{checks}stress: none\nmatrix: [{json.dumps(entry)}]\n{more}"
        )
        started.clear()
        ended, out, err = command("watch", spec, "--out=site", "--json", *arguments)
        assert ended == code, err
        return {**json.loads(out or "{}"), "err": err}

    return call


def releases_in(site):
    return [cell.axes["packages.other"] for cell in api.read_results(site).cells if not cell.reference]


def entries(site):
    return ElementTree.parse(site / "feed.xml").findall("entry", ATOM)


def titles(site):
    return sorted(entry.findtext("title", namespaces=ATOM) for entry in entries(site))


def test_a_second_watch_runs_only_the_new_release_and_a_third_runs_nothing(watch, release, started, tmp_path):
    site = tmp_path / "site"
    assert (len(watch()["measured"]), started) == (2, [None, "1.1", "1.2"])
    assert (releases_in(site), titles(site)) == (["1.1", "1.2"], [])

    release("1.3")
    (label,) = watch()["measured"]
    assert started == ["1.3"] and "other=1.3" in label
    assert releases_in(site) == ["1.1", "1.2", "1.3"] and "other=1.3" in (site / "matrix.md").read_text("utf-8")

    before = {path: path.read_bytes() for path in site.rglob("*") if path.is_file()}
    assert (watch()["measured"], started) == ([], [])
    assert {path: path.read_bytes() for path in site.rglob("*") if path.is_file()} == before


def test_the_site_alone_says_what_is_measured(watch, release, started, cache):
    watch()
    cache.discard(cache.root / "records")
    assert (watch()["measured"], started) == ([], [])
    release("1.3")
    watch()
    assert started == [None, "1.3"]


def test_a_break_is_bisected_and_announced_once_and_so_is_its_fix(watch, release, started, tmp_path):
    site = tmp_path / "site"
    watch = functools.partial(watch, "adapter if 1.4 <= other < 1.6", "--strict", releases=">=1.2,!=1.3,!=1.4")
    watch()
    release("1.3", "1.4", "1.5")
    watched = watch(code=1)
    (news,) = watched["news"]
    assert (news["change"], news["title"]) == ("broke", "Adapter a broke between other 1.3 and 1.4")
    assert "other 1.3 → 1.4 breaks `adapter`" in news["summary"]
    assert api.read_results(site / news["search"]).search.pin == ["other==1.3"]
    (entry,) = entries(site)
    assert (site / entry.find("link", ATOM).get("href")).is_file()

    # The repro has the weights of the user's adapter.
    (repro,) = (tmp_path / "site-private").iterdir()
    assert (news["repro"], list(site.rglob("*.safetensors"))) == (None, [])
    assert "other==1.4" in "".join(file.read_text() for file in repro.glob("*.txt")) and repro.name in watched["err"]

    assert (watch()["news"], started) == ([], [])
    release("1.6")
    assert [news["change"] for news in watch()["news"]] == ["fixed"]
    assert titles(site) == [news["title"], "Adapter a was fixed between other 1.5 and 1.6"]


def test_a_new_crash_is_a_break_and_a_repro_without_the_users_weights_is_published(watch, project, tmp_path):
    spec = "checks: [base]\n"
    entry = {
        "engine": "hf",
        "packages": {"peft": "0.5.0", "other": ">=1.1"},
        "env": {"FAULTS": "KeyError if other > 1.1"},
    }
    loaded = api.load_spec(project.spec(f"{REFERENCE}{spec}stress: none\nmatrix: [{json.dumps(entry)}]"))
    (news,) = api.watch(loaded, tmp_path / "site")["news"]
    assert news["title"] == "The base model broke between other 1.1 and 1.2" and "KeyError" in news["summary"]
    assert (tmp_path / "site" / news["repro"] / "BUG.md").is_file()
    assert not (tmp_path / "site-private").exists()


@pytest.mark.parametrize("stopped_in", ["the second run", "the bisection"])
def test_it_goes_on_where_it_was_stopped(watch, monkeypatch, tmp_path, stopped_in):
    faults = "adapter if other > 1.1"
    start = LocalProcess.start

    def stop_at_the_second(process):
        if process._run.lock.pins.get("other") == "1.2":
            raise KeyboardInterrupt
        return start(process)

    def stop(*_arguments, **_keywords):
        raise KeyboardInterrupt

    with monkeypatch.context() as stopping:
        if stopped_in == "the second run":
            stopping.setattr(LocalProcess, "start", stop_at_the_second)
        else:
            stopping.setattr(breaks, "bisect", stop)
        watch(faults, code=130)
    assert releases_in(tmp_path / "site") == ["1.1"] + ["1.2"] * (stopped_in == "the bisection")
    assert list(tmp_path.glob("site/breaks/*")) == []

    (news,) = watch(faults)["news"]
    assert (tmp_path / "site" / news["search"] / "index.html").is_file()
    assert releases_in(tmp_path / "site") == ["1.1", "1.2"]


def test_a_redacted_site_stays_so_and_an_open_one_is_not_called_redacted(watch, release, tmp_path):
    faults = "adapter if other > 1.2"
    watch(faults, "--redact", adapter="good")
    release("1.3")
    (news,) = watch(faults)["news"]
    files = [path for path in (tmp_path / "site").rglob("*") if path.is_file()]
    assert [path for path in files if b"the second" in path.read_bytes() or "records" in path.parts] == []
    assert (news["repro"], api.read_results(tmp_path / "site" / news["search"]).redacted) == (None, True)

    watch(faults, "--out=open")
    assert "was written without --redact" in watch(faults, "--out=open", "--redact", code=2)["err"]


def test_a_new_check_is_measured_and_other_cases_leave_the_old_results_apart(watch, project, tmp_path):
    watch(releases="1.1")
    assert len(watch(releases="1.1", more="checks: [base, adapter, greedy]")["measured"]) == 1
    (project.folder / "cases.jsonl").write_text('{"prompt": "another"}\n')
    watched = watch(releases="1.1")
    assert "these changed: cases" in watched["err"] and "only exact releases" in watched["err"]
    matrix = api.read_results(tmp_path / "site")
    assert (matrix.subject["cases"]["count"], [apart.other for apart in matrix.apart]) == (1, [["cases"]])


def test_an_entry_without_a_pin_gets_a_row_for_each_newest_release(project, index_server, monkeypatch, tmp_path):
    spec = project.spec(f"{REFERENCE}checks: [tokens]\nstress: none\nmatrix: [{{engine: hf}}]")
    assert api.watch(api.load_spec(spec), tmp_path / "site")["measured"] == ["transformers 5.1.0"]
    publish(index_server, monkeypatch, ("transformers", "5.3.0", "2024-07-01", ["fake-engine"]))
    assert api.watch(api.load_spec(spec), tmp_path / "site")["measured"] == ["transformers 5.3.0"]
    assert len(api.read_results(tmp_path / "site").cells) == 3


def test_a_feed_of_the_users_is_not_replaced(watch, started, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/feed.xml").write_text("<rss/>")
    assert "feed.xml is not from lora-parity" in watch(code=2)["err"]
    assert ((tmp_path / "site/feed.xml").read_text(), started) == ("<rss/>", [])
