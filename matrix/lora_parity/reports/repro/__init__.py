"""A folder that shows one cell's fault without this tool, on the fewest cases that still do."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from lora_parity.core.checks import check_type
from lora_parity.core.engines import ENGINES, OWN_CODE, EngineType
from lora_parity.core.errors import InputError
from lora_parity.core.files import atomically
from lora_parity.core.resources import HARNESS
from lora_parity.core.text import printable
from lora_parity.reports.exports import FolderEvidence, requirement_lines
from lora_parity.reports.findings import cell_name
from lora_parity.reports.markdown import escape
from lora_parity.reports.repro.fault import REPLAYED, Fault, find_fault
from lora_parity.reports.sentences import boundary_statement, miniature_caveat, told
from lora_parity.reports.tables import device_of, dtype_of, facts, grid
from lora_parity.results.folder import Results
from lora_parity.results.model import Cell, Matrix
from lora_parity.results.order import version_order
from lora_parity.spec.document import read_text
from lora_parity.spec.locations import ADAPTER_CONFIG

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
    if not limit and any(_is_replayed(side["cell"], fault) for side in sides):
        copies |= {file.relative_to(HARNESS.parent).as_posix(): file for file in HARNESS.rglob("*.py")}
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
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, draft / path)
    cases = [case["id"] for case in fault.cases]
    found = {"folder": str(out), "cell": cell.id, "check": fault.check, "cases": cases, "limit": limit}
    return found | {"files": sorted(texts | copies)}


def _engine(cell: Cell) -> EngineType:
    """Like the user's own code, an engine from a later release has no script here."""
    return ENGINES.get(cell.engine, OWN_CODE)


def _is_replayed(cell: Cell, fault: Fault) -> bool:
    return _engine(cell).own_process or check_type(fault.check).repro_action in REPLAYED


def _limit(fault: Fault, cells: list[Cell]) -> str | None:
    """Why there can be no scripts."""
    unknown = [
        cell
        for cell, calls in zip(cells, fault.calls, strict=True)
        if ("asked" if _is_replayed(cell, fault) else "start") not in calls
        and (_engine(cell).serving or check_type(fault.check).repro_action not in ("tokenize", "decode"))
    ]
    if others := [cell.engine for cell in cells if not (_engine(cell).repro_template or _engine(cell).own_process)]:
        why = f"they are written for transformers, vLLM, SGLang and their servers, not for {others[0]}"
    elif not check_type(fault.check).repro_action:
        why = f"`{fault.check}` takes more than a short script"
    elif unknown:
        why = f"{unknown[0].label} left no record of how it was started"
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
    engine, asked = _engine(cell), calls.get("asked", {})
    release = pins.get(engine.packages if isinstance(engine.packages, str) and engine.serving else cell.engine, "")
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
        "template": "replayed.py" if _is_replayed(cell, fault) else engine.repro_template,
        "own_process": engine.own_process,
        "generation": asked.get("generation", {}),
        "harness_setup": {
            "engine": cell.engine,
            "module": engine.module,
            "own_process": engine.own_process,
            "context": asked.get("context"),
            "settings": {name: value for name, value in settings.items() if name != "kernels"},
            "shims": cell.shims,
            "interpreted": cell.interpreted,
            "trust_remote_code": bool(start.get("trust_remote_code")),
            **{name: cell.settings[name] for name in ("device", "dtype", "options")},
        },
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

    def render(template: str, /, **values: Any) -> str:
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
            texts[f"{name}.py"] = render(side["template"], **side)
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
