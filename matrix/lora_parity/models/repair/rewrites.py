"""Each rewrite keeps every module's update as it is. One with nothing to do returns the adapter that it was given."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lora_parity.core.features import FEATURES, OTHER_FIELDS, Config, Feature, features_of
from lora_parity.models.modules import Module
from lora_parity.models.names import last_part
from lora_parity.models.repair.adapter import FUSED, LoraAdapter, LowRankUpdate, Unrepairable
from lora_parity.models.repair.experts import in_checkpoints_layout
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.tensors import Array, Computed, zeros
from lora_parity_harness.module_places import EXPERT, NOT_FOR_TEXT

#: The modules that engines join into one.
JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
#: The keys that every release of peft from 0.4.0 on knows.
OLD_KEYS = (
    "peft_type auto_mapping base_model_name_or_path revision task_type inference_mode r target_modules lora_alpha "
    "lora_dropout fan_in_fan_out bias modules_to_save init_lora_weights layers_to_transform layers_pattern"
)
#: The values of init_lora_weights whose change to the model's weights can be worked out exactly.
EXACT_INITS = ("pissa", "olora")


def without_rewrite(config: Config) -> list[Feature]:
    """The features that no plain adapter can stand for."""
    return [feature for feature in features_of(config) if feature.repair != "rewrite"]


def changes_weights(config: Config) -> bool:
    """Whether peft changes the model's own weights as it loads the adapter. Undoing that takes those weights."""
    return bool(FEATURES["init_lora_weights"].without(config))


