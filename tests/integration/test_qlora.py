"""An adapter that was trained on NF4, with the real bitsandbytes, peft and vLLM."""

import json
import shutil
from pathlib import Path

import pytest

import awkward
from integration.tool import ON_THE_CPU, SPECS
from support import layouts

MODEL = SPECS / "embedded/model"
CASES = SPECS / "ticket-router/four-cases.jsonl"
#: float32's least tolerance for the largest difference in logprob.
ROUNDING = 0.005


@pytest.fixture(scope="module")
def trained(tool, tmp_path_factory):
    """A folder with the adapter, the trainer's answers, and the model stored in NF4."""
    folder = tmp_path_factory.mktemp("qlora")
    script = Path(layouts.__file__).with_name("trained_on_nf4.py")
    awkward.with_peft(script, MODEL, CASES, folder, env=tool.env, also=["bitsandbytes==0.51.0"])
    return folder


@pytest.fixture(scope="module")
def checked(tool, trained):
    """The cells of `check`, whose results are in `out` there."""
    arguments = ["--trained-on=nf4", "--engine=vllm==0.32.0", f"--cases={CASES}", "--out=out", *ON_THE_CPU]
    return tool.json("check", "./adapter", *arguments, cwd=trained)["cells"]


def test_the_reference_scores_as_the_trainer_did(trained, checked):
    record = json.loads((trained / "out" / checked[0]["evidence"]["adapter_scores"]).read_text())
    answers = json.loads((trained / "answers.json").read_text())
    for item, answer in zip(record["items"], answers, strict=True):
        assert item["ids"][: len(answer["ids"])] == answer["ids"]
        assert item["logprobs"][: len(answer["logprobs"])] == pytest.approx(answer["logprobs"], abs=1e-4)


def test_the_server_is_judged_against_both_bases_and_the_dequantised_model_is_proved(checked):
    reference, server = checked
    assert (reference["status"], server["status"], server["cause"]["code"]) == ("agree", "differs", "trained_quantised")
    adapter = server["checks"]["adapter"]
    assert adapter["unquantised"]["status"] == "agree"
    assert adapter["unquantised"]["max_abs"] < ROUNDING < adapter["mean_abs"]
    low, high = adapter["retained_interval"]
    assert 0.5 < low < adapter["retained"] < high < 1.5
    assert (server["remedy"]["proved"], server["remedy"]["repairs"]) == (True, ["dequantised", "config_keys"])
    assert server["remedy"]["command"][2] == "out/repaired/model"


@pytest.mark.extra
def test_a_merge_into_the_dequantised_model_is_proved(tool, trained, checked):
    repair = tool.json("fix", "out/check.yaml", "--out=merged", "--merge", cwd=trained)
    assert (repair["proved"], [change["kind"] for change in repair["changes"]]) == (True, ["dequantised", "merge"])


@pytest.mark.extra
def test_a_stored_checkpoint_is_the_reference_and_an_engines_fault_is_named_beside_it(tool, trained):
    adapter = shutil.copytree(trained / "adapter", trained / "patterned")
    stored = str(trained / "model-bnb-4bit")
    layouts.edit_config(adapter, base_model_name_or_path=stored, alpha_pattern={"down_proj": 32})
    arguments = [f"--model={MODEL}", "--engine=vllm==0.31.0", f"--cases={CASES}", "--out=stored", *ON_THE_CPU]
    reference, server = tool.json("check", "./patterned", *arguments, cwd=trained)["cells"]
    assert (reference["status"], reference["loaded"]["dtype"]) == ("agree", "float32")
    causes = [server["checks"][check]["cause"]["code"] for check in ("base", "adapter")]
    assert causes == ["trained_quantised", "scaling_ignored"]
    assert (server["remedy"]["proved"], server["remedy"]["repairs"][:2]) == (True, ["dequantised", "alpha_pattern"])

    # Without a plug-in, vLLM can't load the stored checkpoint itself.
    server = tool.json("check", "./patterned", *arguments[1:], cwd=trained)["cells"][1]
    assert (server["status"], server["remedy"]["proved"]) == ("crashed", True)
