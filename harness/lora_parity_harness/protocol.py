"""What the orchestrator and the harness say to each other.

They talk through JSON files in one folder, which works the same for a process and for a container with no
network. The orchestrator writes a setup and then numbered requests; the harness answers each with a record.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Optional, TypedDict

from lora_parity_harness.requests import AnyRequest, Request

RECORD_FORMAT = 1
TOP_TOKENS = 5
#: In a request's `changes`, a key that starts like this holds a pattern for the tensors to leave out.
WITHOUT_TENSORS = "without_tensors_"
#: In a request's `changes`, this key keeps only the updates with one `name`, and perhaps one `layer` or `expert`.
#: It multiplies them by a `gain`.
ONLY_PART = "only_part"
#: With this setting, which no spec has, the reference rounds its weights to so many bits.
ROUNDED_TO_BITS = "rounded_to_bits"
TRACEBACK_CHARACTERS = 6000
#: The most threads of an engine on the CPU.
MOST_THREADS = 8
#: How torch and the engines say that memory has run out, and how the system says it of the disk.
OUT_OF_MEMORY_WORDS = (
    r"(?i)out ?of ?memory|can't allocate memory|not enough (GPU )?memory|no available memory|free memory on device"
    r"|available KV cache memory|can be stored in KV cache"
)
FULL_DISK_WORDS = r"(?i)no space left|quota exceeded"
#: How a failure shows that lies in Triton's interpreter, in a shim, or in a GPU's operator that has no stand-in.
CPU_LIMIT_WORDS = (
    r"InterpreterError|ShimError|triton/runtime/interpreter\.py.*line \d+ in |'_OpNamespace' '\w+' object has no attr"
    r"|with arguments from the 'CPU' backend|Found no NVIDIA driver|No CUDA GPUs are available|0 active drivers"
    r"|CPU kernel \w+ is not installed|kernel that the CPU build of vLLM leaves out|not support current device cpu"
    r"|CPU GDN attention requires|No module named 'sgl_kernel"
    r"|has no SGlang implementation|Prefill: torch_native|torch_native_backend\.py.*line \d+, in "
    r"|No processor registered for architecture"
)
#: A conversion to GGUF writes the first of these files. If it declines, it writes its reason into the second.
CONVERTED_GGUF = "converted.gguf"
REFUSAL_FILE = "refusal.txt"
#: This environment variable holds a server's key, which is never written to a file.
KEY_VARIABLE = "LORA_PARITY_API_KEY"

Outcome = Literal["ok", "unsupported", "skipped", "crashed", "timeout"]
FailureCode = Literal["", "out_of_memory", "killed", "full_disk", "cpu_limit"]
#: The ways in which a prompt can reach an engine, other than alone.
BatchWay = Literal["repeated", "together", "crowded", "mixed", "unadapted", "cached", "reloaded"]
#: The ways in which an adapter's weights can be replaced while an engine runs. docs/swaps.md explains each.
SwapWay = Literal[
    "in_place_same_folder",
    "in_place_new_folder",
    "reload_same_folder",
    "reload_new_folder",
    "new_id_same_folder",
    "new_id_new_folder",
    "from_tensors",
    "new_name",
    "same_id",
    "overwritten",
]
#: The likeliest tokens at one position, each with its logprob. The likeliest is first.
TopTokens = list[tuple[int, float]]
#: Pairs of `Item`s. They are not typed as such, because mypy crashes on a TypedDict that holds itself.
ItemPairs = list[tuple[Any, Any]]
#: A layer, a kind of block, a norm's name, and a short projection of the block's output at each traced position.
TracePoint = tuple[Optional[int], str, str, list[list[Optional[float]]]]


class WayAnswers(TypedDict, total=False):
    """The likeliest next tokens after each prompt, once the adapter has been replaced in one way."""

    #: If the engine doesn't take that way, it has only this, with the engine's words.
    refused: str
    answers: list[TopTokens]
    #: The same once more with no cached prefix, and then with no cached features of an image either.
    without_prefixes: list[TopTokens]
    without_images: list[TopTokens]


class SwapAnswers(TypedDict, total=False):
    """The likeliest next tokens after each prompt, before an adapter is replaced and after."""

    #: What the new and the old weights answer when nothing has come before them.
    new: list[TopTokens]
    old: list[TopTokens]
    #: The trainer's library has this, for the prompts without images. The new weights compute only the last token.
    stale: list[TopTokens]
    #: A serving engine has the rest. `Swapper.cache_block` explains the last.
    ways: dict[SwapWay, WayAnswers]
    prompts: list[list[int]]
    cache_block: int | None


class Item(TypedDict, total=False):
    """What was measured for one input. Each class in `requests` says which of these keys its items have.

    An item that was read from JSON has lists in the place of tuples.
    """

    ids: list[int]
    #: The ids as text, without the special tokens and with them.
    text: str
    spell: str
    #: The ids that tokenizer.json gives when it is asked directly, if it can be.
    file_ids: list[int] | None
    #: Whether the engine gave only text, from which the ids were then made.
    from_text: bool
    #: A logprob that is not a finite number is None.
    logprobs: list[float | None]
    #: The places in `logprobs` that are None because the server can't be asked for them.
    unscored: list[int]
    top: list[TopTokens]
    next: TopTokens
    #: Each token id that was drawn, with how often.
    counts: list[tuple[int, int]]
    #: In the order in which the blocks ran.
    points: list[TracePoint]
    #: For each `BatchWay`: what was generated for each prompt alone, and what was generated in that way.
    repeated: ItemPairs
    together: ItemPairs
    crowded: ItemPairs
    mixed: ItemPairs
    unadapted: ItemPairs
    cached: ItemPairs
    reloaded: ItemPairs
    #: For each pair in `unadapted`, the likeliest first tokens for that prompt with each adapter of its batch.
    neighbours: list[list[TopTokens]]
    swap: SwapAnswers


@dataclass(frozen=True)
class Setup:
    """All that is needed to start an engine."""

    engine: str
    model: str
    tokenizer: str
    device: str
    dtype: str
    #: The number of tokens to make room for; the model's own limit applies where it is lower.
    context: int
    #: The name of the module whose `start(setup)` starts the engine.
    module: str
    #: Whether the engine is a program of its own, which gets the shims in place of the harness.
    own_process: bool = False
    #: It is False where only the tokenizer is needed.
    weights: bool = True
    #: The folders of the adapters that requests may name.
    adapters: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    #: The spec's `settings`, which each engine translates.
    settings: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    shims: list[str] = field(default_factory=list)
    #: The library of vLLM's CPU kernels.
    kernels: str | None = None
    #: Whether the engine's GPU kernels are to run in Triton's interpreter.
    interpreted: bool = False
    #: The CUDA that torch must be built for, where the spec names one.
    cuda: str | None = None
    #: The share of its GPU's memory that is free, where another program has some of it.
    free_share: float | None = None
    #: The file with the user's own engine.
    script: str | None = None
    #: A running server's address.
    url: str | None = None
    #: The flags of the user's own command for a server, without its model and its address. The harness then arranges
    #: nothing for the adapters. `server_module` is the module that the command runs, if it names one.
    server_flags: list[str] | None = None
    server_module: str | None = None
    #: For a server of GGUF files: the chat template that it is given, the factor by which it is to scale the adapter,
    #: and the instructions of its Modelfile other than those that name files.
    chat_template: str | None = None
    adapter_scale: float = 1.0
    modelfile: str | None = None
    #: For folders in `adapters`, the name that the user's requests give as their `model`.
    served_names: dict[str, str] = field(default_factory=dict)
    #: The spec's name for each folder in `adapters`.
    spec_names: dict[str, str] = field(default_factory=dict)
    #: For an engine that converts its files: its function for that, as `module:name`, and each folder's converted copy.
    #: The user's own export takes the place of such a copy.
    converter: str | None = None
    converted: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Conversion:
    """Asks an engine's `convert` to write a model or an adapter in the engine's own format.

    An engine's `quantize` is asked likewise, with the converted model as the `source`.
    """

    kind: Literal["model", "adapter"]
    #: The folder to convert, and that of the model. For a model they are the same.
    source: str
    model: str
    #: The empty folder to write into.
    target: str
    #: The spec's `settings`, which can choose a quantisation.
    settings: dict[str, Any]
    dtype: str
    trust_remote_code: bool


@dataclass(frozen=True)
class Record:
    """The answer to a request. If its outcome is `ok`, it has one item for each input."""

    outcome: Outcome
    items: Sequence[Item] = field(default_factory=list)
    reason: str = ""
    #: Whether it is `unsupported` because the engine can't make this kind of measurement at all.
    lacking: bool = False
    #: Why it failed, where the orchestrator does something about that.
    code: FailureCode = ""
    #: What tells one crash from another: the exception's class, or how the process ended.
    error: str = ""
    traceback: str = ""
    #: The adapter's tensors that the engine is known to have left out.
    unused_keys: list[str] = field(default_factory=list)
    loaded: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    #: The installed packages that the engine had loaded by then.
    imported: list[str] = field(default_factory=list)
    #: The text of each token id in the items.
    pieces: dict[str, str] = field(default_factory=dict)
    #: What the engine's library was called with, as plain data and without the model's paths.
    calls: dict[str, Any] = field(default_factory=dict)
    date: str = ""
    format: int = RECORD_FORMAT

    @property
    def ok(self) -> bool:
        return self.outcome == "ok"


def quantised_precision(bits: int) -> str:
    """Returns what stands in the place of a dtype for weights that are quantised to so many bits."""
    return f"{bits}-bit"


def bits_in(precision: str) -> int | None:
    """Returns the bits of a quantised precision, or None for a dtype."""
    return int(precision.removesuffix("-bit")) if precision.endswith("-bit") else None


def coarsest(precisions: Collection[str]) -> str:
    """Returns the one of these dtypes or quantisations that rounds the most, or float32 if none of them is known."""
    quantised = {bits: precision for precision in precisions if (bits := bits_in(precision))}
    if quantised:
        return quantised[min(quantised)]
    return next((dtype for dtype in ("bfloat16", "float16") if dtype in precisions), "float32")


def out_of_memory(message: str) -> Record:
    """Returns the record of an engine that ran out of memory."""
    return Record("crashed", reason=f"out of memory: {message}", code="out_of_memory", error="out_of_memory")


def cpu_limit(output: str) -> Record | None:
    """Returns a `skipped` record if the output shows that a failure comes from running a GPU's code without one."""
    lines = [line.strip() for line in output.splitlines() if re.search(CPU_LIMIT_WORDS, line)]
    if not lines:
        return None
    last_line = lines[-1].partition(". This could be")[0][-300:]
    reason = f"this tool can't run it without a GPU, which says nothing of the engine: {last_line}"
    return Record("skipped", reason=reason, code="cpu_limit")


