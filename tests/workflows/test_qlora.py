"""An adapter that was trained on a quantised model, in `check` and `fix`.

The fake engine stands for both sides. Quantised weights lower its logprobs, and make its adapter 1.25 times as strong.
"""

import json
import shutil

import pytest
import yaml

from lora_parity import api
from lora_parity.results.redaction import redacted
from support import layouts, lora, serving
from support.serving import VLLM

pytestmark = pytest.mark.usefixtures("run_spec")
QV = {name: sizes for name, sizes in lora.linear_modules().items() if name.endswith(("q_proj", "v_proj"))}
#: The fake vLLM 1.1.0 applies half of any adapter.
SOUND, FAULTY = "vllm==1.0.0", "vllm==1.1.0"


@pytest.fixture(autouse=True)
def adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lora.write_model(tmp_path / "model")
    serving.write_tokenizer(tmp_path / "model")
    config = {"base_model_name_or_path": "model", "peft_version": "0.5.0", "lora_alpha": 16}
    return lora.write_adapter(tmp_path / "adapter", QV, config)


@pytest.fixture
def stored(adapter, tmp_path):
    """The adapter's config names this copy of the model, which is stored in FP4."""
    folder = shutil.copytree(tmp_path / "model", tmp_path / "stored")
    layouts.quantise(folder)
    layouts.edit_config(adapter, base_model_name_or_path=str(folder))
    return folder


def check(engine=SOUND, **keywords):
    return api.check("./adapter", engines=[engine], runtime="venv", device="cpu", out="out", **keywords)


def causes(cell):
    return {name: finding.cause.code for name, finding in cell.checks.items() if finding.cause}


