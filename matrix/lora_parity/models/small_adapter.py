"""Writes an adapter for a miniature, with a real adapter's config, keys and ranks, and whatever is wrong with those.

It works from the real adapter's outline, which holds none of its values and can be cached as JSON.
"""

import contextlib
import json
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lora_parity.core.features import FEATURES, Config, has_scale
from lora_parity.models.adapter_files import MLX_FILE, SAFETENSORS_FILE, AdapterFiles, AdapterKey
from lora_parity.models.conversions import in_peft_form, in_trainers_form
from lora_parity.models.miniature import VECTOR_SPREAD, Layout, MiniatureSizes, write_seeded
from lora_parity.models.names import EMBEDDING_NAMES, NUMBER_IN_NAME, bare_name
from lora_parity.models.seeded import TensorRecipe
from lora_parity.models.tensors import DegenerateValue
from lora_parity.spec.locations import ADAPTER_CONFIG
from lora_parity_harness.images.parts import part_of
from lora_parity_harness.model_files import EXPERT_COUNTS
from lora_parity_harness.shrinking import FEWEST_ENCODER_LAYERS, HEAD_SIZE, LAYERS, Needs, size_of

#: It is the size of a module's update over that of its weights, where many modules have an update.
STRENGTH = 0.15
#: It is the same where only one module has.
STRENGTH_ALONE = 0.6
#: These keys of an adapter's config hold names and patterns that choose among modules.
PATTERN_KEYS = ("target_modules", "exclude_modules", "rank_pattern", "alpha_pattern", "modules_to_save")
#: A tensor in half precision keeps its dtype, and any other is written in float32.
HALF_DTYPES = {"F16": "float16", "BF16": "bfloat16"}
#: It matches the module of a key for all of a layer's experts at once.
FUSED_EXPERTS = re.compile(r"\.experts(\.base_layer)*$")


class _TensorOutline(NamedTuple):
    """All that a miniature's adapter takes over from a real tensor."""

    shape: list[int]
    dtype: str
    degenerate_value: DegenerateValue | None


class _Treatment(NamedTuple):
    """What one tensor does to its module, in a form that is equal for layers or experts that are treated alike."""

    key_without_numbers: str
    shape: tuple[int, ...]
    degenerate_value: DegenerateValue | None
    #: For each of the config's patterns, it says whether that matches the module.
    matches: tuple[bool, ...]


def outline_of(adapter: Path) -> dict[str, Any]:
    """Returns the adapter's `config`, and under `tensors` the fields of a `_TensorOutline` for each key.

    Those are as peft would have them, and `conversion` says which other layout the files are in, if any.
    Raises ValueError unless it is a LoRA adapter whose weights can be read.
    """
    files = AdapterFiles.read(adapter)
    if not files.is_lora:
        raise ValueError(f"this tool shrinks only LoRA adapters, and its peft_type is {files.config['peft_type']}")
    form = in_peft_form(files, model={})
    tensors = {}
    for key, tensor in form.tensors.items():
        tensors[key.text] = list(_TensorOutline(tensor.shape, tensor.dtype, tensor.degenerate_value()))
    return {"config": form.config, "tensors": tensors, "conversion": form.conversion}


def _tensors_of(outline: Mapping[str, Any]) -> dict[AdapterKey, _TensorOutline]:
    return {AdapterKey.parse(text): _TensorOutline(*fields) for text, fields in outline["tensors"].items()}


def needs_of(outline: Mapping[str, Any], model: Config) -> Needs:
    """Returns how large a miniature of the model must be for this adapter.

    It needs enough layers and experts to reach the first that the adapter treats in each way.
    """
    config = outline["config"]
    layer_count = size_of(model, LAYERS)
    expert_count = size_of(model, EXPERT_COUNTS)
    patterns = _module_patterns(config)
    by_layer: dict[int, set[_Treatment]] = defaultdict(set)
    by_layer_and_expert: dict[int, dict[int, set[_Treatment]]] = defaultdict(lambda: defaultdict(set))
    for key, tensor in _tensors_of(outline).items():
        if key.layer is None or not key.is_for_text:
            continue
        treatment = _treatment(key, tensor, patterns)
        by_layer[key.layer].add(treatment)
        if key.expert is not None:
            by_layer_and_expert[key.layer][key.expert].add(treatment)

    experts_needed = {}
    for layer, by_expert in by_layer_and_expert.items():
        experts_needed[layer] = _count_to_reach_each_kind([by_expert[expert] for expert in range(expert_count)])
    layer_kinds = [
        (by_layer[layer], experts_needed.get(layer), _is_chosen_layer(config, layer)) for layer in range(layer_count)
    ]
    return Needs(
        layers=layer_count if config.get("layer_replication") else _count_to_reach_each_kind(layer_kinds),
        experts=max(experts_needed.values(), default=1),
        width=math.ceil(_least_weight_width(config) / HEAD_SIZE),
        encoder_layers=_tower_layers_needed(outline),
    )


