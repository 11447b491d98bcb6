"""Adapters of vision-language models, on cases with images. The models are miniatures of full-size ones."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from safetensors.numpy import save_file

import awkward
from integration import by_hand
from integration.tool import ON_THE_CPU
from lora_parity.core.cache import Cache
from lora_parity.models.fetch import generated_folder
from lora_parity.models.tensors import tensors_in
from support.images import turned_photo, with_transparency

FAMILIES = ("qwen2.5-vl", "qwen3-vl", "gemma3-vl", "llava")
REFERENCE = {"engine": "hf", "packages": {"torch": "2.13.0", "transformers": "5.19.0", "peft": "0.22.0"}}
VLLM = {"engine": "vllm", "packages": {"vllm": "0.32.0"}}
SGLANG = {"engine": "sglang", "packages": {"sglang": "0.5.20"}}
LADDER = ["tokens", "base", "adapter", "greedy"]
TOWER_MODULES = ["visual.blocks.*.attn.proj", "visual.blocks.*.attn.qkv"]


def write_spec(folder, model, adapters, matrix, **keys):
    """A spec with one case of text, and unless `keys` say otherwise the built-in images."""
    (folder / "text.jsonl").write_text('{"messages": [{"role": "user", "content": "My parcel is late."}]}\n')
    spec = {
        "model": str(model),
        "adapters": {Path(adapter).name: str(adapter) for adapter in adapters},
        "cases": {"path": "text.jsonl", "images": "drawn"},
        "generation": {"max_new_tokens": 4},
        "checks": LADDER,
        "stress": "none",
        "reference": REFERENCE,
        "matrix": matrix,
    }
    (folder / "matrix.yaml").write_text(json.dumps(spec | keys))
    return folder / "matrix.yaml"


def verdicts(matrix):
    """The status and the cause of each cell but the reference's."""
    return [(cell["status"], (cell["cause"] or {}).get("code")) for cell in matrix["cells"] if not cell["reference"]]


@pytest.fixture(scope="module")
def families(tmp_path_factory, with_peft):
    """For each family, a full-size model without weights, and adapters for it."""
    folder = tmp_path_factory.mktemp("families")
    with_peft(awkward.MAKER.with_name("family_configs.py"), folder, *FAMILIES)
    return folder


def on_miniature(job, families, folder, family, adapters, matrix, **keys):
    adapters = [families / family / "image-adapters" / name for name in adapters]
    return job("run", write_spec(folder, families / family / family, adapters, matrix, miniature=True, **keys))


@pytest.fixture(scope="module")
def small(job, families, cache, tmp_path_factory):
    """A folder with Qwen2.5-VL's miniature as `model`, and its adapters. They count as trained ones from here on."""
    folder = tmp_path_factory.mktemp("small")
    adapters = ["language", "tower", "projector"]
    matrix = on_miniature(job, families, folder, "qwen2.5-vl", adapters, [], checks=["base"])
    made = Cache(cache)
    shutil.copytree(generated_folder(made, "miniatures", matrix["subject"]["model"]["digest"]), folder / "model")
    for name, digest in matrix["subject"]["adapters"].items():
        shutil.copytree(generated_folder(made, "adapters", digest), folder / name)
    return folder


def in_float32(file):
    return {key: tensor.read() for key, tensor in tensors_in([file]).items()}


def with_language_model(adapter, folder):
    """A copy of one of the small model's adapters that has the language model's updates too."""
    shutil.copytree(adapter, folder)
    weights = "adapter_model.safetensors"
    save_file(in_float32(adapter / weights) | in_float32(adapter.with_name("language") / weights), folder / weights)
    config = json.loads((adapter / "adapter_config.json").read_text())
    config |= {"target_modules": [*config["target_modules"], "q_proj", "v_proj"], "exclude_modules": None}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def check(tool, small, adapter, out, *options):
    arguments = [adapter, "--model", small / "model", "--engine=vllm==0.32.0", "--out", out, *ON_THE_CPU]
    return tool.json("check", *arguments, *options)


@pytest.mark.extra
@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_on_the_language_model_agrees_in_vllm(job, families, tmp_path, family):
    matrix = on_miniature(job, families, tmp_path, family, ["language"], [VLLM])
    assert [cell["status"] for cell in matrix["cells"]] == ["agree", "agree"]
    checks = matrix["cells"][1]["checks"]
    assert list(checks) == ["tokens", "image", "base", "adapter", "greedy"]
    assert checks["image"]["cases"] == 3
    assert checks["image"]["sizes_compared"] > 0
    # Two of the cases have the same text. Were they taken for one, the second would add no token.
    assert checks["base"]["tokens"] > 3 * 40


