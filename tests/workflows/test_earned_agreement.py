"""No report is green unless something was compared that could have failed."""

import json
import re
import shutil

import pytest

from support.api import serving_api
from support.fixtures import REFERENCE

GREEN = "#1a7f37"


def text_only(answer):
    """A server that gives prompt ids, but neither logprobs nor the ids of its output."""

    def completion(body):
        ids = list(body["prompt"].encode()) if isinstance(body["prompt"], str) else body["prompt"]
        return {"choices": [{"text": answer(ids) * body["max_tokens"], "prompt_token_ids": ids}]}

    return completion


@pytest.fixture
def strictly(command, project, tmp_path, run_spec):
    def call(text, *more):
        spec = project.spec(f"{REFERENCE}stress: none\n{text}")
        code, out, _ = command("run", spec, "--strict", "--out=out", *more)
        return code, out, json.loads((tmp_path / "out/matrix.json").read_text())["cells"]

    return call


def served(*servers):
    entries = (f'{{engine: openai, url: "{server.url}", served_as: {{a: tuned}}}}' for server in servers)
    return f"adapters: {{a: good}}\nmatrix: [{', '.join(entries)}]"


@pytest.mark.parametrize(
    ("answer", "status"), [(lambda _: "?", "differs"), (lambda ids: chr(65 + len(ids) % 26), "inconclusive")]
)
def test_a_server_that_says_garbage_or_could_be_ignoring_the_adapter_is_not_green(strictly, tmp_path, answer, status):
    with serving_api(completion=text_only(answer)) as server:
        code, out, (_, cell) = strictly(served(server))
    assert (code, cell["status"], "agrees everywhere" in out) == (1, status, False)
    assert GREEN not in (tmp_path / "out/badge.svg").read_text()
    assert re.search("<(failure|skipped)", (tmp_path / "out/junit.xml").read_text())
    assert not [file for file in tmp_path.glob("out/constraints/*") if "openai" in file.name]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (b"<html>Sign in</html>", "it is an HTML page"),
        ({"choices": []}, "it has no choices"),
        ([], "it has no choices"),
    ],
)
def test_a_reply_that_is_no_completion_is_called_that(strictly, reply, words):
    with serving_api(completion=lambda _: reply) as server:
        reason = strictly(served(server))[2][1]["reason"]
    assert reason.startswith(f"the server's reply is no completion: {words}")


def test_two_servers_are_kept_apart_and_carry_no_packages(strictly):
    with serving_api() as one, serving_api() as other:
        _, out, (_, *cells) = strictly(served(one, other))
    assert [cell["packages"] for cell in cells] == [{}, {}]
    assert len({cell["label"] for cell in cells}) == 2 and "<url>" not in out


def test_checks_that_never_load_an_adapter_say_nothing_of_it(strictly, project):
    (project.folder / "good/adapter_model.safetensors").write_text("version 1\noid sha256:00\n")
    code, out, cells = strictly("adapters: {router: good}\nchecks: [tokens, text]\nmatrix: [{engine: sglang}]")
    assert (code, [cell["status"] for cell in cells], "router agrees" in out) == (0, ["agree"] * 2, False)
    assert "router (not tested)" in out and "agreement says nothing of it" in out


def test_a_missing_shard_fails_until_it_is_merged_in(strictly, command, tmp_path):
    for number in (1, 2):
        assert strictly("matrix: [{engine: sglang, env: {X: [1, 2]}}]", f"--shard={number}/2")[0] == 0
        shutil.move(tmp_path / "out", tmp_path / f"part-{number}")
    code, out, _ = command("report", "part-1", "--strict", "--out=site")
    assert (code, "these results lack shard 2/2" in out) == (1, True)
    assert GREEN not in (tmp_path / "site/badge.svg").read_text()
    assert command("report", "site", "part-2", "--strict", "--out=whole")[0] == 0
    assert GREEN in (tmp_path / "whole/badge.svg").read_text()


def test_results_in_which_nothing_was_compared_fail(strictly, command):
    strictly("")
    code, out, _ = command("report", "out", "--strict")
    assert (code, "so nothing was compared" in out) == (1, True)
    strictly("matrix: [{engine: vllm, cuda: 12.1, packages: {vllm: 1.2.0}}]")
    code, out, _ = command("report", "out", "--strict", "--against=out")
    assert (code, "no cell could be compared with the reference" in out) == (1, True)


def test_fewer_checks_than_before_is_not_nothing_broke(strictly, command, tmp_path):
    strictly("matrix: [{engine: sglang}]")
    shutil.move(tmp_path / "out", tmp_path / "before")
    strictly("checks: [tokens]\nmatrix: [{engine: sglang}]")
    code, out, _ = command("report", "out", "--strict", "--against=before")
    assert (code, "Nothing broke" in out, "the earlier results had `base`" in out) == (1, False, True)


def test_files_that_the_user_put_into_a_result_folder_stay(strictly, command, tmp_path):
    text = "matrix: [{engine: sglang}]"
    strictly(text)
    mine = [tmp_path / "out" / name for name in ("index.html", "constraints/prod.txt", "evidence/notes.txt", "a.md")]
    for file in mine:
        file.write_text("mine")
    strictly(text)
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    assert command("report", "copy", "--out=out", "--format=csv")[0] == 0
    assert [file.read_text() for file in mine] == ["mine"] * 4


def test_explain_shows_a_crashs_traceback(strictly, command):
    strictly("matrix: [{engine: sglang, env: {FAKE: no-start}}]")
    out = command("explain", "out")[1]
    assert "Traceback (most recent call last)" in out and "in __init__" in out
