"""What the files of a run's adapters show, for warnings, causes and advice."""

import dataclasses
import itertools
import re
import shlex
from pathlib import Path
from typing import Any

from lora_parity.analysis.records.sides import Side, SideRule
from lora_parity.core.cache import digest
from lora_parity.core.events import Listener
from lora_parity.core.resources import code_digest
from lora_parity.models.inspection import inspect
from lora_parity.results.causes import CAUSES
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause
from lora_parity.runner.measurer import RunOutcome
from lora_parity.runner.plan import Plan, Run
from lora_parity_harness.module_places import ModulePlace


def _inspection(plan: Plan, run: Run, adapter: str | None, *, fetch: bool) -> dict[str, Any]:
    """What `inspect` finds in the adapter, if the run loads it. Without `fetch`, from local files alone."""
    source, model = run.adapters.get(adapter or ""), run.model
    if source is None or run.failure or not run.weights or not (fetch or source.local):
        return {"config": {}, "modules": [], "places": [], "problems": [], "notes": []}
    model_id, whole = model.name if model.revision else None, fetch or model.local
    key = digest(code_digest("models", "results"), source.key, model.key, model_id, whole)
    found = plan.cache.remember(
        "inspections", key, lambda: inspect(source.folder(), model.folder() if whole else None, model_id)
    )
    return {**found, "problems": list(map(Diagnosis.from_json, found["problems"]))}


def _substitute_rules(plan: Plan, run: Run, adapter: str | None) -> list[SideRule]:
    """Returns how it bears on a verdict that another model answers in the adapter's place, if one does."""
    if adapter is None or adapter not in run.subject.substitutes:
        return []
    reference = plan.runs[0]
    original = reference.subject if reference.weights and not run.failure else None
    return run.subject.substitutes[adapter].side_rules(plan.cache, original, adapter)


def warn_of_problems(plan: Plan, listener: Listener, *, fetch: bool = True) -> None:
    """Before any run, so that the user can stop. The runs go ahead, since what the engines make of it is a finding."""
    lines = []
    for run, adapter in itertools.product(plan.runs, plan.adapters):
        found = _inspection(plan, run, adapter, fetch=fetch)
        problems = found["problems"]
        for rule in _substitute_rules(plan, run, adapter) if fetch else ():
            problems += rule.risks()
        lines += [f"Adapter {adapter}: {problem.text}. Try this: {problem.advice}." for problem in problems]
        lines += [f"Adapter {adapter}: {note}." for note in found["notes"]]
    for line in dict.fromkeys(lines):
        listener.note(line)


def side_of(plan: Plan, outcome: RunOutcome, adapter: str | None) -> Side:
    run, found = outcome.run, _inspection(plan, outcome.run, adapter, fetch=True)
    return Side(
        {name: measured.record for name, measured in outcome.cells.get(adapter, {}).items()},
        run.dtype,
        run.generation,
        run.variant.kind,
        {"model": run.model.digest, **({"adapter": run.subject.adapter_source(adapter).digest} if adapter else {})},
        found["config"],
        found["problems"],
        found["modules"],
        run.kernels.most_cases,
        [ModulePlace(*place) for place in found["places"]],
        applies_adapter=adapter not in run.subject.substitutes,
        compiled=run.compiled,
        rules=[*run.kernels.side_rules(), *_substitute_rules(plan, run, adapter)],
    )


def with_fix_command(plan: Plan, run: Run, adapter: str | None, finding: Finding) -> Finding:
    """Its advice ends with the command, if `fix` would make a change to this adapter that can mend its cause."""
    cause, reference = finding.cause, plan.runs[0]
    if not (adapter and cause and (mending := CAUSES[cause.code].mended_by)) or run.url or not reference.weights:
        return finding
    source, model = reference.adapters[adapter], reference.model
    if run.adapters.get(adapter, source).digest != source.digest:
        return finding
    from lora_parity.models.repair.planning import possible_changes

    key = digest(code_digest("models"), source.key, model.key)
    possible = plan.cache.remember("inspections", key, lambda: possible_changes(source.folder(), model.folder()))
    if "ignored" in cause.fields and not all("experts" in name for name in cause.fields["ignored"]):
        mending = mending[-1:]
    # Only the trained weights can show whether the adapter can be merged into them.
    if not (
        kinds := [
            kind for kind in mending if kind in possible and (kind != "merge" or reference.subject.has_trained_weights)
        ]
    ):
        return finding
    merge = kinds[0] == "merge"
    folder = re.sub(r"\W+", "-", adapter).strip("-") + ("-merged" if merge else "-fixed")
    words = ["lora-parity", "fix", _from_here(plan.spec.document.path), f"--adapter={adapter}", f"--out={folder}"]
    command = shlex.join([*words, *["--merge"] * merge, *reference.subject.command_options])
    return dataclasses.replace(finding, cause=coded_cause(cause.code, **{**cause.fields, "command": command}))


def _from_here(spec: Path) -> str:
    return str(spec.relative_to(Path.cwd()) if spec.is_relative_to(Path.cwd()) else spec)
