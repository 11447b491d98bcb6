"""What goes into a repro folder. tests/integration runs one, with real engines."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from lora_parity.core.resources import SPECS
from support.fixtures import REFERENCE
from support.matrices import HOSTILE


def test_it_has_both_locks_one_case_the_adapter_and_scripts_in_which_text_stays_text(command, project, tmp_path):
    (project.folder / "cases.jsonl").write_text("\n".join(json.dumps({"prompt": p}) for p in (HOSTILE, HOSTILE * 2)))
    env = json.dumps({"FAULTS": "adapter if True", "NOTE": HOSTILE})
    entry = f"{{engine: hf, packages: {{peft: 0.4.0}}, env: {env}}}"
    command("run", project.spec(f"{REFERENCE}adapters: {{a: good}}\nmatrix: [{entry}]"), "--out=out")
    found = json.loads(command("repro", "out", "--out=repro", "--json")[1])
    assert (found["check"], len(found["cases"]), found["limit"]) == ("adapter", 1, None)
    text = {name: (tmp_path / "repro" / name).read_text("utf-8", "replace") for name in found["files"]}
    assert "peft==0.5.0" in text["reference.txt"] and "peft==0.4.0" in text["candidate.txt"]
    assert "adapter/adapter_model.safetensors" in text
    assert HOSTILE in [
        node.value for node in ast.walk(ast.parse(text["candidate.py"])) if isinstance(node, ast.Constant)
    ]
    assert not any("lora_parity" in content or str(tmp_path) in content for content in text.values())
    assert "<script>" not in text["run.sh"]
    assert command("repro", "out", "--out=repro")[0] == 2

    project.adapter("good", shift=3.0)
    code, _, error = command("repro", "out", "--out=other")
    assert (code, "Give its folder with --adapter" in error) == (2, True)


@pytest.mark.parametrize(
    ("text", "check"),
    [
        (
            "checks: [sampling]\ngeneration: {do_sample: true}\nmatrix: [{engine: hf, generation: {top_k: 2}}]",
            "sampling",
        ),
        (
            "checks: [task]\ngeneration: {num_beams: 2}\nmatrix: [{engine: hf, env: {FAULTS: generation if True}}]",
            "task",
        ),
        ("checks: [batch]\nmatrix: [{engine: hf, env: {FAKE: padding}}]", "batch"),
    ],
)
def test_the_longer_checks_go_through_a_copy_of_the_harness_and_show_their_fault(
    command, project, tmp_path, text, check
):
    command("run", project.spec(f"{REFERENCE}stress: none\n{text}"), "--out=out")
    found = json.loads(command("repro", "out", "--out=repro", "--json")[1])
    assert (found["check"], found["limit"]) == (check, None)
    env = os.environ | {"MODEL": str(project.folder / "model")}
    env["PATH"] = f"{Path(find_uv_bin()).parent}{os.pathsep}{env['PATH']}"
    done = subprocess.run(["sh", tmp_path / "repro/run.sh"], env=env, stdout=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "The fault shows.")


def test_a_synthetic_adapter_is_the_one_that_was_measured_or_none(command, project, tmp_path, cache):
    shutil.copytree(SPECS / "embedded/model", project.folder / "model", dirs_exist_ok=True)
    entry = "{engine: hf, packages: {peft: 0.4.0}, env: {FAULTS: adapter if True}}"
    spec = f"{REFERENCE}checks: [base, adapter]\nadapters: {{a: {{synthetic: plain}}}}\nmatrix: [{entry}]"
    cell = json.loads(command("run", project.spec(spec), "--out=out", "--json")[1])["cells"][1]
    (measured,) = (cache.root / "adapters").iterdir()
    weights = (measured / "adapter_model.safetensors").read_bytes()

    def weights_in_repro(name):
        code, _, error = command("repro", "out", f"--out={name}")
        return (tmp_path / name / "adapter/adapter_model.safetensors").read_bytes() if code == 0 else error

    shutil.rmtree(measured)
    assert weights_in_repro("made-again") == weights
    (project.folder / "model/config.json").write_text("{}")
    assert weights_in_repro("cached") == weights
    as_first_released = measured.rename(measured.with_name(cell["sources"]["adapter"]["digest"]))
    assert weights_in_repro("cached-by-an-earlier-release") == weights
    shutil.rmtree(as_first_released)
    assert "is made from a model that is not here" in weights_in_repro("model-edited")
    shutil.rmtree(project.folder / "model")
    assert "is made from a model that is not here" in weights_in_repro("model-gone")


@pytest.mark.parametrize("out", ["mine", "mine/notes.txt", "missing/../mine", "link"])
def test_it_replaces_no_file_of_the_user(command, project, tmp_path, out):
    command("run", project.spec(f"{REFERENCE}matrix: [{{engine: hf, env: {{FAULTS: base if True}}}}]"), "--out=out")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to("mine")
    code, _, error = command("repro", "out", f"--out={out}")
    assert (code, "exists already" in error, (tmp_path / "mine/notes.txt").read_text()) == (2, True, "mine")


#: A stand-in for transformers, whose tokenizer gives back the keywords that it was called with.
ECHOING_TRANSFORMERS = """
class AutoTokenizer:
    from_pretrained = staticmethod(lambda folder: AutoTokenizer)
    apply_chat_template = staticmethod(lambda messages, **keywords: [messages, keywords])
"""


def test_a_chat_keeps_its_template_options_without_having_tools(command, project, tmp_path):
    command("run", project.spec(f"{REFERENCE}matrix: [{{engine: hf, env: {{FAULTS: tokens if True}}}}]"), "--out=out")
    messages = [{"role": "user", "content": "hello"}]
    chat = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    cases = tmp_path / "out/evidence/cases.json"
    cases.write_text(json.dumps([case | {"prompt": chat} for case in json.loads(cases.read_text())]))
    assert command("repro", "out", "--out=repro")[0] == 0
    (tmp_path / "repro/transformers.py").write_text(ECHOING_TRANSFORMERS)
    env = os.environ | {"MODEL": str(project.folder / "model")}
    subprocess.run([sys.executable, "reference.py", "reference.json"], cwd=tmp_path / "repro", env=env, check=True)
    keywords = {"tools": None, "add_generation_prompt": True, "enable_thinking": False}
    assert json.loads((tmp_path / "repro/reference.json").read_text()) == [{"ids": [messages, keywords]}]


def test_the_reference_script_stops_at_the_tokens_that_the_harness_stopped_at(command, project, tmp_path):
    entry = "{engine: hf, env: {FAULTS: generation if True}}"
    command("run", project.spec(f"{REFERENCE}generation: {{num_beams: 2}}\nmatrix: [{entry}]"), "--out=out")
    for file in (tmp_path / "out/evidence/records").iterdir():
        record = json.loads(file.read_text())
        record["calls"]["generate"] = {"eos_token_id": [2, 7]}
        file.write_text(json.dumps(record))
    assert command("repro", "out", "--out=repro")[0] == 0
    script = (tmp_path / "repro/reference.py").read_text()
    assert "settings = {'eos_token_id': [2, 7]}" in script and "**settings)" in script