def test_a_sound_server_differs_through_no_fault_of_its_own_and_the_dequantised_model_is_proved(command, tmp_path):
    measured = (f"--engine={SOUND}", "--runtime=venv", "--device=cpu", "--out=out")
    code, text, _ = command("check", "./adapter", "--trained-on=NF4", *measured, "--strict")
    assert code == 1
    assert text.startswith(
        "Your server will not answer as your trainer did: the adapter was trained on the model in NF4"
    )
    assert "80% (80% to 80%) of the adapter's effect is retained" in text
    assert "The engine is right" in text
    assert "vllm serve out/repaired/model --enable-lora --lora-modules adapter=out/repaired/adapter\n" in text

    matrix = api.read_results("out")
    reference, server = matrix.cells
    assert (reference.status, server.status, server.risks, server.remedy["proved"]) == ("agree", "differs", [], True)
    assert set(causes(server).values()) == {"trained_quantised"}
    figures = redacted(matrix).cells[1].checks["adapter"].figures
    assert (figures["retained"], figures["unquantised"]["status"]) == (0.8, "agree")
    config = json.loads((tmp_path / "out/repaired/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "out/repaired/model")


def test_a_fault_of_the_engine_is_named_beside_it_and_left_out_of_the_cost(tmp_path):
    matrix = check(FAULTY, trained_on="nf4")
    server = matrix.cells[1]
    assert (causes(server)["base"], causes(server)["adapter"]) == ("trained_quantised", "adapter_scaled")
    assert (server.cause.fields["retained"], server.checks["adapter"].figures["retained"]) == (0.8, 0.4)
    assert not server.remedy["proved"]
    report = (tmp_path / "out/matrix.md").read_text()
    assert "Against the adapter on the original weights, `adapter` differs too" in report


@pytest.mark.parametrize("keywords", [{"model": "./model"}, {"serve": VLLM}])
def test_a_checkpoint_that_the_config_names_is_the_reference(stored, tmp_path, keywords):
    server = check(**keywords).cells[1]
    spec = yaml.safe_load((tmp_path / "out/check.yaml").read_text())
    assert (spec["model"], spec["reference"]["model"]) == (str(tmp_path / "model"), str(stored))
    assert (server.cause.code, server.cause.fields["expected"], server.risks) == ("trained_quantised", "FP4", [])
    assert [problem["code"] for problem in api.check("./adapter", quick=True, **keywords)["problems"]] == [
        "quantised_base"
    ]


def test_another_model_is_not_put_down_to_the_quantisation(stored, tmp_path):
    layouts.edit_tensors(tmp_path / "model", lambda old: {key: 2 * old[key] for key in old}, "model.safetensors")
    server = check(model="./model").cells[1]
    assert (server.status, server.cause.code) == ("differs", "other_base_model")


def test_a_server_with_the_trainers_weights_agrees(stored):
    assert [cell.status for cell in check().cells] == ["agree", "agree"]


def test_a_quantisation_that_the_cpu_left_out_is_not_held_against_the_server():
    server = check(trained_on="nf4", serve=f"{VLLM} --quantization bitsandbytes").cells[1]
    assert (server.status, server.cause.code) == ("inconclusive", "quantisation_unmeasured")


def spec_with(tmp_path, entry=None, **reference):
    (tmp_path / "cases.jsonl").write_text('{"prompt": "Hello there"}')
    spec = {"model": "./model", "adapters": {"a": "./adapter"}, "cases": "cases.jsonl", "checks": ["base", "adapter"]}
    spec |= {"reference": {"engine": "hf", "packages": {"peft": "0.5.0"}, **reference}, "stress": "none"}
    (tmp_path / "spec.yaml").write_text(
        json.dumps(spec | {"matrix": [entry or {"serve": VLLM, "packages": {"vllm": "1.0.0"}}]})
    )
    return api.load_spec(tmp_path / "spec.yaml", runtime="venv", device="cpu")


def test_without_the_second_reference_nothing_is_laid_on_the_engine(tmp_path):
    spec = spec_with(tmp_path, settings={"quantization": "nf4"}, env={"FAKE": "only-quantised"})
    assert set(causes(api.run(spec, "out").cells[1]).values()) == {"quantisation_unproved"}


def test_another_format_is_named(tmp_path):
    entry = {"engine": "hf", "packages": {"peft": "0.5.0"}, "settings": {"quantization": "fp4"}}
    spec = spec_with(tmp_path, entry | {"env": {"FAULTS": "base if True"}}, settings={"quantization": "nf4"})
    assert api.run(spec, "out").cells[1].cause.fields["actual"] == "FP4"


def test_a_spec_with_a_command_gets_no_note_on_adapters_that_it_doesnt_name(tmp_path):
    assert spec_with(tmp_path).notes == []


def test_fix_replaces_only_what_it_wrote(tmp_path):
    spec = spec_with(tmp_path)
    for _ in range(2):
        repair = api.fix(spec, "new", trained_on="nf4-single")
        assert (repair["proved"], repair["changes"][0]["kind"]) == (True, "dequantised")
    assert repair["cells"][0]["settings"]["options"] == {"bnb_4bit_use_double_quant": False}
    for name in ("new/notes.txt", "new/model/notes.txt"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(api.InputError, match=r"holds notes\.txt"):
            api.fix(spec, "new", trained_on="nf4")
        (tmp_path / name).unlink()


def test_int8_has_no_exact_repair(tmp_path):
    repair = api.fix(spec_with(tmp_path), "new", trained_on="int8")
    assert (repair["folder"], "rounds the activations too" in repair["left"][0]) == (None, True)


def test_quick_takes_it_as_a_finding():
    assert not api.check("./adapter", quick=True)["doubts"]
    known = api.check("./adapter", quick=True, trained_on="nf4")
    assert (known.has_finding, "trained on the model in NF4" in known["doubts"][0]) == (True, True)


def test_wrong_or_idle_values_are_refused(stored, tmp_path):
    with pytest.raises(api.InputError, match="nf4"):
        check(trained_on="nf8")
    with pytest.raises(api.InputError, match="no effect, since random weights"):
        check(trained_on="nf4", miniature=True)
    with pytest.raises(api.InputError, match="is stored in FP4"):
        check(trained_on="nf4")
    with pytest.raises(api.InputError, match="names its quantisation already"):
        api.fix(spec_with(tmp_path, settings={"quantization": "fp4"}), "new", trained_on="nf4")
