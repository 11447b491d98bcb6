"""A look at an adapter's files, before any engine loads them. Pickled weights are never opened."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lora_parity.sources.tensors import Tensor, tensors_in
from lora_parity.spec.document import read_text
from lora_parity.spec.locations import ADAPTER_WEIGHTS
from lora_parity_harness.model_files import model_config, token_count

#: A kind, what is wrong, and what to try.
Problem = tuple[str, str, str]

LORA_KEY = re.compile(r"(?:base_model\.model\.)?(.+?)\.lora_(embedding_)?([AB])(?:\.weight)?")
#: Checkpoints and loaded models differ in these parts of a name.
WRAPPERS = {"model", "transformer", "language_model", "gpt_neox"}
SAVE_AGAIN = "save it again; under DeepSpeed ZeRO-3 or FSDP, gather the weights first"


def inspect(adapter: Path, model: Path | None, model_id: str | None) -> dict[str, Any]:
    """Its `config`, `problems` and `notes`. `model_id` is the model's name on the hub, if it is from there."""
    config = json.loads(read_text(adapter / "adapter_config.json"), parse_constant=str)
    problems = [*_in_weights(adapter, config, model), *_another_model(config, model_id)]
    return {"config": config, "problems": problems, "notes": list(_added_tokens(adapter, model))}


def _added_tokens(adapter: Path, model: Path | None) -> Iterator[str]:
    own = model_config(str(model)).get("vocab_size") if model else None
    if own and (rows := token_count(_shapes(adapter))) not in (None, own):
        yield f"it has {rows:,} tokens and the model {own:,}, so `hf` resizes the embeddings. Others may refuse it"


def _shapes(adapter: Path) -> dict[str, list[int]]:
    try:
        return {key: tensor.shape for key, tensor in tensors_in(adapter.glob(ADAPTER_WEIGHTS[0])).items()}
    except ValueError:
        return {}


def _another_model(config: Mapping[str, Any], model_id: str | None) -> Iterator[Problem]:
    """A path says nothing about the model in it, and another owner may only mirror it."""
    named = str(config.get("base_model_name_or_path"))
    is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", named)
    if model_id and is_hub_id and named.split("/")[-1].lower() != model_id.split("/")[-1].lower():
        yield "another_model", f"the adapter was trained on {named}, not on {model_id}", "check the spec's `model`"


def _in_weights(adapter: Path, config: Mapping[str, Any], model: Path | None) -> Iterator[Problem]:
    file = next(adapter / name for name in ADAPTER_WEIGHTS if (adapter / name).is_file())
    if file.suffix != ".safetensors" and file.stat().st_size:
        return
    try:
        tensors = tensors_in([file]) if file.stat().st_size else {}
    except ValueError as error:
        yield "adapter_empty", f"the adapter's {error}", "copy it again; from git, it may be only an LFS pointer"
        return
    if not any(all(tensor.shape) for tensor in tensors.values()):
        yield "adapter_empty", f"the adapter's {file.name} holds no weights", SAVE_AGAIN
        return
    matrices = {key: found for key in tensors if (found := LORA_KEY.fullmatch(key))}
    yield from _values(tensors, {key for key, found in matrices.items() if found[3] == "AB"[not found[2]]})
    if not matrices and str(config.get("peft_type", "LORA")).upper() == "LORA":
        text = f"none of the adapter's keys is one that peft saves for LoRA, such as {next(iter(tensors))}"
        yield "adapter_keys", text, "save it with save_pretrained(), not from state_dict()"
    try:
        weights = tensors_in(model.glob("*.safetensors")) if model else {}
    except ValueError:
        return
    if weights:
        yield from _fit(config, {key: (found, tensors[key]) for key, found in matrices.items()}, weights)


def _values(tensors: Mapping[str, Tensor], start_at_zero: set[str]) -> Iterator[Problem]:
    """Training starts with B at zero; for an embedding, with A."""
    broken, zero = [], 0
    for key, tensor in tensors.items():
        values = tensor.read() if tensor.plain else np.ones(1)
        broken += [] if np.isfinite(values).all() else [key]
        zero += key in start_at_zero and not values.any()
    if broken:
        text = f"{len(broken)} of the adapter's tensors hold NaN or infinity, such as {broken[0]}"
        yield "adapter_nan", text, "take a checkpoint from before training diverged"
    if zero and zero == len(start_at_zero):
        text = "every lora_B of the adapter is zero, as before training, so it does nothing"
        yield "adapter_zero", text, "check that the trained weights were saved, and that they received gradients"


def _plain(module: str) -> str:
    return ".".join(part for part in module.split(".") if part not in WRAPPERS)


def _fit(
    config: Mapping[str, Any], matrices: Mapping[str, tuple[re.Match[str], Tensor]], weights: Mapping[str, Tensor]
) -> Iterator[Problem]:
    # A tied lm_head is not in the checkpoint.
    modules = {"lm_head", *(_plain(key.rpartition(".")[0]) for key in weights)}
    shapes = {
        _plain(key[: -len(".weight")]): t.shape for key, t in weights.items() if key.endswith(".weight") and t.plain
    }
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    strays = [key for key, (found, _) in matrices.items() if _plain(found[1]) not in modules]
    misfits = []
    for key, (found, tensor) in matrices.items():
        shape = shapes.get(_plain(found[1]), [])
        if len(shape) == len(tensor.shape) == 2:
            rank, width = tensor.shape if found[3] == "A" else tensor.shape[::-1]
            # Embeddings and GPT-2's layers are stored the other way round, and the config need not say so.
            either_way = found[2] or config.get("fan_in_fan_out") or ".c_" in found[1]
            fits = width in (shape if either_way else [shape[found[3] == "A"]])
            # Added tokens are no fault.
            if rank not in ranks or not (fits or token_count({key: tensor.shape})):
                misfits.append(f"{key} is {tensor.shape}, for a layer of {shape} and r={config.get('r')}")
    if strays:
        text = f"{len(strays)} of the adapter's {len(matrices)} LoRA keys match no module, such as {strays[0]}"
        compiled = "_orig_mod." in strays[0]
        advice = "take `_orig_mod.`, which torch.compile adds, out of the keys" if compiled else "rename the keys"
        yield "adapter_keys", text, advice
    if misfits:
        text = f"{len(misfits)} of the adapter's tensors have the wrong shape: {misfits[0]}"
        yield "adapter_shapes", text, "check the spec's `model`, and the adapter's `r`"
