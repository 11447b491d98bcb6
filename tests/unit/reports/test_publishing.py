"""What gets into the published files, and what must not."""

import copy
import csv
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from packaging.requirements import Requirement

from lora_parity.analysis.boundaries import with_boundaries
from lora_parity.core.errors import InputError
from lora_parity.core.text import printable
from lora_parity.reports.exports import badge, constraints, csv_report, junit_report
from lora_parity.reports.locks import FolderEvidence
from lora_parity.reports.markdown import compact_table, markdown_report
from lora_parity.reports.page.data import details, overview
from lora_parity.reports.page.pairs import PairVerdicts
from lora_parity.results.folder import Results
from lora_parity.results.merging import merge_cells, since
from lora_parity.results.redaction import redacted
from lora_parity.results.scrubbing import Scrubber
from support.matrices import HOSTILE, MODEL, cell, hostile, matrix, written

SHOWN = printable(HOSTILE)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, _):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def published(command, tmp_path):
    def publish(found, *flags, log="the last line"):
        code, out, _ = command("report", written(tmp_path / "in", found, log), "--out", tmp_path / "site", *flags)
        assert code == 0
        files = (path for path in (tmp_path / "site").rglob("*") if path.is_file())
        return {"terminal": out} | {str(path.relative_to(tmp_path / "site")): path.read_text() for path in files}

    return publish


def test_hostile_text_stays_text_in_every_format(published):
    files = published(hostile())
    assert not [name for name, text in files.items() if "\x1b" in text]
    assert SHOWN in files["terminal"]
    for name in ("matrix.md", "table.md"):
        page = Page(MarkdownIt("commonmark").enable("table").render(files[name]))
        assert SHOWN in page.texts and not {"script", "a", "pre"} & set(page.tags)
    page = Page(files["index.html"])
    assert page.tags.count("script") == 4 and SHOWN in page.texts
    rows = list(csv.DictReader(files["matrix.csv"].splitlines()))
    assert rows[2]["run"] == rows[2]["adapter"] == rows[2]["model"] == f"'{SHOWN}"
    (failure,) = ElementTree.fromstring(files["junit.xml"]).iter("failure")
    assert failure.get("message") == SHOWN
    assert SHOWN in ElementTree.fromstring(files["badge.svg"])[0].text
    lines = files["constraints/vllm-0.1-x-0000abcd.txt"].splitlines()
    assert [str(Requirement(line)) for line in lines if line[0] != "#"] == ["vllm==0.1", "torch==2.1"]


def test_every_table_says_how_it_was_measured_and_only_agreeing_cells_are_pinned(published):
    files = published(matrix(cell("0.1"), cell("0.2", 0.5), cell("0.3", status="crashed")))
    pinned = [name for name in files if name.startswith("constraints/vllm")]
    assert pinned == ["constraints/vllm-0.1-a-0000abcd.txt"]
    for name in ("terminal", "index.html", "matrix.md", "table.md", "matrix.csv", "junit.xml", "badge.svg", *pinned):
        for fact in ("org/model", MODEL["revision"], "cpu (Xeon)", "float32", "a_shim", "2026-01-01", "0.1.0"):
            assert fact in files[name], (name, fact)
    suite = ElementTree.fromstring(files["junit.xml"])[0]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "0"]
    assert ">1 of 3 agree<" in files["badge.svg"]
    assert [line.split() for line in files["table.md"].replace("|", "").splitlines()[3:6]] == [
        ["vllm", "0.1", "✓", "✓", "✓"],
        ["vllm", "0.2", "✓", "✓", "✕"],
        ["vllm", "0.3", "!", "!", "!"],
    ]


def test_a_report_in_fewer_formats_leaves_no_earlier_one_behind(published):
    published(matrix(cell("0.1")))
    files = published(matrix(cell("0.1")), "--redact", "--format", "csv")
    assert {name for name in files if "/" not in name} == {"terminal", "matrix.json", "matrix.csv"}


TOKEN = "hf_" + "aB3" * 11


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("at https://me:pw@pkgs.corp.test:8443/simple/vllm/.", "at <url>."),
        ("vllm @ https://pkgs.corp.test/a/vllm-1-py3-none-any.whl?key=1", "vllm @ <url>/vllm-1-py3-none-any.whl"),
        ("git+https://me:pw@github.com/a/b@0123abc", "git+https://github.com/a/b@0123abc"),
        ("git+ssh://git@git.corp.test/a/b@0123abc", "git+<url>@0123abc"),
        (
            "Pool(host='other.test', port=443); no route to mirror.corp.test",
            "Pool(host='<host>', port=443); no route to <host>",
        ),
        ('File "/home/ann/x.py", /Users/bo/y and /data/me/z', 'File "~/x.py", ~/y and ~/z'),
        (f"{TOKEN}, Bearer abc.def.ghi and plain-words", "<secret>, Bearer <secret> and <secret>"),
        ("hf_overrides, /data/meadow, a/home/b, sk-learn and <|endoftext|>", None),
    ],
)
def test_scrubbing(monkeypatch, text, scrubbed):
    monkeypatch.setenv("HOME", "/data/me")
    monkeypatch.setenv("MY_API_KEY", "plain-words")
    monkeypatch.setenv("EOS_TOKEN", "<|endoftext|>")
    monkeypatch.setenv("PIP_INDEX_URL", "https://mirror.corp.test/simple")
    scrubber = Scrubber(matrix(cell("0.1")))
    assert scrubber.text(text) == scrubber.text(scrubber.text(text)) == (scrubbed or text)


def test_nothing_private_gets_into_any_file(published):
    private = ["pkgs.corp.test", "/home/ann", TOKEN, 'swörd"fish']
    text = f"https://{private[0]}/simple {private[1]}/x {TOKEN} {private[3]}"
    own = cell("0.2", 0.5, reason=text, label=f"vllm WANDB_API_KEY={private[3]}")
    own.settings["env"] = {"WANDB_API_KEY": private[3]}
    files = published(matrix(cell("0.1"), own), log=text)
    forms = [form for value in private for form in (value, json.dumps(value)[1:-1])]
    assert not [(name, form) for name, content in files.items() for form in forms if form in content]


def places(value, path=()):
    yield path
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in inner:
        yield from places(item, (*path, key))


SOUND = matrix(cell("0.1"), cell("0.2", 0.5, also=[cell("0.2", cpu="Epyc")]))
DOCUMENT = json.loads(json.dumps(SOUND.to_json()))


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(list(places(DOCUMENT))[1:]), st.sampled_from([..., None, "", "differs", -1, [], {}, [1], {"a": 1}])
)
def test_a_damaged_matrix_gives_reports_or_a_clear_error(tmp_path, place, value):
    parent = document = copy.deepcopy(DOCUMENT)
    for key in place[:-1]:
        parent = parent[key]
    if value is ...:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    (tmp_path / "matrix.json").write_text(json.dumps(document))
    try:
        found = Results.read(tmp_path).matrix
    except InputError as error:
        assert str(error).startswith(str(tmp_path / "matrix.json"))
        return
    merged = with_boundaries(merge_cells([found, SOUND]), [found, SOUND], lambda own: own.packages)
    since(found, [SOUND])
    for own in (found, redacted(merged)):
        assert all(make(own) for make in (markdown_report, compact_table, csv_report, junit_report, badge))
        assert overview(own, PairVerdicts(own.groups))
        assert [*details(own, FolderEvidence(tmp_path)), *constraints(own, FolderEvidence(tmp_path))]
