"""Finds where a server prepares images otherwise than the trainer did, or leaves out the adapter's part on them."""

import json
from collections.abc import Mapping
from typing import Any

from lora_parity.models.image_modules import image_modules
from lora_parity.models.processors import as_keywords, differing_settings
from lora_parity.models.serving.adapter_mismatches import loads_adapter
from lora_parity.models.serving.mismatch import CommandChange, Mismatch
from lora_parity.models.serving.text_mismatches import served_template, template_changes, tokenizer_changes
from lora_parity.models.serving.views import ServerView, TrainerView
from lora_parity.models.tokenizer_facts import places_images
from lora_parity.spec.serving.command import is_among


def images_off(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if a flag, or the lack of one, keeps the server from taking images."""
    if not trainer.with_images:
        return None
    command = server.deployment.command
    facts = command.server
    if server.model_type in facts.image_switch_for and not command.has(facts.image_switch):
        return Mismatch.of("images_off", [CommandChange.setting(command, facts.image_switch)])
    turning_off = [facts.text_only_switch] if command.has(facts.text_only_switch) else []
    if command.mapping(facts.media_limit_flag).get("image") == 0:
        turning_off.append(facts.media_limit_flag)
    if not turning_off:
        return None
    for flag in turning_off:
        command = command.without(flag)
    return Mismatch.of("images_off", [CommandChange(command)], key=" and ".join(f"--{flag}" for flag in turning_off))


def tower_ignored(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the adapter has weights in the tower or the projector, and no flag says to apply them."""
    if not trainer.with_images or trainer.files is None or not loads_adapter(trainer, server):
        return None
    modules = image_modules(trainer.files)
    command = server.deployment.command
    switch, releases = command.server.tower_switch or ("", "")
    if not modules or command.has(switch):
        return None
    has_switch = switch and is_among(server.version, releases)
    changes = [CommandChange.setting(command, switch)] if has_switch else []
    ignored = [name for names in modules.values() for name in names]
    # Only a measurement tells what a server without such a switch does.
    return Mismatch.of("tower_ignored", changes, certain=bool(switch), side="candidate", ignored=ignored)


def processor_unused(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the server's image processor has other settings than the trainer's."""
    trained = differing_settings(trainer.image_settings, server.image_settings) if trainer.with_images else {}
    if not trained:
        return None
    command = server.deployment.command
    flag, section = command.server.processor_flag
    given = command.mapping(flag)
    keywords = {**(given.get(section, {}) if section else given), **as_keywords(trained)}
    changes = [CommandChange.setting(command, flag, json.dumps({**given, section: keywords} if section else keywords))]
    if given:
        changes.insert(0, CommandChange(command.without(flag)))
    if command.server.processor_follows_tokenizer:
        changes = tokenizer_changes(trainer, server) + changes
    served = {name: server.image_settings.get(name) for name in trained}
    return Mismatch.of("processor_unused", changes, trained=_settings_text(trained), served=_settings_text(served))


def _settings_text(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={json.dumps(value)}" for name, value in as_keywords(settings).items())


def template_drops_image(trainer: TrainerView, server: ServerView) -> Mismatch | None:
    """Returns a mismatch if the server's template writes nothing for an image.

    It is never certain, since a server puts an image's mark into the text itself for a template that takes only text.
    """
    template = served_template(server)
    if not trainer.with_images or template is None or places_images(template, server.tokenizer):
        return None
    return Mismatch.of("template_drops_image", template_changes(trainer, server), certain=False)
