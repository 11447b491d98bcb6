"""Writes a folder that shows one cell's fault without this tool, on the fewest cases that still do."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lora_parity.core.errors import InputError
from lora_parity.core.files import atomically
from lora_parity.core.resources import HARNESS
from lora_parity.reports.locks import FolderEvidence
from lora_parity.reports.repro.command import why_command_has_no_script
from lora_parity.reports.repro.fault import CallsJson, Fault, find_fault
from lora_parity.reports.repro.images import with_image_files
from lora_parity.reports.repro.sides import ReproSide, describe_side, engine_of, is_replayed
from lora_parity.reports.repro.subject import SubjectFiles, files_for_subject, subject_recipe
from lora_parity.reports.repro.texts import TEMPLATES, repro_texts
from lora_parity.reports.subjects import why_no_repro
from lora_parity.results.cells import Cell
from lora_parity.results.folder import Results
from lora_parity.spec.locations import ADAPTER_CONFIG


def write_repro(
    results: Results,
    name: str | None,
    out: Path | None,
    adapter_files: Callable[[Cell], list[Path]],
    subject_files: SubjectFiles,
) -> dict[str, Any]:
    """Writes the repro folder for the named cell, and returns the document that `repro --json` prints.

    Reports read only results, so the two functions find the other files: those of a cell's adapter, and those from
    which its model is made if it can't be fetched.
    """
    matrix = results.matrix
    cell = results.cell(name)
    reference = results.reference_of(cell)
    if refusal := why_no_repro(cell):
        raise InputError(refusal)
    out = out or Path(f"repro-{cell.id}")
    _refuse_taken(out)

    with results.checked():
        fault = find_fault(results, reference, cell)
        obstacle = _why_no_scripts(fault, reference, cell)
        evidence = FolderEvidence(results.folder)
        baseline = describe_side("reference", reference, fault.reference_calls, evidence, fault, reference)
        candidate = describe_side("candidate", cell, fault.cell_calls, evidence, fault, reference)
    sides = [baseline, candidate]
    limit = f"There are no scripts in this folder: {obstacle}." if obstacle else None

    copies = _adapter_copies(sides, adapter_files)
    copies.update(files_for_subject(matrix, cell, subject_files))
    if not limit:
        copies.update(_harness_copies(sides, fault))
    with results.checked():
        subject = subject_recipe(matrix, copies.get(f"{candidate.folder}/{ADAPTER_CONFIG}"))
        fault, images = with_image_files(fault, results)
        texts = repro_texts(matrix, fault, sides, subject, limit)
    _write_files(out, texts, copies, images)
    return {
        "folder": str(out),
        "cell": cell.id,
        "check": fault.check,
        "cases": [case["id"] for case in fault.cases],
        "limit": limit,
        "files": sorted({*texts, *copies, *images}),
    }


def _refuse_taken(out: Path) -> None:
    """Refuses to write in place of anything but an empty folder."""
    # `missing/..` doesn't exist as it is written, and yet leads to a folder.
    target = out.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")


def _why_no_scripts(fault: Fault, reference: Cell, candidate: Cell) -> str | None:
    """Returns why no scripts can show the fault, or None if they can."""
    for cell in (reference, candidate):
        engine = engine_of(cell)
        if not engine.repro_template and not engine.own_process:
            return f"they are written for transformers, vLLM, SGLang and their servers, not for {cell.engine}"
        if obstacle := why_command_has_no_script(cell):
            return obstacle
    if not fault.action:
        return f"`{fault.check}` takes more than a short script"
    for cell, calls in ((reference, fault.reference_calls), (candidate, fault.cell_calls)):
        if not _can_be_started(cell, calls, fault):
            return f"{cell.label} left no record of how it was started"
    if not fault.shows:
        return "the fault shows only in statistics over all cases; a run in float32 would show it in one"
    return None


def _can_be_started(cell: Cell, calls: CallsJson, fault: Fault) -> bool:
    """Tells whether the cell's record says enough for a script to start its engine."""
    needs_only_tokenizer = fault.action in ("tokenize", "decode") and not engine_of(cell).serving
    if needs_only_tokenizer and not fault.with_images:
        return True
    return ("asked" if is_replayed(cell, fault) else "start") in calls


def _adapter_copies(sides: list[ReproSide], adapter_files: Callable[[Cell], list[Path]]) -> dict[str, Path]:
    """Returns the files of the sides' adapters, by their paths in the repro folder."""
    copies = {}
    for side in sides:
        if side.adapter:
            for file in adapter_files(side.cell):
                copies[f"{side.folder}/{file.name}"] = file
    return copies


def _harness_copies(sides: list[ReproSide], fault: Fault) -> dict[str, Path]:
    """Returns the files of this tool that the scripts need, by their paths in the repro folder."""
    copies = {}
    if any(side.wrapper for side in sides):
        copies["model_classes.py"] = HARNESS / "model_classes.py"
    if any(side.cell.shims for side in sides):
        for file in HARNESS.glob("cpu/shims/*.py"):
            copies[f"shims/{file.name}"] = file
    if any(is_replayed(side.cell, fault) for side in sides):
        for file in HARNESS.rglob("*.py"):
            copies[file.relative_to(HARNESS.parent).as_posix()] = file
    if any(side.kernels for side in sides):
        copies["vllm_kernels.py"] = HARNESS / "cpu/vllm_kernels.py"
        copies["fetch_source.py"] = TEMPLATES / "fetch_source.txt"
    return copies


def _write_files(out: Path, texts: dict[str, str], copies: dict[str, Path], images: dict[str, bytes]) -> None:
    """Writes the folder whole or not at all."""
    with atomically(out.resolve()) as draft:
        draft.mkdir()
        for path, text in texts.items():
            (draft / path).write_text(text, "utf-8", "backslashreplace")
        for path, file in copies.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, draft / path)
        for path, content in images.items():
            (draft / path).parent.mkdir(exist_ok=True)
            (draft / path).write_bytes(content)
        # Making an adapter or a model may have taken a while, and the draft replaces whatever has come since.
        _refuse_taken(out)
