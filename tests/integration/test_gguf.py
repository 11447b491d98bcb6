"""The real llama.cpp and Ollama, with llama.cpp's converters: healthy files, and each fault at F16 and at Q8_0."""

import json
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file

from integration.tool import ON_THE_CPU, SPECS
from support import gguf_files

REFERENCE = {"engine": "hf", "packages": {"torch": "2.13.0", "transformers": "5.19.0", "peft": "0.22.0"}}
RELEASES = {"llama.cpp": "9222", "ollama": "0.24.0"}
TYPES = ("none", "q8_0")
TICKETS = [json.loads(line)["prompt"] for line in (SPECS / "ticket-router/cases.jsonl").read_text().splitlines()]
WITH_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<|start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<|start|>": {"id": "<|start|>", "ids": [1], "tokens": ["<|start|>"]}},
}


def entry(engine, **keys):
    return {"engine": engine, "packages": {engine: RELEASES[engine]}, **keys}


def both_engines(*types):
    return [entry(engine, settings={"quantization": list(types)}) for engine in RELEASES]


def write_cases(path, prompts):
    rows = [{"prompt": prompt} if isinstance(prompt, str) else {"messages": prompt} for prompt in prompts]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_spec(path, matrix, **keys):
    spec = {"model": "./model", "adapters": {"router": "./adapter"}, "cases": "./cases.jsonl", "stress": "none"}
    spec |= {"generation": {"max_new_tokens": 8}, "reference": REFERENCE, "matrix": matrix, **keys}
    path.write_text(yaml.safe_dump(spec, sort_keys=False))
    return path


def outcome(cell):
    return cell["status"], cell["cause"] and cell["cause"]["code"]


def rewrite_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """The embedded model with a BOS, a long context, and a stop token that llama.cpp doesn't know by its text."""
    folder = tmp_path_factory.mktemp("gguf")
    model = shutil.copytree(SPECS / "embedded/model", folder / "model")
    shutil.copytree(SPECS / "embedded/adapter", folder / "adapter")
    for file in model.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|end|>", "<|done|>"))
    rewrite_json(model / "tokenizer.json", post_processor=WITH_BOS)
    rewrite_json(model / "config.json", max_position_embeddings=8192)
    chats = [
        [{"role": "user", "content": "My parcel is late."}],
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "I was charged twice."}],
    ]
    write_cases(folder / "cases.jsonl", [*TICKETS[:3], "Order 1234567,  5 weeks!\n\n- I'VE paid $89.50.\n", *chats])
    return folder


@pytest.fixture(scope="module")
def exported(work, tool):
    """For each type, the folder into which `fix` has written model.gguf, adapter.gguf and a Modelfile."""
    for name in TYPES:
        spec = write_spec(work / "export.yaml", both_engines(name), checks=["tokens", "greedy"])
        assert tool.json("fix", spec, "--out", name, *ON_THE_CPU, cwd=work)["proved"]
    return {name: work / name for name in TYPES}


def served(folder, name, model, *, flags="", instructions=None):
    """Returns an entry for each engine that serves this model file with the folder's adapter."""
    right_instructions = (folder / "Modelfile").read_text().split("\n", 2)[2]
    modelfile = folder.parent / f"{folder.name}-{name}.Modelfile"
    own_instructions = right_instructions if instructions is None else instructions(right_instructions)
    modelfile.write_text(f"FROM {model}\nADAPTER {folder}/adapter.gguf\n{own_instructions}")
    command = f"llama-server -m {model} --lora {folder}/adapter.gguf {flags}"
    return [entry("llama.cpp", serve=command), entry("ollama", serve=f"@{modelfile}")]


def test_a_healthy_adapter_agrees_and_quantising_is_only_a_cost(work, job):
    result = job("run", write_spec(work / "healthy.yaml", both_engines("none", "q8_0", "q4_k_m")))
    cells = result["cells"][1:]
    assert [cell["loaded"]["gguf"]["type"] for cell in cells] == 2 * ["f16", "q8_0", "q4_k_m"]
    assert {cell["packages"]["llama-cpp-python"] for cell in cells} == {cells[0]["packages"]["llama-cpp-python"]}
    for cell in cells:
        figures = cell["checks"]["adapter"]
        low, high = figures["retained_interval"]
        assert 0.85 < low <= figures["retained"] <= high < 1.15
        assert cell["status"] == "agree" or (cell["status"], cell["loaded"]["precision"]) == ("inconclusive", "5-bit")
    gaps = [cell["checks"]["adapter"]["mean_abs"] for cell in cells[:3]]
    assert gaps == sorted(gaps) and gaps[0] < 0.005
    assert [cell["not_measured"] for cell in cells[::3]] == [[], ["text"]]
    assert "the smallest file that keeps the fine-tune" in result["markdown"]


