"""What a first run on a GPU machine can meet, with a planted nvidia-smi and the fake engine."""

import functools
import json

import pytest

from lora_parity import api
from lora_parity.envs.runtimes import venv
from support.fixtures import REFERENCE
from support.gpus import plant_gpus

VLLM = "engine: vllm, packages: {vllm: 1.0.0}"


@pytest.fixture
def plant(tmp_path, monkeypatch):
    return functools.partial(plant_gpus, tmp_path, monkeypatch)


@pytest.fixture
def planned(project, run_spec):
    return lambda entry, more="": api.plan(api.load_spec(project.spec(f"{REFERENCE}{more}\nmatrix: [{{{entry}}}]")))


@pytest.mark.parametrize(
    ("capability", "entry", "said"),
    [
        ("7.5", f"{VLLM}, dtype: bfloat16", "compute capability 7.5, and bfloat16 needs 8.0"),
        ("7.0", "engine: sglang", "and sglang needs 7.5"),
        ("10.0", VLLM, "needs a torch for CUDA 12.8 or later, and this one is for 12.1"),
        ("8.6", f"{VLLM}, settings: {{quantization: bnb}}", "vLLM has no bitsandbytes of its own"),
        ("8.6", "engine: hf, settings: {attention: flash_attention}", "it needs flash-attn"),
    ],
)
def test_what_this_gpu_cant_run_is_skipped_before_any_build(plant, planned, capability, entry, said):
    plant([0], capability=capability)
    cell = planned(entry)["cells"][1]
    assert (cell["status"], said in cell["reason"]) == ("skipped", True)


def test_a_host_without_nvcc_or_pythons_headers_is_told_first(plant, planned, tmp_path, monkeypatch):
    plant([0])
    assert planned(VLLM)["cells"][1]["status"] == "planned"
    monkeypatch.setattr(venv.shutil, "which", lambda name: name != "nvcc")
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    assert planned(VLLM)["cells"][1]["reason"].startswith("flashinfer-python needs nvcc")
    monkeypatch.setattr(venv.VenvRuntime, "_locate", lambda *_: {"path": str(tmp_path / "bin/python"), "version": ""})
    assert planned(VLLM)["cells"][1]["reason"].startswith("Triton needs Python.h")


def test_the_default_dtype_is_one_that_the_model_can_run_in(plant, planned, project):
    plant([0])
    assert planned(VLLM)["cells"][1]["settings"]["dtype"] == "float16"
    (project.folder / "model/config.json").write_text('{"text_config": {"model_type": "gemma3_text"}}')
    assert planned(VLLM)["cells"][1]["settings"]["dtype"] == "bfloat16"


def test_a_long_case_passes_the_models_own_window_and_original_length(plant, run_spec, project):
    plant([0])
    config = {"sliding_window": 2047, "rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}
    (project.folder / "model/config.json").write_text(json.dumps(config))
    evidence = run_spec("checks: [base]").cells[0].evidence
    records = (evidence[f"stress/{case}/base_scores"] for case in ("past-the-window", "past-the-original-length"))
    found = [json.loads((project.folder.parent / "out" / path).read_text())["items"][0]["ids"] for path in records]
    assert list(map(len, found)) == [2175, 4224]


def test_with_an_old_driver_a_run_takes_a_build_that_fits_or_else_the_cpu(plant, planned, command, index_server):
    plant([0], driver="470.1")
    root = index_server.url.removesuffix("/simple")
    older, without = (planned(f"engine: hf{more}")["cells"][1] for more in (f", indexes: ['{root}/cu118']", ""))
    assert (older["status"], older["settings"]["cuda"]) == ("planned", "11.8")
    assert (without["status"], without["settings"]["device"], without["settings"]["dtype"]) == (
        "planned",
        "cpu",
        "float32",
    )
    assert planned("engine: hf", "device: cuda")["cells"][1]["status"] == "skipped"
    cuda = json.loads(command("doctor", "--json")[1])["can"]["cuda"]
    assert (cuda["ok"], "needs NVIDIA driver 580" in cuda["detail"]) == (False, True)


def test_doctor_says_which_of_a_specs_runs_can_be_made(command, project, run_spec):
    spec = project.spec(f"{REFERENCE}matrix: [{{engine: sglang, cuda: 12.1}}]")
    runs = json.loads(command("doctor", spec, "--json")[1])["runs"]
    assert [(run["ok"], run["detail"][:28]) for run in runs.values()] == [
        (True, "in float32 on cpu"),
        (False, "skipped: it asks for CUDA 12"),
    ]


def test_the_backend_that_is_used_and_the_free_memory_are_passed_on(plant, run_spec, tmp_path):
    plant([6000])
    cell = run_spec(f"checks: [base]\nstress: none\nmatrix: [{{{VLLM}}}]").cells[1]
    assert cell.loaded["attention"] == "FLASH_ATTN"
    assert "free: 0.75" in (tmp_path / "out" / cell.evidence["log"]).read_text()


def test_a_child_processs_error_is_the_cells_reason(plant, run_spec):
    plant([0])
    cell = run_spec(f"checks: [base]\nstress: none\nmatrix: [{{{VLLM}, env: {{FAKE: child}}}}]").cells[1]
    assert (cell.status, cell.reason) == ("crashed", "ValueError: no kernel image")


def test_old_sglang_gets_one_adapter_at_a_time(plant, run_spec, project):
    plant([0])
    project.adapter("other", r=2)
    entry = "{engine: sglang, packages: {sglang: 0.4.6}, dtype: float32, env: {FAKE: one-rank}}"
    cells = run_spec(f"checks: [adapter]\nstress: none\nadapters: {{a: good, b: other}}\nmatrix: [{entry}]").cells
    assert [cell.status for cell in cells] == ["agree"] * 4
