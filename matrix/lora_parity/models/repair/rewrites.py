"""Rewrites an adapter into a plain one, step by step.

Each step keeps every module's update as it is. One with nothing to do returns the adapter that it was given.
"""

from lora_parity.core.features import FEATURES, OTHER_FIELDS, Config, Feature, features_of
from lora_parity.models.names import PEFT_PREFIX, block_of_experts, last_part
from lora_parity.models.repair.adapter import FUSED_EXPERTS, LoraAdapter, LowRankUpdate, RepairChange
from lora_parity.models.repair.experts import in_checkpoints_layout
from lora_parity.models.repair.original_weights import with_init_undone
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.targets import lacking_modules
from lora_parity.models.tensors import zeros
from lora_parity_harness.module_places import EXPERT, NOT_FOR_TEXT

#: Engines join the modules of each of these groups into one. The modules of a group are each other's partners.
JOINED_MODULES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
#: Every release of peft from 0.4.0 on knows these keys of a config.
KEYS_OF_EVERY_PEFT = (
    "peft_type",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "task_type",
    "inference_mode",
    "r",
    "target_modules",
    "lora_alpha",
    "lora_dropout",
    "fan_in_fan_out",
    "bias",
    "modules_to_save",
    "init_lora_weights",
    "layers_to_transform",
    "layers_pattern",
)
#: These keys of a config change a module's scale or rank. Each has the kind of the change that folds it into B.
SCALE_KEYS = {"use_rslora": "rslora", "alpha_pattern": "alpha_pattern", "rank_pattern": "rank_pattern"}

#: It maps names of modules to the sizes of their output and input.
ModuleSizes = dict[str, tuple[int, int]]


def features_without_rewrite(config: Config) -> list[Feature]:
    """Returns those of the adapter's features that no plain adapter can stand for."""
    return [feature for feature in features_of(config) if feature.repair != "rewrite"]


def changes_weights(config: Config) -> bool:
    """Says whether peft changes the model's weights as it loads the adapter. Undoing that takes those weights."""
    return bool(FEATURES["init_lora_weights"].without(config))