def rewritten(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    if not without_rewrite(adapter.config):
        adapter = in_checkpoints_layout(for_original_weights(adapter, model), model)
        adapter = _with_listed_targets(_with_one_scale(_with_partners(adapter, model)))
    return _without_idle_keys(adapter)


def for_original_weights(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    """PiSSA and OLoRA take a part out of each weight. Taking it out through the adapter doubles the rank."""
    if not changes_weights(adapter.config):
        return adapter
    if (init := str(adapter.config["init_lora_weights"]).lower()) not in EXACT_INITS:
        raise Unrepairable(
            f"what init_lora_weights={init} took out of the model can't be worked out again. Save the adapter with "
            "peft's path_initial_model_for_weight_conversion"
        )
    updates = dict(adapter.updates)
    for name, update in adapter.updates.items():
        if not update.embedding:
            module = model.modules.head if last_part(name) == "lm_head" else model.linear(name)
            if not module or module.sizes != update.sizes:
                raise Unrepairable(f"this tool finds no unquantised weight for {name}, which it needs to undo {init}")
            updates[name] = _minus_initial(update, module, init)
    return replace(adapter, updates=updates).configured(init_lora_weights=True).changed(init)


@functools.lru_cache(maxsize=1)
def _initial(module: Module, rank: int, init: str) -> tuple[Array, Array]:
    """Two matrices, whose product is the weight's projection onto its strongest directions or its first columns."""
    weight = module.weight.read().astype(np.float64)
    weight = weight.T if module.inputs_first else weight
    if init == "olora":
        basis = np.linalg.qr(weight[:, :rank])[0]
    elif len(weight) <= len(weight.T):
        basis = np.linalg.eigh(weight @ weight.T)[1][:, -rank:]
    else:
        basis = np.linalg.qr(weight @ np.linalg.eigh(weight.T @ weight)[1][:, -rank:])[0]
    rows = basis.T @ weight
    # Neither matrix should be much larger than the other, which half precision would not bear.
    balance = np.sqrt(np.linalg.norm(rows, axis=1).clip(1e-12))
    return (rows / balance[:, None]).astype(np.float32), (basis * balance).astype(np.float32)


def _minus_initial(update: LowRankUpdate, module: Module, init: str) -> LowRankUpdate:
    (outputs, inputs), rank, initial = update.sizes, update.rank, functools.partial(_initial, module, update.rank, init)
    if rank > min(update.sizes):
        raise Unrepairable(f"its rank is higher than {module.name} is wide, which {init} can't have made")
    # PiSSA's matrices start with the scale taken out of them, and OLoRA's don't.
    factor = -1 / update.scale if init == "pissa" else -1
    a = Computed([2 * rank, inputs], lambda: np.vstack([update.a.read(), initial()[0]]))
    b = Computed([outputs, 2 * rank], lambda: np.hstack([update.b.read(), factor * initial()[1]]))
    return replace(update, a=a, b=b)


def _partners(adapter: LoraAdapter, model: ModelOutline) -> Iterator[tuple[str, tuple[int, int]]]:
    """Every module of the model that is joined with one of the adapter's, with its sizes."""
    blocks = {name.partition(".experts.")[0] for name in adapter.updates if EXPERT.search(name)}
    for block in sorted(blocks):
        if model.expert_names and (stack := model.experts(f"{block}.")):
            for module, sizes in zip(model.expert_names[1], stack.module_sizes, strict=True):
                yield from ((f"{block}.experts.{at}.{module}", sizes) for at in range(stack.count))
    for name in adapter.updates:
        parent, _, own = name.rpartition(".")
        for other in next((group for group in JOINED if own in group and not NOT_FOR_TEXT.search(name)), ()):
            if found := model.linear(f"{parent}.{other}"):
                yield f"{parent}.{other}", found.sizes


def _with_partners(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    lacking = {name: sizes for name, sizes in _partners(adapter, model) if name not in adapter.updates}
    names = {last_part(name) for name in lacking}
    # Every engine takes the commonest kind of adapter, which has q_proj and v_proj in each layer and no k_proj.
    if names.isdisjoint(["q_proj", "v_proj"]) and not any(last_part(name) == "k_proj" for name in adapter.updates):
        lacking = {name: sizes for name, sizes in lacking.items() if last_part(name) != "k_proj"}
    if not lacking:
        return adapter
    like = next(iter(adapter.updates.values()))
    idle = {
        name: LowRankUpdate(zeros(1, inputs, dtype=like.a.dtype), zeros(outputs, 1, dtype=like.b.dtype), like.scale)
        for name, (outputs, inputs) in lacking.items()
    }
    with_them = replace(adapter, updates=adapter.updates | idle)
    return with_them.changed("partners", modules=sorted(set(map(last_part, lacking))))


def _with_one_scale(adapter: LoraAdapter) -> LoraAdapter:
    """Where a whole lora_alpha allows it, the modules with the config's own scale keep their tensors."""
    config, rank = adapter.config, max(update.rank for update in adapter.updates.values())
    alpha = config["lora_alpha"] * rank / config["r"]
    alpha = config["lora_alpha"] if alpha % 1 or rank == config["r"] else int(alpha)
    updates = {name: update.with_rank(rank).with_scale(alpha / rank) for name, update in adapter.updates.items()}
    folded = {"use_rslora": "rslora", "alpha_pattern": "alpha_pattern", "rank_pattern": "rank_pattern"}
    folded = {key: kind for key, kind in folded.items() if config.get(key)}
    adapter = replace(adapter, updates=updates).configured(*folded, r=rank, lora_alpha=alpha)
    for kind in folded.values():
        adapter = adapter.changed(kind, rank=rank)
    return adapter


def _with_listed_targets(adapter: LoraAdapter) -> LoraAdapter:
    """peft gives a listed module that has no tensors an update of zero, unless its matrices start at random."""
    given, init = adapter.config.get("target_modules"), adapter.config.get("init_lora_weights", True)
    names = sorted({last_part(name) for name in adapter.updates if not FUSED.fullmatch(name)})
    listed = adapter.configured(target_modules=names, **({} if init else {"init_lora_weights": True}))
    if not isinstance(given, list) or "." in str(given):
        return listed.changed("targets", modules=names) if names or given else adapter
    return listed if any(change["kind"] in ("partners", "experts") for change in adapter.changes) else adapter


def _without_idle_keys(adapter: LoraAdapter) -> LoraAdapter:
    """A key that this tool doesn't know stays, unless it is turned off."""
    config = adapter.config
    others = " ".join(OTHER_FIELDS.values()).split()
    needed = ["use_rslora", "use_dora", "lora_bias", *["peft_version"] * bool(config.get("target_parameters"))]
    if config.get("init_lora_weights") is False or changes_weights(config):
        needed += ["exclude_modules", "loftq_config", "corda_config", "astra_config"]
    idle = [
        key
        for key, value in config.items()
        if key not in OLD_KEYS.split() and (not value or (key in others and key not in needed))
    ]
    return adapter.configured(*idle).changed("config_keys", keys=idle) if idle else adapter
