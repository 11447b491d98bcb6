"""Converts between the two layouts of an adapter on experts: a module for each, or all of a layer's in one tensor."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from packaging.version import InvalidVersion, Version

from lora_parity.core.features import Config
from lora_parity.models.modules import ExpertStack
from lora_parity.models.names import last_part
from lora_parity.models.repair.adapter import FUSED, LoraAdapter, LowRankUpdate, Unrepairable, parameter_of
from lora_parity.models.repair.outline import EXPERT_MODULES, ModelOutline
from lora_parity.models.tensors import AnyTensor, Array, Computed, zeros
from lora_parity_harness.module_places import EXPERT

#: Before this release, peft gave A the outputs of a fused parameter and B its inputs.
INPUTS_IN_A = Version("0.19.0.dev0")


def in_checkpoints_layout(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    """That is the one which engines take without being told."""
    if model.expert_names and any(map(FUSED.fullmatch, adapter.updates)):
        return _split(adapter, model)
    if model.stored.expert_stacks and not model.stored.each_expert and any(map(EXPERT.search, adapter.updates)):
        return _fused(adapter, model)
    return adapter


def _sizes(stack: ExpertStack) -> dict[str, tuple[int, int]]:
    return {"gate_up_proj": (2 * stack.inner, stack.hidden), "down_proj": (stack.hidden, stack.inner)}


def _is_older(config: Config) -> bool:
    try:
        return Version(str(config.get("peft_version"))) < INPUTS_IN_A
    except InvalidVersion:
        return False


@functools.lru_cache(maxsize=4)
def _read_once(tensor: AnyTensor) -> Array:
    """Every expert's matrices are cut from the same tensors."""
    return tensor.read()


def each_expert(config: Config, name: str, fused: LowRankUpdate, stack: ExpertStack) -> list[LowRankUpdate]:
    """The updates in a fused one, each for a weight with its outputs first."""
    expected, rank, count = _sizes(stack)[parameter_of(config, name)], fused.rank, fused.experts
    if fused.sizes not in (expected, expected[::-1]):
        raise Unrepairable(f"{name} is {list(fused.sizes)}, where the model's experts are {list(expected)}")
    swapped = _is_older(config) if expected[0] == expected[1] else fused.sizes != expected

    def update(at: int) -> LowRankUpdate:
        def rows() -> Array:
            return _read_once(fused.a)[at * rank : (at + 1) * rank]

        def columns() -> Array:
            return _read_once(fused.b)[:, at::count]

        own_a, own_b = (lambda: columns().T, lambda: rows().T) if swapped else (rows, columns)
        dtype = fused.a.dtype if fused.a.dtype == fused.b.dtype else "F32"
        return LowRankUpdate(
            Computed([rank, expected[1]], own_a, dtype), Computed([expected[0], rank], own_b, dtype), fused.scale
        )

    return list(map(update, range(count)))


def _halves(update: LowRankUpdate) -> Iterator[LowRankUpdate]:
    """gate_proj's outputs come before up_proj's."""

    def half(at: int) -> Array:
        return np.split(update.b.read(), 2)[at]

    for at in range(2):
        b = Computed([update.sizes[0] // 2, update.rank], functools.partial(half, at), update.b.dtype)
        yield replace(update, b=b)


def _split(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    assert model.expert_names
    (block, (gate, up, down)), updates = model.expert_names, {}
    for name, fused in adapter.updates.items():
        if not (found := FUSED.fullmatch(name)) or not (stack := model.experts(name)):
            updates[name] = fused
            continue
        layer = found[1].rsplit(".", 2)[0]
        for at, update in enumerate(each_expert(adapter.config, name, fused, stack)):
            is_down = parameter_of(adapter.config, name) == "down_proj"
            parts = [(down, update)] if is_down else zip((gate, up), _halves(update), strict=True)
            updates |= {f"{layer}.{block}.experts.{at}.{module}": part for module, part in parts}
    return replace(adapter, updates=updates).configured("target_parameters").changed("experts", layout="each")


def _joined(experts: list[list[LowRankUpdate]]) -> LowRankUpdate:
    """Each expert's modules have one input and rank. Their outputs follow each other, and their ranks add up."""
    parts, count = experts[0], len(experts)
    rank, outputs = len(parts) * parts[0].rank, len(parts) * parts[0].sizes[0]

    def diagonal(own: list[LowRankUpdate]) -> Array:
        blocks = [part.scale * part.b.read() for part in own]
        return np.block([[block * (row == at) for at in range(len(own))] for row, block in enumerate(blocks)])

    a = Computed([count * rank, parts[0].sizes[1]], lambda: np.vstack([p.a.read() for own in experts for p in own]))
    b = Computed([outputs, rank * count], lambda: np.stack(list(map(diagonal, experts)), -1).reshape(outputs, -1))
    return LowRankUpdate(a, b, 1, experts=count)


def _fused(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    if model.modules.config.get("model_type") == "gpt_oss":
        raise Unrepairable("gpt-oss interleaves its experts' projections, and this tool can't fuse an adapter for that")
    roles = {module: role for spelling in EXPERT_MODULES for role, module in enumerate(spelling)}
    updates: dict[str, LowRankUpdate] = {}
    layers: dict[str, dict[tuple[int, int], LowRankUpdate]] = defaultdict(dict)
    for name, update in adapter.updates.items():
        if found := EXPERT.search(name):
            if last_part(name) not in roles:
                raise Unrepairable(f"this tool doesn't know which part of the fused experts {name} is")
            layers[f"{name[: found.start()]}.experts"][int(found[1]), roles[last_part(name)]] = update
        else:
            updates[name] = update
    for name, own in layers.items():
        if not (stack := model.experts(name)):
            raise Unrepairable(f"the model has no experts for {name}")
        rank, sizes = max(update.rank for update in own.values()), stack.module_sizes
        if any(at >= stack.count or update.sizes != sizes[role] for (at, role), update in own.items()):
            raise Unrepairable(f"its matrices in {name} don't fit the model's experts")
        absent = [LowRankUpdate(zeros(rank, inputs), zeros(outputs, rank), 1) for outputs, inputs in sizes]
        whole = [[own.get((at, role), absent[role]).with_rank(rank) for role in range(3)] for at in range(stack.count)]
        updates[f"{name}.base_layer"] = _joined([modules[:2] for modules in whole])
        updates[name] = _joined([modules[2:] for modules in whole])
    place = ".".join(next(iter(layers)).split(".")[-2:])
    targets = [f"{place}.gate_up_proj", f"{place}.down_proj"]
    return replace(adapter, updates=updates).configured(target_parameters=targets).changed("experts", layout="fused")
