"""Says which command a verdict on vLLM or SGLang holds for, and which of that command's faults the files suggest.

An engine that is no server, such as transformers, has no command and gets no rule.
"""

from collections.abc import Mapping

from lora_parity.analysis.causes.deployment import HARD_TO_SEE, DeploymentRule
from lora_parity.analysis.records.sides import SideRule
from lora_parity.core.servers import ServerType
from lora_parity.models.processors import image_settings
from lora_parity.models.serving.prediction import OPTION, as_need
from lora_parity.runner.plan import Plan, Run
from lora_parity.spec.serving.command import Flag, flags_in
from lora_parity.spec.serving.deployment import Deployment
from lora_parity.workflows.predictions import beyond_plain, plain_deployment, prediction_for
from lora_parity.workflows.served.cell import ServedCell
from lora_parity_harness.protocol import Record

#: These codes are about the tokenizer, which a run takes from the trainer.
_OF_THE_TOKENIZER = frozenset({"template_unused", "added_tokens", "stop_token_unknown"})


def served_cell(plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> ServedCell:
    """Returns the command that a cell's verdict holds for, and what that has beyond the plain one."""
    server = run.variant.engine_row.server
    if server is None or not (records or run.deployment):
        return ServedCell()

    deployment = run.deployment or _arranged(plan, run, adapter, server)
    flags = beyond_plain(deployment.command)
    needs = [as_need(flag, OPTION) for flag in flags]
    if adapter and records:
        needs = prediction_for(plan, run, adapter).needs(deployment, flags)
    command = deployment.command
    for flag in _flags_from_spec(run, server, records):
        command = command.with_flag(flag)
        needs = [need for need in needs if need["flag"] != flag.spelling] + [as_need(flag, OPTION)]
    return ServedCell(command.words, needs, list(run.command.not_measured) if run.command else [])


def _flags_from_spec(run: Run, server: ServerType, records: Mapping[str, Record]) -> list[Flag]:
    """Returns the flags that stand for the entry's `dtype`, `settings` and `options`."""
    words: list[str] = next((record.calls["flags"] for record in records.values() if "flags" in record.calls), [])
    options = dict(run.options)
    if "dtype" in run.variant.axes:
        options["dtype"] = run.variant.axes["dtype"]
    return [*flags_in(server, words), *(Flag.of_keyword(name, value) for name, value in options.items())]


def _arranged(plan: Plan, run: Run, adapter: str | None, server: ServerType) -> Deployment:
    """Returns the plain command with all that the tool arranges for an engine whose entry has no `serve`."""
    plain = plain_deployment(plan, run, adapter, server)
    if adapter is None:
        return plain
    prediction = prediction_for(plan, run, adapter)
    not_arranged = {"sampling_default", "other_base_model"}
    if not _has_trainers_tokenizer(plan, run, adapter):
        not_arranged |= _OF_THE_TOKENIZER
    if not (server.processor_follows_tokenizer and _has_trainers_processor(plan, run, adapter)):
        not_arranged.add("processor_unused")
    for mismatch in prediction.mismatches(plain):
        stops = mismatch.cause.fields.get("stops")
        if stops and stops != [prediction.trainer.tokenizer.eos_id]:
            not_arranged.add(mismatch.cause.code)
    return prediction.mended(plain, but=not_arranged)


def _has_trainers_tokenizer(plan: Plan, run: Run, adapter: str) -> bool:
    """Returns whether an engine is given the tokenizer that was saved with the adapter, or one that the spec names."""
    if adapter in run.subject.substitutes:
        return False
    subject = run.variant.loaded_entry.subject
    return subject.tokenizer is not None or run.tokenizer.name != subject.model.text


def _has_trainers_processor(plan: Plan, run: Run, adapter: str) -> bool:
    """Returns whether the folder of the tokenizer that an engine is given holds the trainer's image processor too."""
    return image_settings(run.tokenizer.folder()) == prediction_for(plan, run, adapter).trainer.image_settings


def rules(plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> list[SideRule]:
    """Returns the rule that names those causes which lie in how the run's server is started or asked."""
    server = run.variant.engine_row.server
    if adapter is None or not records or run is plan.runs[0]:
        return []
    if server is None or (adapter in run.subject.substitutes and not run.deployment):
        return []

    mismatches = prediction_for(plan, run, adapter).mismatches(run.deployment or _arranged(plan, run, adapter, server))
    suspects = {mismatch.cause.code: mismatch.cause for mismatch in mismatches}
    certain = frozenset(mismatch.cause.code for mismatch in mismatches if mismatch.certain)
    if run.deployment:
        return [DeploymentRule(suspects, certain, objecting=certain.intersection(HARD_TO_SEE))]
    # Where adapters don't share a tokenizer, the reference lacks this one's too, so the two agree on the wrong text.
    objecting = frozenset() if _has_trainers_tokenizer(plan, run, adapter) else certain & _OF_THE_TOKENIZER
    objecting |= certain & {"processor_unused"}
    possible = {code: suspects[code] for code in suspects.keys() & {*certain, "added_tokens"}}
    return [DeploymentRule(possible, certain, objecting)]
