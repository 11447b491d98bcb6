"""A look at an adapter's files, before any engine loads them. Pickled weights are never opened."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lora_parity.core.text import first_difference
from lora_parity.models.file_lists import safetensors_of
from lora_parity.models.names import last_part, loaded_name, plain
from lora_parity.models.tensors import Tensor, tensors_in
from lora_parity.results.model import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity.spec.document import read_text
from lora_parity.spec.locations import ADAPTER_WEIGHTS
from lora_parity_harness.model_files import model_config, token_count
from lora_parity_harness.module_places import layer_of, place_of

#: Raise it when `inspect` would find something else, since what it finds is cached.
INSPECTION_VERSION = 6
LORA_KEY = re.compile(r"(?:base_model\.model\.)?(.+?)\.lora_(embedding_)?([AB])(?:\.weight)?")


def inspect(adapter: Path, model: Path | None, model_id: str | None) -> dict[str, Any]:
    """Its `config`, `modules`, `places`, `problems` and `notes`. `model_id` is the model's name on the hub."""
    config = json.loads(read_text(adapter / "adapter_config.json"), parse_constant=str)
    zero = [coded_cause("alpha_zero")] * (config.get("lora_alpha") == 0 and not config.get("alpha_pattern"))
    problems = [*zero, *_in_weights(adapter, config, model), *_another_model(config, model_id)]
    keys = sorted(_shapes(adapter))
    return {
        "config": config,
        "modules": sorted({last_part(found[1]) for found in map(LORA_KEY.fullmatch, keys) if found}),
        "places": list(dict.fromkeys(filter(None, map(place_of, keys)))),
        "problems": [problem.to_json() for problem in problems],
        "notes": list(_added_tokens(adapter, model)),
    }


def _added_tokens(adapter: Path, model: Path | None) -> Iterator[str]:
    own = model_config(str(model)).get("vocab_size") if model else None
    if own and (rows := token_count(_shapes(adapter))) not in (None, own):
        yield f"it has {rows:,} tokens and the model {own:,}, so `hf` resizes the embeddings. Others may refuse it"


def _shapes(adapter: Path) -> dict[str, list[int]]:
    try:
        return {key: tensor.shape for key, tensor in tensors_in(adapter.glob(ADAPTER_WEIGHTS[0])).items()}
    except ValueError:
        return {}


def _another_model(config: Mapping[str, Any], model_id: str | None) -> Iterator[Diagnosis]:
    """A path says nothing about the model in it, and another owner may only mirror it."""
    named = str(config.get("base_model_name_or_path"))
    is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", named)
    if model_id and is_hub_id and named.split("/")[-1].lower() != model_id.split("/")[-1].lower():
        yield coded_cause("another_model", expected=named, actual=model_id)


def _in_weights(adapter: Path, config: Mapping[str, Any], model: Path | None) -> Iterator[Diagnosis]:
    file = next(adapter / name for name in ADAPTER_WEIGHTS if (adapter / name).is_file())
    if file.suffix != ".safetensors" and file.stat().st_size:
        return
    try:
        tensors = tensors_in([file]) if file.stat().st_size else {}
    except ValueError as error:
        yield coded_cause("adapter_unreadable", file=file.name, message=str(error.__cause__))
        return
    if not any(all(tensor.shape) for tensor in tensors.values()):
        yield coded_cause("adapter_empty", file=file.name)
        return
    matrices = {key: found for key in tensors if (found := LORA_KEY.fullmatch(key))}
    yield from _values(tensors, {key for key, found in matrices.items() if found[3] == "AB"[not found[2]]})
    if not matrices and str(config.get("peft_type", "LORA")).upper() == "LORA":
        yield coded_cause("foreign_keys", key=next(iter(tensors)))
    try:
        weights = tensors_in(safetensors_of(model)) if model else {}
    except ValueError:
        return
    if weights:
        yield from _keys(config, matrices, weights, wrapped="vision_config" in model_config(str(model)))
    # Block-diagonal matrices are stored without their zeros.
    if weights and not config.get("use_bdlora"):
        yield from _fit(config, {key: (found, tensors[key]) for key, found in matrices.items()}, weights)


