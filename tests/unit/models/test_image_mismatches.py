"""What the files and a command show of a server for images, through `check --quick`."""

import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lora_parity import api
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.image_modules import image_modules
from lora_parity.models.processors import image_settings, trainers_processor_files
from lora_parity.models.small_adapter import needs_of, outline_of
from support import serving
from support.serving import IMAGE_SETTINGS, IMAGE_TEMPLATE, SGLANG, VLLM, WIDTH, look


def write(path, content):
    path.write_text(json.dumps(content))


def add_module(adapter, module, b_value=1):
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors[f"base_model.model.model.{module}.lora_A.weight"] = np.ones((8, WIDTH), np.float32)
    tensors[f"base_model.model.model.{module}.lora_B.weight"] = np.full((WIDTH, 8), b_value, np.float32)
    save_file(tensors, adapter / "adapter_model.safetensors")


@pytest.fixture
def model(tmp_path):
    serving.write_vision_model(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture(autouse=True)
def adapter(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    serving.write_adapter(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_a_trained_tower_needs_vllms_flag(adapter):
    add_module(adapter, "visual.blocks.3.attn.qkv")
    problems, suggested = look(VLLM)
    assert problems["tower_ignored"]["ignored"] == ["visual.blocks.*.attn.qkv"]
    assert suggested == [*shlex.split(VLLM), "--enable-tower-connector-lora"]
    assert look(shlex.join(suggested)) == ({}, None)


def test_a_tower_that_training_on_text_left_at_zero_needs_nothing(adapter):
    add_module(adapter, "vision_tower.encoder.layers.0.self_attn.q_proj", b_value=0)
    assert image_modules(AdapterFiles.read(adapter)) == {}
    assert look(VLLM) == ({}, None)


def test_a_miniatures_tower_reaches_past_the_first_trained_layer(adapter):
    add_module(adapter, "visual.blocks.1.attn.qkv", b_value=0)
    add_module(adapter, "visual.blocks.20.attn.qkv")
    assert needs_of(outline_of(adapter), {"num_hidden_layers": 2}).encoder_layers == 22


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        (VLLM, "--mm-processor-kwargs", {"min_pixels": 100, "max_pixels": 500}),
        (SGLANG, "--mm-process-config", {"image": {"min_pixels": 100, "max_pixels": 500}}),
    ],
)
def test_the_trainers_settings_for_images_are_given_to_the_server(adapter, command, flag, value):
    saved = {"size": {"shortest_edge": 100, "longest_edge": 500}, "patch_size": 14, "do_resize": True}
    write(adapter / "processor_config.json", {"image_processor": saved})
    problems, suggested = look(command)
    assert problems["processor_unused"]["served"] == "min_pixels=100, max_pixels=9000"
    assert (suggested[-2], json.loads(suggested[-1])) == (flag, value)
    assert look(shlex.join(suggested)) == ({}, None)


def test_the_same_settings_in_another_spelling_are_no_mismatch(adapter):
    write(adapter / "preprocessor_config.json", {"size": {"shortest_edge": 100, "longest_edge": 9000}, "resample": 3})
    assert look(VLLM) == ({}, None)


def test_settings_that_only_the_command_has_are_taken_away():
    assert look(f"""{VLLM} --mm-processor-kwargs '{{"max_pixels": 500}}'""")[1] == shlex.split(VLLM)


@pytest.mark.parametrize("flag", ["--language-model-only", """--limit-mm-per-prompt '{"image": 0}'"""])
def test_a_flag_that_turns_images_off_is_named(flag):
    problems, suggested = look(f"{VLLM} {flag}")
    assert (list(problems), suggested) == (["images_off"], shlex.split(VLLM))


def test_sglang_must_be_told_to_give_gemma_images(model):
    write(model / "config.json", json.loads((model / "config.json").read_text()) | {"model_type": "gemma3"})
    assert look(SGLANG)[1] == [*shlex.split(SGLANG), "--enable-multimodal"]


def test_a_template_without_a_place_for_images_is_a_doubt(tmp_path):
    (tmp_path / "text.jinja").write_text(IMAGE_TEMPLATE.replace("<img>", ""))
    (server,) = api.check("./adapter", quick=True, serve=f"{VLLM} --chat-template text.jinja")["servers"]
    assert [doubt["code"] for doubt in server["doubts"]] == ["template_drops_image"]


def test_a_merge_gets_the_trainers_processor_in_both_places_that_are_read(adapter, model):
    write(model / "processor_config.json", {"image_processor": IMAGE_SETTINGS, "video_processor": {"fps": 2}})
    write(adapter / "preprocessor_config.json", IMAGE_SETTINGS | {"max_pixels": 500})
    files = trainers_processor_files(adapter, model)
    assert files["processor_config.json"]["video_processor"] == {"fps": 2}
    for name, content in files.items():
        write(model / name, content)
    assert image_settings(model) == image_settings(adapter)
    assert files["preprocessor_config.json"]["max_pixels"] == 500


def test_the_tables_faults_with_images_are_known_for_the_architecture(adapter, model):
    config = json.loads((model / "config.json").read_text())
    write(model / "config.json", config | {"architectures": ["LlavaForConditionalGeneration"]})

    def known():
        return {(fault["feature"], fault["engine"]) for fault in api.check("./adapter", quick=True)["known"]}

    assert known() >= {("images", "sglang")}
    assert ("tower", "vllm") not in known()
    add_module(adapter, "vision_tower.encoder.layers.0.self_attn.q_proj")
    assert ("tower", "vllm") in known()
