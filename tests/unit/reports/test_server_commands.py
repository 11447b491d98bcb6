"""What reports show of a server's command, and what they must keep back."""

import csv
import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from lora_parity import api
from lora_parity.core.text import printable
from lora_parity.reports.exports import GREEN
from lora_parity.reports.sentences import summary
from lora_parity.reports.terminal import terminal_report
from lora_parity.results.merging import merge_cells
from lora_parity.results.redaction import redacted
from lora_parity.results.scrubbing import Scrubber
from lora_parity.results.searches import Search, SearchResult
from lora_parity.results.wording import coded_cause
from support.matrices import HOSTILE, RANK, cell, matrix, served, written

REPORTS = ("terminal", "index.html", "matrix.md", "table.md", "matrix.csv", "junit.xml", "badge.svg")
PARTS = ["--tensor-parallel-size 2", "VLLM_USE_V1=0"]


@pytest.fixture
def published(command, tmp_path):
    """Returns a function that publishes a matrix as another machine stored it, and gives the text of each file."""

    def publish(results, *flags, log="the last line"):
        folder = written(
            tmp_path / "in", matrix(*(cell(own.packages["vllm"]) for own in results.cells if not own.reference)), log
        )
        (folder / "matrix.json").write_text(json.dumps(results.to_json()))
        code, out, error = command("report", folder, "--out=site", *flags)
        assert code == 0, error
        site = tmp_path / "site"
        files = {str(path.relative_to(site)): path.read_text() for path in site.rglob("*") if path.is_file()}
        return files | {"terminal": out}

    return publish


def test_every_report_shows_needs_and_unmeasured_flags_beside_agree(published, command):
    needy = cell("0.2", needs=[RANK], not_measured=["task", *PARTS])
    files = published(matrix(cell("0.1"), needy))
    files["explain"] = command("explain", "site", needy.id)[1]
    files["sentences"] = "\n".join(api.sentences(api.read_results("site")))
    for name in (*REPORTS, "explain", "sentences", f"constraints/{needy.id}.txt"):
        for flag in ("--max-lora-rank 32", *PARTS):
            assert flag in files[name], (name, flag)
    assert "--max-lora-rank" not in files[f"constraints/{cell('0.1').id}.txt"]

    rows = [line.split()[:4] for line in files["terminal"].splitlines() if line.startswith("vllm 0.")]
    assert rows[:2] == [["vllm", "0.1", "a", "agree"], ["vllm", "0.2", "a", "agree*"]]
    assert "\n* vllm 0.2 agrees for adapter a with flags beyond the plain command: `--max-lora" in files["terminal"]
    assert "Not measured: `task`." in files["terminal"]
    assert files["table.md"].count("✓\\*") == 3
    assert ">2 of 2 agree, 1 with flags, 1 partly measured<" in files["badge.svg"]
    assert GREEN not in files["badge.svg"]
    needs = [row["needs"] for row in csv.DictReader(files["matrix.csv"].splitlines())]
    assert needs == ["", "", "'--max-lora-rank 32"]
    tests = ElementTree.fromstring(files["junit.xml"]).iter("testcase")
    assert [[child.tag for child in test] for test in tests] == [[], [], ["system-out"]]


def test_without_needs_there_is_no_mark_and_no_column(published):
    files = published(matrix(served("0.1")))
    for name in set(REPORTS) - {"index.html"}:
        assert "flags" not in files[name] and "*" not in files[name] and "needs" not in files[name], name
    assert GREEN in files["badge.svg"]


def test_the_summary_tells_adapters_that_need_flags_from_the_others():
    assert summary(matrix(cell("0.1"), cell("0.1", adapter="b", needs=[RANK]))).endswith(
        "2 agree (1 with flags). Adapter a agrees everywhere. "
        "Adapter b agrees everywhere, but with flags beyond the plain command."
    )


def test_a_search_says_which_flags_its_probes_had():
    probed = matrix(served("0.1", needs=[RANK]), served("0.2", off=0.5, needs=[RANK], not_measured=PARTS))
    search = Search("bisect", "0.1", "0.2", ["adapter"], ["a"], [], [], [], [], "vllm", 2)
    text = terminal_report(SearchResult(**vars(probed) | {"boundaries": [], "search": search}))
    assert "Each of vllm-server 0.1 and vllm-server 0.2 was tried for adapter a with flags" in text
    assert "--max-lora-rank 32" in text and PARTS[0] in text


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        ({"proved": True}, "The remedy is proved"),
        ({"proved": False, "reason": "It still differs."}, "No remedy is proved: It still differs."),
    ],
)
def test_a_command_and_its_remedy_can_be_pasted(published, command, outcome, words):
    remedy = {"command": ["vllm", "serve", "--tokenizer", "/home/ann/adapter"], **outcome}
    files = published(matrix(served("0.1", off=0.5, remedy=remedy)))
    for text in (files["matrix.md"], command("explain", "site")[1]):
        assert '  vllm serve org/model --lora-modules a="$HOME"/adapter\n' in text
        assert "  vllm serve --tokenizer ~/adapter\n" in text
        assert words in text
    assert words in files["index.html"] and "--tokenizer ~/adapter" in files["index.html"]
    assert json.loads(files["matrix.json"])["cells"][1]["remedy"]["command"][-1] == "~/adapter"


