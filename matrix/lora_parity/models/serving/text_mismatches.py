"""Finds where a server makes other text of a chat than the trainer did, or ends an answer elsewhere."""

import json
from collections.abc import Mapping
from typing import Any

from lora_parity.core.text import some
from lora_parity.models.serving.mismatch import CommandChange, Mismatch
from lora_parity.models.serving.views import ServerView, TrainerView
from lora_parity.models.stop_tokens import GENERATION_CONFIG
from lora_parity.models.tokenizer_facts import rendered
from lora_parity.spec.locations import CHAT_TEMPLATE

TEMPLATE_FLAG = "chat-template"
OPTIONS_FLAG = "default-chat-template-kwargs"
_NO_TEMPLATE = "(no chat template)"
_MOST_NAMED = 4
_LONGEST_TEMPLATE_QUOTE = 200

_QUESTION = {"role": "user", "content": "Hello"}
#: Two templates count as the same if they make the same text of these.
_CHATS = (
    [_QUESTION],
    [{"role": "system", "content": "Be brief."}, _QUESTION],
    [_QUESTION, {"role": "assistant", "content": "Hi"}, _QUESTION],
)


def added_tokens(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if only the trainer's tokenizer has some tokens. No prompt or answer has the one that pads."""
    special = trainer.tokenizer.special_tokens
    lacking = {}
    for text, token in trainer.tokenizer.added_tokens.items():
        only_pads = text == special.get("pad_token") != special.get("eos_token")
        if server.tokenizer.added_tokens.get(text) != token and not only_pads:
            lacking[text] = token
    if not lacking or not server.tokenizer.added_tokens:
        return None
    size = server.vocabulary_size
    # No flag makes a model's embeddings larger.
    changes = tokenizer_changes(trainer, server) if not size or max(lacking.values()) < size else []
    served = f"a vocabulary of {size} tokens without them" if size else "a tokenizer without them"
    return Mismatch.of("added_tokens", changes, trained=some(list(lacking), _MOST_NAMED), served=served)


def tokens_past_vocabulary(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the server has the trainer's tokenizer, but its model has no rows for all its tokens."""
    size = server.vocabulary_size
    pad = trainer.tokenizer.special_tokens.get("pad_token")
    past = [text for text, token in trainer.tokenizer.added_tokens.items() if size and token >= size and text != pad]
    if not past or any(text not in server.tokenizer.added_tokens for text in past):
        return None
    # Some models' own tokenizers have such tokens, which no one uses.
    served = f"a vocabulary of {size} tokens without them"
    return Mismatch.of("added_tokens", [], certain=False, trained=some(past, _MOST_NAMED), served=served)


def stop_token(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the trainer's answers can end with a token at which the server goes on."""
    unknown = trainer.stop_ids - server.stop_ids
    if not unknown:
        return None
    command = server.deployment.command
    changes = []
    if unknown == {trainer.tokenizer.eos_id}:
        changes += tokenizer_changes(trainer, server)
    if command.server.generation_config_flag and GENERATION_CONFIG in trainer.saved_files:
        changes.append(
            CommandChange.setting(command, command.server.generation_config_flag, _adapter_path(trainer, server))
        )
    if flag := command.server.stop_ids_flag:
        overrides = {**command.mapping(flag), "eos_token_id": sorted(trainer.stop_ids)}
        changes.append(CommandChange.setting(command, flag, json.dumps(overrides)))
    trained = ", ".join(trainer.tokenizer.text_of(token) for token in sorted(unknown))
    served = ", ".join(server.tokenizer.text_of(token) for token in sorted(server.stop_ids))
    return Mismatch.of("stop_token_unknown", changes, trained=trained, served=served, stops=sorted(unknown))


def template(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the server's template makes other text of a chat, given the same options."""
    trained_template = trainer.tokenizer.template
    if trained_template is None:
        return None
    servers_template = served_template(server)
    if (trained_template, trainer.tokenizer.special_tokens) == (servers_template, server.tokenizer.special_tokens):
        return None
    changes = template_changes(trainer, server)
    options = next(iter(trainer.template_options), {})
    names_template = servers_template is None and server.deployment.command.has(TEMPLATE_FLAG)
    for chat in () if names_template else _CHATS:
        trained = rendered(trained_template, chat, {**trainer.tokenizer.special_tokens, **options})
        served: str | None = _NO_TEMPLATE
        if servers_template is not None:
            served = rendered(servers_template, chat, {**server.tokenizer.special_tokens, **options})
        if trained is not None and served is not None and trained != served:
            return Mismatch.of("template_unused", changes, trained=trained, served=served)
    if trained_template == servers_template:
        return None
    # They may still differ on other chats, such as those with tools.
    served_text = servers_template or server.deployment.command.value(TEMPLATE_FLAG) or _NO_TEMPLATE
    quote = slice(_LONGEST_TEMPLATE_QUOTE)
    return Mismatch.of(
        "template_unused", changes, certain=False, trained=trained_template[quote], served=served_text[quote]
    )


def template_options(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the trainer's template makes other text with the server's options than with its own."""
    command = server.deployment.command
    served_options = command.mapping(OPTIONS_FLAG)
    all_options = trainer.template_options or [{}]
    changes = []
    if len(all_options) == 1:
        options = all_options[0]
        removal = CommandChange(command.without(OPTIONS_FLAG))
        changes = [CommandChange.setting(command, OPTIONS_FLAG, json.dumps(options)) if options else removal]
    for options in all_options:
        sent = options if server.deployment.sends_template_options else {}
        if texts := _texts_with_options(trainer, options, {**served_options, **sent}):
            return Mismatch.of("template_options", changes, trained=texts[0], served=texts[1])
    return None


def _texts_with_options(trainer: TrainerView, one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Returns the two texts of the first chat that the trainer's template writes differently with these options."""
    if trainer.tokenizer.template is None or one == other:
        return []
    for chat in _CHATS:
        variables = [{**trainer.tokenizer.special_tokens, **options} for options in (one, other)]
        first, second = (rendered(trainer.tokenizer.template, chat, each) for each in variables)
        if first is not None and second is not None and first != second:
            return [first, second]
    return []


def served_template(server: ServerView) -> str | None:
    """Returns the server's template. It is None if it has none, or one that the tool can't read, such as a name."""
    command = server.deployment.command
    given = command.value(TEMPLATE_FLAG)
    if given is None:
        return server.tokenizer.template or server.tokenizer.processor_template
    file = server.deployment.files.get(TEMPLATE_FLAG)
    text = file.read_text("utf-8", "replace") if file else given
    if "{%" not in text and "{{" not in text:
        return None
    return text if command.server.reads_template_exactly else text.strip("\n").replace("\\n", "\n")


def template_changes(trainer: TrainerView, server: ServerView) -> list[CommandChange]:
    """Returns the changes that may give the server the trainer's template."""
    command = server.deployment.command
    without_flag = command.without(TEMPLATE_FLAG)
    changes = []
    if command.has(TEMPLATE_FLAG) and server.tokenizer.template == trainer.tokenizer.template:
        changes.append(CommandChange(without_flag))
    by_file = []
    if CHAT_TEMPLATE in trainer.saved_files:
        path = f"{_adapter_path(trainer, server).rstrip('/')}/{CHAT_TEMPLATE}"
        by_file.append(CommandChange.setting(command, TEMPLATE_FLAG, path))
    by_tokenizer = []
    for change in tokenizer_changes(trainer, server):
        by_tokenizer.append(CommandChange(change.command.without(TEMPLATE_FLAG), change.flag))
    if command.server.reads_template_exactly:
        return changes + by_file + by_tokenizer
    return changes + by_tokenizer + by_file


def tokenizer_changes(trainer: TrainerView, server: ServerView) -> list[CommandChange]:
    """Returns the change that gives the server the trainer's tokenizer, if a command can name that."""
    location = trainer.tokenizer_location
    command = server.deployment.command.without("tokenizer-revision")
    flag = command.server.tokenizer_flag
    if location is None:
        return []
    if location == server.deployment.model:
        return [CommandChange(command.without(flag))] if command.has(flag) else []
    if location == trainer.adapter and location.folder:
        return [CommandChange.setting(command, flag, _adapter_path(trainer, server))]
    if location.folder:
        return [CommandChange.setting(command, flag, server.deployment.path_for(location))]
    name, _, revision = location.text.partition("@")
    if revision and not command.server.tokenizer_revision_flag:
        return []
    if revision:
        command = CommandChange.setting(command, command.server.tokenizer_revision_flag, revision).command
    return [CommandChange.setting(command, flag, name)]


def _adapter_path(trainer: TrainerView, server: ServerView) -> str:
    """Returns the trainer's adapter as the command names it, or would."""
    deployment = server.deployment
    if trainer.name in deployment.listed and trainer.name not in deployment.other_files:
        return deployment.listed[trainer.name].path
    assert trainer.adapter
    return deployment.path_for(trainer.adapter)
