"""A folder that shows one cell's fault without this tool, on the fewest cases that still do."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from lora_parity.core.checks import check_type, stressed
from lora_parity.core.engines import ENGINES, OWN_CODE, EngineType
from lora_parity.core.errors import InputError
from lora_parity.core.files import atomically
from lora_parity.core.resources import HARNESS
from lora_parity.core.text import printable
from lora_parity.reports.explanation import RecordJson
from lora_parity.reports.exports import FolderEvidence, requirement_lines
from lora_parity.reports.findings import cell_name
from lora_parity.reports.markdown import escape
from lora_parity.reports.sentences import boundary_statement, miniature_caveat, told
from lora_parity.reports.tables import device_of, dtype_of, facts, grid
from lora_parity.results.folder import CASES_FILE, EVIDENCE, STRESS_FILE, Results
from lora_parity.results.model import Cell, Matrix
from lora_parity.results.order import version_order
from lora_parity.spec.document import read_text
from lora_parity.spec.locations import ADAPTER_CONFIG


@dataclass(frozen=True)
class Fault:
    check: str
    #: Each with its `id`, its `prompt` where that is known, and the `ids` that both sides are given.
    cases: list[dict[str, Any]]
    #: For the reference and for the cell, what its engine was called with.
    calls: list[dict[str, Any]]
    tolerance: dict[str, float]
    #: False if the fault shows only in a statistic over all cases, which the scripts don't compute.
    shows: bool


def find_fault(results: Results, reference: Cell, cell: Cell) -> Fault:
    unmeasured = [name for name, found in cell.checks.items() if found.status in ("not_run", "unsupported")]
    failing = cell.failed_checks or (unmeasured if cell.status in ("crashed", "timeout", "unsupported") else [])
    if not failing:
        raise InputError(f"The cell {cell.id} has the status {cell.status}, so there is no fault to reproduce.")
    check = failing[0]
    figures = cell.checks[check].figures
    stress = figures.get("stress_case")

    def record(side: Cell, name: str) -> RecordJson:
        path = side.evidence.get(stressed(stress, name) if stress else name)
        return results.json(path) if path else {"items": []}

    if not any(path.endswith(".json") for path in reference.evidence.values()):
        raise InputError(f"{results.folder} holds no records. Give the folder that the run wrote.")
    if stress:
        cases = [{"id": stress, "prompt": results.json(f"{EVIDENCE}/{STRESS_FILE}").get(stress)}]
    else:
        cases = [{"id": case["id"], "prompt": case["prompt"]} for case in results.json(f"{EVIDENCE}/{CASES_FILE}")]
    cases = [
        c | {"prompt": c["prompt"]["messages"], "tools": c["prompt"]["tools"]} if isinstance(c["prompt"], dict) else c
        for c in cases
    ]
    left, right = (record(side, check_type(check).records[-1]) for side in (reference, cell))
    prompts = record(reference, "prompt_ids")["items"] or record(reference, "base_scores")["items"]
    given = [item["ids"] for item in (left["items"] if check_type(check).repro_action == "score" else prompts)]
    if check == "text":
        answers = record(reference, "greedy")["items"] or [{"ids": []}] * len(given)
        given = [ids + answer["ids"] for ids, answer in zip(given, answers, strict=True)]
    cases = [case | {"ids": ids} for case, ids in zip(cases, given, strict=False)]
    tolerance = {name: figures["tolerance"].get(name, 0) for name in ("mean_abs", "max_abs") if "tolerance" in figures}
    chosen = (
        _fewest(cases, figures, left["items"], right["items"], tolerance) if check_type(check).repro_action else None
    )
    if chosen is None and (not right["items"] or cell.checks[check].adapter_is_idle):
        chosen = cases[:1]
    calls = [left.get("calls", {}), right.get("calls", {})]
    return Fault(check, chosen or cases, calls, tolerance, chosen is not None)


def _fewest(
    cases: list[dict[str, Any]], figures: dict[str, Any], left: list[Any], right: list[Any], limits: dict[str, float]
) -> list[dict[str, Any]] | None:
    """One case is enough: if the mean over all is too large, so is some case's own."""
    if differing := [case for case in cases if case["id"] in figures.get("differing", ())]:
        return [min(differing, key=lambda case: len(case["ids"]))]

    def excess(a: Any, b: Any) -> float:
        pairs = zip(a.get("logprobs", ()), b.get("logprobs", ()), strict=False)
        gaps = [float("inf") if None in pair else abs(pair[0] - pair[1]) for pair in pairs] or [0.0]
        return max(sum(gaps) / len(gaps) - limits["mean_abs"], max(gaps) - limits["max_abs"])

    scored = [(excess(a, b), case) for case, a, b in zip(cases, left, right, strict=False) if limits]
    worst = max(scored, key=lambda pair: pair[0], default=None)
    return [worst[1]] if worst and worst[0] > 0 else None