def test_hostile_text_in_a_command_stays_text(published):
    need = {"flag": "--chat-template", "value": HOSTILE, "kind": "option"}
    remedy = {"command": [f"\n{HOSTILE}"], "proved": False, "reason": HOSTILE}
    files = published(matrix(served("0.1", f"\n{HOSTILE}", needs=[need], not_measured=[HOSTILE], remedy=remedy)))
    assert not [name for name, text in files.items() if "\x1b" in text]
    for name in ("matrix.md", "table.md", "index.html"):
        html = files[name] if name == "index.html" else MarkdownIt("commonmark").render(files[name])
        assert "<script>alert" not in html and 'href="y"' not in html
    assert printable(HOSTILE) in ElementTree.fromstring(files["badge.svg"])[0].text
    assert printable(HOSTILE) in "".join(ElementTree.fromstring(files["junit.xml"]).itertext())


def test_a_boundary_or_a_pair_on_the_serve_axis_names_only_the_flags_that_differ():
    mended = served("0.2", "--max-lora-rank", "32", label="mended")
    text = "\n".join(api.sentences(matrix(served("0.1"), served("0.2", off=0.5), mended)))
    assert "serve without `--max-lora-rank 32` → with `--max-lora-rank 32` fixes `adapter`" in text
    assert "it agrees with either vllm 0.1 or serve with `--max-lora-rank 32`" in text
    assert "org/model" not in text


def test_two_commands_with_one_label_stay_apart_and_keep_their_parts_when_merged():
    one = matrix(served("0.1", not_measured=PARTS))
    other = matrix(served("0.1", "--enforce-eager"))
    other.subject["checks"] = [*other.subject["checks"], "greedy"]
    _, first, second = merge_cells([one, other]).cells
    assert first.label != second.label and len(first.label) == len("vllm-server 0.1 serve=3f2a")
    assert first.not_measured == ["greedy", *PARTS]


def test_another_measurement_of_a_cell_does_not_hide_its_needs():
    needy = matrix(cell("0.1", needs=[RANK]))
    for other in (matrix(cell("0.1", cpu="Epyc", day=2)), matrix(cell("0.1"))):
        assert merge_cells([needy, other]).cells[1].needs == merge_cells([other, needy]).cells[1].needs == [RANK]


def test_measurements_of_one_cell_under_two_commands_are_both_kept():
    earlier = matrix(cell("0.1", command=["vllm", "serve", "org/model"]))
    later = matrix(cell("0.1", command=["vllm", "serve", "org/model", "--enforce-eager"], day=2))
    _, merged = merge_cells([earlier, later, earlier]).cells
    assert [own.command for own in (merged, *merged.also)] == [later.cells[1].command, earlier.cells[1].command]


def test_a_conflict_names_the_flags_of_the_measurement_that_agrees():
    merged = merge_cells([matrix(cell("0.1", 0.5)), matrix(cell("0.1", needs=[RANK]))])
    (conflict,) = [line for line in terminal_report(merged).splitlines() if "Conflict" in line]
    assert "with `--max-lora-rank 32`" in conflict.partition(", but agrees")[2]


def test_a_new_release_is_held_against_the_older_one_with_the_same_command(tmp_path):
    old = written(tmp_path / "old", matrix(served("0.1", off=0.5), served("0.1", "--enforce-eager", label="eager")))
    new = written(tmp_path / "new", matrix(served("0.2", needs=[RANK])))
    (results,) = api.report([new], tmp_path / "site", against=old).values()
    assert "agrees with `--max-lora-rank 32`, where vllm-server 0.1 had the status differs" in terminal_report(results)


