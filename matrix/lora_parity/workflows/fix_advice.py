"""Adds a `lora-parity fix` command to the advice on a fault that it can mend.

This stands beside the package `fix` and not in it, since that package runs matrices, whose cells carry this advice.
"""

import dataclasses
import re
import shlex
from pathlib import Path

from lora_parity.core.cache import digest
from lora_parity.core.resources import code_digest
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.fetch import Source
from lora_parity.models.surroundings import surroundings_state
from lora_parity.results.causes import CAUSES
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.wording import coded_cause
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.quantised import can_dequantise, trained_format


def with_fix_command(plan: Plan, run: Run, adapter: str | None, finding: Finding) -> Finding:
    """Returns the finding with the command in its advice, if `fix` would change the adapter in a way that can help."""
    cause = finding.cause
    if not adapter or not cause or not CAUSES[cause.code].mended_by:
        return finding
    if not _has_references_adapter(plan, run, adapter):
        return finding
    # For a server of GGUF files, `fix` finds out by itself whether new settings will do, or it has to merge.
    writes_gguf = run.variant.engine_row.gguf_served_by and run.subject.has_trained_weights and plan.spec.is_for_gguf
    mended_by = CAUSES[cause.code].mended_by
    if writes_gguf and mended_by[0].startswith("gguf_"):
        change: str | None = mended_by[0]
    else:
        change = _smallest_change(plan, run, adapter, cause)
    if change is None:
        return finding
    fields = {**cause.fields, "command": _command(plan, adapter, merge=change == "merge" and not writes_gguf)}
    return dataclasses.replace(finding, cause=coded_cause(cause.code, **fields))


def _has_references_adapter(plan: Plan, run: Run, adapter: str) -> bool:
    """Returns whether the run was given the adapter that the reference loads, which is the one that `fix` repairs."""
    reference = plan.runs[0]
    if run.url or not reference.loads_weights:
        return False
    source = reference.adapters[adapter]
    return run.adapters.get(adapter, source).digest == source.digest


def _smallest_change(plan: Plan, run: Run, adapter: str, cause: Diagnosis) -> str | None:
    """Returns the smallest kind of change that can mend the cause and that `fix` can make to this adapter, if any."""
    if trained_format(plan) is None:
        possible = _possible_changes(plan, adapter, plan.runs[0].model)
    elif can_dequantise(plan):
        # The repair is for the dequantised model, which is laid out as the run's is.
        possible = [*_possible_changes(plan, adapter, run.model), "dequantised"]
    else:
        return None
    mending = CAUSES[cause.code].mended_by
    ignored_modules = cause.fields.get("ignored", ())
    if not all("experts" in module for module in ignored_modules):
        # The smaller change only rewrites experts.
        mending = mending[-1:]
    for change in mending:
        # Only the trained weights can show whether the adapter can be merged into them.
        if change == "merge" and not plan.runs[0].subject.has_trained_weights:
            continue
        if change in possible:
            return change
    return None


def _possible_changes(plan: Plan, adapter: str, model: Source) -> list[str]:
    """Returns the kinds of change that `fix` can make to the reference's adapter. The cache keeps the answer."""
    from lora_parity.models.repair.planning import possible_changes

    source = plan.runs[0].adapters[adapter]
    surroundings = surroundings_state(AdapterFiles.read(source.folder()))
    key = digest(code_digest("models"), source.key, model.key, surroundings)
    return plan.cache.remember("inspections", key, lambda: possible_changes(source.folder(), model.folder()))


def _command(plan: Plan, adapter: str, *, merge: bool) -> str:
    """Returns the command that repairs the adapter, as it would be typed in the current folder."""
    spec_path = plan.spec.document.path
    if spec_path.is_relative_to(Path.cwd()):
        spec_path = spec_path.relative_to(Path.cwd())
    name = re.sub(r"\W+", "-", adapter).strip("-")
    words = ["lora-parity", "fix", str(spec_path), f"--adapter={adapter}"]
    if merge:
        words += [f"--out={name}-merged", "--merge"]
    else:
        words.append(f"--out={name}-fixed")
    words.extend(plan.runs[0].subject.command_options)
    return shlex.join(words)
