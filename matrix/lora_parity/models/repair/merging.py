"""A checkpoint with an adapter merged into it, in float32."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from lora_parity.core.features import features_of
from lora_parity.core.text import listed
from lora_parity.models.file_lists import safetensors_of
from lora_parity.models.modules import CONV1D
from lora_parity.models.names import EMBEDDING_NAMES, last_part, plain
from lora_parity.models.repair.adapter import FUSED, LoraAdapter, LowRankUpdate, Unrepairable, parameter_of
from lora_parity.models.repair.experts import each_expert, in_checkpoints_layout
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.repair.rewrites import for_original_weights
from lora_parity.models.tensors import AnyTensor, Array, Computed, Tensor, byte_size, tensors_in, write_tensors, zeros
from lora_parity_harness.model_files import flattened, stored_config
from lora_parity_harness.module_places import NOT_FOR_TEXT

HEAD = "lm_head.weight"
#: The keys of a model's config that give these modules a bias.
BIAS_FLAGS = {
    "attention_bias": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp_bias": ("gate_proj", "up_proj", "down_proj"),
}


def place_in_model(key: str) -> str:
    """The same for a tensor in any checkpoint of the model, and in an adapter."""
    return plain(key.replace("block_sparse_moe", "mlp").replace(".base_layer", "").replace(".token_adapter", ""))


def checkpoint_of(model: Path) -> dict[str, Tensor]:
    try:
        return tensors_in(safetensors_of(model))
    except ValueError as error:
        raise Unrepairable(f"the model's {error}") from error


class MergedModel:
    """Raises Unrepairable unless each of the adapter's tensors has its place."""

    def __init__(self, adapter: LoraAdapter, model: Path, outline: ModelOutline) -> None:
        if lacking := [feature.name for feature in features_of(adapter.config) if not feature.repair]:
            raise Unrepairable(f"this tool can't merge {listed(lacking)}")
        self.config = stored_config(str(model))
        self.original = checkpoint_of(model)
        if "quantization_config" in flattened(self.config) or not self.original:
            raise Unrepairable("this tool merges only into unquantised weights in safetensors files")
        self._adapter = adapter = in_checkpoints_layout(for_original_weights(adapter, outline), outline)
        self._outline, self._keys = outline, {place_in_model(key): key for key in self.original}
        self._extras = {place_in_model(key): tensor for key, tensor in adapter.others.items()}
        self.tensors: dict[str, AnyTensor] = dict(self.original)
        self._embedding = next((place for place in self._keys if place.split(".")[0] in EMBEDDING_NAMES), "")
        #: Whether the model has one tensor for embed_tokens and lm_head, and the adapter changes them apart.
        self.untied = False
        self._replace_saved()
        for name, update in adapter.updates.items():
            (self._add_to_experts if FUSED.fullmatch(name) else self._add)(name, update)
        if self._extras:
            raise Unrepairable(f"this tool finds no place in the model for {next(iter(self._extras))}")

    def _set(self, **values: Any) -> None:
        """A wrapper has its language model's keys in `text_config`, and some of them at the top too."""
        text = self.config.get("text_config") or self.config
        text |= values
        self.config |= {key: value for key, value in values.items() if key in (*self.config, "tie_word_embeddings")}

    def _replace_saved(self) -> None:
        """What is loaded into the embeddings reaches a tied lm_head too, unless peft makes a copy of the module."""
        config, embedding = self._adapter.config, self._embedding
        tied = bool(embedding) and flattened(self.config).get("tie_word_embeddings", HEAD not in self._keys)
        both = [place.removesuffix(".weight") for place in (embedding, HEAD)]
        copied = [name for name in both if name in map(last_part, config.get("modules_to_save") or ())]
        apart = copied or any(place_in_model(name) in both for name in self._adapter.updates)
        self.untied = bool(tied and apart and not config.get("ensure_weight_tying"))
        if tied:
            shared = [self._extras.get(f"{name}.weight") for name in both if name not in copied]
            self.tensors[self._keys[embedding]] = next(filter(None, shared), self.tensors[self._keys[embedding]])
            self._keys.setdefault(HEAD, f"language_model.{HEAD}" if self._keys[embedding][:8] == "language" else HEAD)
            self.tensors[self._keys[HEAD]] = self.tensors[self._keys[embedding]]
        for place in self._extras.keys() & self._keys.keys():
            self.tensors[self._keys[place]] = self._extras.pop(place)
        for place in [place for place in self._extras if place.endswith(".trainable_tokens_delta")]:
            self._replace_tokens(place.removesuffix(".trainable_tokens_delta"), self._extras.pop(place), tied=tied)
        if self.untied:
            self._set(tie_word_embeddings=False)
        elif tied:
            del self.tensors[self._keys.pop(HEAD)]
        if embedding and (rows := self._tensor(embedding).shape[0]) != self.original[self._keys[embedding]].shape[0]:
            self._set(vocab_size=rows)

    def _tensor(self, place: str) -> AnyTensor:
        if place not in self._keys:
            raise Unrepairable(f"this tool finds no {place} in the model's files")
        return self.tensors[self._keys[place]]

    def _replace_tokens(self, module: str, rows: AnyTensor, *, tied: bool) -> None:
        given = self._adapter.config.get("trainable_token_indices")
        tokens = given.get(module) or next(iter(given.values())) if isinstance(given, dict) else given
        for place in [self._embedding, HEAD] if tied else [f"{module}.weight"]:
            weight = self._tensor(place)
            if rows.shape != [len(tokens or ()), *weight.shape[1:]] or max(tokens or [0]) >= weight.shape[0]:
                raise Unrepairable(f"its trainable_token_indices don't fit {place}")

            def replaced(weight: AnyTensor = weight) -> Array:
                values = weight.read().copy()
                values[tokens] = rows.read()
                return values

            self.tensors[self._keys[place]] = Computed(weight.shape, replaced)

    def _add(self, name: str, update: LowRankUpdate) -> None:
        module = place_in_model(name)
        if f"{module}.weight" == HEAD and HEAD not in self._keys:
            return  # With ensure_weight_tying, this is the embeddings' update once more.
        weight = self._tensor(f"{module}.weight")
        conv1d = self._outline.modules.config.get("model_type") in CONV1D and module != "lm_head"
        inputs_first = update.embedding or conv1d
        if weight.shape != list(update.sizes[::-1] if inputs_first else update.sizes):
            raise Unrepairable(f"its matrices for {module} don't fit that weight, which is {weight.shape}")
        found = [self._extras.pop(f"{module}.lora_magnitude_vector{end}", None) for end in ("", ".weight")]
        magnitudes = next(filter(None, found), None)

        def merged() -> Array:
            values = update.product()
            values += weight.read().T if inputs_first else weight.read()
            if magnitudes:
                values *= (magnitudes.read().ravel() / np.linalg.norm(values, axis=1))[:, None]
            return values.T if inputs_first else values

        self.tensors[self._keys[f"{module}.weight"]] = Computed(weight.shape, merged)
        if more := self._extras.pop(f"{module}.lora_B.bias", None):
            bias = self._bias(module)
            self.tensors[self._keys[f"{module}.bias"]] = Computed(
                bias.shape, lambda: bias.read() + update.scale * more.read()
            )

    def _bias(self, module: str) -> AnyTensor:
        """If the module has none, the config's flag gives one to all of its kind."""
        if f"{module}.bias" not in self._keys:
            flag = next((flag for flag, names in BIAS_FLAGS.items() if last_part(module) in names), "")
            config = flattened(self.config)
            # Llama has both flags, though its older configs don't name them.
            if not flag or config.get(flag, None if config.get("model_type") != "llama" else False) is not False:
                raise Unrepairable(f"the model's {last_part(module)} has no bias to merge lora_bias into")
            self._set(**{flag: True})
            for place, key in list(self._keys.items()):
                name = place.removesuffix(".weight")
                if last_part(name) in BIAS_FLAGS[flag] and not NOT_FOR_TEXT.search(place):
                    self._keys[f"{name}.bias"] = key.removesuffix("weight") + "bias"
                    self.tensors[self._keys[f"{name}.bias"]] = zeros(self.tensors[key].shape[0])
        return self._tensor(f"{module}.bias")

    def _add_to_experts(self, name: str, fused: LowRankUpdate) -> None:
        module, stack = place_in_model(name), self._outline.experts(name)
        assert stack
        place = f"{module}.{parameter_of(self._adapter.config, name)}"
        weight, updates = self._tensor(place), each_expert(self._adapter.config, name, fused, stack)
        # One of a layer's two tensors may be square, but never both.
        ends = [self._tensor(f"{module}.{own}").shape[1:] for own in ("gate_up_proj", "down_proj")]
        inputs_first = ends != [[2 * stack.inner, stack.hidden], [stack.hidden, stack.inner]]

        def merged() -> Array:
            values = weight.read().copy()
            for at, update in enumerate(updates):
                values[at] += update.product().T if inputs_first else update.product()
            return values

        self.tensors[self._keys[place]] = Computed(weight.shape, merged)

    def write(self, folder: Path) -> None:
        """Its config and weights. In half precision, much of a small update would be rounded away."""
        shards: dict[str, dict[str, AnyTensor]] = defaultdict(dict)
        first = next(iter(self.original.values()))
        for key, tensor in self.tensors.items():
            is_float = isinstance(tensor, Computed) or tensor.plain
            wide = Computed(tensor.shape, tensor.read) if is_float else tensor
            shards[self.original.get(key, first).file.name][key] = wide
        for name, tensors in shards.items():
            write_tensors(folder / name, tensors)
        if len(shards) > 1:
            size = sum(byte_size(tensor) for tensors in shards.values() for tensor in tensors.values())
            index = {"metadata": {"total_size": size}, "weight_map": {k: n for n, own in shards.items() for k in own}}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), "utf-8")
        (folder / "config.json").write_text(json.dumps(_in_float32(self.config), indent=2) + "\n", "utf-8")


def _in_float32(config: dict[str, Any]) -> dict[str, Any]:
    parts = {key: _in_float32(own) for key, own in config.items() if key.endswith("_config") and isinstance(own, dict)}
    return config | parts | {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
