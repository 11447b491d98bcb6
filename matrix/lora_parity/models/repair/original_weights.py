"""Rewrites an adapter that changes the model's weights as it is loaded, so that it fits the original weights.

PiSSA and OLoRA take a part out of each weight. The rewritten adapter takes that part out through its own matrices,
which doubles its rank.
"""

import functools
from dataclasses import replace

import numpy as np

from lora_parity.models.modules import Module
from lora_parity.models.names import last_part
from lora_parity.models.repair.adapter import LoraAdapter, LowRankUpdate, RepairChange, Unrepairable
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.tensors import Array, Computed

#: For these values of init_lora_weights, the change to the model's weights can be worked out exactly.
EXACT_INITS = ("pissa", "olora")


def with_init_undone(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    """Returns an adapter that means the same on the unchanged weights. Raises Unrepairable."""
    init = str(adapter.config["init_lora_weights"]).lower()
    if init not in EXACT_INITS:
        raise Unrepairable(
            f"what init_lora_weights={init} took out of the model can't be worked out again. Save the adapter with "
            "peft's path_initial_model_for_weight_conversion"
        )
    updates = dict(adapter.updates)
    for name, update in adapter.updates.items():
        if update.is_embedding:
            continue
        module = model.modules.head if last_part(name) == "lm_head" else model.linear(name)
        if not module or module.sizes != update.sizes:
            raise Unrepairable(f"this tool finds no unquantised weight for {name}, which it needs to undo {init}")
        updates[name] = _minus_initial_update(update, module, init)
    adapter = adapter.with_updates(updates).with_config(init_lora_weights=True)
    return adapter.with_change(RepairChange(kind=init))


def _minus_initial_update(update: LowRankUpdate, module: Module, init: str) -> LowRankUpdate:
    """Returns the update less the one that training started with, which is what was taken out of the weight."""
    outputs, inputs = update.sizes
    rank = update.rank
    if rank > min(outputs, inputs):
        raise Unrepairable(f"its rank is higher than {module.name} is wide, which {init} can't have made")
    # PiSSA's matrices start with the scale taken out of them, and OLoRA's don't.
    factor = -1 / update.scale if init == "pissa" else -1

    def doubled_a() -> Array:
        initial_a, _ = _initial_matrices(module, rank, init)
        return np.vstack([update.a.read(), initial_a])

    def doubled_b() -> Array:
        _, initial_b = _initial_matrices(module, rank, init)
        return np.hstack([update.b.read(), factor * initial_b])

    return replace(update, a=Computed([2 * rank, inputs], doubled_a), b=Computed([outputs, 2 * rank], doubled_b))


@functools.lru_cache(maxsize=1)
def _initial_matrices(module: Module, rank: int, init: str) -> tuple[Array, Array]:
    """Returns A and B, whose product is a projection of the weight.

    PiSSA projects it onto its strongest directions, and OLoRA onto its first columns.
    """
    weight = module.weight.read().astype(np.float64)
    if module.inputs_first:
        weight = weight.T
    outputs, inputs = weight.shape
    if init == "olora":
        basis, _ = np.linalg.qr(weight[:, :rank])
    elif outputs <= inputs:
        _, output_directions = np.linalg.eigh(weight @ weight.T)
        basis = output_directions[:, -rank:]
    else:
        _, input_directions = np.linalg.eigh(weight.T @ weight)
        basis, _ = np.linalg.qr(weight @ input_directions[:, -rank:])
    rows = basis.T @ weight
    # Neither matrix should be much larger than the other, which half precision would not bear.
    balance = np.sqrt(np.linalg.norm(rows, axis=1).clip(1e-12))
    a = rows / balance[:, None]
    b = basis * balance
    return a.astype(np.float32), b.astype(np.float32)
