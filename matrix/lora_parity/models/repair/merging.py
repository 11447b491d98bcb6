"""Merges an adapter into its model's checkpoint."""

from pathlib import Path

import numpy as np

from lora_parity.core.features import features_of
from lora_parity.core.text import listed
from lora_parity.models.names import EMBEDDING_NAMES, last_part
from lora_parity.models.repair.adapter import FUSED_EXPERTS, LoraAdapter, LowRankUpdate, Unrepairable, fused_parameter
from lora_parity.models.repair.checkpoints import HEAD, checkpoint_of, place_in_model, write_in_float32
from lora_parity.models.repair.experts import updates_of_each_expert
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.repair.rewrites import for_checkpoint
from lora_parity.models.tensors import AnyTensor, Array, Computed, zeros
from lora_parity_harness.model_files import flattened, stored_config
from lora_parity_harness.module_places import NOT_FOR_TEXT

#: These keys of a model's config give a bias to each of these modules.
BIAS_FLAGS = {
    "attention_bias": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp_bias": ("gate_proj", "up_proj", "down_proj"),
}
#: The key of the rows that `trainable_token_indices` trained ends with this.
TRAINED_TOKENS = ".trainable_tokens_delta"


class MergedModel:
    """A model with an adapter merged into it. No weight is computed until it is read or written.

    The adapter's tensors and the model's are matched by their places, as `place_in_model` gives them.
    """

    def __init__(self, adapter: LoraAdapter, model: Path, outline: ModelOutline) -> None:
        """Raises Unrepairable unless each of the adapter's tensors has its place in the model."""
        unmergeable = [feature.name for feature in features_of(adapter.config) if not feature.repair]
        if unmergeable:
            raise Unrepairable(f"this tool can't merge {listed(unmergeable)}")
        #: It is the content of the merged model's config.json.
        self.config = stored_config(str(model))
        #: These are the model's tensors before the merge, by their keys in the checkpoint.
        self.original = checkpoint_of(model)
        if "quantization_config" in flattened(self.config) or not self.original:
            raise Unrepairable("this tool merges only into unquantised weights in safetensors files")
        #: These are the same after the merge.
        self.tensors: dict[str, AnyTensor] = dict(self.original)

        self._adapter = for_checkpoint(adapter, outline)
        self._outline = outline
        self._keys_by_place = {place_in_model(key): key for key in self.original}
        #: These are the adapter's tensors other than A and B, by their places. Each is removed once it is merged.
        self._unmerged = {place_in_model(key): tensor for key, tensor in self._adapter.other_tensors.items()}
        self._embedding_place = self._find_embedding()
        self._was_tied = self._has_tied_head()
        #: It says whether the model has one tensor for embed_tokens and lm_head, and the adapter changes them apart.
        self.untied = self._was_tied and self._changes_head_apart()

        self._merge_saved_tensors()
        for name, update in self._adapter.updates.items():
            if FUSED_EXPERTS.fullmatch(name):
                self._merge_into_experts(name, update)
            else:
                self._merge_update(name, update)
        if self._unmerged:
            raise Unrepairable(f"this tool finds no place in the model for {next(iter(self._unmerged))}")

    def write(self, folder: Path) -> None:
        """Writes the config and the weights, in float32, into a folder that exists."""
        write_in_float32(folder, self.config, self.tensors, self.original)

    def _tensor_at(self, place: str) -> AnyTensor:
        if place not in self._keys_by_place:
            raise Unrepairable(f"this tool finds no {place} in the model's files")
        return self.tensors[self._keys_by_place[place]]

    def _put(self, place: str, tensor: AnyTensor) -> None:
        self.tensors[self._keys_by_place[place]] = tensor

    def _set_in_config(self, key: str, value: object) -> None:
        """Sets a key of the language model. A wrapper has those in `text_config`, and some of them at the top too."""
        text_config = self.config.get("text_config") or self.config
        text_config[key] = value
        if key in self.config or key == "tie_word_embeddings":
            self.config[key] = value

    def _find_embedding(self) -> str:
        """Returns the place of the embedding's weight, or "" if the model has none by a known name."""
        for place in self._keys_by_place:
            if place.split(".")[0] in EMBEDDING_NAMES:
                return place
        return ""

    def _has_tied_head(self) -> bool:
        """Says whether lm_head has the embedding's weight. Where the config is silent, the checkpoint tells."""
        if not self._embedding_place:
            return False
        return bool(flattened(self.config).get("tie_word_embeddings", HEAD not in self._keys_by_place))

    @property
    def _tied_modules(self) -> list[str]:
        return [self._embedding_place.removesuffix(".weight"), "lm_head"]

    def _is_copied_by_peft(self, module: str) -> bool:
        """Says whether `modules_to_save` names the module, so that peft trained a copy which is tied to nothing."""
        saved_modules = self._adapter.config.get("modules_to_save") or ()
        return any(last_part(name) == module for name in saved_modules)

    def _changes_head_apart(self) -> bool:
        """Says whether the adapter changes the embedding or lm_head in a way that doesn't reach the other."""
        if self._adapter.config.get("ensure_weight_tying"):
            return False
        if any(self._is_copied_by_peft(module) for module in self._tied_modules):
            return True
        return any(place_in_model(name) in self._tied_modules for name in self._adapter.updates)

    def _merge_saved_tensors(self) -> None:
        """Puts the whole tensors and the rows of tokens that the adapter holds in place of the model's."""
        if self._was_tied:
            self._fill_tied_head()
        for place in self._unmerged.keys() & self._keys_by_place.keys():
            self._put(place, self._unmerged.pop(place))
        for place in list(self._unmerged):
            if place.endswith(TRAINED_TOKENS):
                self._merge_trained_tokens(place.removesuffix(TRAINED_TOKENS), self._unmerged.pop(place))
        if self.untied:
            self._set_in_config("tie_word_embeddings", False)
        elif self._was_tied:
            head_key = self._keys_by_place.pop(HEAD)
            del self.tensors[head_key]
        if self._embedding_place:
            self._update_vocab_size()

    def _fill_tied_head(self) -> None:
        """Gives the embedding and lm_head their shared weight, each under its own key.

        What the adapter loads into either reaches the other too, unless peft makes a copy of the module.
        """
        shared_weight = self._tensor_at(self._embedding_place)
        for module in self._tied_modules:
            saved_weight = self._unmerged.get(f"{module}.weight")
            if saved_weight and not self._is_copied_by_peft(module):
                shared_weight = saved_weight
                break
        is_within_language_model = self._keys_by_place[self._embedding_place].startswith("language")
        self._keys_by_place.setdefault(HEAD, f"language_model.{HEAD}" if is_within_language_model else HEAD)
        self._put(self._embedding_place, shared_weight)
        self._put(HEAD, shared_weight)

    def _update_vocab_size(self) -> None:
        original_embedding = self.original[self._keys_by_place[self._embedding_place]]
        vocab_size = self._tensor_at(self._embedding_place).shape[0]
        if vocab_size != original_embedding.shape[0]:
            self._set_in_config("vocab_size", vocab_size)

    def _merge_trained_tokens(self, module: str, rows: AnyTensor) -> None:
        """Puts the trained rows into the module's weight, or into both of the tied weights."""
        indices = self._adapter.config.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = indices.get(module) or next(iter(indices.values()))
        tokens = indices or []
        places = [self._embedding_place, HEAD] if self._was_tied else [f"{module}.weight"]
        for place in places:
            weight = self._tensor_at(place)
            if rows.shape != [len(tokens), *weight.shape[1:]] or max(tokens, default=0) >= weight.shape[0]:
                raise Unrepairable(f"its trainable_token_indices don't fit {place}")
            self._put(place, _with_rows(weight, tokens, rows))

    def _merge_update(self, name: str, update: LowRankUpdate) -> None:
        """Adds an update to a linear layer or an embedding, with DoRA's magnitudes and B's bias if it has them."""
        module = place_in_model(name)
        if module == "lm_head" and HEAD not in self._keys_by_place:
            return  # With ensure_weight_tying, this is the embeddings' update once more.
        weight = self._tensor_at(f"{module}.weight")
        is_conv1d = self._outline.modules.has_conv1d and module != "lm_head"
        inputs_first = update.is_embedding or is_conv1d
        update_shape = update.sizes[::-1] if inputs_first else update.sizes
        if weight.shape != list(update_shape):
            raise Unrepairable(f"its matrices for {module} don't fit that weight, which is {weight.shape}")
        magnitudes = self._take_magnitudes(module)

        def merged() -> Array:
            values = update.product()
            values += weight.read().T if inputs_first else weight.read()
            if magnitudes:
                row_factors = magnitudes.read().ravel() / np.linalg.norm(values, axis=1)
                values *= row_factors[:, None]
            return values.T if inputs_first else values

        self._put(f"{module}.weight", Computed(weight.shape, merged))
        lora_bias = self._unmerged.pop(f"{module}.lora_B.bias", None)
        if lora_bias:
            self._merge_bias(module, lora_bias, update.scale)

    def _take_magnitudes(self, module: str) -> AnyTensor | None:
        """Removes DoRA's magnitudes for the module from the unmerged tensors, in either spelling, and returns them."""
        without_suffix = self._unmerged.pop(f"{module}.lora_magnitude_vector", None)
        with_suffix = self._unmerged.pop(f"{module}.lora_magnitude_vector.weight", None)
        return without_suffix or with_suffix

    def _merge_bias(self, module: str, lora_bias: AnyTensor, scale: float) -> None:
        place = f"{module}.bias"
        if place not in self._keys_by_place:
            self._add_biases_like(last_part(module))
        bias = self._tensor_at(place)
        self._put(place, Computed(bias.shape, lambda: bias.read() + scale * lora_bias.read()))

    def _add_biases_like(self, short_name: str) -> None:
        """Sets the config's flag that gives such a module a bias, and adds zeros for all modules that it covers."""
        flag = self._unset_bias_flag(short_name)
        if flag is None:
            raise Unrepairable(f"the model's {short_name} has no bias to merge lora_bias into")
        self._set_in_config(flag, True)
        for place, key in list(self._keys_by_place.items()):
            module = place.removesuffix(".weight")
            if last_part(module) in BIAS_FLAGS[flag] and not NOT_FOR_TEXT.search(place):
                outputs = self.tensors[key].shape[0]
                self._keys_by_place[f"{module}.bias"] = key.removesuffix("weight") + "bias"
                self._put(f"{module}.bias", zeros(outputs))

    def _unset_bias_flag(self, short_name: str) -> str | None:
        """Returns the flag that would give such a module a bias, if the model has one and it is turned off."""
        config = flattened(self.config)
        # Llama has both flags, though its older configs don't name them.
        default = False if config.get("model_type") == "llama" else None
        for flag, modules in BIAS_FLAGS.items():
            if short_name in modules and config.get(flag, default) is False:
                return flag
        return None

    def _merge_into_experts(self, name: str, fused: LowRankUpdate) -> None:
        """Adds a fused update to the tensor that holds all of a layer's experts."""
        module = place_in_model(name)
        stack = self._outline.experts(name)
        assert stack
        place = f"{module}.{fused_parameter(self._adapter.config, name)}"
        weight = self._tensor_at(place)
        updates = updates_of_each_expert(self._adapter.config, name, fused, stack)
        # Both of a layer's tensors are looked at, since one of them may be square, but never both.
        stored_sizes = {}
        for parameter in stack.parameter_sizes:
            stored_sizes[parameter] = tuple(self._tensor_at(f"{module}.{parameter}").shape[1:])
        inputs_first = stored_sizes != stack.parameter_sizes

        def merged() -> Array:
            values = weight.read().copy()
            for expert, update in enumerate(updates):
                values[expert] += update.product().T if inputs_first else update.product()
            return values

        self._put(place, Computed(weight.shape, merged))


def _with_rows(weight: AnyTensor, tokens: list[int], rows: AnyTensor) -> Computed:
    """Returns the weight with these rows in place of those that it has for the tokens."""

    def replaced() -> Array:
        values = weight.read().copy()
        values[tokens] = rows.read()
        return values

    return Computed(weight.shape, replaced)
