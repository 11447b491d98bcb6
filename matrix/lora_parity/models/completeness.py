"""Finds the signs that a part of an adapter was lost as it was saved, as happens when its trainer shards it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from lora_parity.core.features import Config
from lora_parity.models.adapter_files import AdapterKey, matrix_part
from lora_parity.models.names import split_at_layer
from lora_parity.models.targets import lacking_modules, untargeted_modules
from lora_parity.models.tensors import Tensor
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity_harness.shrinking import LAYERS, size_of

#: In these types of model, every layer has the same modules.
UNIFORM_MODELS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")
#: Each of these fields of a config calls for tensors that have this in their keys.
TENSORS_OF_FIELDS = {"use_dora": ".lora_magnitude_vector", "trainable_token_indices": ".trainable_tokens_delta"}


def shard_problems(tensors: Mapping[AdapterKey, Tensor]) -> Iterator[Diagnosis]:
    """Yields a problem for tensors that were saved without being gathered. ZeRO-3 leaves those empty, and FSDP flat."""
    empty = [key for key, tensor in tensors.items() if 0 in tensor.shape]
    if empty:
        yield coded_cause("tensors_empty", count=len(empty), total=len(tensors), key=empty[0].text)
    flat = []
    for key, tensor in tensors.items():
        is_flat_matrix = key.without_adapter_name().is_matrix and len(tensor.shape) < 2
        if (is_flat_matrix or key.text.endswith("flat_param")) and 0 not in tensor.shape:
            flat.append(key)
    if flat:
        first = flat[0]
        yield coded_cause(
            "tensors_flat", count=len(flat), total=len(tensors), key=first.text, shape=tensors[first].shape
        )


def missing_parts(
    config: Config, tensors: Mapping[AdapterKey, Tensor], weights: Mapping[str, Tensor], model: Config
) -> Iterator[Diagnosis]:
    """Yields a problem for each way in which the tensors are not those that the config calls for.

    `weights` and `model` are the model's tensors and its config. Each is empty if it is not at hand.
    """
    matrices = {key: tensor for key, tensor in tensors.items() if key.is_matrix}
    yield from _pair_problems(config, matrices)
    model_modules = linear_modules(weights) or _in_every_layer(matrices, model)
    yield from _target_problems(config, matrices, model_modules, model)
    for field in _fields_without_tensors(config, tensors, weights):
        yield coded_cause("tensors_missing", key=field)


def _fields_without_tensors(
    config: Config, tensors: Mapping[AdapterKey, Tensor], weights: Mapping[str, Tensor]
) -> Iterator[str]:
    """Yields what the config says was trained beside the two matrices, and what the file has no tensor for."""
    keys = [f".{key.text}" for key in tensors]
    for field, part_of_key in TENSORS_OF_FIELDS.items():
        if config.get(field) and not any(part_of_key in key for key in keys):
            yield field
    saved_modules = config.get("modules_to_save")
    # A module that is tied to another is saved under either name.
    if not isinstance(saved_modules, list) or config.get("ensure_weight_tying"):
        return
    saved_keys = [f".{key.text}" for key in tensors if not key.is_lora]
    for name in saved_modules:
        # peft passes over a name that the model doesn't have.
        in_model = name == "lm_head" or any(f".{name}." in f".{key}" for key in weights)
        if in_model and not any(f"{name}." in key for key in saved_keys):
            yield f"{name} in modules_to_save"


def _pair_problems(config: Config, matrices: Mapping[AdapterKey, Tensor]) -> Iterator[Diagnosis]:
    """Yields a problem for modules that have only one of their two matrices, or two that can't be multiplied."""
    pairs: dict[str, dict[str | None, AdapterKey]] = defaultdict(dict)
    for key in matrices:
        pairs[key.prefix + key.module][key.matrix] = key
    absent_keys = []
    unequal = []
    for name, pair in pairs.items():
        if len(pair) == 1:
            (key,) = pair.values()
            absent_keys.append(name + matrix_part("B" if key.matrix == "A" else "A", is_embedding=key.is_embedding))
            continue
        a_shape = matrices[pair["A"]].shape
        b_shape = matrices[pair["B"]].shape
        # Block-diagonal matrices are stored without their zeros.
        if len(a_shape) == len(b_shape) == 2 and a_shape[0] != b_shape[1] and not config.get("use_bdlora"):
            unequal.append(name)
    if absent_keys:
        yield coded_cause("matrix_missing", count=len(absent_keys), total=len(pairs), key=absent_keys[0])
    if unequal:
        yield coded_cause("ranks_unequal", count=len(unequal), total=len(pairs), key=unequal[0])


def _target_problems(
    config: Config, matrices: Mapping[AdapterKey, Tensor], model_modules: list[str], model: Config
) -> Iterator[Diagnosis]:
    """Yields a problem for tensors that the config has no target for, and one for targets that have no tensors."""
    modules = dict.fromkeys(key.module for key in matrices)
    untargeted = untargeted_modules(config, modules)
    if untargeted:
        yield coded_cause("untargeted", count=len(untargeted), total=len(modules), key=untargeted[0])
    # If no target fits, the config is another adapter's, and says nothing of what this one should hold.
    if len(untargeted) == len(modules):
        return
    lacking = lacking_modules(config, modules, model_modules, model)
    if lacking:
        yield coded_cause("modules_missing", count=len(lacking), key=lacking[0])


def linear_modules(weights: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the linear modules and embeddings that a model has weights for, quantised or not."""
    modules = set()
    for key, weight in weights.items():
        module, _, tensor_name = key.rpartition(".")
        if len(weight.shape) == 2 and tensor_name in ("weight", "qweight", "weight_packed"):
            modules.add(module)
    return sorted(modules)


def _in_every_layer(matrices: Mapping[AdapterKey, Tensor], model: Config) -> list[str]:
    """Returns the adapter's modules in each of the model's layers, or none unless those are known to be alike."""
    if model.get("model_type") not in UNIFORM_MODELS:
        return []
    in_layers = {split_at_layer(key.module) for key in matrices if key.layer is not None}
    modules = []
    for start, name in sorted(in_layers):
        modules += [f"{start}.{layer}.{name}" for layer in range(size_of(model, LAYERS))]
    return modules
