"""Says what the verdict on a server of GGUF files holds for, and gives the judge what names that server's faults."""

from collections.abc import Mapping
from typing import Any

from lora_parity.analysis.causes.gguf import GgufRule
from lora_parity.analysis.records.sides import SideRule
from lora_parity.models.gguf.trainers_settings import CONTEXT, DEFAULTS, STOP_TOKENS, TEMPLATE, TrainersText
from lora_parity.models.tokenizer_facts import TokenizerFacts
from lora_parity.results.shapes import NeedKeys
from lora_parity.runner.gguf_settings import settings_of
from lora_parity.runner.plan import Plan, Run
from lora_parity.spec.gguf.deployment import GgufSettings
from lora_parity.spec.gguf.llama_command import PROGRAM
from lora_parity.spec.gguf.modelfile import MODELFILE, create_command
from lora_parity.workflows.served.cell import ServedCell
from lora_parity_harness.protocol import Record

#: These stand for the files that the tool has converted.
MODEL_FILE = "model.gguf"
ADAPTER_FILE = "adapter.gguf"
TEMPLATE_FILE = "chat_template.jinja"
#: The kind of the need to tell the converter a pre-tokenizer's name.
UNKNOWN_TOKENIZER = "unknown_tokenizer"
_PART_OF_KEY = {"stop": STOP_TOKENS, "num_ctx": CONTEXT, "": TEMPLATE}


def served_cell(plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> ServedCell:
    """Returns the command that a cell's verdict holds for, and what the tool did beyond the server's docs."""
    deployment = run.variant.loaded_entry.gguf
    needs = _needs(plan, run, adapter, records)
    left_out = list(deployment.not_measured) if deployment else []
    return ServedCell(_command(run, adapter, needs), needs, left_out)


def _served_facts(records: Mapping[str, Record]) -> dict[str, Any]:
    """Returns what the server that makes text and answers has loaded. A merged file has its own, after the base's."""
    names = sorted(records, key=lambda name: name.endswith(("base_scores", "base_next_tokens")))
    return next((records[name].loaded["gguf"] for name in names if "gguf" in records[name].loaded), {})


def rules(plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> list[SideRule]:
    """Returns the rule that names what the run's files and settings have lost of the trainer's."""
    reference = plan.runs[0]
    served = _served_facts(records)
    if not served or run is reference:
        return []
    trainer = TrainersText.read(
        reference.model.folder(),
        reference.tokenizer.folder(),
        reference.adapters[adapter].folder() if adapter else None,
        {},
    )
    deployment = run.variant.loaded_entry.gguf
    is_users = deployment is not None
    instructions = deployment.settings.instructions if deployment else ()
    messages = [line.value.strip('"').strip() for line in instructions if line.name in ("SYSTEM", "MESSAGE")]
    defaults = trainer.defaults(with_sampling=is_users)
    defaults["repetition_penalty"] = defaults.pop("repeat_penalty")
    added_tokens = {token: text for text, token in trainer.tokenizer.added_tokens.items()}
    positions = run.model.config().get("max_position_embeddings") if is_users else None
    return [GgufRule(served, trainer.stop_ids, added_tokens, defaults, bool(trainer.added_start), positions, messages)]


def _command(run: Run, adapter: str | None, needs: list[NeedKeys]) -> list[str]:
    """Returns the user's command, or else the plain one with the flags that the tool has arranged."""
    deployment = run.variant.loaded_entry.gguf
    if deployment and deployment.words:
        return list(deployment.words)
    if run.variant.engine_row.gguf_served_by == "Modelfile":
        return list(create_command(MODELFILE))
    substitute = run.subject.substitutes.get(adapter or "")
    model = (substitute or run.subject).exports.get(None)
    words = [PROGRAM, "-m", model.name if model else MODEL_FILE]
    if adapter in run.adapters:
        exported = run.subject.exports.get(adapter)
        words += ["--lora", exported.name if exported else ADAPTER_FILE]
    for need in needs:
        if need["flag"].startswith("--"):
            words += filter(None, [need["flag"], need["value"]])
    return words


def _needs(plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> list[NeedKeys]:
    """Returns what the tool did for the server beyond the steps in its docs."""
    served = _served_facts(records)
    if not served:
        return []
    substitute = run.subject.substitutes.get(adapter or "")
    needs = []
    if served["told_pre_tokenizer"] and None not in (substitute or run.subject).exports:
        needs.append(NeedKeys(flag="tokenizer.ggml.pre", value=served["pre_tokenizer"], kind=UNKNOWN_TOKENIZER))
    if run.variant.loaded_entry.gguf is None:
        serving = run.on_substitute(adapter) if substitute and adapter else run
        needs += _arranged(serving, settings_of(plan, serving))
    if run.dtype == "float32" and run.variant.engine_row.gguf_served_by == "command":
        exact = {"--cache-type-k": "f32", "--cache-type-v": "f32", "--flash-attn": "off"}
        needs += [NeedKeys(flag=flag, value=value, kind="option") for flag, value in exact.items()]
    return needs


def _arranged(run: Run, settings: GgufSettings) -> list[NeedKeys]:
    """Returns those of the tool's settings that a server with the same files would not have by default."""
    needs = []
    for instruction in settings.instructions:
        name = f"{instruction.name} {instruction.key}".strip()
        value = None if instruction.name == "TEMPLATE" else instruction.value.strip('"')
        needs.append(NeedKeys(flag=name, value=value, kind=_PART_OF_KEY.get(instruction.key, DEFAULTS)))
    for flag in settings.flags:
        # The context is lowered only to save memory.
        is_default = flag.name in ("ctx-size", "jinja") or flag.words == ("--repeat-penalty", "1.0")
        if not is_default:
            kind = {"override-kv": STOP_TOKENS, "chat-template-kwargs": TEMPLATE}.get(flag.name, DEFAULTS)
            needs.append(NeedKeys(flag=flag.spelling, value=flag.values[0], kind=kind))
    if settings.chat_template not in (None, TokenizerFacts.read(run.model.folder()).template):
        needs.append(NeedKeys(flag="--chat-template-file", value=TEMPLATE_FILE, kind=TEMPLATE))
    return needs
