"""What the files of a run's adapters and merged checkpoints show, for warnings, causes and advice."""

import dataclasses
import itertools
import re
import shlex
from pathlib import Path
from typing import Any

from lora_parity import __version__
from lora_parity.analysis.merged import is_risk
from lora_parity.analysis.sides import Side
from lora_parity.core.cache import digest
from lora_parity.core.events import Listener
from lora_parity.models.inspection import INSPECTION_VERSION, inspect
from lora_parity.results.causes import CAUSES
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause
from lora_parity.runner.interpreter import asks_for_interpreter
from lora_parity.runner.measurer import RunOutcome
from lora_parity.runner.plan import Plan, Run
from lora_parity_harness.module_places import ModulePlace


def _inspection(plan: Plan, run: Run, adapter: str | None, *, fetch: bool) -> dict[str, Any]:
    """What `inspect` finds in the adapter, if the run loads it. Without `fetch`, from local files alone."""
    source, model = run.adapters.get(adapter or ""), run.model
    if source is None or run.failure or not run.weights or not (fetch or source.local):
        return {"config": {}, "modules": [], "places": [], "problems": [], "notes": []}
    model_id, whole = model.name if model.revision else None, fetch or model.local
    key = digest(__version__, INSPECTION_VERSION, source.digest, model.digest, model_id, whole)
    found = plan.cache.remember(
        "inspections", key, lambda: inspect(source.folder(), model.folder() if whole else None, model_id)
    )
    return {**found, "problems": list(map(Diagnosis.from_json, found["problems"]))}


def _export_problems(plan: Plan, run: Run, adapter: str | None) -> list[Diagnosis] | None:
    if adapter is None or adapter not in run.merged:
        return None
    reference = plan.runs[0]
    if run.failure or not reference.weights:
        return []
    from lora_parity.models.exports import EXPORT_VERSION, inspect_export

    export, tokenizer = run.merged[adapter]
    sources = export, reference.model, reference.adapters[adapter], reference.tokenizer, tokenizer

    def look() -> list[dict[str, Any]]:
        merged, model, own, *tokenizers = (source.folder() for source in sources)
        return [problem.to_json() for problem in inspect_export(merged, model, own, (tokenizers[0], tokenizers[1]))]

    key = digest(__version__, EXPORT_VERSION, [source.digest for source in sources])
    return list(map(Diagnosis.from_json, plan.cache.remember("inspections", key, look)))


def warn_of_problems(plan: Plan, listener: Listener, *, fetch: bool = True) -> None:
    """Before any run, so that the user can stop. The runs go ahead, since what the engines make of it is a finding."""
    lines = []
    for run, adapter in itertools.product(plan.runs, plan.adapters):
        found = _inspection(plan, run, adapter, fetch=fetch)
        problems = [*found["problems"], *filter(is_risk, (fetch and _export_problems(plan, run, adapter)) or ())]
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
        {"model": run.model.digest, **({"adapter": run.source_of(adapter).digest} if adapter else {})},
        found["config"],
        found["problems"],
        found["modules"],
        run.most_cases,
        asks_for_interpreter(run.variant),
        [ModulePlace(*place) for place in found["places"]],
        _export_problems(plan, run, adapter),
    )


def with_fix_command(plan: Plan, run: Run, adapter: str | None, finding: Finding) -> Finding:
    """Its advice ends with the command, if `fix` would make a change to this adapter that can mend its cause."""
    cause, reference = finding.cause, plan.runs[0]
    if not (adapter and cause and (mending := CAUSES[cause.code].mended_by)) or run.url or not reference.weights:
        return finding
    source, model = reference.adapters[adapter], reference.model
    if run.adapters.get(adapter, source).digest != source.digest:
        return finding
    from lora_parity.models.repair.planning import REPAIR_VERSION, possible_changes

    key = digest(__version__, REPAIR_VERSION, source.digest, model.digest)
    possible = plan.cache.remember("inspections", key, lambda: possible_changes(source.folder(), model.folder()))
    if "ignored" in cause.fields and not all("experts" in name for name in cause.fields["ignored"]):
        mending = mending[-1:]
    # Whether the real weights can be merged into, a miniature doesn't show.
    if not (kinds := [kind for kind in mending if kind in possible and not (kind == "merge" and model.miniature)]):
        return finding
    merge = kinds[0] == "merge"
    folder = re.sub(r"\W+", "-", adapter).strip("-") + ("-merged" if merge else "-fixed")
    words = ["lora-parity", "fix", _from_here(plan.spec.document.path), f"--adapter={adapter}", f"--out={folder}"]
    command = shlex.join([*words, *["--merge"] * merge, *["--miniature"] * bool(model.miniature)])
    return dataclasses.replace(finding, cause=coded_cause(cause.code, **{**cause.fields, "command": command}))


def _from_here(spec: Path) -> str:
    return str(spec.relative_to(Path.cwd()) if spec.is_relative_to(Path.cwd()) else spec)
