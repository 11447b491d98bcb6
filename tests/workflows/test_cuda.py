"""The `cuda` axis, GPUs and `build`, with indexes on loopback, a planted nvidia-smi and the fake engine."""

import json
import re

import pytest

from lora_parity.spec.load import load_spec
from lora_parity.workflows.plan import plan
from support.fixtures import REFERENCE
from support.gpus import plant_gpus


@pytest.fixture
def root(index_server):
    return index_server.url.removesuffix("/simple")


@pytest.fixture
def planned(project):
    return lambda text: plan(load_spec(project.spec(REFERENCE + text)))["cells"][1:]


def test_cuda_picks_torchs_build_and_plan_needs_no_gpu(planned, root):
    cells = planned(
        f"indexes: ['{root}/{{cuda}}']\nmatrix: [{{engine: vllm, cuda: [12.1, 12.9, 13.0], packages: {{vllm: 1.1.0}}}}]"
    )
    assert [(c["status"], c["packages"].get("torch"), c["settings"]["cuda"]) for c in cells] == [
        ("skipped", "2.5.0", "12.1"),
        ("skipped", "2.5.0+cu129", "12.9"),
        ("unresolvable", None, None),
    ]
    assert cells[2]["reason"].startswith("vllm 1.1.0 is built for CUDA 12, not 13.0")
    assert {cell["packages"].get("transformers") for cell in cells[:2]} == {"5.1.0"}


def test_an_engines_wheel_for_another_cuda_is_unresolvable_without_asking_elsewhere(planned):
    (cell,) = planned("matrix: [{engine: vllm, cuda: 13.0, packages: {vllm: 1.1.0}}]")
    assert (cell["status"], "`wheels` or `indexes`" in cell["reason"]) == ("unresolvable", True)


def test_pytorchs_own_index_being_out_of_reach_is_told(planned):
    (cell,) = planned("matrix: [{engine: hf, cuda: 12.9}]")
    assert (cell["status"], "is for CUDA 12.1, and PyTorch's own index did not answer" in cell["reason"]) == (
        "skipped",
        1,
    )


def test_a_package_that_only_an_extra_index_has_leaves_the_others_dated(project, root):
    text = f"reference: {{engine: hf, indexes: [{root}/cu129], packages: {{transformers: 5.0.0, only-here: 1.0}}}}"
    (pins,) = plan(load_spec(project.spec(text)))["locks"].values()
    assert (pins["only-here"], pins["hub"]) == ("1.0", "1.0")


def test_an_old_driver_skips_a_run_before_any_build(planned, root, tmp_path, monkeypatch):
    plant_gpus(tmp_path, monkeypatch, [0], driver="550.1")
    cells = planned(
        f"matrix: [{{engine: hf, cuda: [12.9, 13.0], indexes: '{root}/{{cuda}}', packages: {{torch: 2.5.0}}}}]"
    )
    assert [cell["status"] for cell in cells] == ["planned", "skipped"]


def test_built_with_no_gpu_it_runs_offline_on_the_gpus_that_it_is_given(
    project, command, root, index_server, tmp_path, monkeypatch
):
    spec = project.spec(f"""{REFERENCE}checks: [base]
indexes: ['{root}/{{cuda}}']
matrix:
  - engine: vllm
    cuda: 13.0
    wheels: '{root}/files/vllm-1.1.0%2B{{cuda}}-py3-none-any.whl'
    settings: {{tensor_parallel: 2}}
""")
    code, _, error = command("run", spec, "--offline", "--device=cuda")
    assert (code, "Run `lora-parity build`" in error) == (3, True)
    code, output, _ = command("build", spec, "--device=cuda", "--json")
    assert (code, [(run["imported"], run["cuda"]) for run in json.loads(output)["runs"]][1]) == (
        0,
        ({"torch": "2.5.0+cu130", "vllm": "1.1.0+cu130"}, "13.0"),
    )
    plant_gpus(tmp_path, monkeypatch, [0, 9000, 0, 0])
    index_server.asked.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3")
    assert "no visible GPU `0`" in command("run", spec, "--gpus=0")[2]
    code, output, _ = command("run", spec, "--offline", "--json", "--out=out", "--gpus=3,1,2")
    cells = json.loads(output)["cells"]
    logs = [(tmp_path / "out" / cell["evidence"]["log"]).read_text() for cell in cells]
    assert [re.search("GPUs: (.*)", log)[1] for log in logs] == ["3", "3,2"]
    assert ([cell["status"] for cell in cells], index_server.asked) == (["agree", "agree"], [])


def test_another_cuda_than_the_one_asked_for_and_lack_of_memory_are_named(run_spec, cache, tmp_path, monkeypatch):
    plant_gpus(tmp_path, monkeypatch, [0])
    text = "checks: [base]\nmatrix: [{engine: sglang, cuda: 12.1, dtype: float32, env: {FAKE: %s}}]"
    cell = run_spec(text % "memory").cells[1]
    assert (cell.status, cell.reason[:14], cell.cause.kind) == ("crashed", "out of memory:", "out_of_memory")
    for torch in cache.root.glob("venvs/*/lib/*/site-packages/torch.py"):
        source = torch.read_text()
        torch.unlink()
        torch.write_text(source.replace("12.1", "11.8"))
    for bytecode in cache.root.glob("venvs/*/lib/*/site-packages/__pycache__/torch*"):
        bytecode.unlink()
    cell = run_spec(text % "none").cells[1]
    assert (cell.status, "CUDA 12.1 was asked for, but torch 2.5.0 has CUDA 11.8" in cell.reason) == ("crashed", True)


def test_a_boundary_along_a_setting_is_found_like_one_along_a_version(run_spec):
    (boundary,) = run_spec("matrix: [{engine: sglang, settings: {attention: [triton, flashinfer]}}]").boundaries
    assert (boundary.axis, boundary.after, boundary.change, boundary.check) == (
        "settings.attention",
        "flashinfer",
        "breaks",
        "base",
    )
