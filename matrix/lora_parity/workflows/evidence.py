"""Chooses the files that go under evidence/ in a result folder."""

import functools
import json
from collections.abc import Callable

from lora_parity.results.folder import CASES_FILE, EVIDENCE, IMAGES_FILE, STRESS_FILE, lock_path
from lora_parity.runner.crashes import log_tail
from lora_parity.runner.measurer import RunOutcome
from lora_parity.runner.store import evidence_json
from lora_parity.spec.load import Spec
from lora_parity_harness.images.prompts import data_address

#: For each path under evidence/, this holds its text or a function that returns it.
EvidenceTexts = dict[str, str | Callable[[], str]]


def case_files(spec: Spec) -> EvidenceTexts:
    """Returns the files that all cells share, which hold the spec's cases, their images and its stress cases."""
    cases = [case.to_json() for case in spec.cases]
    stress_prompts = {case.id: case.prompt for case in spec.stress.cases}
    files: EvidenceTexts = {CASES_FILE: json.dumps(cases, indent=1), STRESS_FILE: json.dumps(stress_prompts, indent=1)}
    images = [image.content for case in spec.cases for image in case.images]
    if images:
        files[IMAGES_FILE] = lambda: json.dumps({image.digest: data_address(image.media) for image in images}, indent=1)
    return files


def add_cell_files(files: EvidenceTexts, outcome: RunOutcome, adapter: str | None) -> dict[str, str]:
    """Adds a cell's lock, log and records to `files`, and returns the path of each within the result folder."""
    paths = {}
    lock = outcome.run.lock
    if lock and not outcome.run.url:
        paths["lock"] = lock_path(lock.digest)
        files[paths["lock"]] = lock.text
    if outcome.log and outcome.log.exists():
        paths["log"] = f"logs/{outcome.log.name}"
        files[paths["log"]] = functools.partial(log_tail, outcome.log)
    for name, measured in outcome.cells.get(adapter, {}).items():
        paths[name] = f"records/{measured.key}.json"
        files[paths[name]] = functools.partial(evidence_json, measured.record)
    return {name: f"{EVIDENCE}/{path}" for name, path in paths.items()}
