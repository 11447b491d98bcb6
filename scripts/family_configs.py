"""Writes a config and a tokenizer, but no weights, for each family of models: family_configs.py FOLDER

The configs are the defaults of transformers' classes, which are those of full-size models, and the tokenizer is the
embedded model's. It needs torch, transformers 5 and peft.
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file

EMBEDDED = Path(__file__).resolve().parent.parent / "matrix/specs/embedded/model"
TEXT = {"vocab_size": 640, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
QWEN_TOKENS = {
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
QWEN_IDS = {"vision_start_token_id": 600, "vision_end_token_id": 601, "image_token_id": 602, "video_token_id": 603}
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
DEEPSEEK = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "max_position_embeddings": 163840,
}
DEEPSEEK["rope_parameters"] = YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}


def qwen_wrapper(sections, **more):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections, "mrope_interleaved": True, **more}
    return {"text_config": TEXT | {"num_key_value_heads": 4, "rope_parameters": rope}, **QWEN_IDS}


#: Each family's class, and where its published models differ from that class's defaults.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {"num_key_value_heads": 8}),
    "mistral": ("MistralForCausalLM", {}),
    "qwen2.5": ("Qwen2ForCausalLM", {"num_key_value_heads": 8}),
    "qwen3": ("Qwen3ForCausalLM", {"hidden_size": 5120, "num_attention_heads": 64, "num_key_value_heads": 8}),
    "gemma2": ("Gemma2ForCausalLM", {"hidden_act": "gelu_pytorch_tanh"}),
    "gemma3": ("Gemma3ForCausalLM", {}),
    "phi3": ("Phi3ForCausalLM", {}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "mixtral": ("MixtralForCausalLM", {}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", {"head_dim": 128, "norm_topk_prob": True}),
    "gpt-oss": ("GptOssForCausalLM", {"swiglu_limit": 7.0}),
    "deepseek-v3": ("DeepseekV3ForCausalLM", DEEPSEEK),
    "glm-4.5": ("Glm4MoeForCausalLM", {"head_dim": 128, "attention_bias": True}),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", qwen_wrapper([11, 11, 10], partial_rotary_factor=0.25)),
    "qwen3-vl": ("Qwen3VLForConditionalGeneration", qwen_wrapper([24, 20, 20])),
    "gemma3-vl": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": TEXT,
            "vision_config": {"image_size": 224, "patch_size": 14, "vision_use_head": False},
            "boi_token_index": 600,
            "eoi_token_index": 601,
            "image_token_index": 602,
        },
    ),
}
QWEN_PIXELS = {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 65536}}
PROCESSORS = {
    "qwen": {
        "preprocessor_config.json": QWEN_PIXELS
        | {"image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor"},
        "video_preprocessor_config.json": QWEN_PIXELS
        | {"video_processor_type": "Qwen3VLVideoProcessor", "processor_class": "Qwen3VLProcessor"},
    },
    "gemm": {
        "preprocessor_config.json": {
            "image_processor_type": "Gemma3ImageProcessor",
            "processor_class": "Gemma3Processor",
        },
        "processor_config.json": {"processor_class": "Gemma3Processor"},
    },
}


def save_adapter(model, folder, **config):
    """In full size, as peft names and shapes its tensors. Only that counts for a miniature, so all values are 1."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", **config))
    adapted.peft_config["default"].save_pretrained(folder)
    shapes = {key.replace(".default", ""): tensor.shape for key, tensor in adapted.named_parameters() if "lora_" in key}
    tensors = {key: torch.ones(shape, dtype=torch.bfloat16, device="cpu") for key, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def write_family(name, folder):
    architecture, changes = FAMILIES[name]
    kind, wrapped = getattr(transformers, architecture), "text_config" in changes
    config = kind.config_class(**({} if wrapped else TEXT), **changes, architectures=[architecture], dtype="bfloat16")
    config.save_pretrained(folder / name)
    tokens = (QWEN_TOKENS if "qwen" in name else GEMMA_TOKENS) if wrapped else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDED, extra_special_tokens=tokens)
    if tokens is GEMMA_TOKENS:
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks them up.
    tokenizer.save_pretrained(folder / name)
    for file, content in PROCESSORS[name[:4]].items() if wrapped else ():
        (folder / name / file).write_text(json.dumps(content))
    with torch.device("meta"):
        if wrapped and type(config.text_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            text = transformers.AutoModelForCausalLM.from_config(config.text_config)
            save_adapter(text, folder / "adapters/text_class", target_modules=["q_proj", "v_proj"])
        if name == "qwen3.5":
            save_adapter(kind(config), folder / "adapters/qkv_without_z", target_modules=["in_proj_qkv"])


if __name__ == "__main__":
    for family in sys.argv[2:] or FAMILIES:
        write_family(family, Path(sys.argv[1], family))