@pytest.mark.extra
@pytest.mark.parametrize(
    ("family", "status"),
    [("qwen2.5-vl", "agree"), ("qwen3-vl", "agree"), ("gemma3-vl", "crashed"), ("llava", "skipped")],
)
def test_sglang_has_a_verdict_or_its_own_error_for_each_family(job, families, tmp_path, family, status):
    matrix = on_miniature(job, families, tmp_path, family, ["language"], [SGLANG])
    assert matrix["cells"][1]["status"] == status


@pytest.mark.extra
def test_the_whole_ladder_runs_offline_and_through_both_servers(job, small, tmp_path):
    rows = [
        {"image": "a.png", "prompt": "Is it red?", "choices": ["yes", "no"], "expected": "yes"},
        {"images": ["a.png", "b.png"], "prompt": "<image> or <image>?", "choices": ["one", "two"], "expected": "two"},
    ]
    (tmp_path / "cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Image.new("RGB", (90, 60), "red").save(tmp_path / "a.png")
    Image.radial_gradient("L").save(tmp_path / "b.png")
    everything = [*LADDER, "batch", "task"]
    engines = [VLLM, SGLANG, VLLM | {"engine": "vllm-server"}, SGLANG | {"engine": "sglang-server"}]
    spec = write_spec(tmp_path, small / "model", [small / "language"], engines, cases="cases.jsonl", checks=everything)
    matrix = job("run", spec)
    assert verdicts(matrix) == [("differs", "neighbours_adapter_on_cpu"), ("agree", None)] * 2
    for cell in matrix["cells"]:
        assert {cell["checks"][name]["status"] for name in ("image", "adapter", "task")} == {"agree"}
        assert set(cell["checks"]["batch"]["failed_ways"]) <= {"unadapted"}


@pytest.mark.extra
def test_vllm_keeps_the_old_towers_features_of_an_image_unless_the_name_is_new(job, small, tmp_path):
    engines = [VLLM, VLLM | {"engine": "vllm-server"}]
    adapters = [small / "tower", small / "language"]
    matrix = job("run", write_spec(tmp_path, small / "model", adapters, engines, checks=["adapter", "swap"]))
    for tower, language in (matrix["cells"][2:4], matrix["cells"][4:]):
        assert (tower["cause"]["code"], tower["checks"]["swap"]["safe_ways"]) == ("stale_images", ["new_name"])
        assert (language["cause"]["code"], language["cause"]["fields"]["safe_way"]) == (
            "stale_cache",
            "reload_new_folder",
        )


def test_an_adapter_on_the_tower_differs_under_the_plain_command_and_the_remedy_agrees(tool, small, tmp_path):
    matrix = check(tool, small, small / "tower", tmp_path)
    assert verdicts(matrix) == [("differs", "tower_ignored")]
    assert matrix["cells"][1]["cause"]["fields"]["ignored"] == TOWER_MODULES
    assert matrix["remedy"]["proved"]
    assert [need["flag"] for need in matrix["remedy"]["added"]] == ["--enable-tower-connector-lora"]


@pytest.mark.extra
def test_a_projector_that_is_ignored_is_told_from_the_rest_of_the_adapter(tool, small, tmp_path):
    adapter = with_language_model(small / "projector", tmp_path / "both")
    matrix = check(tool, small, adapter, tmp_path / "out")
    assert verdicts(matrix) == [("differs", "tower_ignored")]
    assert matrix["cells"][1]["cause"]["fields"]["ignored"] == ["visual.merger.mlp.0", "visual.merger.mlp.2"]
    assert matrix["remedy"]["proved"]


@pytest.mark.extra
def test_a_running_server_is_asked_with_images(tool, small, tmp_path):
    spec = write_spec(tmp_path, small / "model", [small / "language"], [VLLM | {"engine": "vllm-server"}])
    tool.call("build", spec, *ON_THE_CPU)
    command = ["vllm", "serve", small / "model", "--enable-lora", "--lora-modules"]
    command += [f"{name}={small / name}" for name in ("language", "tower")]
    with by_hand.started(tool, spec, "vllm==0.32.0", command, tmp_path) as url:
        for name, verdict in {"language": ("agree", None), "tower": ("differs", "tower_ignored")}.items():
            options = [f"--model={small / 'model'}", f"--url={url}", f"--served-as={name}", f"--out={tmp_path / name}"]
            matrix = tool.json("check", small / name, *options, *ON_THE_CPU)
            assert verdicts(matrix) == [verdict]
            assert matrix["cells"][1]["checks"]["image"]["status"] == "agree"


def test_an_adapter_on_the_tower_is_not_agree_on_text_alone(job, small, tmp_path):
    adapter = with_language_model(small / "tower", tmp_path / "both")
    (cell,) = job("run", write_spec(tmp_path, small / "model", [adapter], [], cases="text.jsonl"))["cells"]
    assert {finding["status"] for finding in cell["checks"].values()} == {"agree"}
    assert (cell["status"], cell["cause"]["code"]) == ("inconclusive", "tower_unmeasured")


def with_fewer_pixels(adapter, model, folder):
    """A copy of an adapter whose trainer saved a processor that makes images smaller."""
    shutil.copytree(adapter, folder)
    settings = json.loads((model / "preprocessor_config.json").read_text()) | {"max_pixels": 20_000}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.extra
def test_the_trainers_processor_settings_are_named_and_the_remedy_agrees(tool, small, tmp_path):
    adapter = with_fewer_pixels(small / "language", small / "model", tmp_path / "smaller")
    matrix = check(tool, small, adapter, tmp_path / "out")
    assert verdicts(matrix) == [("differs", "processor_unused")]
    assert matrix["cells"][1]["failed_checks"][0] == "image"
    assert matrix["remedy"]["proved"]
    assert [need["flag"] for need in matrix["remedy"]["added"]] == ["--mm-processor-kwargs"]


@pytest.fixture(scope="module")
def awkward_images(job, small, tmp_path_factory):
    """Both engines on a photo with an EXIF tag, and on a transparent image. The cases have the same text."""
    folder = tmp_path_factory.mktemp("awkward")
    (folder / "photo.jpg").write_bytes(turned_photo())
    (folder / "logo.png").write_bytes(with_transparency())
    rows = [{"id": name, "image": name, "prompt": "What is this?"} for name in ("photo.jpg", "logo.png")]
    (folder / "cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return job("run", write_spec(folder, small / "model", [small / "language"], [VLLM, SGLANG], cases="cases.jsonl"))


def test_each_engines_own_way_of_reading_an_image_is_named(awkward_images):
    assert verdicts(awkward_images) == [("differs", "image_colours"), ("differs", "image_unturned")]
    vllm, sglang = awkward_images["cells"][1:]
    assert "on white" in vllm["cause"]["text"]
    assert vllm["checks"]["base"]["worst_case"] == "logo.png"
    assert sglang["checks"]["image"]["differing"] == ["photo.jpg"]


def test_explain_shows_what_each_side_made_of_the_image(tool, awkward_images):
    explanation = tool.json("explain", awkward_images["out"], "sglang")
    assert explanation["images"][0] == {
        "name": "photo.jpg",
        "reference": "24 tokens at 112x168",
        "cell": "24 tokens at 168x112",
    }


@pytest.mark.extra
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_repro_shows_a_fault_with_its_image(tool, awkward_images, small, tmp_path, engine):
    tool.call("repro", awkward_images["out"], engine, "--out", tmp_path / "repro")
    assert len(list(tmp_path.glob("repro/images/*"))) == 1
    assert tool.run_repro(tmp_path / "repro", MODEL=small / "model") == (1, "The fault shows.")


@pytest.mark.extra
def test_planted_faults_with_images_are_named(job, small, tmp_path):
    blind = shutil.copytree(small / "model", tmp_path / "blind")
    weights = in_float32(blind / "model.safetensors")
    weights["visual.merger.mlp.2.weight"] = 0 * weights["visual.merger.mlp.2.weight"]
    save_file(weights, blind / "model.safetensors", {"format": "pt"})
    template = (small / "model/chat_template.jinja").read_text()
    (tmp_path / "no-images.jinja").write_text(template.replace("<|vision_start|><|image_pad|><|vision_end|>", ""))
    serve = f"vllm serve {small / 'model'} --enable-lora --lora-modules language={small / 'language'}"
    entries = {
        "image_resized": VLLM
        | {"options": {"vllm": {"mm_processor_kwargs": {"min_pixels": 4096, "max_pixels": 20_000}}}},
        "image_resampled": VLLM | {"options": {"vllm": {"mm_processor_kwargs": {"resample": 2}}}},
        "image_ignored": VLLM | {"model": str(blind)},
        "template_drops_image": {"serve": f"{serve} --chat-template no-images.jinja", "packages": VLLM["packages"]},
        "images_off": {"serve": f"{serve} --language-model-only", "packages": VLLM["packages"]},
    }
    matrix = job("run", write_spec(tmp_path, small / "model", [small / "language"], list(entries.values())))
    assert [code for _, code in verdicts(matrix)] == list(entries)


@pytest.mark.extra
def test_a_tower_is_merged_with_the_trainers_processor_and_proved_in_sglang(tool, small, tmp_path):
    adapter = with_fewer_pixels(small / "tower", small / "model", tmp_path / "tower")
    spec = write_spec(tmp_path, small / "model", [adapter], [SGLANG, VLLM])
    repair = tool.json("fix", spec, "--merge", "--out=merged", *ON_THE_CPU, cwd=tmp_path)
    assert repair["proved"]
    assert json.loads((tmp_path / "merged/preprocessor_config.json").read_text())["max_pixels"] == 20_000
