"""Writes a config and a tokenizer, but no weights, for each family of models: family_configs.py FOLDER

The configs are the defaults of transformers' classes, which are those of full-size models, and the tokenizer is the
embedded model's. A family that takes images also gets a processor, and adapters on each of its parts. It needs torch,
transformers 5 and peft.
"""

import json
import re
import sys
from dataclasses import dataclass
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
#: The embedded model's chat template, for messages whose content may be a list of texts and images.
IMAGE_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
DEEPSEEK = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "max_position_embeddings": 163840,
}
DEEPSEEK["rope_parameters"] = YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}


def qwen_wrapper(sections, **more):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections, **more}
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
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        qwen_wrapper([11, 11, 10], mrope_interleaved=True, partial_rotary_factor=0.25),
    ),
    "qwen3-vl": ("Qwen3VLForConditionalGeneration", qwen_wrapper([24, 20, 20], mrope_interleaved=True)),
    "gemma3-vl": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": TEXT,
            "vision_config": {"image_size": 224, "patch_size": 14, "vision_use_head": False},
            # As in the published models, 16 patches make one token.
            "mm_tokens_per_image": 16,
            "boi_token_index": 600,
            "eoi_token_index": 601,
            "image_token_index": 602,
        },
    ),
    "qwen2.5-vl": (
        "Qwen2_5_VLForConditionalGeneration",
        qwen_wrapper([16, 24, 24]) | {"vision_config": {"hidden_size": 1280, "out_hidden_size": 8192}},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": {"model_type": "clip_vision_model", "image_size": 84, "patch_size": 14},
            "image_token_index": 600,
            "image_seq_length": 36,
        },
    ),
}


@dataclass(frozen=True)
class Processor:
    """How a family's images get into a prompt."""

    #: The tokens that its tokenizer has for them, and what its chat template writes for one.
    tokens: dict
    mark: str
    files: dict


#: Published processors write these out. Without them vLLM would not normalise an image.
NORMALISED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def qwen_processor(name, video_processor, patch_size):
    shared = {"processor_class": name, "patch_size": patch_size, "size": {"shortest_edge": 4096, "longest_edge": 65536}}
    shared |= NORMALISED
    files = {
        "preprocessor_config.json": shared | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": shared | {"video_processor_type": video_processor},
    }
    return Processor(QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>", files)


QWEN3_PROCESSOR = qwen_processor("Qwen3VLProcessor", "Qwen3VLVideoProcessor", 16)
PROCESSORS = {
    "qwen3.5": QWEN3_PROCESSOR,
    "qwen3-vl": QWEN3_PROCESSOR,
    "qwen2.5-vl": qwen_processor("Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor", 14),
    "gemma3-vl": Processor(
        GEMMA_TOKENS,
        "<start_of_image>",
        {
            "preprocessor_config.json": {
                "image_processor_type": "Gemma3ImageProcessor",
                "processor_class": "Gemma3Processor",
                "size": {"height": 224, "width": 224},
                **NORMALISED,
            },
            "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        },
    ),
    "llava": Processor(
        {"image_token": "<image>"},
        "<image>\n",
        {
            "preprocessor_config.json": {
                "image_processor_type": "CLIPImageProcessor",
                "processor_class": "LlavaProcessor",
                "size": {"shortest_edge": 84},
                "crop_size": {"height": 84, "width": 84},
                **NORMALISED,
            },
            "processor_config.json": {
                "processor_class": "LlavaProcessor",
                "patch_size": 14,
                "num_additional_image_tokens": 1,
                "vision_feature_select_strategy": "default",
            },
        },
    ),
}
#: The adapters that are judged on images. Each lists modules, and leaves out their namesakes in the other parts.
IMAGE_ADAPTERS = {
    "language": {"target_modules": ["q_proj", "v_proj"], "exclude_modules": ".*vision_tower.*"},
    "tower": {"target_modules": ["q_proj", "v_proj", "attn.qkv", "attn.proj"], "exclude_modules": ".*language_model.*"},
    "projector": {
        "target_modules": ["mlp.0", "mlp.2", "merger.linear_fc1", "merger.linear_fc2", "linear_1", "linear_2"]
    },
}


def save_adapter(model, folder, **config):
    """In full size, as peft names and shapes its tensors. Only that counts for a miniature, so all values are 1."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", **config))
    adapted.peft_config["default"].save_pretrained(folder)
    shapes = {key.replace(".default", ""): tensor.shape for key, tensor in adapted.named_parameters() if "lora_" in key}
    tensors = {key: torch.ones(shape, dtype=torch.bfloat16, device="cpu") for key, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _named_in(model, targets):
    """Returns an adapter's config with only those of its targets that the model has."""
    modules = [name for name, _ in model.named_modules() if not re.fullmatch(targets.get("exclude_modules", ""), name)]
    present = [target for target in targets["target_modules"] if any(name.endswith(f".{target}") for name in modules)]
    return targets | {"target_modules": present}


def write_tokenizer_and_processor(processor, folder):
    tokens = processor.tokens if processor else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDED, extra_special_tokens=tokens)
    if tokens is GEMMA_TOKENS:
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks them up.
    if processor:
        # A line end that follows a tag is dropped, so the mark is written as a value.
        tokenizer.chat_template = IMAGE_TEMPLATE.replace("IMAGE", "{{ " + json.dumps(processor.mark) + " }}")
    tokenizer.save_pretrained(folder)
    for file, content in processor.files.items() if processor else ():
        (folder / file).write_text(json.dumps(content))


def write_family(name, folder):
    architecture, changes = FAMILIES[name]
    kind, wrapped = getattr(transformers, architecture), "text_config" in changes
    config = kind.config_class(**({} if wrapped else TEXT), **changes, architectures=[architecture], dtype="bfloat16")
    config.save_pretrained(folder / name)
    write_tokenizer_and_processor(PROCESSORS.get(name), folder / name)
    with torch.device("meta"):
        if wrapped and type(config.text_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            text = transformers.AutoModelForCausalLM.from_config(config.text_config)
            save_adapter(text, folder / "adapters/text_class", target_modules=["q_proj", "v_proj"])
        if name == "qwen3.5":
            save_adapter(kind(config), folder / "adapters/qkv_without_z", target_modules=["in_proj_qkv"])
        elif wrapped:
            for adapter, targets in IMAGE_ADAPTERS.items():
                # Gemma 3's projector is a bare matrix, and no module that LoRA can adapt.
                if (name, adapter) != ("gemma3-vl", "projector"):
                    save_adapter(kind(config), folder / "image-adapters" / adapter, **_named_in(kind(config), targets))


if __name__ == "__main__":
    for family in sys.argv[2:] or FAMILIES:
        write_family(family, Path(sys.argv[1], family))
