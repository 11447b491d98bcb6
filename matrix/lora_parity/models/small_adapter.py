"""An adapter for a miniature, with a real adapter's config, keys and ranks, and whatever is wrong with those."""

import contextlib
import json
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lora_parity.core.features import FEATURES, Config, has_scale
from lora_parity.models.miniature import VECTOR_SPREAD, Layout, write_seeded
from lora_parity.models.names import EMBEDDING_NAMES, plain
from lora_parity.models.tensors import Tensor, tensors_in
from lora_parity.spec.document import read_text
from lora_parity.spec.locations import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from lora_parity_harness.model_files import EXPERT_COUNTS
from lora_parity_harness.module_places import EXPERT, NOT_FOR_TEXT, layer_of
from lora_parity_harness.shrinking import HEAD_SIZE, HIDDEN, LAYERS, Needs, size_of

#: The size of a module's update over that of its weights: where many modules have one, and where only one has.
STRENGTH, STRENGTH_ALONE = 0.15, 0.6
#: The keys of an adapter's config whose names and patterns choose among modules.
PATTERNS = ("target_modules", "exclude_modules", "rank_pattern", "alpha_pattern", "modules_to_save")
DTYPES = {"F16": "float16", "BF16": "bfloat16"}
#: A matrix of a pair: its module, which of the two it is, and what follows, such as the adapter's name.
MATRIX = re.compile(r"(.*)\.lora_(?:embedding_)?([AB])(\..*)?")


def outline_of(adapter: Path) -> dict[str, Any]:
    """Its `config` and `tensors`. Of their values, only whether they are all zero or not finite. Raises ValueError."""
    config = json.loads(read_text(adapter / ADAPTER_CONFIG), parse_constant=str)
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise ValueError(f"this tool shrinks only LoRA adapters, and its peft_type is {config['peft_type']}")
    if not (adapter / ADAPTER_WEIGHTS[0]).is_file():
        raise ValueError(f"this tool doesn't open {ADAPTER_WEIGHTS[1]}, which is a pickle. Save it as safetensors")
    tensors = tensors_in([adapter / ADAPTER_WEIGHTS[0]])
    return {"config": config, "tensors": {key: [t.shape, t.dtype, _constant(t)] for key, t in tensors.items()}}


def _constant(tensor: Tensor) -> str | None:
    values = tensor.read() if tensor.plain else np.ones(1)
    return "nan" if not np.isfinite(values).all() else None if values.any() else "0"