def _tower_layers_needed(outline: Mapping[str, Any]) -> int:
    """Returns how many of the tower's layers it takes for the first with trained weights to be run.

    That is one more than reaches it, since LLaVA takes an image's features from the last layer but one.
    """
    trained_layers = []
    for key, tensor in _tensors_of(outline).items():
        if part_of(key.text) == "tower" and key.matrix == "B" and tensor.degenerate_value != "0":
            trained_layers.append(key.layer or 0)
    return min(trained_layers, default=0) + FEWEST_ENCODER_LAYERS


def _module_patterns(config: Config) -> list[re.Pattern[str]]:
    """Returns the config's valid names and patterns. As in peft, each matches the end of a module's name."""
    texts = []
    for config_key in PATTERN_KEYS:
        value = config.get(config_key)
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, list | dict):
            texts.extend(value)
    patterns = []
    for text in texts:
        with contextlib.suppress(re.error):
            patterns.append(re.compile(rf"(?:^|\.)(?:{text})$"))
    return patterns


def _treatment(key: AdapterKey, tensor: _TensorOutline, patterns: list[re.Pattern[str]]) -> _Treatment:
    degenerate_value = tensor.degenerate_value
    if key.expert is not None and degenerate_value == "0":
        # Training leaves an expert at zero if no token reaches it, which is no fault.
        degenerate_value = None
    name = key.prefix + key.module if key.is_lora else key.text
    matches = tuple(bool(pattern.search(name)) for pattern in patterns)
    return _Treatment(NUMBER_IN_NAME.sub(".", key.text), tuple(tensor.shape), degenerate_value, matches)


def _is_chosen_layer(config: Config, layer: int) -> bool:
    """Says whether `layers_to_transform`, which is a list or a single number, names the layer."""
    chosen = config.get("layers_to_transform")
    return layer in chosen if isinstance(chosen, list) else layer == chosen


def _count_to_reach_each_kind(kinds: Sequence[object]) -> int:
    """Returns the length of the shortest start of the list that holds each of its different values, or at least 1."""
    first_positions = [kinds.index(kind) for kind in kinds]
    return 1 + max(first_positions, default=0)


def _least_weight_width(config: Config) -> float:
    """Returns the rank for PiSSA and its kin, which take their matrices from the model's weights, and otherwise 1."""
    if has_scale(config) and FEATURES["init_lora_weights"].without(config):
        return float(config["r"])
    return 1


def write_adapter(outline: Mapping[str, Any], real: Path, layout: Layout, folder: Path) -> None:
    """Makes `folder`, and writes into it the adapter that stands for the one in `real` on this miniature."""
    config = outline["config"]
    conversion = outline["conversion"]
    sizes = MiniatureSizes(layout)
    copies_layers = bool(config.get("layer_replication"))
    kept = {}
    for key, tensor in _tensors_of(outline).items():
        if not sizes.is_left_out(key, copies_layers=copies_layers):
            kept[key] = tensor

    model_recipes = _model_recipes(layout)
    recipes = {}
    for key, tensor in kept.items():
        recipe = TensorRecipe(
            dtype=HALF_DTYPES.get(tensor.dtype, "float32"),
            mean=0,
            spread=layout.matrix_spread,
            seed=bare_name(key.text),
            shape=tensor.shape,
        )
        if key.matrix and len(tensor.shape) == 2:
            recipe["shape"] = _matrix_shape(sizes, key, tensor.shape)
            if key.matrix == "B":
                recipe["spread"] = _spread_of_b(config, tensor_count=len(kept))
        else:
            _fit_other_tensor(recipe, key, sizes, config, model_recipes)
        if tensor.degenerate_value:
            recipe["mean"] = tensor.degenerate_value
            recipe["spread"] = 0
        stored_key, recipe["shape"] = in_trainers_form(conversion, key, recipe["shape"])
        recipes[stored_key] = recipe

    folder.mkdir()
    if conversion == "mlx":
        # MLX counts its layers from the model's last one.
        layers = {key.layer for key in kept if key.layer is not None}
        mlx_config = AdapterFiles.read(real).config | {"num_layers": len(layers)}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(mlx_config), "utf-8")
        write_seeded(folder, MLX_FILE, recipes)
    else:
        shutil.copyfile(real / ADAPTER_CONFIG, folder / ADAPTER_CONFIG)
        write_seeded(folder, SAFETENSORS_FILE, recipes)