@pytest.mark.parametrize("seeds", [2, pytest.param(10, marks=pytest.mark.extra)])
def test_no_healthy_adapter_differs_through_quantising_however_weak_it_is(work, job, seeds):
    """These move the logprobs only a few times as far as Q8_0 does, and about as far as Q4_K_M."""
    adapters = {f"seed-{seed}": {"synthetic": "plain", "seed": seed} for seed in range(seeds)}
    checks = ["base", "adapter", "greedy"]
    spec = write_spec(work / "seeds.yaml", both_engines("q8_0", "q4_k_m"), adapters=adapters, checks=checks)
    cells = [cell for cell in job("run", spec)["cells"] if not cell["reference"]]
    assert len(cells) == 4 * seeds and all("retained" in cell["checks"]["adapter"] for cell in cells)
    assert {cell["status"] for cell in cells} <= {"agree", "inconclusive"}


def test_what_a_file_or_a_modelfile_has_lost_is_named(work, exported, job):
    faults = {
        "export_template": ({"tokenizer.chat_template": None}, lambda text: text[text.index("PARAMETER") :]),
        "export_stop_token": (
            {"tokenizer.ggml.eos_token_id": 0},
            lambda text: text.replace('stop "<|done|>"', "seed 1"),
        ),
        "export_bos_lost": ({"tokenizer.ggml.add_bos_token": False}, None),
        "export_pre_tokenizer": ({"tokenizer.ggml.pre": "qwen2"}, None),
    }
    matrix = []
    for folder in exported.values():
        for code, (keys, instructions) in faults.items():
            model = gguf_files.edited(folder / "model.gguf", work / f"{folder.name}-{code}.gguf", keys)
            matrix += served(folder, code, model, instructions=instructions)
    cells = job("run", write_spec(work / "lost.yaml", matrix, checks=["tokens", "greedy"]))["cells"][1:]
    assert list(map(outcome, cells)) == [("differs", code) for _ in TYPES for code in faults for _ in RELEASES]


@pytest.mark.extra
def test_a_context_that_is_too_short_is_named(work, exported, job):
    """Ollama has its own default here, which is 4,096 without a GPU. llama.cpp's is the model's, so it is given one."""
    write_cases(work / "long.jsonl", [TICKETS[0] * 160])
    servers = [served(folder, "context", folder / "model.gguf", flags="-c 4096") for folder in exported.values()]
    cells = []
    for matrix, checks in zip(zip(*servers, strict=True), (["tokens", "greedy"], ["tokens"]), strict=True):
        spec = write_spec(work / "context.yaml", list(matrix), cases="./long.jsonl", checks=checks)
        cells += job("run", spec)["cells"][1:]
    assert list(map(outcome, cells)) == 2 * [("unsupported", "context_cut")] + 2 * [("differs", "context_cut")]
    assert {cell["cause"]["fields"]["count"] for cell in cells} == {4096}


def test_a_scale_or_a_feature_that_is_lost_in_conversion_is_named(work, job):
    expected = {
        "rslora": ("differs", "scaling_lost"),
        "modules_to_save": ("differs", "feature_lost"),
        "dora": ("unsupported", "feature_refused"),
    }
    adapters = {kind: {"synthetic": kind} for kind in expected}
    spec = write_spec(work / "features.yaml", both_engines(*TYPES), adapters=adapters, checks=["base", "adapter"])
    cells = [cell for cell in job("run", spec)["cells"] if not cell["reference"]]
    assert list(map(outcome, cells)) == 4 * list(expected.values())


@pytest.mark.extra
def test_an_update_that_merging_has_rounded_away_is_named(work, exported, job):
    weak = shutil.copytree(work / "adapter", work / "weak")
    rewrite_json(weak / "adapter_config.json", lora_alpha=0.01)
    matrix = []
    for folder in exported.values():
        merged = work / f"{folder.name}-rounded.gguf"
        gguf_files.merged_after_rounding(folder / "model.gguf", folder / "adapter.gguf", merged, scale=0.01 / 8)
        matrix += [entry(engine, adapters={"router": {"merged": str(merged)}}) for engine in RELEASES]
    spec = write_spec(work / "rounded.yaml", matrix, adapters={"router": "./weak"}, checks=["base", "adapter"])
    cells = job("run", spec)["cells"][1:]
    assert [cell["cause"]["code"] for cell in cells] == 4 * ["export_rounded"]
    assert [cell["cause"]["fields"]["actual"] for cell in cells] == ["bfloat16", "bfloat16", "q8_0", "q8_0"]
    assert "agree" not in {cell["status"] for cell in cells}


