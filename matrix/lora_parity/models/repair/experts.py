"""Converts between the two layouts of an adapter on experts: a module for each, or all of a layer's in one tensor."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from packaging.version import InvalidVersion, Version

from lora_parity.core.features import Config
from lora_parity.models.modules import ExpertStack, target_parameters
from lora_parity.models.names import last_part
from lora_parity.models.repair.adapter import (
    FUSED_EXPERTS,
    LoraAdapter,
    LowRankUpdate,
    RepairChange,
    Unrepairable,
    fused_parameter,
)
from lora_parity.models.repair.outline import EXPERT_SPELLINGS, ExpertNames, ModelOutline
from lora_parity.models.tensors import AnyTensor, Array, Computed, zeros
from lora_parity_harness.module_places import EXPERT

#: Before this release, peft gave A the outputs of a fused parameter and B its inputs.
INPUTS_IN_A = Version("0.19.0.dev0")
#: An expert's projections are numbered in this order, as in `EXPERT_SPELLINGS` and `ExpertStack.module_sizes`.
GATE, UP, DOWN = range(3)


def in_checkpoints_layout(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    """Returns the adapter with its experts laid out as the checkpoint's are, which engines take without being told."""
    if model.expert_names and any(FUSED_EXPERTS.fullmatch(name) for name in adapter.updates):
        return _with_experts_split(adapter, model, model.expert_names)
    if model.stores_experts_fused and any(EXPERT.search(name) for name in adapter.updates):
        return _with_experts_fused(adapter, model)
    return adapter


def updates_of_each_expert(config: Config, name: str, fused: LowRankUpdate, stack: ExpertStack) -> list[LowRankUpdate]:
    """Returns the updates that a fused one holds, each for a weight with its outputs first. Raises Unrepairable."""
    sizes = stack.parameter_sizes[fused_parameter(config, name)]
    if fused.sizes not in (sizes, sizes[::-1]):
        raise Unrepairable(f"{name} is {list(fused.sizes)}, where the model's experts are {list(sizes)}")
    outputs, inputs = sizes
    # The sizes of a square weight don't show which way round its update is.
    is_transposed = _has_outputs_in_a(config) if outputs == inputs else fused.sizes != sizes
    return [_update_of_expert(fused, expert, sizes, is_transposed=is_transposed) for expert in range(fused.experts)]


def _has_outputs_in_a(config: Config) -> bool:
    """Says whether the adapter was saved by a release of peft that had fused matrices the other way round."""
    try:
        return Version(str(config.get("peft_version"))) < INPUTS_IN_A
    except InvalidVersion:
        return False


@functools.lru_cache(maxsize=4)
def _read_once(tensor: AnyTensor) -> Array:
    """Returns the tensor's values and keeps them a while, since every expert's matrices are cut from the same."""
    return tensor.read()


def _update_of_expert(
    fused: LowRankUpdate, expert: int, sizes: tuple[int, int], *, is_transposed: bool
) -> LowRankUpdate:
    outputs, inputs = sizes
    rank = fused.rank

    def rows_of_a() -> Array:
        return _read_once(fused.a)[expert * rank : (expert + 1) * rank]

    def columns_of_b() -> Array:
        return _read_once(fused.b)[:, expert :: fused.experts]

    dtype = fused.a.dtype if fused.a.dtype == fused.b.dtype else "F32"
    if is_transposed:
        a = Computed([rank, inputs], lambda: columns_of_b().T, dtype)
        b = Computed([outputs, rank], lambda: rows_of_a().T, dtype)
    else:
        a = Computed([rank, inputs], rows_of_a, dtype)
        b = Computed([outputs, rank], columns_of_b, dtype)
    return LowRankUpdate(a, b, fused.scale)


def _with_experts_split(adapter: LoraAdapter, model: ModelOutline, names: ExpertNames) -> LoraAdapter:
    """Returns the adapter with each fused update replaced by one for each module of each expert."""
    gate, up, down = names.modules
    updates = {}
    for name, update in adapter.updates.items():
        fused = FUSED_EXPERTS.fullmatch(name)
        stack = model.experts(name) if fused else None
        if not fused or not stack:
            updates[name] = update
            continue
        layer = fused["module"].rsplit(".", 2)[0]
        is_down = fused_parameter(adapter.config, name) == "down_proj"
        for number, expert_update in enumerate(updates_of_each_expert(adapter.config, name, update, stack)):
            expert = f"{layer}.{names.block}.experts.{number}"
            if is_down:
                updates[f"{expert}.{down}"] = expert_update
            else:
                # gate_proj's outputs come before up_proj's.
                updates[f"{expert}.{gate}"] = _half_of_outputs(expert_update, 0)
                updates[f"{expert}.{up}"] = _half_of_outputs(expert_update, 1)
    adapter = adapter.with_updates(updates).without_config(["target_parameters"])
    return adapter.with_change(RepairChange(kind="experts", layout="each"))


