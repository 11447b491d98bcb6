"""Says which server's command a cell's verdict holds for, and which of that command's faults the files suggest."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from lora_parity.analysis.causes.deployment import HARD_TO_SEE, DeploymentRule
from lora_parity.analysis.records.sides import SideRule
from lora_parity.core.servers import SERVERS, VLLM_SERVER, ServerType
from lora_parity.models.processors import image_settings
from lora_parity.models.serving.prediction import OPTION, as_need
from lora_parity.results.findings import Diagnosis
from lora_parity.results.shapes import Fields, NeedKeys
from lora_parity.results.wording import coded_cause
from lora_parity.runner.plan import Plan, Run
from lora_parity.spec.serving.command import Flag, flags_in
from lora_parity.spec.serving.deployment import Deployment
from lora_parity.workflows.gguf_cells import gguf_command, gguf_needs, gguf_rules
from lora_parity.workflows.predictions import beyond_plain, plain_deployment, prediction_for
from lora_parity_harness.protocol import Record

#: These codes are about the tokenizer, which a run takes from the trainer.
_OF_THE_TOKENIZER = frozenset({"template_unused", "added_tokens", "stop_token_unknown"})


@dataclass(frozen=True)
class ServedCell:
    """What a cell says of its server."""

    command: list[str] = field(default_factory=list)
    needs: list[NeedKeys] = field(default_factory=list)
    not_measured: list[str] = field(default_factory=list)


def served_cell(plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> ServedCell:
    """Returns the command that a cell's verdict holds for, and what that has beyond the plain one."""
    if run.variant.engine_row.gguf_served_by:
        deployment_of_files = run.variant.loaded_entry.gguf
        needs = gguf_needs(plan, run, adapter, records)
        left_out = list(deployment_of_files.not_measured) if deployment_of_files else []
        return ServedCell(gguf_command(run, adapter, needs), needs, left_out)
    server = run.variant.engine_row.server
    if run.url and records and adapter:
        suspects = prediction_for(plan, run, adapter).mismatches(plain_deployment(plan, run, adapter, VLLM_SERVER))
        has_own_defaults = any(suspect.cause.code == "sampling_default" for suspect in suspects)
        return ServedCell(not_measured=["the server's defaults for sampling"] if has_own_defaults else [])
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


def server_rules(plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> list[SideRule]:
    """Returns the rule that names those causes which lie in how the run's server is started or asked."""
    if run.variant.engine_row.gguf_served_by:
        return gguf_rules(plan, run, adapter, records)
    server = run.variant.engine_row.server
    if adapter is None or not records or run is plan.runs[0]:
        return []
    if run.url:
        return [_rule_for_running_server(plan, run, adapter, records)]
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
    return [
        DeploymentRule(
            {code: suspects[code] for code in suspects.keys() & {*certain, "added_tokens"}}, certain, objecting
        )
    ]


def _rule_for_running_server(plan: Plan, run: Run, adapter: str, records: Mapping[str, Record]) -> DeploymentRule:
    """Returns a rule that suspects all that the plain command would get wrong, and what the server's own list shows."""
    listing: dict[str, Any] = next((record.loaded["server"] for record in records.values() if record.loaded), {})
    server = next((server for server in SERVERS if server.package == listing.get("owner")), None)
    plain = plain_deployment(plan, run, adapter, server or VLLM_SERVER)
    plain = dataclasses.replace(plain, sends_template_options=run.variant.loaded_entry.entry.send_template_options)
    suspects = {}
    for mismatch in prediction_for(plan, run, adapter).mismatches(plain):
        if mismatch.cause.code not in ("rank_limit", "modules_left_out"):
            suspects[mismatch.cause.code] = _of_unknown_server(mismatch.cause, knows_flags=server is not None)
    if listing:
        suspects |= _suspects_in_listing(listing, adapter, plain.trained_model.text)
    return DeploymentRule(suspects, frozenset(), objecting=frozenset({"stop_token_unknown"}))


def _of_unknown_server(cause: Diagnosis, *, knows_flags: bool) -> Diagnosis:
    """Returns the cause without what only a command would tell: what the server has, and perhaps its flags."""
    unknown = {"served"} if knows_flags else {"served", "flag", "value"}
    fields = {name: value for name, value in cause.fields.items() if name not in unknown}
    return coded_cause(cause.code, **fields)


def _suspects_in_listing(listing: Mapping[str, Any], adapter: str, trained_on: str) -> dict[str, Diagnosis]:
    """Returns the causes that the names of a server's model and adapters suggest."""
    suspects = {}
    asked = listing["asked_as"][adapter]
    if asked not in listing["adapters"]:
        fields = Fields(trained="the adapter", served=asked)
        names = [name for name in listing["adapters"] if name.endswith(f":{asked}")] or listing["adapters"]
        if len(names) == 1:
            fields["value"] = names[0]
        suspects["base_model_asked"] = coded_cause("base_model_asked", **fields)
    served = listing["model"]
    if PurePosixPath(served).parts[-2:] != PurePosixPath(trained_on.partition("@")[0]).parts[-2:] and "/" in served:
        suspects["other_base_model"] = coded_cause("other_base_model", trained=trained_on, served=served)
    return suspects
