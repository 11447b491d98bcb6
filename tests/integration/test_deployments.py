"""Users' own commands and the plain ones, in the real servers of vLLM and SGLang."""

import json
import shutil
from pathlib import Path

import pytest
import requests

import awkward
from integration import by_hand
from integration.tool import ON_THE_CPU, SPECS
from support import adapters

VLLM, SGLANG = "vllm==0.32.0", "sglang==0.5.20"
EITHER = [VLLM, pytest.param(SGLANG, marks=pytest.mark.extra)]
NEWEST = {"vllm": "0.36.0", "sglang": "1.0.1"}
MODEL = SPECS / "embedded/model"
CHATS = "".join(json.dumps({"messages": [{"role": "user", "content": text}]}) + "\n" for text in ("Hello", "Why?"))
#: For each server, its command up to the flags that a test adds.
PLAIN = {
    "vllm": "vllm serve {model} --enable-lora --lora-modules a=./adapter",
    "sglang": "python -m sglang.launch_server --model-path {model} --lora-paths a=./adapter",
}


@pytest.fixture(scope="module")
def trained(tool, tmp_path_factory):
    """A folder with an adapter that TRL has trained, the trainer's answers, and the results of `check` on it."""
    folder = tmp_path_factory.mktemp("trained")
    script = Path(adapters.__file__).with_name("trained_with_trl.py")
    awkward.with_peft(script, MODEL, folder, env=tool.env, also=["trl==1.21.0"])
    answers = json.loads((folder / "answers.json").read_text())
    rows = [json.dumps({"messages": [{"role": "user", "content": ticket}]}) for ticket in answers]
    (folder / "tickets.jsonl").write_text("\n".join(rows))
    arguments = [f"--engine={VLLM}", f"--engine={SGLANG}", "--cases=tickets.jsonl", "--out=out", *ON_THE_CPU]
    matrix = tool.json("check", "./adapter", *arguments, cwd=folder)
    return {"folder": folder, "answers": answers, "cells": dict(zip((VLLM, SGLANG), matrix["cells"][1:], strict=True))}


def test_an_adapter_from_trl_does_not_agree_under_the_plain_commands(trained):
    vllm, sglang = trained["cells"].values()
    assert vllm["command"] == ["vllm", "serve", str(MODEL), "--enable-lora", "--lora-modules", "adapter=./adapter"]
    assert (vllm["status"], vllm["cause"]["code"], vllm["needs"]) == ("unsupported", "rank_limit", [])
    assert (vllm["cause"]["fields"]["trained"], vllm["cause"]["fields"]["served"]) == ("rank 32", "a limit of 16")
    assert vllm["remedy"]["command"][6:] == ["--tokenizer", "./adapter", "--max-lora-rank", "32"]

    assert (sglang["status"], sglang["failed_checks"]) == ("differs", ["tokens", "greedy"])
    template, stop = (sglang["checks"][check]["cause"] for check in ("tokens", "greedy"))
    assert (template["code"], stop["code"]) == ("template_unused", "stop_token_unknown")
    assert template["fields"]["trained"] == "### Ticket:\nMy parcel is late\n### Route:\n"
    assert template["fields"]["served"] == "<|start|>user\nMy parcel is late<|end|>\n<|start|>assistant\n"
    assert stop["fields"]["trained"] == "shipping<|start|>"
    assert stop["fields"]["served"].removeprefix("shipping<|start|>")
    assert [need["flag"] for need in sglang["remedy"]["added"]] == ["--tokenizer-path"]


@pytest.mark.parametrize("release", EITHER)
def test_the_printed_command_started_by_hand_answers_and_stops_as_the_trainer_does(tool, trained, release):
    folder, remedy = trained["folder"], trained["cells"][release]["remedy"]
    assert remedy["proved"]
    with by_hand.started(tool, folder / "out/check.yaml", release, remedy["command"], folder) as url:
        for ticket, answer in trained["answers"].items():
            body = {"model": remedy["served_as"], "messages": [{"role": "user", "content": ticket}], "temperature": 0}
            (choice,) = requests.post(f"{url}/chat/completions", json=body, timeout=600).json()["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")

        asking = ["check", "./adapter", f"--url={url}", "--cases=tickets.jsonl", "--out=asked", *ON_THE_CPU]
        running = tool.json(*asking, cwd=folder)
        assert (running["cells"][1]["status"], running["cells"][1]["not_measured"]) == ("agree", [])
        assert "remedy" not in running

        # SGLang lists an adapter by its bare name, and answers that name with the base model.
        wrong_name = "adapter" if release == SGLANG else MODEL
        running = tool.json(*asking, f"--served-as={wrong_name}", cwd=folder)
        assert (running["cells"][1]["status"], running["cells"][1]["cause"]["code"]) == ("differs", "base_model_asked")
        assert (running["remedy"]["proved"], running["remedy"]["served_as"]) == (True, remedy["served_as"])