def crash(reason: str, error: str) -> Record:
    """Returns the record of a crash. `reason` holds the engine's words, which may show that the disk is full."""
    code: FailureCode = "full_disk" if re.search(FULL_DISK_WORDS, reason) else ""
    return Record("crashed", reason=reason, code=code, error=error)


@dataclass(frozen=True)
class Mailbox:
    """The files of one conversation. Record 0 answers the setup."""

    folder: Path

    @property
    def setup(self) -> Path:
        return self.folder / "setup.json"

    @property
    def progress(self) -> Path:
        """This file grows by one byte for each input done."""
        return self.folder / "progress"

    @property
    def launches(self) -> Path:
        """This file gets a line for each Triton kernel that the interpreter has run."""
        return self.folder / "launches"

    @property
    def heartbeat(self) -> Path:
        """The orchestrator touches this file for as long as it is alive."""
        return self.folder / "heartbeat"

    @property
    def must_clean_up(self) -> Path:
        """This file is there while the harness may have adapters loaded in a server that outlives it."""
        return self.folder / "must-clean-up"

    @property
    def stop(self) -> Path:
        """With this file, the orchestrator asks the harness to unload those adapters at once."""
        return self.folder / "stop"

    @property
    def to_harness(self) -> Path:
        """Through this signal the orchestrator wakes the harness, once it has posted a request."""
        return self.folder / "to-harness"

    @property
    def to_orchestrator(self) -> Path:
        """Through this signal the harness wakes the orchestrator, once it has made progress or posted a record."""
        return self.folder / "to-orchestrator"

    def request(self, number: int) -> Path:
        return self.folder / f"request-{number}.json"

    def record(self, number: int) -> Path:
        return self.folder / f"record-{number}.json"


def post(path: Path, message: Setup | AnyRequest | Record) -> None:
    """Writes a message so that the other side sees all of it or nothing."""
    draft = path.with_suffix(".draft")
    text = message.to_text() if isinstance(message, Request) else json.dumps(vars(message), allow_nan=False)
    draft.write_text(text, "utf-8")
    os.replace(draft, path)


def fields_in(path: Path) -> dict[str, Any]:
    """Returns the fields of a setup or a record that was posted."""
    fields: dict[str, Any] = json.loads(path.read_text("utf-8"))
    return fields
