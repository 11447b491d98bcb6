"""Gathers what a repro's templates know of each side. All that reaches a shell or a Dockerfile is checked here."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lora_parity.core.checks import check_type
from lora_parity.core.engines import ENGINES, OWN_CODE, Engine
from lora_parity.reports.kernels import harness_keys
from lora_parity.reports.locks import FolderEvidence
from lora_parity.reports.repro.command import ReproCommand, repro_command
from lora_parity.reports.repro.fault import REPLAYED_ACTIONS, CallsJson, Fault
from lora_parity.results.cells import Cell
from lora_parity.results.order import version_order

#: These variables keep a serving engine off the network.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "DO_NOT_TRACK": "1"}
#: The template for a side that goes through a copy of the harness.
REPLAYING_TEMPLATE = "replayed.py"


@dataclass(frozen=True)
class ReproSide:
    """The reference or the candidate in a repro folder. Each field is a variable in that side's templates."""

    #: This is `reference` or `candidate`, and starts the names of the side's files.
    name: str
    cell: Cell
    serving: bool
    own_process: bool
    #: The script's template. It is empty or None for an engine that has none.
    template: str | None

    pins: dict[str, str]
    python: str
    #: Further options for `uv pip install`, each with a space before it.
    install: str
    #: The engine's release.
    release: str
    #: The release and the head sizes to compile CPU kernels for, if the engine needs that.
    kernels: list[str | int] | None
    variables: dict[str, str]

    #: Where the adapter came from, if the check uses one.
    adapter: Mapping[str, Any] | None
    #: The folder in the repro that holds the adapter's files.
    folder: str
    #: Whether the engine was given the adapter as it started.
    at_start: bool

    #: The keywords that the engine and the tokenizer were started with.
    start: dict[str, Any]
    tokenizer: dict[str, bool]
    #: What the record says of the model's wrapper class, of the request for the adapter, and of the call to generate.
    wrapper: Any
    request: Any
    generate: Mapping[str, Any]
    #: The spec's settings for the engine.
    settings: Mapping[str, Any]
    #: What a copy of the harness is given, for a side that goes through one.
    generation: Mapping[str, Any]
    harness_setup: dict[str, object]
    #: The user's own command, for a cell with `serve`.
    command: ReproCommand | None

    def before(self, version: str) -> bool:
        """Tells whether the engine's release is older than this one."""
        return version_order(self.release) < version_order(version)


def engine_of(cell: Cell) -> Engine:
    """Returns the cell's engine. One from a later release is taken for the user's own code, which has no script."""
    return ENGINES.get(cell.engine, OWN_CODE)


def is_replayed(cell: Cell, fault: Fault) -> bool:
    """Tells whether the cell's script goes through a copy of the harness, instead of calling the engine itself."""
    return engine_of(cell).own_process or fault.action in REPLAYED_ACTIONS or fault.with_images


def describe_side(
    name: str, cell: Cell, calls: CallsJson, evidence: FolderEvidence, fault: Fault, reference: Cell
) -> ReproSide:
    """Returns one side of a repro, given what its engine was called with."""
    engine = engine_of(cell)
    pins = evidence.pins(cell)
    release = _engine_release(cell, pins)
    settings = cell.settings.get("settings", {})
    start = dict(calls.get("start", {}))
    # The script gives its own path for the adapter.
    adapter_paths = start.pop("lora_paths", None)
    trust_remote_code = bool(start.get("trust_remote_code"))
    asked = calls.get("asked", {})
    adapter = cell.sources.get("adapter")
    shares_adapter = adapter == reference.sources.get("adapter")
    return ReproSide(
        name=name,
        cell=cell,
        serving=engine.serving,
        own_process=engine.own_process,
        template=REPLAYING_TEMPLATE if is_replayed(cell, fault) else engine.repro_template,
        pins=pins,
        python=_python_version(cell),
        install=_install_options(pins),
        release=release,
        kernels=_kernels_to_compile(cell, release),
        variables=_variables(cell, calls),
        adapter=adapter if check_type(fault.check).uses_adapter else None,
        folder="adapter" if shares_adapter else f"{name}-adapter",
        at_start=bool(adapter_paths),
        start=start,
        tokenizer=_tokenizer_keywords(settings, trust_remote_code=trust_remote_code),
        wrapper=calls.get("wrapper"),
        request=calls.get("request"),
        generate=calls.get("generate") or {},
        settings=settings,
        generation=asked.get("generation", {}),
        harness_setup=_harness_setup(cell, asked.get("context"), fault, trust_remote_code=trust_remote_code),
        command=repro_command(cell, with_adapter=bool(adapter) and check_type(fault.check).uses_adapter),
    )


def _engine_release(cell: Cell, pins: dict[str, str]) -> str:
    engine = engine_of(cell)
    # A server's row names the engine whose package it runs from.
    if engine.serving and isinstance(engine.packages, str):
        return pins.get(engine.packages, "")
    return pins.get(cell.engine, "")


def _python_version(cell: Cell) -> str:
    match = re.fullmatch(r"3\.[0-9]+", cell.settings["python"] or "")
    return match[0] if match else "3"


def _install_options(pins: dict[str, str]) -> str:
    cuda_build = re.search(r"\+(cu[0-9]+)$", pins.get("torch", ""))
    return f" --torch-backend={cuda_build[1]}" if cuda_build else ""


def _kernels_to_compile(cell: Cell, release: str) -> list[str | int] | None:
    if "head_sizes" not in cell.setup or not re.fullmatch(r"[0-9][\w.]*", release, re.ASCII):
        return None
    return [release, *map(int, cell.setup["head_sizes"])]


def _variables(cell: Cell, calls: CallsJson) -> dict[str, str]:
    """Returns the environment variables that the cell's engine ran with."""
    variables = dict(LOOPBACK) if engine_of(cell).serving else {}
    variables.update(cell.setup.get("variables", {}))
    variables.update(cell.settings["env"])
    variables.update(calls.get("variables", {}))
    return variables


def _tokenizer_keywords(settings: Mapping[str, Any], *, trust_remote_code: bool) -> dict[str, bool]:
    keywords = {}
    if "tokenizer_mode" in settings:
        keywords["use_fast"] = settings["tokenizer_mode"] == "fast"
    if trust_remote_code:
        keywords["trust_remote_code"] = True
    return keywords


def _harness_setup(cell: Cell, context: object, fault: Fault, *, trust_remote_code: bool) -> dict[str, object]:
    """Returns the keywords with which a copy of the harness starts the cell's engine as the run did."""
    engine = engine_of(cell)
    settings = cell.settings.get("settings", {})
    return {
        "engine": cell.engine,
        "module": engine.module_for_images if fault.with_images else engine.module,
        "own_process": engine.own_process,
        "context": context,
        "settings": {name: value for name, value in settings.items() if name != "kernels"},
        "shims": cell.shims,
        **harness_keys(cell),
        "trust_remote_code": trust_remote_code,
        "device": cell.settings["device"],
        "dtype": cell.settings["dtype"],
        "options": cell.setup.get("options", {}) | cell.settings["options"],
    }