def _model_recipes(layout: Layout) -> dict[str, TensorRecipe]:
    """Returns the recipes of the miniature's tensors by their bare names. A tied lm_head has the embedding's."""
    recipes = {bare_name(key): recipe for key, recipe in layout.recipes.items()}
    embeddings = [recipe for key, recipe in recipes.items() if key.partition(".")[0] in EMBEDDING_NAMES]
    if embeddings:
        recipes.setdefault("lm_head.weight", embeddings[0])
    return recipes


def _spread_of_b(config: Config, tensor_count: int) -> float:
    """Returns the spread of B's values that gives an update its strength, whatever the config's rank and scale."""
    module_count = max(1, tensor_count / 2)
    strength: float = max(STRENGTH, STRENGTH_ALONE / module_count**0.5)
    if not has_scale(config):
        return strength
    rank = config["r"]
    scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
    return float(strength / (scale * rank**0.5))


def _matrix_shape(sizes: MiniatureSizes, key: AdapterKey, real_shape: list[int]) -> list[int]:
    """Returns the shape of A or B on the miniature."""
    is_a = key.matrix == "A"
    rank, real_width = real_shape if is_a else real_shape[::-1]
    # An embedding's weight, and GPT-2's, has its inputs first.
    inputs_first = key.is_embedding or ".c_" in key.text
    input_axis, output_axis = (-2, -1) if inputs_first else (-1, -2)
    width = sizes.small_size(key, real_width, input_axis if is_a else output_axis)
    if FUSED_EXPERTS.search(key.module) and rank % sizes.experts.real == 0:
        # peft joins the matrices of all experts along the rank.
        rank = rank // sizes.experts.real * sizes.experts.small
    return [rank, width] if is_a else [width, rank]


def _fit_other_tensor(
    recipe: TensorRecipe,
    key: AdapterKey,
    sizes: MiniatureSizes,
    config: Config,
    model_recipes: Mapping[str, TensorRecipe],
) -> None:
    """Fits the recipe of a tensor that is neither A nor B to the miniature. It comes with the real tensor's shape."""
    real_shape = recipe["shape"]
    if "lora_diag" in key.text:
        recipe["spread"] = 1
        return
    if "trainable_tokens" in key.text and len(real_shape) > 1:
        recipe["shape"] = [real_shape[0], sizes.small_size(key, real_shape[1], -1)]
        return
    small_shape = _other_shape(sizes, key, real_shape)
    if "lora_" in key.text:
        recipe["mean"] = 1 if "magnitude" in key.text else 0
        recipe["spread"] = VECTOR_SPREAD
    elif model_recipe := model_recipes.get(sizes.model_part(key)):
        # peft also saves copies of tensors that it never trained, and those must equal the miniature's.
        recipe.update(model_recipe)
        if _is_trained_copy(config, key):
            recipe["seed"] = f"trained {model_recipe['seed']}"
    recipe["shape"] = small_shape


def _other_shape(sizes: MiniatureSizes, key: AdapterKey, real_shape: list[int]) -> list[int]:
    """Returns the shape on the miniature of a tensor that is shaped like its module's weight, or like its output."""
    if len(real_shape) == 1:
        output_axis = -1 if ".c_" in key.text else -2
        return [sizes.small_size(key, real_shape[0], output_axis)]
    return [sizes.small_size(key, size, axis) for axis, size in enumerate(real_shape, start=-len(real_shape))]


def _is_trained_copy(config: Config, key: AdapterKey) -> bool:
    """Says whether a copy of one of the model's tensors was trained, as biases and `modules_to_save` are."""
    if key.text.endswith("bias"):
        return True
    saved_modules = config.get("modules_to_save")
    return isinstance(saved_modules, list) and any(f"{name}." in key.text for name in saved_modules)
