"""The harness's calls against an extract of real releases' signatures. `nox -s contracts` has many more releases."""

import json
from pathlib import Path

import pytest
from packaging.version import Version

import calls
from lora_parity_harness.engines import client, sglang, sglang_arguments, vllm_arguments
from signatures import read

EXTRACT = json.loads(Path(calls.__file__).with_name("extract.json").read_text())
ADVICE = "After adding a keyword to the harness, run `./nox -s contracts -- --write-extract`."


def reports(*names):
    found = calls.check_all({name: EXTRACT[name] for name in names or EXTRACT})
    return {f"{release.package} {release.version}": report for release, report in found}


def test_every_call_fits_and_what_a_release_lacks_is_refused_with_the_reason():
    found = reports()
    assert {name: report.breaches for name, report in found.items() if report.breaches} == {}, ADVICE
    beams = "vllm: {'num_beams': 2}"
    assert [beams in found[f"vllm {v}"].refused for v in ("0.3.2", "0.6.2", "0.6.3", "0.9.1")] == [0, 0, 1, 0]
    assert found["vllm 0.3.2"].refused["vllm: {'prefix_caching': True}"] == "prefix caching needs vllm 0.4.0 or later"
    assert "needs sglang 0.4.2.post2" in found["sglang 0.4.0"].refused["sglang: {'lora_backend': 'triton'}"]


@pytest.mark.parametrize(
    ("names", "key", "release", "breach"),
    [
        (sglang_arguments.CPU_ARGUMENTS, "disable_cuda_grpah", "sglang 1.0.1", "Engine takes no keyword"),
        (sglang_arguments.CPU_ARGUMENTS, "disable_cuda_grpah", "sglang 1.0.1", "takes no --disable-cuda-grpah"),
        (sglang.GENERATION_NAMES, "min_new_tokens", "sglang 0.4.0", "SamplingParams takes no keyword `x`"),
        (client.GENERATION_NAMES, "stop_strings", "vllm 0.35.0", "in no release does /v1/completions take `x`"),
    ],
)
def test_a_misspelt_keyword_is_a_breach(monkeypatch, names, key, release, breach):
    monkeypatch.setitem(names, key, "x")
    assert any(breach in line for line in reports(release)[release].breaches)


def test_a_keyword_that_comes_too_early_is_a_breach(monkeypatch):
    monkeypatch.setattr(vllm_arguments, "at_least", lambda _, release: Version(release) <= Version("0.13"))
    assert any("`attention_backend`" in line for line in reports("vllm 0.9.1")["vllm 0.9.1"].breaches)


def test_signatures_are_read_through_base_classes_and_overloads():
    source = """
class Mixin:
    def chat(self, messages, *, tools=None): ...
class LLM(Mixin):
    def __init__(self, model, tokenizer=None, **kwargs):
        self.llm_engine: object = None
    @overload
    def generate(self, old): ...
    def generate(self, prompts=None): ...
"""
    found = read("vllm", "1.0", {"vllm/llm.py": source})["classes"]["LLM"]
    assert found["init"] == {"first": ["model", "tokenizer"], "rest": [], "required": ["model"], "more": True}
    assert {name: (s["first"], s["rest"]) for name, s in found["methods"].items()} == {
        "chat": (["messages"], ["tools"]),
        "generate": (["prompts"], []),
    }
    assert found["attributes"] == ["llm_engine"]