TEMPLATES = Path(__file__).parent / "templates"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "DO_NOT_TRACK": "1"}
SIDES = ("reference", "candidate")


def write_repro(
    results: Results,
    name: str | None,
    out: Path | None,
    adapter_files: Callable[[Cell], list[Path]],
    miniature_files: Callable[[Cell], dict[str, Path]],
) -> dict[str, Any]:
    """`miniature_files` gives all that it takes to make a cell's miniature anew, by each file's name in the folder."""
    matrix, cell = results.matrix, results.cell(name)
    reference = results.reference_of(cell)
    if cell.sources.get("adapter", {}).get("merged"):
        raise InputError(
            f"{cell.id} was run on a merged checkpoint, which no repro can hold. `explain` has its evidence."
        )
    out = out or Path(f"repro-{cell.id}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")
    with results.checked():
        fault = find_fault(results, reference, cell)
        limit = _limit(fault, [reference, cell])
        pair = zip(SIDES, (reference, cell), fault.calls, strict=True)
        sides = [
            _side(name, side, calls, fault, FolderEvidence(results.folder), reference) for name, side, calls in pair
        ]
    copies = {f"{s['folder']}/{file.name}": file for s in sides if s["adapter"] for file in adapter_files(s["cell"])}
    if matrix.subject.get("miniature"):
        copies |= miniature_files(cell)
    if not limit and any(side["wrapper"] for side in sides):
        copies["model_classes.py"] = HARNESS / "model_classes.py"
    with results.checked():
        texts = _texts(matrix, fault, sides, limit, copies)
    if not limit and any(side["cell"].shims for side in sides):
        copies |= {f"shims/{file.name}": file for file in HARNESS.glob("cpu/shims/*.py")}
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


def _engine(cell: Cell) -> EngineType:
    """Like the user's own code, an engine from a later release has no script here."""
    return ENGINES.get(cell.engine, OWN_CODE)


def _limit(fault: Fault, cells: list[Cell]) -> str | None:
    """Why there can be no scripts."""
    unknown = [
        cell
        for cell, calls in zip(cells, fault.calls, strict=True)
        if "start" not in calls
        and (_engine(cell).serving or check_type(fault.check).repro_action in ("score", "generate"))
    ]
    if others := [cell.engine for cell in cells if not _engine(cell).repro_template]:
        why = f"they are written for transformers, vLLM and SGLang as libraries, not for {others[0]}"
    elif not check_type(fault.check).repro_action:
        why = f"`{fault.check}` takes more than a short script"
    elif unknown:
        why = f"{unknown[0].label} ended before it could say how it was started"
    elif not fault.shows:
        why = "the fault shows only in statistics over all cases; a run in float32 would show it in one"
    else:
        return None
    return f"There are no scripts in this folder: {why}."


