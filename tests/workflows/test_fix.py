"""`fix` and merged checkpoints as whole jobs, with the fake engine. tests/integration has the real ones."""

import json
import shutil

import pytest

from lora_parity import api
from support import lora
from support.fixtures import REFERENCE

QV = {name: sizes for name, sizes in lora.linear_modules().items() if name.endswith(("q_proj", "v_proj"))}


@pytest.fixture
def fix(project, command, run_spec):
    shutil.rmtree(project.folder / "model")
    lora.write_model(project.folder / "model")
    (project.folder / "model/tokenizer.json").write_text("{}")

    def call(*arguments, config=(), vllm="1.0.0", more=""):
        if not (project.folder / "lora").exists():
            lora.write_adapter(project.folder / "lora", QV, {"use_rslora": True, **dict(config)})
        spec = project.spec(
            f"{REFERENCE}adapters: {{a: lora}}\nmatrix: [{{engine: vllm, packages: {{vllm: {vllm}}}}}]\n{more}"
        )
        return command("fix", spec, *arguments)

    return call


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_repair_is_proved_and_can_be_made_again(fix, tmp_path, project):
    code, out, _ = fix("--out=new", "--json")
    found, before = json.loads(out), contents(project.folder / "lora")
    assert (code, found["proved"], found["changes"], found["left"]) == (0, True, [{"kind": "rslora", "rank": 4}], [])
    assert [(cell["engine"], cell["sources"]["adapter"]["name"]) for cell in found["cells"]] == [
        ("hf", "lora"),
        ("hf", "new"),
        ("vllm-server", "new"),
    ]
    code, out, _ = fix("--out=new")
    assert (code, out.splitlines()[1]) == (0, "- rsLoRA's scale is folded into lora_B.")
    assert contents(project.folder / "lora") == before
    assert api.read_results(tmp_path / found["results"]).runs == {"executed": 0, "cached": 3}


def test_an_unproved_repair_exits_with_3_and_says_what_is_left(fix):
    code, out, _ = fix("--out=new", vllm="1.1.0")
    assert (code, "Proved" in out) == (3, False)
    assert "- vllm-server 1.1.0 differs at `adapter` for adapter a: " in out


def test_nothing_is_written_where_no_rewrite_exists(fix, tmp_path):
    code, out, _ = fix("--out=new", "--json", config={"use_dora": True})
    found = json.loads(out)
    assert (code, found["proved"], found["cells"], (tmp_path / "new").exists()) == (3, False, [], False)
    assert "With --merge" in found["left"][0]


@pytest.mark.parametrize(
    "out", ["my project/lora", "my project/lora/new", "my project/model", "notes", "notes/mine", "."]
)
def test_no_input_and_no_folder_with_other_files_is_touched(fix, tmp_path, out):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine").write_text("keep")
    code, _, said = fix(f"--out={out}")
    assert (code, said.startswith("--out: "), contents(tmp_path / "notes")) == (2, True, {"mine": b"keep"})


def test_a_repair_that_was_edited_is_not_replaced(fix, tmp_path):
    fix("--out=new")
    (tmp_path / "new/adapter_config.json").write_text("edited")
    assert (fix("--out=new")[0], (tmp_path / "new/adapter_config.json").read_text()) == (2, "edited")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("adapters: {a: {merged: ./model}}", "`merged` is for an entry of `matrix`"),
        ("adapters: {a: good}\nmatrix: [{engine: hf, adapters: {a: {merged: ./good}}}]", "has no config.json"),
        ("adapters: {a: good}\nmatrix: [{engine: hf, model: ./model, adapters: {}}]", "takes no adapter away"),
    ],
)
def test_a_merged_checkpoint_in_the_wrong_place_is_an_error(project, text, said):
    with pytest.raises(api.InputError, match=said):
        api.load_spec(project.spec(REFERENCE + text))


def test_an_export_without_the_adapter_is_named_and_has_no_repro(run_spec, project, tmp_path):
    project.adapter("good", r=1, lora_alpha=16)
    cell = run_spec("adapters: {a: good}\nmatrix: [{engine: vllm, adapters: {a: {merged: ./model}}}]").cells[1]
    assert (cell.checks["base"].status, cell.status, cell.cause.kind) == ("agree", "differs", "merge_missing")
    with pytest.raises(api.InputError, match="merged checkpoint"):
        api.repro(tmp_path / "out", cell.id, out=tmp_path / "repro")
