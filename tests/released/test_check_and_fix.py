"""What a program written against commit 4b5fe4f relies on, beyond test_interface.py: above all `check` and `fix`.

It passes on that commit. Never edit it: a later release's additions get tests of their own.
"""

import inspect
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from uv import find_uv_bin

from lora_parity import api
from support.fixtures import run_spec  # noqa: F401

# That fixture lets the test index's vLLM run, which has no kernels to compile.
pytestmark = pytest.mark.usefixtures("run_spec")

#: Each function's positional arguments, and its keywords.
KEYWORDS = {
    "check": ("adapter", "quick model engines pythons images cases out device runtime miniature listener"),
    "fix": ("spec out", "adapter merge results refresh listener"),
    "load_spec": ("path", "miniature"),
    "bisect": ("spec out", "package good bad exhaustive wheel_url refresh"),
    "isolate": ("spec out", "good bad crash adapter refresh"),
    "report": ("folders out", "against redact keep formats listener"),
    "plan": ("spec", "refresh listener"),
    "build": ("spec", "refresh listener"),
    "explain": ("folder cell", ""),
    "repro": ("folder cell", "out adapter listener"),
    "doctor": ("spec", "pull"),
    "list_cache": ("", ""),
    "prune_cache": ("limit", ""),
    "json_schema": ("", ""),
    "init": ("folder", "embedded"),
    "base_image": ("", "again listener"),
}
FLAGS = {
    "check": "model engine python image cases out quick strict device gpus runtime miniature json",
    "fix": "out adapter merge device gpus runtime jobs executor cache-limit miniature refresh json",
    "init": "embedded",
    "plan": "miniature",
    "build": "miniature",
    "run": "miniature fallback",
    "bisect": "miniature",
    "isolate": "miniature",
    "doctor": "pull",
}
FIX_KEYS = {
    "proved",
    "changes",
    "options",
    "cells",
    "left",
    "miniature",
    "keys_mended_in_reference",
    "folder",
    "results",
}
#: In the test index, vLLM 1.0.0 applies every adapter rightly, and 1.1.0 applies none rightly.
RIGHT, WRONG = "1.0.0", "1.1.0"
WIDTH, RANK = 8, 4


