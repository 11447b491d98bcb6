"""The engines' GPU kernels, in Triton's interpreter."""

import contextlib
from pathlib import Path

import pytest

import awkward
from integration.tool import ROOT

NEWEST_VLLM = "0.36.0"
MIXED = {"options": {"vllm": {"enable_mixed_moe_lora_format": True}}}


def entry(engine, version, kernels="triton", settings=None, **more):
    chosen = ({"kernels": kernels} if kernels else {}) | (settings or {})
    return {"engine": engine, "packages": {engine.removesuffix("-server"): version}, "settings": chosen, **more}


@pytest.fixture
def run(job, made):
    """The cells of the entries."""

    def call(model, adapters, *entries, runtime="venv", **more):
        found = job("run", awkward.write_spec(made / model / "model", adapters, entries, **more), runtime=runtime)
        call.found = found
        return found["cells"][len(adapters) :]

    return call


def verdicts(cells):
    """In float16, a cell that agrees may carry a note that rounding decided a tie. That is no fault."""
    found = ((cell["status"], (cell["cause"] or {}).get("code")) for cell in cells)
    return [("agree", None) if verdict == ("agree", "near_tie") else verdict for verdict in found]


def test_each_stand_in_gives_its_operators_documented_result(tool):
    env = tool.env | {"PYTHONPATH": str(ROOT / "harness")}
    awkward.with_peft(Path(__file__).with_name("operator_results.py"), env=env)


def test_a_healthy_adapter_agrees_also_in_a_batch_with_others(run):
    checks = ["tokens", "base", "adapter", "greedy", "batch"]
    vllm, sglang = cells = run("llama", ["plain"], entry("vllm", "0.32.0"), entry("sglang", "0.5.20"), checks=checks)
    assert verdicts(cells) == [("agree", None)] * 2
    assert {(cell["settings"]["kernels"], cell["loaded"]["dtype"]) for cell in cells} == {("triton", "float16")}
    assert {"_lora_shrink_kernel", "_lora_expand_kernel"} <= set(vllm["loaded"]["kernels"])
    assert {"_chunked_lora_shrink_kernel", "_chunked_lora_expand_kernel"} <= set(sglang["loaded"]["kernels"])
    assert "GPU kernels, interpreted" in run.found["markdown"]


@pytest.mark.extra
def test_an_ignored_alpha_pattern_still_gets_its_cause(run):
    (cell,) = run("llama", ["alpha_pattern"], entry("vllm", "0.31.0"))
    assert (verdicts([cell]), cell["cause"]["fields"]["features"]) == (
        [("differs", "scaling_ignored")],
        ["alpha_pattern"],
    )


def test_only_vllms_gpu_code_leaves_lm_heads_adapter_out_of_prompt_logprobs(run):
    cells = run("llama", ["lm_head"], entry("vllm", "0.32.0", ["native", "triton"]))
    assert verdicts(cells) == [("agree", None), ("differs", "prompt_logprobs")]
    assert cells[1]["failed_checks"] == ["adapter"]


@pytest.mark.extra
def test_fused_experts_are_refused_with_the_advice_that_makes_them_agree(run):
    cells = run("moe", ["fused_experts"], entry("vllm", "0.32.0", None), entry("vllm", "0.32.0", None, **MIXED))
    assert verdicts(cells) == [("unsupported", "fused_experts"), ("agree", None)]
    assert "set enable_mixed_moe_lora_format to true in the entry's `options`" in cells[0]["cause"]["advice"]
    assert any("fused_moe_lora" in name for name in cells[1]["loaded"]["kernels"])


def test_an_adapter_on_each_expert_agrees(run):
    cells = run("moe", ["each_expert"], entry("vllm", "0.32.0", None), entry("sglang", "0.5.20", None))
    assert verdicts(cells) == [("agree", None)] * 2
    assert all(any("fused_moe_lora" in name for name in cell["loaded"]["kernels"]) for cell in cells)


@contextlib.contextmanager
def edited(file, old, new):
    """A copy takes the file's place, since the file is a link into uv's cache."""
    source, kept = file.read_text(), file.rename(file.with_suffix(".kept"))
    try:
        assert old in source
        file.write_text(source.replace(old, new))
        yield
    finally:
        kept.replace(file)


@pytest.mark.extra
def test_a_wrong_stride_in_a_lora_kernel_differs(run, cache):
    assert verdicts(run("llama", ["plain"], entry("vllm", "0.32.0"))) == [("agree", None)]
    strides = "offset_k[:, None] * cur_lora_d2_stride", "offset_k[:, None] * cur_lora_d1_stride"
    with contextlib.ExitStack() as planted:
        for installed in cache.glob("venvs/*/lib/*/site-packages/vllm-0.32.0.dist-info"):
            planted.enter_context(edited(installed.parent / "vllm/lora/ops/triton_ops/kernel_utils.py", *strides))
        (cell,) = run("llama", ["plain"], entry("vllm", "0.32.0", env={"PLANTED": "stride"}))
    assert (cell["status"], cell["failed_checks"][0], cell["cause"]["kind"]) == ("differs", "adapter", "unknown")


@pytest.mark.extra
def test_other_releases_back_ends_and_the_servers(run):
    entries = [entry("vllm", ["0.27.1", NEWEST_VLLM]), entry("sglang", ["0.5.15", "1.0.1"])]
    entries += [entry("vllm-server", "0.32.0"), entry("sglang-server", "0.5.20", settings={"lora_backend": "triton"})]
    cells = run("llama", ["plain"], *entries)
    assert (verdicts(cells), "_sgemm_lora_a_kernel" in cells[-1]["loaded"]["kernels"]) == ([("agree", None)] * 6, True)


@pytest.mark.extra
def test_triton_attention(run):
    entries = (
        entry(*release, settings={"attention": "triton"}) for release in [("vllm", "0.32.0"), ("sglang", "0.5.20")]
    )
    vllm, sglang = cells = run("llama", ["plain"], *entries)
    assert verdicts(cells) == [("agree", None)] * 2
    assert "kernel_unified_attention" in vllm["loaded"]["kernels"] and "_fwd_kernel" in sglang["loaded"]["kernels"]


@pytest.mark.extra
def test_in_docker(run):
    cells = run("llama", ["plain"], entry("vllm", "0.32.0"), entry("sglang", "0.5.20"), runtime="docker")
    assert verdicts(cells) == [("agree", None)] * 2


@pytest.mark.extra
def test_a_repro_folder_runs_the_interpreter_too(run, made, tool, tmp_path):
    run("llama", ["lm_head"], entry("vllm", "0.32.0"))
    tool.call("repro", run.found["out"], "--out", tmp_path / "repro")
    assert tool.run_repro(tmp_path / "repro", MODEL=made / "llama/model") == (1, "The fault shows.")