def test_a_modelfile_without_the_adapters_template_is_caught_and_fix_writes_one_that_agrees(work, exported, tool):
    adapter = shutil.copytree(work / "adapter", work / "own-template")
    for file in (work / "model").glob("tokenizer*"):
        shutil.copy(file, adapter)
    template = "{{ bos_token }}{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n{% endfor %}### Response:\n"
    (adapter / "chat_template.jinja").write_text(template.replace("}}\n", "}}{{ '\\n' }}") + "\n")
    (work / "Modelfile").write_text("FROM ./none/model.gguf\nADAPTER ./none/adapter.gguf\n")
    check = ["check", adapter, "--model=./model", "--engine=ollama==0.24.0", *ON_THE_CPU]

    cell = tool.json(*check, "--serve=@Modelfile", "--out=checked", cwd=work)["cells"][1]
    assert outcome(cell) == ("differs", "export_template") and cell["remedy"]["proved"]
    assert cell["cause"]["fields"]["trained"].startswith("<|start|>### user:\n")

    assert tool.json("fix", "checked/check.yaml", "--out=fixed", *ON_THE_CPU, cwd=work)["proved"]
    assert [file.name for file in (work / "fixed").glob("[!.]*")] == ["Modelfile"]
    printed = tool.call(*check, "--serve=@fixed/Modelfile", "--out=again", "--strict", cwd=work).stdout
    assert printed.startswith("Your server will answer as your trainer did")


@pytest.mark.extra
def test_check_mends_a_lost_scale_with_a_new_adapter_and_the_users_own_model(work, exported, tool):
    adapter = shutil.copytree(work / "adapter", work / "rslora")
    rewrite_json(adapter / "adapter_config.json", use_rslora=True)
    command = "llama-server -m q8_0/model.gguf --lora q8_0/adapter.gguf --port 8080 --api-key hunter2 -c 2048"
    check = ["check", adapter, "--model=./model", "--engine=llama.cpp==9222", "--out=scaled", *ON_THE_CPU]
    cell = tool.json(*check, "--serve", command, cwd=work)["cells"][1]
    assert outcome(cell) == ("differs", "scaling_lost")
    assert (cell["remedy"]["proved"], cell["remedy"]["repairs"]) == (True, ["rslora", "gguf_adapter"])
    assert cell["remedy"]["command"][-6:] == ["--port", "8080", "--api-key", "<secret>", "-c", "2048"]
    assert subprocess.run(["grep", "-r", "hunter2", work / "scaled"], check=False).returncode == 1


@pytest.mark.extra
def test_a_merged_file_is_judged_in_a_type_that_ollama_cannot_make_a_base_model_of(work, tool, job):
    spec = write_spec(
        work / "merge.yaml", [entry("llama.cpp", settings={"quantization": "q5_k_m"})], checks=["adapter"]
    )
    assert tool.json("fix", spec, "--merge", "--out=q5", *ON_THE_CPU, cwd=work)["proved"]
    matrix = [entry("ollama", adapters={"router": {"merged": "./q5/model.gguf"}})]
    cell = job("run", write_spec(work / "merged.yaml", matrix, checks=["base", "adapter"]))["cells"][1]
    assert (cell["status"], cell["loaded"]["gguf"]["type"]) == ("agree", "q5_k_m")


@pytest.mark.extra
def test_fix_merges_where_ollama_takes_no_adapter(tmp_path, work, tool):
    """Ollama runs a Qwen3 in an engine of its own, which has no LoRA."""

    model = shutil.copytree(work / "model", tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    for layer in range(4):
        for norm in ("q_norm", "k_norm"):
            weights[f"model.layers.{layer}.self_attn.{norm}.weight"] = np.ones(32, ml_dtypes.bfloat16)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    rewrite_json(model / "config.json", model_type="qwen3", architectures=["Qwen3ForCausalLM"], head_dim=32)
    cases = SPECS / "ticket-router/four-cases.jsonl"
    check = ["check", work / "adapter", "--model", model, "--engine=ollama==0.24.0", "--cases", cases]
    cell = tool.json(*check, "--out", tmp_path / "out", *ON_THE_CPU)["cells"][1]
    assert cell["checks"]["adapter"]["cause"]["code"] == "takes_no_adapter"
    assert cell["remedy"]["proved"] and "merge" in cell["remedy"]["repairs"]