def _half_of_outputs(update: LowRankUpdate, half: int) -> LowRankUpdate:
    """Returns the update to the first (0) or the second (1) half of the outputs."""
    outputs, _ = update.sizes
    b = Computed([outputs // 2, update.rank], lambda: np.split(update.b.read(), 2)[half], update.b.dtype)
    return replace(update, b=b)


def _with_experts_fused(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    """Returns the adapter with two updates for each layer's experts: one to gate_up_proj, and one to down_proj."""
    if model.modules.config.get("model_type") == "gpt_oss":
        raise Unrepairable("gpt-oss interleaves its experts' projections, and this tool can't fuse an adapter for that")
    updates = {}
    by_stack: dict[str, dict[tuple[int, int], LowRankUpdate]] = defaultdict(dict)
    for name, update in adapter.updates.items():
        expert = EXPERT.search(name)
        if expert:
            stack_name = f"{name[: expert.start()]}.experts"
            by_stack[stack_name][int(expert[1]), _projection_number(name)] = update
        else:
            updates[name] = update
    for stack_name, stack_updates in by_stack.items():
        experts = _complete_experts(stack_name, stack_updates, model)
        updates[f"{stack_name}.base_layer"] = _joined([[expert[GATE], expert[UP]] for expert in experts])
        updates[stack_name] = _joined([[expert[DOWN]] for expert in experts])
    first_stack_name = next(iter(by_stack))
    adapter = adapter.with_updates(updates).with_config(target_parameters=target_parameters(first_stack_name))
    return adapter.with_change(RepairChange(kind="experts", layout="fused"))


def _projection_number(name: str) -> int:
    """Returns GATE, UP or DOWN for one of an expert's modules. Raises Unrepairable for an unknown one."""
    for spelling in EXPERT_SPELLINGS:
        if last_part(name) in spelling:
            return spelling.index(last_part(name))
    raise Unrepairable(f"this tool doesn't know which part of the fused experts {name} is")


def _complete_experts(
    stack_name: str, updates: Mapping[tuple[int, int], LowRankUpdate], model: ModelOutline
) -> list[list[LowRankUpdate]]:
    """Returns three updates for every expert of a layer, all of one rank. Those that the adapter lacks are zero.

    `updates` are keyed by the numbers of their expert and their projection.
    """
    stack = model.experts(stack_name)
    if not stack:
        raise Unrepairable(f"the model has no experts for {stack_name}")
    for (expert, projection), update in updates.items():
        if expert >= stack.count or update.sizes != stack.module_sizes[projection]:
            raise Unrepairable(f"its matrices in {stack_name} don't fit the model's experts")
    rank = max(update.rank for update in updates.values())
    absent = [LowRankUpdate(zeros(rank, inputs), zeros(outputs, rank), 1) for outputs, inputs in stack.module_sizes]
    experts = []
    for expert in range(stack.count):
        projections = [updates.get((expert, projection), absent[projection]) for projection in (GATE, UP, DOWN)]
        experts.append([update.with_rank(rank) for update in projections])
    return experts


def _joined(experts: list[list[LowRankUpdate]]) -> LowRankUpdate:
    """Returns one fused update, given for each expert the updates to the modules that a fused parameter holds.

    Those modules have one input and one rank. Their outputs follow each other, and their ranks add up.
    """
    modules_per_expert = len(experts[0])
    first_update = experts[0][0]
    module_outputs, inputs = first_update.sizes
    outputs = modules_per_expert * module_outputs
    total_rank = len(experts) * modules_per_expert * first_update.rank

    def joined_a() -> Array:
        matrices: list[Array] = []
        for updates in experts:
            matrices.extend(update.a.read() for update in updates)
        return np.vstack(matrices)

    def joined_b() -> Array:
        matrices = [_block_diagonal_b(updates) for updates in experts]
        return np.stack(matrices, axis=-1).reshape(outputs, -1)

    a = Computed([total_rank, inputs], joined_a)
    b = Computed([outputs, total_rank], joined_b)
    return LowRankUpdate(a, b, scale=1, experts=len(experts))


def _block_diagonal_b(updates: list[LowRankUpdate]) -> Array:
    """Returns a matrix with each update's B, times its scale, along the diagonal."""
    rows = []
    for row, update in enumerate(updates):
        block = update.scale * update.b.read()
        rows.append([block if column == row else 0 * block for column in range(len(updates))])
    return np.block(rows)
