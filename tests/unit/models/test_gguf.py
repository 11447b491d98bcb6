"""What is read in a user's GGUF file, and what is written for llama.cpp and Ollama."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest

from lora_parity.core.errors import InputError
from lora_parity.models.gguf.exports import inspect_merged, read_header
from lora_parity.models.gguf.go_template import go_template
from lora_parity.models.gguf.trainers_settings import DEFAULTS, STOP_TOKENS, TEMPLATE, TrainersText, instructions_for
from lora_parity.spec.gguf.exports import Export
from support import gguf_files

SIZE = 128
CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}<s>system\nBe kind</s>{% endif %}"
    "<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n."
)


@pytest.fixture
def problems_of(tmp_path):
    """Gives a function that merges an update into one weight as it is told to, and returns the problems by code."""
    from safetensors.numpy import save_file

    random = np.random.default_rng(0)
    weight = random.normal(0, 0.02, (SIZE, SIZE)).astype(ml_dtypes.bfloat16)
    config = {"model_type": "llama", "hidden_size": SIZE, "num_attention_heads": 4, "num_hidden_layers": 1}
    for name in ("model", "adapter"):
        (tmp_path / name).mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    save_file({"model.layers.0.self_attn.q_proj.weight": weight}, tmp_path / "model/model.safetensors")
    lora = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(lora))

    def call(tensor_type, size, scale=1, rounded=None):
        a = random.normal(0, 0.5, (4, SIZE)).astype(np.float32)
        b = random.normal(0, size, (SIZE, 4)).astype(np.float32)
        key = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
        save_file({key.format("A"): a, key.format("B"): b}, tmp_path / "adapter/adapter_model.safetensors")
        base = weight.astype(np.float32)
        if rounded == "Q8_0":
            base = gguf.dequantize(gguf.quantize(base, gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0)
        merged = base + scale * b @ a
        if rounded == "bfloat16":
            merged = merged.astype(ml_dtypes.bfloat16).astype(np.float32)
        # The converter pairs the rows that RoPE turns together.
        paired = merged.reshape(4, 2, SIZE // 8, SIZE).swapaxes(1, 2).reshape(SIZE, SIZE)
        file = gguf_files.written(tmp_path / "merged.gguf", {"blk.0.attn_q.weight": paired}, tensor_type)
        problems = inspect_merged(Export("merged.gguf", file), tmp_path / "model", tmp_path / "adapter")
        return {problem.code: problem.fields for problem in problems}

    return call


@pytest.mark.parametrize("tensor_type", ["F32", "F16", "Q8_0", "Q4_0"])
def test_a_right_merge_has_no_problem_and_a_wrong_scale_is_named(problems_of, tensor_type):
    assert problems_of(tensor_type, size=0.004) == {}
    assert problems_of(tensor_type, size=0.004, scale=0) == {"merge_missing": {}}
    assert problems_of(tensor_type, size=0.004, scale=2) == {"merge_twice": {}}
    assert problems_of(tensor_type, size=0.008, scale=0.5)["merge_scaled"]["factor"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("tensor_type", "rounded"), [("F16", "bfloat16"), ("Q8_0", "Q8_0")])
def test_a_fine_update_is_lost_only_in_weights_that_were_rounded_before(problems_of, tensor_type, rounded):
    fields = problems_of(tensor_type, size=2e-5, rounded=rounded)["export_rounded"]
    assert fields["actual"] == rounded.lower() and fields["share"] > 0.4
    assert problems_of(tensor_type, size=2e-5) == {}


def test_a_header_tells_the_kind_and_the_type_or_that_the_file_is_cut_short(tmp_path):
    file = gguf_files.written(tmp_path / "a.gguf", {"w": np.ones((2, 32), np.float32)}, "Q8_0", kind="adapter")
    assert read_header(Export("a.gguf", file)) == {"kind": "adapter", "type": "q8_0"}
    whole = file.read_bytes()
    for length in range(4, len(whole) - 32, 7):
        file.write_bytes(whole[:length])
        with pytest.raises(InputError, match="cut short"):
            read_header(Export("a.gguf", file))


def test_a_template_of_fixed_texts_is_written_in_go_with_its_default_system_prompt():
    assert go_template(CHATML, {}) == (
        '{{ $last := "" }}{{ range .Messages }}{{ if eq .Role "assistant" }}</s><s>assistant\n'
        '{{ else if eq $last "assistant" }}</s><s>user\n{{ else if eq .Role "system" }}<s>system\n'
        '{{ else if eq $last "system" }}</s><s>user\n{{ else }}<s>system\nBe kind</s><s>user\n{{ end }}'
        "{{ .Content }}{{ $last = .Role }}{{ end }}</s><s>assistant\n."
    )
    assert "{{ else }}system\nBe kind" in go_template(CHATML, {}, added_start="<s>")


def test_a_templates_own_text_is_no_code_in_go_and_ends_no_quotes():
    written = go_template('{% for m in messages %}{{ \'{{ .System }}\' }}{{ m.content }}{% endfor %}"""', {})
    assert "{{ .System }}" not in written and '""' not in written.replace('$last := ""', "")


@pytest.mark.parametrize(
    "jinja",
    [
        "{% for m in messages %}Turn {{ loop.index }}: {{ m.content }}{% endfor %}",
        "{{ messages[-1].content }}",
        "{{ raise_exception('no') }}",
    ],
)
def test_no_template_is_made_up_for_one_that_is_not_fixed_text(jinja):
    assert go_template(jinja, {}) is None


def test_a_modelfile_gets_the_trainers_stop_tokens_and_defaults(tmp_path):
    tokens = [{"id": 1, "content": "<s>"}, {"id": 2, "content": "</s>"}, {"id": 3, "content": "<stop>"}]
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": tokens}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    generation = {"eos_token_id": [3], "do_sample": True, "temperature": 0.3, "repetition_penalty": 1.2}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    trainer = TrainersText.read(tmp_path, tmp_path, tmp_path, {})
    lines = []
    for part in (TEMPLATE, STOP_TOKENS, DEFAULTS):
        lines += [one.text.removeprefix("PARAMETER ") for one in instructions_for(trainer, part, 0, with_sampling=True)]
    assert lines == [
        *('TEMPLATE "{{ .Prompt }}"', 'stop "</s>"', 'stop "<stop>"', "repeat_penalty 1.2", "temperature 0.3"),
        *("top_k 50", "top_p 1.0", "min_p 0.0", "repeat_last_n -1"),
    ]
