"""Tiny models and adapters as files, and what peft makes of an adapter, worked out apart from the tool's own code."""

import json
import re

import ml_dtypes  # noqa: F401 - it gives NumPy bfloat16
import numpy as np
from safetensors.numpy import load_file, save_file

HIDDEN, INNER, EXPERTS, LAYERS, TOKENS = 12, 10, 3, 2, 20
PREFIX = "base_model.model."
ATTENTION = {"q_proj": (14, HIDDEN), "k_proj": (8, HIDDEN), "v_proj": (8, HIDDEN), "o_proj": (HIDDEN, 14)}
MLP = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
FUSED = {"gate_up_proj": (2 * INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}


def linear_modules(experts=None):
    """Each one's outputs and inputs. With `experts`, each expert has an MLP of its own."""
    mlps = [f"mlp.experts.{at}" for at in range(EXPERTS)] if experts else ["mlp"]
    layer = {f"self_attn.{name}": sizes for name, sizes in ATTENTION.items()}
    layer |= {f"{mlp}.{name}": sizes for mlp in mlps for name, sizes in MLP.items()}
    return {f"model.layers.{at}.{name}": sizes for at in range(LAYERS) for name, sizes in layer.items()}


def write_model(folder, experts=None, dtype="float32", **config):
    """`experts` is None, `each` or `fused`. It returns the weights, with each expert's apart."""
    draw = np.random.RandomState(0)
    shapes = linear_modules(experts) | {"model.embed_tokens": (TOKENS, HIDDEN), "model.norm": (HIDDEN,)}
    weights = {name: draw.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    stored = {f"{name}.weight": values for name, values in weights.items() if experts != "fused" or "exp" not in name}
    for block in (f"model.layers.{at}.mlp.experts" for at in range(LAYERS if experts == "fused" else 0)):
        gate, up, down = (np.stack([weights[f"{block}.{at}.{name}"] for at in range(EXPERTS)]) for name in MLP)
        stored |= {f"{block}.gate_up_proj": np.concatenate([gate, up], 1), f"{block}.down_proj": down}
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    own = {"model_type": "llama", "hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(own | {"torch_dtype": dtype, "eos_token_id": 2} | config))
    return {name: values.astype(np.float64) for name, values in weights.items()}


def weights_in(folder):
    """In the shape that `write_model` returns."""
    found = {}
    for key, values in (item for file in folder.glob("*.safetensors") for item in load_file(file).items()):
        block, _, name = key.rpartition(".")
        found |= _apart(block, name, values) if values.ndim == 3 else {key.removesuffix(".weight"): values}
    return found


def _apart(block, name, stacked):
    names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    parts = ((at, np.split(values, len(names))) for at, values in enumerate(stacked))
    return {f"{block}.{at}.{own}": part for at, split in parts for own, part in zip(names, split, strict=True)}


def _own(config, key, module, default):
    patterns = (config.get(key) or {}).items()
    return next((value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", module)), default)


def write_adapter(folder, modules, config, *, fused=False, dtype="float32", prefix=PREFIX, more=(), size=1):
    draw, tensors = np.random.RandomState(1), dict(more)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6} | config
    config.setdefault("target_modules", sorted({name.rpartition(".")[2] for name in modules}))
    pairs = [(name, name, sizes, 1) for name, sizes in modules.items()]
    for block in (f"model.layers.{at}.mlp.experts" for at in range(LAYERS * fused)):
        config["target_parameters"] = [f"mlp.experts.{name}" for name in FUSED]
        keys = f"{block}.base_layer", block
        pairs += [(key, f"{block}.{name}", FUSED[name], EXPERTS) for key, name in zip(keys, FUSED, strict=True)]
    for key, module, (outputs, inputs), count in pairs:
        rank = count * _own(config, "rank_pattern", module, config["r"])
        tensors[f"{prefix}{key}.lora_A.weight"] = draw.normal(size=(rank, inputs)).astype(dtype)
        tensors[f"{prefix}{key}.lora_B.weight"] = (size * draw.normal(size=(outputs, rank))).astype(dtype)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def updates_of(folder, weights):
    """What loading it adds to each weight."""
    config, found = json.loads((folder / "adapter_config.json").read_text()), {}
    tensors = {
        key: values.astype(np.float64) for key, values in load_file(folder / "adapter_model.safetensors").items()
    }
    for key in (key for key in tensors if key.endswith("lora_A.weight")):
        a, b = tensors[key], tensors[key.replace("lora_A", "lora_B")]
        module = "model." + re.search(r"layers\..*(?=\.lora_A)", key)[0]
        block = re.fullmatch(r"(.*experts)(\.base_layer)?", module)
        module = f"{block[1]}.{'gate_up_proj' if block[2] else 'down_proj'}" if block else module
        rank = _own(config, "rank_pattern", module, config["r"])
        scale = _own(config, "alpha_pattern", module, config["lora_alpha"]) / rank ** (
            0.5 if config.get("use_rslora") else 1
        )
        if block:
            stacked = np.einsum("ore,eri->eoi", b.reshape(len(b), rank, EXPERTS), a.reshape(EXPERTS, rank, -1))
            found |= _apart(block[1], module.rpartition(".")[2], scale * stacked)
            continue
        assert len(a) == rank
        found[module] = scale * b @ a
        if config.get("init_lora_weights") == "pissa":
            left, values, right = np.linalg.svd(weights[module])
            found[module] -= left[:, :rank] * values[:rank] @ right[:rank]
        if config.get("init_lora_weights") == "olora":
            q, r = np.linalg.qr(weights[module])
            found[module] -= scale * q[:, :rank] @ r[:rank]
    return found