def rewritten(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    """Returns the plainest adapter that means the same. With a feature that has no rewrite, only its config changes."""
    if not features_without_rewrite(adapter.config):
        adapter = for_checkpoint(adapter, model)
        adapter = _with_partners(adapter, model)
        adapter = _with_one_scale(adapter)
        adapter = _with_listed_targets(adapter)
        return _with_every_target(_without_idle_keys(adapter), model)
    return _without_idle_keys(adapter)


def for_checkpoint(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    """Returns the adapter as updates to the checkpoint's unchanged weights, with its experts laid out like those."""
    if changes_weights(adapter.config):
        adapter = with_init_undone(adapter, model)
    return in_checkpoints_layout(adapter, model)


def _with_partners(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    """Adds an update of zero to each module that engines join with one of the adapter's."""
    lacking = _lacking_partners(adapter, model)
    if not lacking:
        return adapter
    example = next(iter(adapter.updates.values()))
    updates = dict(adapter.updates)
    for name, (outputs, inputs) in lacking.items():
        a = zeros(1, inputs, dtype=example.a.dtype)
        b = zeros(outputs, 1, dtype=example.b.dtype)
        updates[name] = LowRankUpdate(a, b, example.scale)
    added = sorted({last_part(name) for name in lacking})
    return adapter.with_updates(updates).with_change(RepairChange(kind="partners", modules=added))


def _lacking_partners(adapter: LoraAdapter, model: ModelOutline) -> ModuleSizes:
    """Returns the modules that have no update, and that an engine may need one for."""
    partners = _partners_among_experts(adapter, model) | _partners_in_groups(adapter, model)
    lacking = {name: sizes for name, sizes in partners.items() if name not in adapter.updates}
    # Every engine takes the commonest kind of adapter, which has q_proj and v_proj in each layer and no k_proj.
    lacks_q_or_v = any(last_part(name) in ("q_proj", "v_proj") for name in lacking)
    has_k = any(last_part(name) == "k_proj" for name in adapter.updates)
    if lacks_q_or_v or has_k:
        return lacking
    return {name: sizes for name, sizes in lacking.items() if last_part(name) != "k_proj"}


def _partners_among_experts(adapter: LoraAdapter, model: ModelOutline) -> ModuleSizes:
    """Returns every module of every expert, in the layers where any expert has an update."""
    blocks = {block_of_experts(name) for name in adapter.updates if EXPERT.search(name)}
    if not blocks or not model.expert_names:
        return {}
    partners = {}
    for block in sorted(blocks):
        stack = model.experts(f"{block}.")
        if not stack:
            continue
        for module, sizes in zip(model.expert_names.modules, stack.module_sizes, strict=True):
            for expert in range(stack.count):
                partners[f"{block}.experts.{expert}.{module}"] = sizes
    return partners


def _partners_in_groups(adapter: LoraAdapter, model: ModelOutline) -> ModuleSizes:
    """Returns every module of the model that is in one of `JOINED_MODULES` with a module of the adapter."""
    partners = {}
    for name in adapter.updates:
        if NOT_FOR_TEXT.search(name):
            continue
        parent, _, short_name = name.rpartition(".")
        for member in _joined_group(short_name):
            partner = f"{parent}.{member}"
            module = model.linear(partner)
            if module:
                partners[partner] = module.sizes
    return partners


def _joined_group(short_name: str) -> tuple[str, ...]:
    for group in JOINED_MODULES:
        if short_name in group:
            return group
    return ()


def _with_one_scale(adapter: LoraAdapter) -> LoraAdapter:
    """Gives every module the same rank and scale, so that `r` and `lora_alpha` alone describe them."""
    rank = max(update.rank for update in adapter.updates.values())
    alpha = _alpha_for_rank(adapter.config, rank)
    updates = {name: update.with_rank(rank).with_scale(alpha / rank) for name, update in adapter.updates.items()}
    folded_keys = [key for key in SCALE_KEYS if adapter.config.get(key)]
    adapter = adapter.with_updates(updates).without_config(folded_keys).with_config(r=rank, lora_alpha=alpha)
    for key in folded_keys:
        adapter = adapter.with_change(RepairChange(kind=SCALE_KEYS[key], rank=rank))
    return adapter


def _alpha_for_rank(config: Config, rank: int) -> float:
    """Returns the lora_alpha for a new rank.

    Where a whole number allows it, alpha over rank stays the same, so the modules with that scale keep their tensors.
    """
    alpha: float = config["lora_alpha"]
    proportional_alpha = alpha * rank / config["r"]
    if rank != config["r"] and proportional_alpha % 1 == 0:
        return int(proportional_alpha)
    return alpha


def _with_listed_targets(adapter: LoraAdapter) -> LoraAdapter:
    """Makes `target_modules` a list of short names, if it is anything else or if modules were added or renamed."""
    targets = adapter.config.get("target_modules")
    names = sorted({last_part(name) for name in adapter.updates if not FUSED_EXPERTS.fullmatch(name)})
    listed = adapter.with_config(target_modules=names)
    if not adapter.config.get("init_lora_weights", True):
        # peft gives a listed module that has no tensors an update of zero, unless its matrices start at random.
        listed = listed.with_config(init_lora_weights=True)

    is_list_of_short_names = isinstance(targets, list) and "." not in str(targets)
    if is_list_of_short_names:
        has_other_modules = any(change["kind"] in ("partners", "experts") for change in adapter.changes)
        return listed if has_other_modules else adapter
    if names or targets:
        return listed.with_change(RepairChange(kind="targets", modules=names))
    return adapter


def _with_every_target(adapter: LoraAdapter, model: ModelOutline) -> LoraAdapter:
    """Adds an update of zero to each module that only the plainer config covers, so that none seems to be lost."""
    modules = {name.removeprefix(PEFT_PREFIX) for name in adapter.updates}
    model_modules = [module.name for module in model.modules.linear]
    lacking = lacking_modules(adapter.config, modules, model_modules, model.modules.config)
    if not lacking:
        return adapter
    example = next(iter(adapter.updates.values()))
    updates = dict(adapter.updates)
    for name in lacking:
        module = model.linear(name)
        assert module
        outputs, inputs = module.sizes
        a = zeros(example.rank, inputs, dtype=example.a.dtype)
        b = zeros(outputs, example.rank, dtype=example.b.dtype)
        updates[PEFT_PREFIX + name] = LowRankUpdate(a, b, example.scale)
    added = sorted({last_part(name) for name in lacking})
    return adapter.with_updates(updates).with_change(RepairChange(kind="zeros", modules=added))


def _without_idle_keys(adapter: LoraAdapter) -> LoraAdapter:
    """Drops the keys of the config that change nothing and that an old peft refuses.

    A key that this tool doesn't know stays, unless it is turned off.
    """
    known_keys = set(" ".join(OTHER_FIELDS.values()).split())
    without_effect = known_keys - _keys_with_effect(adapter.config)
    idle_keys = []
    for key, value in adapter.config.items():
        is_idle = not value or key in without_effect
        if is_idle and key not in KEYS_OF_EVERY_PEFT:
            idle_keys.append(key)
    if not idle_keys:
        return adapter
    return adapter.without_config(idle_keys).with_change(RepairChange(kind="config_keys", keys=idle_keys))


def _keys_with_effect(config: Config) -> set[str]:
    """Returns the keys that change what this adapter means if they are set."""
    keys = {"use_rslora", "use_dora", "lora_bias"}
    if config.get("target_parameters"):
        keys.add("peft_version")
    if features_without_rewrite(config):
        # Its targets stay as they are, so without this key the modules that it names would seem to be lost.
        keys.add("exclude_modules")
    if config.get("init_lora_weights") is False or changes_weights(config):
        keys |= {"exclude_modules", "loftq_config", "corda_config", "astra_config"}
    return keys
