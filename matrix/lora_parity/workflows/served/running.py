"""Says what is known of a server that was running already, whose command can't be seen."""

import dataclasses
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from lora_parity.analysis.causes.deployment import DeploymentRule
from lora_parity.analysis.records.sides import SideRule
from lora_parity.core.servers import SERVERS, VLLM_SERVER
from lora_parity.results.findings import Diagnosis
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_cause
from lora_parity.runner.plan import Plan, Run
from lora_parity.workflows.predictions import plain_deployment, prediction_for
from lora_parity.workflows.served.cell import ServedCell
from lora_parity_harness.protocol import Record


def served_cell(plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> ServedCell:
    """Returns no command. If the trainer had defaults of its own for sampling, it says that those are not measured."""
    if adapter is None or not records:
        return ServedCell()
    suspects = prediction_for(plan, run, adapter).mismatches(plain_deployment(plan, run, adapter, VLLM_SERVER))
    has_own_defaults = any(suspect.cause.code == "sampling_default" for suspect in suspects)
    return ServedCell(not_measured=["the server's defaults for sampling"] if has_own_defaults else [])


def rules(plan: Plan, run: Run, adapter: str | None, records: Mapping[str, Record]) -> list[SideRule]:
    """Returns a rule that suspects all that the plain command would get wrong, and what the server's own list shows."""
    if adapter is None or not records or run is plan.runs[0]:
        return []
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
    return [DeploymentRule(suspects, frozenset(), objecting=frozenset({"stop_token_unknown"}))]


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
