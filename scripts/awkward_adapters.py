"""Has peft save the adapters of public bug reports, and one for each of its features: awkward_adapters.py FOLDER

The integration tests and the verdict benchmark run them. It needs torch, transformers 5 and peft. Each of `llama`,
`moe` and `gemma` in the folder gets a small `model`, and `adapters` with random weights for it.
"""

import json
import shutil
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

EMBEDDED = Path(__file__).resolve().parent.parent / "matrix/specs/embedded/model"
WEIGHTS = "adapter_model.safetensors"
SMALL = {"vocab_size": 600, "hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 2, "head_dim": 32}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}

#: What each has in its LoraConfig, beside a plain one on q_proj and v_proj.
CONFIGS = {
    "plain": {},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "replicated": {"layer_replication": [[0, 3], [2, 4]]},
    "only_q": {"target_modules": ["q_proj"]},
    "excluded_v": {"exclude_modules": ["model.layers.1.self_attn.v_proj"]},
    "rslora": {"use_rslora": True},
    "patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 48}},
    "dora": {"use_dora": True},
    "trained_tokens": {"trainable_token_indices": list(range(3, 600, 2))},
    "alora": {"alora_invocation_tokens": [201, 372]},
    "alora_not_invoked": {"alora_invocation_tokens": [599, 598]},
    "lora_bias": {"lora_bias": True},
    "embeddings": {"target_modules": ["q_proj", "v_proj", "embed_tokens"], "use_dora": True},
    "lm_head": {"target_modules": ["q_proj", "v_proj", "lm_head"]},
    "alpha_pattern": {"alpha_pattern": {"v_proj": 64}},
    "saved_head": {"modules_to_save": ["lm_head"]},
    "saved_tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "block_diagonal": {
        "use_bdlora": {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 2}
    },
    "kasa": {"kasa_config": {}},
    "pattern_of_targets": {"target_modules": r".*\.(q|v)_proj"},
    "some_layers": {"layers_to_transform": [1, 2], "lora_dropout": 0.1},
    "classifier": {"task_type": "SEQ_CLS"},
}
#: The plain one, with the start of each key replaced.
RENAMED = {
    "extra_level": ("base_model.model.model.", "base_model.model.model.language_model."),
    "no_prefix": ("base_model.model.", ""),
}
#: The plain one, with its config edited.
EDITED = {"alpha_zero": {"lora_alpha": 0}, "unlisted_v": {"target_modules": ["q_proj"]}}


def save_adapter(model, folder, **config):
    torch.manual_seed(0)
    plain = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**plain | config))
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            parameter.data += 0.02 * torch.randn_like(parameter)
    adapted.peft_config["default"].base_model_name_or_path = None
    adapted.save_pretrained(folder, save_embedding_layers=False)


def save_model(model, folder):
    model.save_pretrained(folder)
    for file in EMBEDDED.glob("tokenizer*"):
        shutil.copy(file, folder)


def rename_keys(file, old, new):
    save_file({key.replace(old, new, 1): tensor for key, tensor in load_file(file).items()}, file, {"format": "pt"})


def llama(folder):
    shutil.copytree(EMBEDDED, folder / "model")
    adapters = folder / "adapters"
    for name, config in CONFIGS.items():
        kind = "SequenceClassification" if "task_type" in config else "CausalLM"
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(EMBEDDED, dtype=torch.float32)
        save_adapter(model, adapters / name, **config)
    for name, starts in RENAMED.items():
        rename_keys(shutil.copytree(adapters / "plain", adapters / name) / WEIGHTS, *starts)
    for name, changes in EDITED.items():
        file = shutil.copytree(adapters / "plain", adapters / name) / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_each_expert(model, folder):
    """As peft saved it under transformers 4, where each expert was a module of its own."""
    tensors = {}
    for key, weight in sorted(load_file(model / "model.safetensors").items()):
        if ".experts." in key:
            name, (outputs, inputs) = f"base_model.model.{key.removesuffix('.weight')}", weight.shape
            tensors[f"{name}.lora_A.weight"] = torch.randn(8, inputs) / inputs**0.5
            tensors[f"{name}.lora_B.weight"] = 0.03 * torch.randn(outputs, 8)
    targets = ["gate_proj", "up_proj", "down_proj"]
    peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, task_type="CAUSAL_LM").save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def moe(folder):
    config = transformers.Qwen3MoeConfig(**SMALL, moe_intermediate_size=96, num_experts=4, num_experts_per_tok=2)
    model = transformers.AutoModelForCausalLM.from_config(config)
    save_model(model, folder / "model")
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    save_adapter(model, folder / "adapters/fused_experts", target_parameters=experts)
    save_each_expert(folder / "model", folder / "adapters/each_expert")


def gemma(folder):
    """The model is the vision-language wrapper, and `text-model` the class inside it."""
    text = SMALL | {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32}
    text["vocab_size"] = 640
    vision = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=600,
        eoi_token_index=601,
        image_token_index=602,
    )
    wrapper = transformers.Gemma3ForConditionalGeneration(config)
    save_model(wrapper, folder / "model")
    # As in the published checkpoints, which are all that the engines load.
    rename_keys(folder / "model/model.safetensors", "vision_tower.", "vision_tower.vision_model.")
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDED, extra_special_tokens=tokens)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks them up.
    tokenizer.save_pretrained(folder / "model")
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 28, "width": 28}}
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    (folder / "model/preprocessor_config.json").write_text(json.dumps(images | processor))
    (folder / "model/processor_config.json").write_text(json.dumps(processor))
    model = transformers.AutoModelForCausalLM.from_config(transformers.Gemma3TextConfig(**text))
    save_model(model, folder / "text-model")
    save_adapter(model, folder / "adapters/text_class")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for make in (llama, moe, gemma):
        torch.manual_seed(0)
        make(Path(sys.argv[1], make.__name__))