def _values(tensors: Mapping[str, Tensor], start_at_zero: set[str]) -> Iterator[Diagnosis]:
    """Training starts with B at zero; for an embedding, with A."""
    broken, zero = [], 0
    for key, tensor in tensors.items():
        values = tensor.read() if tensor.plain else np.ones(1)
        broken += [] if np.isfinite(values).all() else [key]
        zero += key in start_at_zero and not values.any()
    if broken:
        yield coded_cause("adapter_nan", count=len(broken), key=broken[0])
    if zero and zero == len(start_at_zero):
        yield coded_cause("adapter_zero")


def _keys(
    config: Mapping[str, Any], matrices: Mapping[str, re.Match[str]], weights: Mapping[str, Tensor], *, wrapped: bool
) -> Iterator[Diagnosis]:
    """peft applies a key only if it is its prefix and the loaded module's whole name. Engines are more lenient."""
    names = {key.rpartition(".")[0] for key in weights}
    if config.get("target_parameters"):
        # Experts that a checkpoint holds one by one are loaded as one module.
        names |= {name.partition(".experts.")[0] + ".experts" for name in names if ".experts." in name}
    # transformers 5 loads Mixtral's experts under this name.
    names |= {name.replace("block_sparse_moe", "mlp") for name in names}
    # A tied lm_head is not in the checkpoint.
    modules = {"lm_head": "lm_head"} | {plain(name): name for name in names}
    # Copied layers go on counting from the model's own.
    layers = sum(end - start for start, end in config["layer_replication"]) if _replicates(config) else 0
    strays, misnamed = [], []
    for key, found in matrices.items():
        module = re.sub(r"(\.base_layer)+$", "", found[1])
        copied = layer_of(module) in range(layers)
        if (stored := modules.get(plain(re.sub(r"\.\d+\.", ".0.", module, count=1) if copied else module))) is None:
            strays.append(key)
        elif not copied and (right := loaded_name(module, stored, wrapped=wrapped)) != key[: found.start(1)] + module:
            misnamed.append((key[: found.start(1)] + module, right))
    if strays:
        yield coded_cause("stray_keys", count=len(strays), total=len(matrices), key=strays[0])
    if misnamed:
        own, needed = (name.split(".") for name in misnamed[0])
        # One part more than differs, so that neither start is empty or begins the other by chance.
        shared = min(first_difference(own[::-1], needed[::-1]), len(own), len(needed)) - 1
        actual, expected = (".".join(parts[: len(parts) - shared]) for parts in (own, needed))
        yield coded_cause("misnamed_keys", count=len(misnamed), total=len(matrices), actual=actual, expected=expected)


def _replicates(config: Mapping[str, Any]) -> bool:
    spans = config.get("layer_replication")
    return isinstance(spans, list) and all(
        isinstance(span, list) and list(map(type, span)) == [int, int] for span in spans
    )


def _fit(
    config: Mapping[str, Any], matrices: Mapping[str, tuple[re.Match[str], Tensor]], weights: Mapping[str, Tensor]
) -> Iterator[Diagnosis]:
    shapes = {
        plain(key[: -len(".weight")]): t.shape for key, t in weights.items() if key.endswith(".weight") and t.plain
    }
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    misfits = []
    for key, (found, tensor) in matrices.items():
        shape = shapes.get(plain(found[1]), [])
        if len(shape) == len(tensor.shape) == 2:
            rank, width = tensor.shape if found[3] == "A" else tensor.shape[::-1]
            # Embeddings and GPT-2's layers are stored the other way round, and the config need not say so.
            either_way = found[2] or config.get("fan_in_fan_out") or ".c_" in found[1]
            fits = width in (shape if either_way else [shape[found[3] == "A"]])
            # Added tokens are no fault.
            if rank not in ranks or not (fits or token_count({key: tensor.shape})):
                misfits.append((key, tensor.shape, shape))
    if misfits:
        key, own, layer = misfits[0]
        given = f'"{r}", which is text and not a number' if isinstance(r := config.get("r"), str) else str(r)
        yield coded_cause("adapter_shapes", count=len(misfits), key=key, shape=own, layer_shape=layer, rank=given)