def needs_of(outline: Mapping[str, Any], model: Config) -> Needs:
    """Enough layers and experts to reach the first that the adapter treats in each way."""
    config, count, experts = outline["config"], size_of(model, LAYERS), size_of(model, EXPERT_COUNTS)
    patterns = list(_patterns(config))
    layers: dict[int, set[str]] = defaultdict(set)
    each_expert: dict[int, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for key, (shape, _, constant) in outline["tensors"].items():
        if (layer := layer_of(key)) is not None and not NOT_FOR_TEXT.search(key):
            module = key.partition(".lora_")[0]
            expert = EXPERT.search(key)
            # Training leaves an expert at zero if no token reaches it, which is no fault.
            state = None if expert and constant == "0" else constant
            matched = [at for at, pattern in enumerate(patterns) if pattern.search(module)]
            kind = repr([re.sub(r"\.\d+\.", ".", key), shape, state, matched])
            layers[layer].add(kind)
            if expert:
                each_expert[layer][int(expert[1])].add(kind)
    reaches = {layer: _reach([own[at] for at in range(experts)]) for layer, own in each_expert.items()}
    chosen = config.get("layers_to_transform")
    kinds = [
        (layers[at], reaches.get(at), at in chosen if isinstance(chosen, list) else at == chosen) for at in range(count)
    ]
    # PiSSA and its kin take their matrices from the weights, which must be as wide as the rank.
    rank = config["r"] if has_scale(config) and FEATURES["init_lora_weights"].without(config) else 1
    return Needs(
        layers=count if config.get("layer_replication") else _reach(kinds),
        experts=max(reaches.values(), default=1),
        width=math.ceil(rank / HEAD_SIZE),
    )


def _patterns(config: Config) -> Iterator[re.Pattern[str]]:
    """peft holds each against the end of a module's name."""
    for given in map(config.get, PATTERNS):
        for text in [given] if isinstance(given, str) else given if isinstance(given, list | dict) else ():
            with contextlib.suppress(re.error):
                yield re.compile(rf"(?:^|\.)(?:{text})$")


def _reach(kinds: list[Any]) -> int:
    return 1 + max(map(kinds.index, kinds), default=0)


class _Shapes:
    """Finds the part of the model that a key belongs to, however its name begins."""

    def __init__(self, layout: Layout) -> None:
        small = {plain(key): shape for key, shape in layout.small.items()}
        #: For each module at any depth, the real and the small shape of each tensor in it. None for one that is cut.
        self._within: dict[str, list[tuple[list[int], list[int] | None]]] = defaultdict(list)
        for key, shape in layout.real.items():
            parts = plain(key).split(".")
            for end in range(1, len(parts) + 1):
                self._within[".".join(parts[:end])].append((shape, small.get(plain(key))))
        sizes = {name.removeprefix("text_config."): pair for name, pair in layout.shrunk.items()}
        self.experts = next((sizes[name] for name in EXPERT_COUNTS if name in sizes), [1, 1])
        self._hidden = next((sizes[name] for name in HIDDEN if name in sizes), [1, 1])
        self._first_layer = [name for name in self._within if re.fullmatch(r"\w+\.0", name)]

    def owner(self, key: str) -> str:
        """The longest stretch of its name that the model has. A copied layer is like the first."""
        parts = plain(key.replace(".base_layer", "")).split(".")
        spans = (parts[start:end] for start in range(len(parts)) for end in range(start + 1, len(parts) + 1))
        found = max((".".join(span) for span in spans if ".".join(span) in self._within), key=len, default="")
        beyond = any(name.partition(".")[0] == found for name in self._first_layer) and layer_of(key)
        return self.owner(re.sub(r"\.\d+\.", ".0.", key, count=1)) if beyond else found

    def is_cut(self, key: str, copied_layers: bool) -> bool:
        expert, tensors = EXPERT.search(key), self._within.get(self.owner(key), [])
        if expert and self.experts[1] <= int(expert[1]) < self.experts[0]:
            return True
        return bool(tensors) and not copied_layers and all(small is None for _, small in tensors)

    def size(self, key: str, real: int, axis: int) -> int:
        """`axis` is the one of the module's weight that it should match, counted from the end."""
        pairs = [(a, b) for a, b in self._within.get(self.owner(key), []) if b and len(a) == len(b) >= 1]
        own = [(a[axis], b[axis]) for a, b in pairs if len(a) >= -axis]
        others = [pair for a, b in pairs for pair in zip(a[-2:], b[-2:], strict=True)]
        if found := next((new for old, new in own + others if old == real), None):
            return found
        # A size that fits nothing keeps its proportion, and still fits nothing.
        old, new = own[0] if own else self._hidden
        if real in (0, 1) or old == new:
            return real
        scaled = max(1, round(real * new / old))
        return scaled + (scaled == new)


def write_adapter(outline: Mapping[str, Any], real: Path, layout: Layout, folder: Path) -> None:
    config, shapes = outline["config"], _Shapes(layout)
    rank = config["r"] if has_scale(config) else 1
    scale = config["lora_alpha"] / rank ** (0.5 if config.get("use_rslora") else 1) if has_scale(config) else 1
    own = {plain(key): tensor for key, tensor in layout.tensors.items()}
    embeddings = [tensor for key, tensor in own.items() if key.partition(".")[0] in EMBEDDING_NAMES]
    if embeddings:
        own.setdefault("lm_head.weight", embeddings[0])
    copies, tensors = bool(config.get("layer_replication")), {}
    kept = {key: found for key, found in outline["tensors"].items() if not shapes.is_cut(key, copies)}
    strength = max(STRENGTH, STRENGTH_ALONE / max(1, len(kept) / 2) ** 0.5)
    for key, (shape, dtype, constant) in kept.items():
        tensor = {"dtype": DTYPES.get(dtype, "float32"), "mean": 0, "spread": layout.spread, "seed": plain(key)}
        matrix = MATRIX.fullmatch(key)
        if matrix and len(shape) == 2:
            tensor["shape"] = _matrix_shape(shapes, key, shape, matrix[2])
            if matrix[2] == "B":
                tensor["spread"] = strength / (scale * rank**0.5)
        else:
            tensor |= _other_tensor(shapes, key, shape, config, own)
        tensors[key] = tensor | ({"mean": constant, "spread": 0} if constant else {})
    folder.mkdir()
    shutil.copyfile(real / ADAPTER_CONFIG, folder / ADAPTER_CONFIG)
    write_seeded(folder, ADAPTER_WEIGHTS[0], tensors)


def _matrix_shape(shapes: _Shapes, key: str, shape: list[int], which: str) -> list[int]:
    rank, width = shape if which == "A" else shape[::-1]
    # An embedding's weight, and GPT-2's, has its inputs first.
    inputs_first = "lora_embedding_" in key or ".c_" in key
    width = shapes.size(key, width, -1 if (which == "A") != inputs_first else -2)
    real, kept = shapes.experts
    if re.search(r"\.experts(\.base_layer)*\.lora_", key) and rank % real == 0:
        # peft joins the matrices of all experts along the rank.
        rank = rank // real * kept
    return [rank, width] if which == "A" else [width, rank]


def _other_tensor(
    shapes: _Shapes, key: str, shape: list[int], config: Config, own: Mapping[str, dict[str, Any]]
) -> dict[str, Any]:
    """What it has beside the defaults."""
    if "lora_diag" in key:
        return {"shape": shape, "spread": 1}
    if "trainable_tokens" in key and shape[1:]:
        return {"shape": [shape[0], shapes.size(key, shape[1], -1)]}
    if len(shape) == 1:
        small = [shapes.size(key, shape[0], -1 if ".c_" in key else -2)]
    else:
        small = [shapes.size(key, size, at - len(shape)) for at, size in enumerate(shape)]
    if "lora_" in key:
        return {"shape": small, "mean": int("magnitude" in key), "spread": VECTOR_SPREAD}
    if not (like := own.get(shapes.owner(key))):
        return {"shape": small}
    # peft also saves copies of tensors that it never trained, and those must be the miniature's own.
    saved = config.get("modules_to_save")
    trained = key.endswith("bias") or any(f"{name}." in key for name in (saved if isinstance(saved, list) else ()))
    changed = {"seed": f"trained {like['seed']}"} if trained else {}
    return like | {"shape": small} | changed