def everywhere(words, flag, value):
    """Returns a matrix that has the words of a command, or its flag and value, in every place that can hold them."""
    need = {"flag": flag, "value": value, "kind": "option"}
    cause = coded_cause("template_unused", flag=flag, value=value)
    remedy = {"command": ["vllm", *words], "proved": True, "added": [need]}
    changes = {"needs": [need], "not_measured": [flag + (" " if flag[0] == "-" else "=") + value]}
    failing = served("0.2", *words, off=0.5, remedy=remedy, **changes)
    return matrix(served("0.1", *words, **changes), failing, served("0.2", label="plain")), cause


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        (["--api-key", "Zq9"], "--api-key"),
        (["--api_key=Zq9 it's"], "--api_key"),
        (["--api-key", "first", "Zq9", "--port", "1"], "--api-key"),
        (["--hf-token", "Zq9"], "--hf-token"),
        (["--admin-api-key", "Zq9"], "--admin-api-key"),
        (["--env=VLLM_API_KEY=Zq9"], "VLLM_API_KEY"),
    ],
)
def test_even_a_short_key_reaches_no_file(published, words, flag):
    results, _ = everywhere(words, flag, "Zq9")
    files = published(results)
    assert [name for name, text in files.items() if "Zq9" in text] == []
    assert "<secret>" in files["matrix.md"] and "cd ~ && vllm serve org/model" in files["matrix.json"]


@pytest.mark.parametrize("words", [["--api-key", "sesame-9"], ["--extra-config", '{"access_key": "sesame-9"}']])
def test_a_key_in_a_command_is_taken_out_of_the_log_too(published, words):
    files = published(matrix(served("0.1", *words)), log="args: {'api_key': ['sesame-9']}")
    assert [name for name, text in files.items() if "sesame" in text] == []


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--chat-template", "/home/zq9/my adapter/chat_template.jinja"),
        ("--lora-modules", '{"name": "a", "path": "/Users/zq9/adapter"}'),
        ("--otlp-traces-endpoint", "https://zq9.example/traces"),
    ],
)
@pytest.mark.parametrize("options", [[], ["--redact"]])
def test_a_home_folder_or_an_address_in_a_command_or_a_remedy_reaches_no_file(published, flag, value, options):
    results, cause = everywhere([flag, value], flag, value)
    reason = f"It can't read {value}."
    results.cells[2].remedy.update(proved=False, reason=reason, causes=[cause.to_json()], folder="/home/zq9/new")
    files = published(results, *options)
    assert [name for name, text in files.items() if "zq9" in text] == []
    assert flag in files["matrix.md"] and "~/new" in files["matrix.md"]


def test_scrubbing_leaves_what_is_no_key():
    words = ["--bucket-time-to-first-token", "0.0001", "--eos-token", "<|im_end|>", "--lora-modules", "auth=./auth/x"]
    words += ["--hf-token", "<secret>", "org/other", "--api-key", "${KEY}"]
    own = served("0.1", *words, not_measured=["--api-key", "the server's own dtype"])
    scrubbed = Scrubber(matrix(own)).value(own)
    assert (scrubbed.command[5:], scrubbed.not_measured) == (words, own.not_measured)


def test_a_key_goes_from_what_a_record_says_that_its_server_was_started_with():
    scrubber = Scrubber(matrix(cell("0.1")))
    calls = {"start": {"command": ["--api-key", "Zq9"]}}
    assert scrubber.suspects(json.dumps(calls))
    assert scrubber.value(calls) == {"start": {"command": ["--api-key", "<secret>"]}}


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--chat-template", "You're Zq9.\n{{ messages }}"),
        ("--default-chat-template-kwargs", '{"persona":"Zq9"}'),
        ("--system-prompt", "Zq9"),
        ("--greeting", "I am Zq9"),
    ],
)
def test_redacting_leaves_out_text_in_a_command_and_in_a_remedy(published, flag, value):
    results, cause = everywhere([flag, value, "--max-lora-rank", "32"], flag, value)
    quoting = coded_cause("template_unused", trained="Zq9", served="Zq9", flag="--chat-template", value="./t.jinja")
    causes = [cause.to_json(), quoting.to_json(), {"later": "Zq9"}]
    results.cells[2].remedy.update(proved=False, reason="It answers Zq9.", causes=causes, later="Zq9", folder="./new")
    files = published(results, "--redact")
    assert [name for name, text in files.items() if "Zq9" in text] == []
    remedy = json.loads(files["matrix.json"])["cells"][2]["remedy"]
    assert (remedy["command"][-2:], remedy["folder"]) == (["--max-lora-rank", "32"], "./new")
    assert remedy["causes"][1]["advice"].endswith("`--chat-template ./t.jinja`")
    assert f" {flag} <redacted-" in files["matrix.md"] and "cd ~ && vllm serve" in files["matrix.json"]
    assert redacted(redacted(results)) == redacted(results)


def test_redacting_keeps_names_numbers_and_paths():
    modules = {"flag": "--lora-target-modules", "value": "q_proj v_proj", "kind": "modules_left_out"}
    own = served("0.1", "--chat-template", "./t.jinja", needs=[RANK, modules], not_measured=[*PARTS, "its own dtype"])
    public = redacted(matrix(own)).cells[1]
    assert (public.command, public.axes, public.needs) == (own.command, own.axes, own.needs)
    assert public.not_measured == own.not_measured
