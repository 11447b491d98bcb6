"""Says what a run's server of GGUF files is told: the user's own settings, or those that the tool arranges."""

import dataclasses
from collections.abc import Collection
from typing import Any

from lora_parity.core.resources import code_digest
from lora_parity.models.gguf import trainers_settings
from lora_parity.models.gguf.trainers_settings import CONTEXT, DEFAULTS, STOP_TOKENS, TEMPLATE, TrainersText
from lora_parity.models.stop_tokens import token_ids
from lora_parity.models.tokenizer_facts import TokenizerFacts
from lora_parity.runner.plan import Plan, Run
from lora_parity.spec.gguf.deployment import GgufSettings
from lora_parity.spec.serving.template_options import distinct_options
from lora_parity_harness.protocol import Setup

ALL_PARTS = (TEMPLATE, STOP_TOKENS, CONTEXT, DEFAULTS)


def trainers_text(plan: Plan, run: Run, adapter: str | None) -> TrainersText:
    """Returns how the run's tokenizer, and that adapter's generation config, make text."""
    folder = run.adapters[adapter].folder() if adapter in run.adapters and adapter else None
    return TrainersText.read(run.model.folder(), run.tokenizer.folder(), folder, _template_options(plan))


def _template_options(plan: Plan) -> dict[str, Any]:
    """Returns the options that all cases give the chat template, since a server can have only one set by default."""
    options = distinct_options(plan.spec.cases)
    return dict(options[0]) if len(options) == 1 else {}


def mended_settings(
    plan: Plan,
    run: Run,
    trainer: TrainersText,
    settings: GgufSettings,
    parts: Collection[str],
    known_stops: Collection[int],
    *,
    with_sampling: bool,
) -> GgufSettings:
    """Returns the settings with these parts as the trainer had them. The server has the `known_stops` already."""
    context = min(plan.context, run.model.config().get("max_position_embeddings") or plan.context)
    for part in parts:
        if run.variant.engine_row.gguf_served_by == "Modelfile":
            instructions = trainers_settings.instructions_for(trainer, part, context, with_sampling=with_sampling)
            settings = trainers_settings.with_instructions(settings, instructions)
            continue
        flags = trainers_settings.flags_for(trainer, part, context, known_stops, with_sampling=with_sampling)
        settings = trainers_settings.with_flags(settings, flags)
        if part == TEMPLATE:
            settings = dataclasses.replace(settings, chat_template=trainer.tokenizer.template)
    return settings


def settings_of(plan: Plan, run: Run) -> GgufSettings:
    """Returns the settings of the run's entry. If that gives no files or settings, they are the trainer's."""
    if deployment := run.variant.loaded_entry.gguf:
        return deployment.settings
    trainer = trainers_text(plan, run, _only_adapter(run))
    return mended_settings(plan, run, trainer, GgufSettings(), ALL_PARTS, converted_stops(run), with_sampling=False)


def converted_stops(run: Run) -> frozenset[int]:
    """Returns the stop token that the converter writes into the GGUF file of the run's model."""
    return token_ids(TokenizerFacts.read(run.model.folder()).eos_id)


def _only_adapter(run: Run) -> str | None:
    return next(iter(run.adapters)) if len(run.adapters) == 1 else None


def settings_key(plan: Plan, run: Run) -> object:
    """Returns all that decides the run's GGUF files and settings, beside its model and tokenizer. It reads no file."""
    deployment = run.variant.loaded_entry.gguf
    if deployment is None:
        adapter = _only_adapter(run)
        return [code_digest("models"), _template_options(plan), adapter and run.adapters[adapter].key]
    # An adapter's export stands under the key of the trainer's files, by which its records are kept.
    exports = [[name and run.adapters[name].key, source.key] for name, source in run.subject.exports.items()]
    return [dataclasses.asdict(deployment.settings), exports, run.subject.quantization]


def with_gguf_settings(setup: Setup, plan: Plan, run: Run) -> Setup:
    """Returns the setup with what the run's server is told."""
    settings = settings_of(plan, run)
    words: list[str] = []
    for flag in settings.flags:
        # The harness looks for some flags by their whole names.
        words += [flag.spelling, *flag.values]
    return dataclasses.replace(
        setup,
        server_flags=words,
        chat_template=settings.chat_template,
        adapter_scale=settings.adapter_scale,
        modelfile="\n".join(instruction.text for instruction in settings.instructions),
    )