@pytest.fixture
def write_adapter(project):
    """Gives the project's model one layer of weights. Returns a function that writes an adapter for it."""
    modules = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]
    weights = {f"{module}.weight": np.ones((WIDTH, WIDTH), np.float32) for module in modules}
    save_file(weights, project.folder / "model/model.safetensors")

    def write(**more):
        folder = project.folder / "lora"
        folder.mkdir()
        config = {"peft_type": "LORA", "peft_version": "0.5.0", "base_model_name_or_path": "model"}
        config |= {"r": RANK, "lora_alpha": 16, "target_modules": ["q_proj", "k_proj", "v_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config | more))
        tensors = {}
        for module in modules:
            tensors[f"base_model.model.{module}.lora_A.weight"] = np.ones((RANK, WIDTH), np.float32)
            tensors[f"base_model.model.{module}.lora_B.weight"] = np.ones((WIDTH, RANK), np.float32)
        save_file(tensors, folder / "adapter_model.safetensors")
        return folder

    return write


def write_spec(project, vllm):
    return project.spec(f"""
        adapters: {{mine: lora, other: good}}
        checks: [tokens, base, adapter, greedy]
        stress: none
        reference: {{engine: hf, packages: {{torch: 2.5.0, transformers: 5.0.0, peft: 0.5.0}}}}
        matrix: [{{engine: vllm, packages: {{vllm: {vllm}}}}}]
    """)


@pytest.mark.parametrize("name", KEYWORDS)
def test_each_function_takes_its_arguments(name):
    positional, keywords = map(str.split, KEYWORDS[name])
    bound = inspect.signature(getattr(api, name)).bind(*positional, **dict.fromkeys(keywords))
    assert list(bound.arguments)[: len(positional)] == positional


@pytest.mark.parametrize("name", FLAGS)
def test_each_command_takes_its_flags(command, name):
    code, text, _ = command(name, "--help")
    assert code == 0
    assert set(FLAGS[name].split()) <= set(re.findall(r"--([a-z-]+)", text))


def test_a_hub_error_is_a_parity_error():
    assert issubclass(api.HubError, api.ParityError)


def test_a_quick_check_measures_nothing_and_lists_known_faults(command, write_adapter):
    adapter = write_adapter(alpha_pattern={"q_proj": 4})
    code, out, _ = command("check", adapter, "--quick", "--json")
    answer = json.loads(out)
    assert (code, answer["measured"], answer["problems"]) == (0, False, [])
    assert answer["known"]
    for fault in answer["known"]:
        assert fault.keys() >= {"engine", "version", "feature", "status", "fixed_in"}
    assert json.loads(json.dumps(api.check(adapter, quick=True))) == answer


def test_check_from_the_command_line(command, write_adapter, tmp_path):
    arguments = ["check", write_adapter(), "--out=out", "--runtime=venv", "--device=cpu", f"--engine=vllm=={RIGHT}"]
    assert command(*arguments, "--strict")[0] == 0

    arguments.append(f"--engine=vllm=={WRONG}")
    code, out, _ = command(*arguments, "--json")
    matrix = json.loads(out)
    assert code == 0
    assert [cell["status"] for cell in matrix["cells"]] == ["agree", "agree", "differs"]
    assert matrix["cells"][0]["packages"]["peft"] == "0.5.0"
    assert list(matrix["cells"][1]["checks"]) == ["tokens", "base", "adapter", "greedy"]
    assert matrix["subject"]["cases"]["count"] == 6
    assert api.read_results(tmp_path / "out").to_json() == matrix
    assert command(*arguments, "--strict")[0] == 1

    code, out, _ = command("run", "out/check.yaml", "--json")
    assert (code, json.loads(out)["runs"]) == (0, {"executed": 0, "cached": 3})


def test_check_from_python_in_an_existing_environment(write_adapter, project, tmp_path, capsys):
    python = tmp_path / "serve/bin/python"
    subprocess.run([find_uv_bin(), "venv", "-q", "--python", sys.executable, tmp_path / "serve"], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "-q", "--python", python, f"vllm=={WRONG}"], check=True)
    matrix = api.check(
        str(write_adapter()),
        model=project.folder / "model",
        pythons=[python],
        cases=project.folder / "cases.jsonl",
        out=tmp_path / "out",
        device="cpu",
        runtime="venv",
    )
    assert isinstance(matrix, api.Matrix) and matrix.fails
    assert (matrix.cells[1].packages["vllm"], matrix.cells[1].failed_checks[0]) == (WRONG, "adapter")
    assert matrix.subject["cases"]["count"] == 2
    assert capsys.readouterr() == ("", "")


def test_wrong_input_exits_with_2(command, write_adapter, project, tmp_path):
    adapter, spec = write_adapter(), write_spec(project, RIGHT)
    assert command("check", adapter, "--engine=nonsense")[0] == 2
    assert command("fix", spec, "--out=new")[0] == 2
    assert command("fix", spec, "--adapter=mine", "--out", adapter)[0] == 2
    with pytest.raises(api.InputError):
        api.check(adapter, engines=["nonsense"], out=tmp_path / "out")
    with pytest.raises(api.InputError):
        api.fix(api.load_spec(spec), tmp_path / "new", adapter="absent")


def test_a_proved_repair(command, write_adapter, project, tmp_path):
    write_adapter(use_rslora=True)
    spec = write_spec(project, RIGHT)
    code, out, _ = command("fix", spec, "--adapter=mine", "--out=new", "--json")
    repair = json.loads(out)
    assert code == 0
    assert repair.keys() >= FIX_KEYS
    assert (repair["proved"], repair["left"], repair["options"]) == (True, [], {})
    assert (repair["miniature"], repair["keys_mended_in_reference"]) == (False, False)
    assert "rslora" in [change["kind"] for change in repair["changes"]]
    assert [cell["status"] for cell in repair["cells"]] == ["agree"] * 3
    assert (tmp_path / repair["folder"] / "adapter_model.safetensors").exists()
    assert not api.read_results(tmp_path / repair["results"]).fails

    from_python = api.fix(api.load_spec(spec), tmp_path / "again", adapter="mine")
    assert (from_python["proved"], from_python["changes"], from_python["results"]) == (True, repair["changes"], None)
    api.fix(api.load_spec(spec), str(tmp_path / "again"), adapter="mine", results=tmp_path / "proof")
    assert len(api.read_results(tmp_path / "proof").cells) == 3


def test_an_unproved_repair_exits_with_3(command, write_adapter, project):
    write_adapter(use_rslora=True)
    code, out, _ = command("fix", write_spec(project, WRONG), "--adapter=mine", "--out=new", "--json")
    repair = json.loads(out)
    assert (code, repair["proved"], repair["cells"][-1]["status"]) == (3, False, "differs")
    assert isinstance(repair["left"][0], str)


def test_nothing_is_written_where_no_rewrite_exists(command, write_adapter, project, tmp_path):
    write_adapter(use_dora=True)
    code, out, _ = command("fix", write_spec(project, RIGHT), "--adapter=mine", "--out=new", "--json")
    repair = json.loads(out)
    assert repair.keys() >= FIX_KEYS
    assert (code, repair["proved"], repair["folder"], repair["results"]) == (3, False, None, None)
    assert not (tmp_path / "new").exists()


def test_a_merge_writes_a_checkpoint(write_adapter, project, tmp_path):
    write_adapter()
    repair = api.fix(api.load_spec(write_spec(project, RIGHT)), tmp_path / "merged", adapter="mine", merge=True)
    assert repair.keys() >= FIX_KEYS
    assert [change["kind"] for change in repair["changes"]] == ["merge"]
    written = {file.name for file in (tmp_path / "merged").iterdir()}
    assert written >= {"config.json", "tokenizer.json"}
    assert "adapter_config.json" not in written


def test_the_other_functions_return_what_their_commands_print(write_adapter, project, tmp_path):
    write_adapter()
    spec = api.load_spec(write_spec(project, WRONG), runtime="venv")
    assert api.plan(spec)["runs"] == {"planned": 2, "cached": 0}
    assert [run["status"] for run in api.build(spec)["runs"]] == ["built", "built"]
    cell = api.run(spec, tmp_path / "out", offline=True).cells[2]
    assert api.explain(tmp_path / "out", cell.id)["cell"]["id"] == cell.id
    assert api.repro(tmp_path / "out", cell.id, out=tmp_path / "repro")["check"] == "adapter"
    written = api.report([tmp_path / "out"], tmp_path / "site", formats=["csv"], keep="locks", redact=True)
    assert isinstance(written[tmp_path / "site"], api.Matrix)

    assert api.doctor(spec)["can"]["venv"]
    assert len(api.list_cache()["environments"]) == 2
    assert api.prune_cache(0)["environments"] == []
    assert "matrix" in api.json_schema()["properties"]
    assert api.load_spec(api.init(tmp_path / "new", embedded=True)).cases


def test_a_gpu_that_is_not_there_is_an_input_error():
    with pytest.raises(api.InputError):
        api.use_gpus("0,2")
