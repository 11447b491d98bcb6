"""A running server and the user's own code as engines, against the fake engine as the reference."""

import pytest

from lora_parity.spec.load import load_spec
from lora_parity.workflows.bisect import bisect
from lora_parity.workflows.isolate import isolate
from support.api import serving_api

ONLY_GENERATE = """
import lib, importlib.metadata

class Mine:
    def __init__(self, setup):
        self.broken = importlib.metadata.version("lib") >= "1.5"

    def generate(self, ids, settings):
        return [65 + len(ids) % 26 + self.broken] * settings["max_new_tokens"]

start = Mine
"""


def stored_text(*folders):
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file() and "venvs" not in file.parts)
    return b"".join(file.read_bytes() for file in files)


def test_a_running_server_is_asked_anew_each_time_and_its_key_is_never_stored(
    run_spec, project, monkeypatch, cache, tmp_path
):
    project.adapter("other")
    with serving_api("s3cret-key") as server:
        entry = f'{{engine: openai, url: "{server.url}", api_key_variable: MY_KEY, served_as: {{a: tuned}}}}'
        text = f"adapters: {{a: good, b: other}}\nstress: none\nmatrix: [{entry}]"
        assert run_spec(text).cells[2].reason == "the variable MY_KEY is not set to the server's key"
        monkeypatch.setenv("MY_KEY", "s3cret-key")
        served, absent = run_spec(text).cells[2:]
        assert (served.status, served.not_measured) == ("agree", ["tokens", "base", "adapter", "text", "batch"])
        assert (absent.status, "no adapter named b: the server lists plain, tuned" in absent.reason) == (
            "unsupported",
            1,
        )
        assert run_spec(text).runs == {"executed": 1, "cached": 1}
    assert b"s3cret-key" not in stored_text(cache.root, tmp_path / "out")


def test_own_code_needs_only_generate_and_an_edit_runs_it_again(run_spec, project):
    script = project.folder / "mine.py"
    text = "stress: none\nmatrix: [{engine: ./mine.py, packages: {lib: 1.0}}]"
    script.write_text(ONLY_GENERATE)
    cell = run_spec(text).cells[1]
    assert (cell.label, cell.status, cell.not_measured) == ("mine.py", "agree", ["base", "batch"])
    script.write_text(ONLY_GENERATE + "Mine.tokenize = lambda self, text: [1, *text.encode()]")
    assert run_spec(text).cells[1].failed_checks == ["tokens"]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("", "mine.py must define start(setup)"),
        (ONLY_GENERATE + "Mine.generate = lambda *_: 'text'", "generate() must return a flat list of token ids"),
    ],
)
def test_own_code_of_the_wrong_shape_is_told_so(run_spec, project, code, reason):
    (project.folder / "mine.py").write_text(code)
    cell = run_spec("stress: none\nmatrix: [{engine: ./mine.py, packages: {lib: 1.0}}]").cells[1]
    assert (cell.status, reason in cell.reason) == ("crashed", True)


def test_own_code_can_be_bisected_and_isolated(project, tmp_path):
    (project.folder / "mine.py").write_text(ONLY_GENERATE)
    spec = load_spec(project.spec("matrix: [{engine: ./mine.py}]"))
    (boundary,) = bisect(spec, tmp_path / "out", package="lib", good="1.4", bad="1.5").boundaries
    assert (boundary.before, boundary.after, boundary.check) == ("1.4", "1.5", "greedy")
    (tmp_path / "good.txt").write_text("lib==1.4\nother==1.0")
    (tmp_path / "bad.txt").write_text("lib==1.5\nother==1.1")
    found = isolate(spec, tmp_path / "out", good=tmp_path / "good.txt", bad=tmp_path / "bad.txt", narrow=False)
    assert found.to_json()["culprits"] == [{"package": "lib", "from": "1.4", "to": "1.5"}]