def _side(
    name: str, cell: Cell, calls: dict[str, Any], fault: Fault, files: FolderEvidence, reference: Cell
) -> dict[str, Any]:
    """What the templates know of one side. All that reaches a shell or a Dockerfile is checked here."""
    pins = files.pins(cell)
    python = re.fullmatch(r"3\.[0-9]+", cell.settings["python"] or "")
    build = re.search(r"\+(cu[0-9]+)$", pins.get("torch", ""))
    release = pins.get(cell.engine, "")
    kernels = "head_sizes" in cell.setup and re.fullmatch(r"[0-9][\w.]*", release, re.ASCII)
    adapter = cell.sources.get("adapter") if check_type(fault.check).uses_adapter else None
    own_adapter = cell.sources.get("adapter") != reference.sources.get("adapter")
    start, settings = dict(calls.get("start", {})), cell.settings.get("settings", {})
    fast = {"use_fast": settings["tokenizer_mode"] == "fast"} if "tokenizer_mode" in settings else {}
    return {
        "name": name,
        "cell": cell,
        "serving": _engine(cell).serving,
        "pins": pins,
        "python": python[0] if python else "3",
        "install": f" --torch-backend={build[1]}" if build else "",
        "kernels": [release, *map(int, cell.setup["head_sizes"])] if kernels else None,
        "before": lambda version: version_order(release) < version_order(version),
        "adapter": adapter,
        "folder": f"{name}-adapter" if own_adapter else "adapter",
        "variables": (LOOPBACK if _engine(cell).serving else {})
        | cell.setup.get("variables", {})
        | cell.settings["env"]
        | calls.get("variables", {}),
        "at_start": bool(start.pop("lora_paths", None)),
        "start": start,
        "wrapper": calls.get("wrapper"),
        "request": calls.get("request"),
        "generate": calls.get("generate") or {},
        "settings": settings,
        "tokenizer": fast | ({"trust_remote_code": True} if start.get("trust_remote_code") else {}),
    }


def _literal(value: Any) -> str:
    """As Python source, with a line for each key of a long mapping."""
    if isinstance(value, dict) and len(repr(value)) > 80:
        return "{\n" + "".join(f"    {key!r}: {item!r},\n" for key, item in value.items()) + "}"
    return repr(value)


def _texts(
    matrix: Matrix, fault: Fault, sides: list[dict[str, Any]], limit: str | None, copies: dict[str, Path]
) -> dict[str, str]:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=_literal, line=printable, text=escape)
    shared = {"fault": fault, "action": check_type(fault.check).repro_action, "sides": sides, "limit": limit}
    shared["miniature"] = matrix.subject.get("miniature")
    config = copies.get(f"{sides[1]['folder']}/{ADAPTER_CONFIG}") if shared["miniature"] else None

    def render(template: str, **values: Any) -> str:
        return environment.get_template(f"{template}.j2").render(shared | values)

    texts = {
        "BUG.md": render("BUG.md", adapter_config=config and _set_keys(config), **_story(matrix, fault, sides)),
        "cases.json": "[\n" + ",\n".join(map(json.dumps, fault.cases)) + "\n]\n",
    }
    for side in sides:
        name = side["name"]
        texts[f"{name}.txt"] = f"# Python {side['python']}. Install with --no-deps.\n{requirement_lines(side['pins'])}"
        texts[f"{name}.Dockerfile"] = render("Dockerfile", **side)
        if not limit:
            texts[f"{name}.py"] = render(str(_engine(side["cell"]).repro_template), **side)
    return texts if limit else texts | {"compare.py": render("compare.py"), "run.sh": render("run.sh")}


def _set_keys(config: Path) -> list[str]:
    """A line for each key of an adapter's config that has a value. The base model's name may be a private path."""
    found = json.loads(read_text(config))
    shown = (key for key, value in found.items() if value not in (None, {}, []) and key != "base_model_name_or_path")
    return [printable(f"{key}: {json.dumps(found[key])}") for key in shown]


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
        "boundaries": [str(boundary_statement(b, by_id)) for b in matrix.boundaries if cell.id in b.cells],
        "ladder": grid(
            ["check", "status", "detail"], ([n, f.status, f.reason] for n, f in cell.checks.items()), "github", escape
        ),
        "stacks": grid(["", *SIDES], rows, "github", escape),
        "caveat": "".join(miniature_caveat(matrix.subject)),
        "facts": facts(matrix, cells),
    }