def write_spec(folder, entries, **more):
    (folder / "chats.jsonl").write_text(CHATS)
    spec = {
        "model": str(MODEL),
        "adapters": {"a": "./adapter"},
        "cases": "chats.jsonl",
        "generation": {"max_new_tokens": 8},
        "checks": ["tokens", "base", "adapter", "greedy"],
        "stress": "none",
        "reference": {"engine": "hf", "packages": awkward.CURRENT},
        "matrix": entries,
    }
    (folder / "matrix.yaml").write_text(json.dumps(spec | more))
    return folder / "matrix.yaml"


def entry(release, flags="", model=MODEL):
    package, version = release.split("==")
    return {"serve": f"{PLAIN[package].format(model=model)} {flags}", "packages": {package: version}}


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.extra
@pytest.mark.parametrize("release", EITHER)
def test_unused_template_options_and_a_default_for_sampling_are_named(job, tmp_path, release):
    shutil.copytree(adapters.SOURCE, tmp_path / "adapter")
    (tmp_path / "adapter/generation_config.json").write_text('{"repetition_penalty": 5.0}')
    model = shutil.copytree(MODEL, tmp_path / "model")
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    edit_json(model / "tokenizer_config.json", chat_template=template + "{% if terse %}Short:{% endif %}")
    more = {"model": str(model), "template_options": {"terse": True}, "generation": {"max_new_tokens": 24}}
    cell = job("run", write_spec(tmp_path, [entry(release, model=model)], **more))["cells"][1]

    options, default = (cell["checks"][check]["cause"] for check in ("tokens", "greedy"))
    assert (cell["failed_checks"], options["code"]) == (["tokens", "greedy"], "template_options")
    assert options["fields"]["trained"] == options["fields"]["served"] + "Short:"
    assert default["code"] == "sampling_default"
    assert (default["fields"]["trained"], default["fields"]["served"]) == (
        "temperature=0, repetition_penalty=5.0",
        "no defaults",
    )


@pytest.mark.parametrize("release", EITHER)
def test_modules_that_a_flag_leaves_out_and_another_base_model_are_named(job, tmp_path, release):
    shutil.copytree(adapters.SOURCE, tmp_path / "adapter")
    other = shutil.copytree(MODEL, tmp_path / "other")
    edit_json(other / "config.json", rope_theta=100.0)
    entries = [entry(release, "--lora-target-modules o_proj"), entry(release, model=other)]
    _, left_out, on_other = job("run", write_spec(tmp_path, entries))["cells"]

    assert (left_out["cause"]["code"], left_out["cause"]["fields"]["served"]) == ("modules_left_out", "o_proj")
    assert "q_proj" in left_out["cause"]["fields"]["ignored"]
    assert (on_other["failed_checks"][0], on_other["cause"]["code"]) == ("base", "other_base_model")
    assert [on_other["cause"]["fields"][side] for side in ("trained", "served")] == [str(MODEL), str(other)]


@pytest.mark.extra
@pytest.mark.parametrize("release", EITHER)
def test_added_tokens_are_named_and_no_server_is_sent_an_id_that_it_lacks(job, with_peft, tmp_path, release):
    with_peft(Path(adapters.__file__).with_name("with_added_tokens.py"), MODEL, tmp_path / "adapter")
    cell = job("run", write_spec(tmp_path, [entry(release)]))["cells"][1]
    # SGLang starts, and leaves the saved embeddings out. That is proved first, and the tokens are a risk beside it.
    expected = ("unsupported", "added_tokens") if release == VLLM else ("differs", "feature_ignored")
    assert (cell["status"], cell["cause"]["code"]) == expected
    assert "--merge" in cell["cause"]["fields"]["command"]
    causes = {cause["code"]: cause for cause in [cell["cause"], *(risk["cause"] for risk in cell["risks"])]}
    assert causes["added_tokens"]["fields"]["trained"] == "<plan> and </plan>"


@pytest.mark.extra
def test_the_newest_servers_agree_on_a_healthy_adapter_under_the_plain_commands(job, tmp_path):
    shutil.copytree(adapters.SOURCE, tmp_path / "adapter")
    entries = [entry(f"{package}=={version}") for package, version in NEWEST.items()]
    spec = write_spec(tmp_path, entries, generation={"max_new_tokens": 4})
    for cell in job("run", spec)["cells"][1:]:
        assert (cell["status"], cell["needs"], cell["not_measured"]) == ("agree", [], [])
        assert [check["status"] for check in cell["checks"].values()] == ["agree"] * 4


@pytest.mark.extra
def test_bisect_finds_the_release_in_which_a_command_began_to_agree(job, made, tmp_path):
    shutil.copytree(made / "llama/adapters/alpha_pattern", tmp_path / "adapter")
    spec = write_spec(tmp_path, [entry(VLLM)], checks=["base", "adapter"], generation={"max_new_tokens": 2})
    search = job("bisect", spec, "--package=vllm", "--good=0.32.0", "--bad=0.31.0")
    assert search["steps"] == [("vllm", "0.31.0", "0.32.0", "fixes", "adapter", "a", True)]
    assert {cell["engine"] for cell in search["cells"][1:]} == {"vllm-server"}
