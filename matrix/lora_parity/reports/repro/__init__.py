"""A folder that shows one cell's fault without this tool."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from lora_parity.errors import InputError
from lora_parity.files import atomically
from lora_parity.reports.facts import device_of, dtype_of, facts
from lora_parity.reports.findings import cell_name
from lora_parity.reports.locks import Files, requirement_lines
from lora_parity.reports.markdown import escape
from lora_parity.reports.repro.fault import ACTIONS, Fault, find_fault
from lora_parity.reports.sentences import boundary_sentence, told
from lora_parity.reports.table import grid
from lora_parity.resources import HARNESS
from lora_parity.results.order import version_order
from lora_parity.results.reading import Results
from lora_parity.results.values import Cell, Matrix
from lora_parity.words import printable

TEMPLATES = Path(__file__).parent / "templates"
ENGINES = ("hf", "vllm", "sglang")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "DO_NOT_TRACK": "1"}
SIDES = ("reference", "candidate")


def write_repro(
    results: Results, name: str | None, out: Path | None, adapter_files: Callable[[Cell], list[Path]]
) -> dict[str, Any]:
    matrix, wanted = results.values, results.cell(name)["id"]
    cell = next(cell for cell in matrix.cells if cell.id == wanted)
    reference = next((c for c in matrix.cells if c.reference and c.adapter == cell.adapter), cell)
    out = out or Path(f"repro-{cell.id}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")
    with results.checked():
        fault = find_fault(results, reference, cell)
        limit = _limit(fault, [reference, cell])
        pair = zip(SIDES, (reference, cell), fault.calls, strict=True)
        sides = [_side(name, side, calls, fault, Files(results.folder), reference) for name, side, calls in pair]
        texts = _texts(matrix, fault, sides, limit)
    copies = {f"{s['folder']}/{file.name}": file for s in sides if s["adapter"] for file in adapter_files(s["cell"])}
    if not limit and any(side["cell"].shims for side in sides):
        copies |= {"shims.py": HARNESS / "cpu/shims.py"}
    if not limit and any(side["kernels"] for side in sides):
        copies |= {
            "vllm_kernels.py": HARNESS / "cpu/vllm_kernels.py",
            "fetch_source.py": TEMPLATES / "fetch_source.txt",
        }
    with atomically(out.resolve()) as draft:
        draft.mkdir()
        for path, text in texts.items():
            (draft / path).write_text(text, "utf-8", "backslashreplace")
        for path, file in copies.items():
            (draft / path).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, draft / path)
    cases = [case["id"] for case in fault.cases]
    found = {"folder": str(out), "cell": cell.id, "check": fault.check, "cases": cases, "limit": limit}
    return found | {"files": sorted(texts | copies)}


def _limit(fault: Fault, cells: list[Cell]) -> str | None:
    """Why there can be no scripts."""
    unknown = [
        cell
        for cell, calls in zip(cells, fault.calls, strict=True)
        if "start" not in calls and (cell.engine != "hf" or ACTIONS.get(fault.check) in ("score", "generate"))
    ]
    if others := [cell.engine for cell in cells if cell.engine not in ENGINES]:
        why = f"they are written for transformers, vLLM and SGLang as libraries, not for {others[0]}"
    elif fault.check not in ACTIONS:
        why = f"`{fault.check}` takes more than a short script"
    elif unknown:
        why = f"{unknown[0].label} ended before it could say how it was started"
    elif not fault.shows:
        why = "the fault shows only in statistics over all cases; a run in float32 would show it in one"
    else:
        return None
    return f"There are no scripts in this folder: {why}."


def _side(name: str, cell: Cell, calls: dict[str, Any], fault: Fault, files: Files, reference: Cell) -> dict[str, Any]:
    """What the templates know of one side. All that reaches a shell or a Dockerfile is checked here."""
    pins = files.pins(cell)
    python = re.fullmatch(r"3\.[0-9]+", cell.settings["python"] or "")
    build = re.search(r"\+(cu[0-9]+)$", pins.get("torch", ""))
    release = pins.get(cell.engine, "")
    kernels = "head_sizes" in cell.setup and re.fullmatch(r"[0-9][\w.]*", release, re.ASCII)
    adapter = cell.sources.get("adapter") if fault.check not in ("tokens", "text", "base") else None
    own_adapter = cell.sources.get("adapter") != reference.sources.get("adapter")
    start, settings = dict(calls.get("start", {})), cell.settings.get("settings", {})
    fast = {"use_fast": settings["tokenizer_mode"] == "fast"} if "tokenizer_mode" in settings else {}
    return {
        "name": name,
        "cell": cell,
        "pins": pins,
        "python": python[0] if python else "3",
        "install": f" --torch-backend={build[1]}" if build else "",
        "kernels": [release, *map(int, cell.setup["head_sizes"])] if kernels else None,
        "before": lambda version: version_order(release) < version_order(version),
        "adapter": adapter,
        "folder": f"{name}-adapter" if own_adapter else "adapter",
        "variables": (LOOPBACK if cell.engine != "hf" else {})
        | cell.setup.get("variables", {})
        | cell.settings["env"]
        | calls.get("variables", {}),
        "at_start": bool(start.pop("lora_paths", None)),
        "start": start,
        "generate": calls.get("generate") or {},
        "settings": settings,
        "tokenizer": fast | ({"trust_remote_code": True} if start.get("trust_remote_code") else {}),
    }


def _literal(value: Any) -> str:
    """As Python source, with a line for each key of a long mapping."""
    if isinstance(value, dict) and len(repr(value)) > 80:
        return "{\n" + "".join(f"    {key!r}: {item!r},\n" for key, item in value.items()) + "}"
    return repr(value)


def _texts(matrix: Matrix, fault: Fault, sides: list[dict[str, Any]], limit: str | None) -> dict[str, str]:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=_literal, line=printable, text=escape)
    shared = {"fault": fault, "action": ACTIONS.get(fault.check), "sides": sides, "limit": limit}

    def render(template: str, **values: Any) -> str:
        return environment.get_template(f"{template}.j2").render(shared | values)

    texts = {
        "BUG.md": render("BUG.md", **_story(matrix, fault, sides)),
        "cases.json": "[\n" + ",\n".join(map(json.dumps, fault.cases)) + "\n]\n",
    }
    for side in sides:
        name = side["name"]
        texts[f"{name}.txt"] = f"# Python {side['python']}. Install with --no-deps.\n{requirement_lines(side['pins'])}"
        texts[f"{name}.Dockerfile"] = render("Dockerfile", **side)
        if not limit:
            texts[f"{name}.py"] = render(f"{side['cell'].engine}.py", **side)
    return texts if limit else texts | {"compare.py": render("compare.py"), "run.sh": render("run.sh")}


def _story(matrix: Matrix, fault: Fault, sides: list[dict[str, Any]]) -> dict[str, Any]:
    reference, cell = cells = [side["cell"] for side in sides]
    by_id = {found.id: found for found in matrix.cells}
    rows = [
        ["engine", *(found.engine for found in cells)],
        *([name, *(c.packages.get(name, "-") for c in cells)] for name in reference.packages | cell.packages),
        ["Python", *(side["python"] for side in sides)],
        ["dtype", *map(dtype_of, cells)],
        ["device", *map(device_of, cells)],
        ["shims", *(", ".join(found.shims) or "none" for found in cells)],
    ]
    return {
        "name": cell_name(cell),
        "cell": cell,
        "reference": reference,
        "cause": told(cell.cause).strip(),
        "boundaries": [boundary_sentence(b, by_id) for b in matrix.boundaries if cell.id in b.cells],
        "ladder": grid(
            ["check", "status", "detail"], ([n, f.status, f.reason] for n, f in cell.checks.items()), "github", escape
        ),
        "stacks": grid(["", *SIDES], rows, "github", escape),
        "facts": facts(matrix, cells),
    }
