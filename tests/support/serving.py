"""A model and an adapter as files, with a tokenizer and a generation config that a test can change."""

import json

import numpy as np
from safetensors.numpy import save_file

from lora_parity import api

BASE_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
OWN_TEMPLATE = "{% for m in messages %}### {{ m.content }}\n{% endfor %}###"
IMAGE_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<img>' }}{% endfor %}{% endif %}{% endfor %}"
)
IMAGE_SETTINGS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 100,
    "max_pixels": 9000,
    "patch_size": 14,
}
TOKENS = ["<end>", "<done>", "<pad>"]
WIDTH = 8
VLLM = "vllm serve ./model --enable-lora --lora-modules a=./adapter"
SGLANG = "python -m sglang.launch_server --model-path ./model --lora-paths a=./adapter"


def write_tokenizer(folder, template=BASE_TEMPLATE, eos="<end>", tokens=TOKENS, pad="<pad>"):
    added = [{"id": number, "content": token} for number, token in enumerate(tokens)]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos, "pad_token": pad}))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    if template:
        (folder / "chat_template.jinja").write_text(template)


def write_generation(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


def write_model(folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"vocab_size": 4, "eos_token_id": 0}))
    write_tokenizer(folder)


def write_vision_model(folder):
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps({"vocab_size": 4, "eos_token_id": 0, "vision_config": {"depth": 32}})
    )
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_SETTINGS))
    write_tokenizer(folder, IMAGE_TEMPLATE)


def write_adapter(folder, rank=8, modules=("q_proj", "k_proj", "v_proj", "o_proj"), model="model"):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "peft_version": "0.5.0", "base_model_name_or_path": model, "lora_alpha": 16}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"r": rank, "target_modules": list(modules)}))
    tensors = {}
    for module in modules:
        path = module if module == "lm_head" else f"model.layers.0.self_attn.{module}"
        tensors[f"base_model.model.{path}.lora_A.weight"] = np.ones((rank, WIDTH), np.float32)
        tensors[f"base_model.model.{path}.lora_B.weight"] = np.ones((WIDTH, rank), np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")


def look(serve, adapter="./adapter", **keywords):
    """Returns the problems that `check --quick` sees in a command, by their codes, and the words that it suggests."""
    (server,) = api.check(adapter, quick=True, serve=serve, **keywords)["servers"]
    return {problem["code"]: problem["fields"] for problem in server["problems"]}, server["suggested"]
