"""Finds where a server applies another model, less of the adapter, or other defaults than the trainer did."""

import json
from collections.abc import Mapping
from typing import Any

from lora_parity.core.text import some
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.serving.mismatch import CommandChange, Mismatch
from lora_parity.models.serving.views import ServerView, TrainerView
from lora_parity.spec.serving.command import Flag, is_among

RANK_FLAG = "max-lora-rank"
TARGETS_FLAG = "lora-target-modules"
_EMBEDDINGS = {"embed_tokens", "lm_head"}
#: The servers join these modules into one, which a flag may name in their place.
_JOINED_INTO = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
#: The defaults that both servers take from generation_config.json, each with the value at which it does nothing.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_MOST_NAMED = 7


def other_model(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the adapter is served on a model that may not be the trainer's."""
    deployment = server.deployment
    if server.has_trainers_model or deployment.serves_merged:
        return None
    command = deployment.command
    if deployment.served_as:
        # Requests keep their name for the model, which SGLang has in each adapter's name too.
        command = command.with_flag(Flag("served-model-name", command.model_names))
    command = command.with_model(deployment.path_for(trainer.model))
    revision = "" if trainer.model.folder else trainer.model.text.partition("@")[2]
    change = CommandChange.setting(command, "revision", revision) if revision else CommandChange(command)
    is_certain = server.has_trainers_model is False
    trained, served = trainer.model.text, deployment.model.text
    return Mismatch.of("other_base_model", [change], certain=is_certain, trained=trained, served=served)


def base_model_asked(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if requests don't get the adapter: they give another name, or the command lacks it."""
    deployment = server.deployment
    command = deployment.command
    asked = deployment.asked_name(trainer.name)
    right = deployment.right_name(trainer.name)
    if deployment.serves_merged or asked is None or asked == right:
        return None
    if right and asked in (f"{name}:{deployment.listed[trainer.name].name}" for name in command.model_names):
        return None
    if right is None and trainer.adapter is None:
        return None
    if right is None and trainer.adapter:
        is_free = asked not in command.model_names and ":" not in asked
        name = asked if is_free else trainer.name
        command = command.with_plain_adapter(name, deployment.path_for(trainer.adapter), server.version)
        right = command.request_name(name)
    assert right
    trained = f"the adapter, {right}"
    return Mismatch.of(
        "base_model_asked", [CommandChange(command, served_as=right)], value=right, trained=trained, served=asked
    )


def lora_turned_off(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the command lists the adapter, but doesn't turn LoRA on."""
    command = server.deployment.command
    is_on = command.has("enable-lora") or command.server.adapters_enable_lora
    if is_on or trainer.name not in server.deployment.listed:
        return None
    return Mismatch.of("lora_off", [CommandChange.setting(command, "enable-lora")])


def rank_limit(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the adapter's rank is above the server's limit."""
    command = server.deployment.command
    given = command.value(RANK_FLAG)
    limit = int(given) if given and given.isdecimal() else command.server.default_rank_limit
    if trainer.files is None or not loads_adapter(trainer, server):
        return None
    rank = _highest_rank(trainer.files)
    if limit is None and trainer.name not in server.deployment.listed:
        # With no adapter to go by, the server must be told.
        limit = 0
    is_offered = not given or not command.server.rank_limits or limit in command.server.rank_limits
    if limit is None or (rank <= limit and is_offered):
        return None
    served = f"a limit of {limit}" if is_offered else f"a limit of {limit}, which it doesn't take"
    enough = [offered for offered in command.server.rank_limits or (rank,) if offered >= rank]
    changes = [CommandChange.setting(command, RANK_FLAG, str(enough[0]))] if enough else []
    return Mismatch.of("rank_limit", changes, limit=limit, trained=f"rank {rank}", served=served)


def modules_left_out(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if a flag, or the lack of one, keeps the server from adapting some module."""
    if trainer.files is None or not loads_adapter(trainer, server):
        return None
    command = server.deployment.command
    modules = sorted({place[0] for key in trainer.files.shapes if (place := key.place)})
    targets = command.values(TARGETS_FLAG)
    if command.server.all_modules in targets:
        return None
    if targets:
        # SGLang adapts a joined module if any of its parts is named, so only a measurement is sure of those.
        left_out = [module for module in modules if not {module, _JOINED_INTO.get(module)}.intersection(targets)]
        joined_targets = {_JOINED_INTO.get(target) for target in targets} - {None}
        is_certain = any(_JOINED_INTO.get(module) not in joined_targets for module in left_out)
        changes = [
            CommandChange.setting(command, TARGETS_FLAG, *targets, *left_out),
            CommandChange(command.without(TARGETS_FLAG)),
        ]
        served = some(list(targets), _MOST_NAMED)
    else:
        switch, releases = command.server.embeddings_switch or ("", "")
        is_off = switch and is_among(server.version, releases) and not command.has(switch)
        left_out = [module for module in modules if module in _EMBEDDINGS] if is_off else []
        is_certain = server.version is not None
        changes = [CommandChange.setting(command, switch)]
        served = some([module for module in modules if module not in left_out] or ["nothing"], _MOST_NAMED)
    if not left_out:
        return None
    trained = some(modules, _MOST_NAMED)
    return Mismatch.of(
        "modules_left_out", changes, certain=is_certain, ignored=left_out, trained=trained, served=served
    )


def sampling_default(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the two sides take other values from their generation configs."""
    written = _sampling_values(trainer.generation)
    served = _sampling_values(server.generation)
    trained = written if trainer.generation.get("do_sample") else _as_greedy(written)
    if served in (written, trained) or (served.get("temperature") == 0 and _as_greedy(served) == trained):
        return None
    command = server.deployment.command
    changes = []
    flag, value = command.server.own_sampling_defaults
    if command.value(flag) == value:
        changes.append(CommandChange(command.without(flag)))
    if flag := command.server.sampling_flag:
        # vLLM turns top-k off with -1 in every release.
        idle = {name: _SAMPLING_DEFAULTS[name] if name != "top_k" else -1 for name in served}
        overrides = {**command.mapping(flag), **idle, **trained}
        changes.append(CommandChange.setting(command, flag, json.dumps(overrides)))
    return Mismatch.of("sampling_default", changes, trained=_settings_text(trained), served=_settings_text(served))


def loads_adapter(trainer: TrainerView, server: ServerView) -> bool:
    """Returns whether the server is given the adapter, in its command or while it runs."""
    deployment = server.deployment
    return trainer.name in deployment.listed or deployment.asked_name(trainer.name) is None


def _highest_rank(files: AdapterFiles) -> int:
    pattern = files.config.get("rank_pattern")
    ranks = [files.config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    return max((rank for rank in ranks if isinstance(rank, int)), default=1)


def _sampling_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a generation config's defaults that do something."""
    values = {}
    for name, idle_value in _SAMPLING_DEFAULTS.items():
        if config.get(name) not in (None, idle_value, -1):
            values[name] = config[name]
    return values


def _as_greedy(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the defaults with which a server generates as transformers does without `do_sample`."""
    penalty = {name: value for name, value in values.items() if name == "repetition_penalty"}
    return {"temperature": 0, **penalty}


def _settings_text(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items()) or "no defaults"
