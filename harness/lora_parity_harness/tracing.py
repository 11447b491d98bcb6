"""Notes the output of each block of a model during one request, in whichever process the model is.

It goes by the names of torch's modules, which the engines take from the checkpoints.

The processes talk through files in the mailbox. The harness writes an *order*, which is JSON with the trace's name
and the token positions to note, or no text while nothing is traced. Each worker process puts its hooks in place and
copies the order into a receipt. The hooks of each process write a file of their own.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import random
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lora_parity_harness.module_places import NOT_FOR_TEXT
from lora_parity_harness.protocol import Item
from lora_parity_harness.requests import Prompt
from lora_parity_harness.signals import Waiter, wake

#: Each output is projected onto this many fixed random directions, which keeps distances about as they are.
DIRECTIONS = 16
#: Finds the layer's number in the name of a layer or of one of its children, and that child's name.
LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)(?:\.(\w+))?$")
#: For each kind of block, the names that it has as the child of a layer.
BLOCKS = {
    "attention": r"(self_|linear_)?(attn|attention)",
    "mlp": r"mlp|block_sparse_moe|feed_forward",
    "norm": r"\w*norm\w*|ln_\d",
}
#: The names of the norm that follows the last layer.
LAST_NORM = re.compile(r"(\D*\.)?(norm|norm_f|ln_f|final_layer_?norm)")

ORDER_FILE = "tracing"
#: A worker's receipt has this name, followed by its process id.
RECEIPT_PREFIX = "watcher-"
#: A worker is woken through the first of these signals, which ends in its process id, and answers through the second.
WORKER_SIGNAL_PREFIX = "to-watcher-"
RECEIPT_SIGNAL = "to-tracer"
#: The longest wait for the workers to read an order.
MOST_SECONDS = 20


class HookPoint(NamedTuple):
    """Names a place in a model whose output is noted."""

    #: It is None for the embedding and the last norm.
    layer: int | None
    #: A key of BLOCKS, or "embedding".
    block: str
    #: The name of a norm within its layer, which has several. It is empty for all else.
    norm_name: str = ""


@functools.cache
def _projection(width: int) -> Any:
    """Returns a fixed matrix of random signs, scaled, which takes vectors of this width to DIRECTIONS values."""
    import torch

    # Python's own generator gives the same signs with every torch.
    generator = random.Random(0)
    signs = []
    for _ in range(width):
        signs.append([1.0 if generator.random() < 0.5 else -1.0 for _ in range(DIRECTIONS)])
    return torch.tensor(signs, dtype=torch.float64, device="cpu") / width**0.5


def _first_float_tensor(values: list[Any]) -> Any:
    """Returns the first of the values that is a floating-point tensor, or None if there is none."""
    for value in values:
        if hasattr(value, "is_floating_point") and value.is_floating_point():
            return value
    return None


def _is_first_layer(module_name: str) -> bool:
    in_layer = LAYER.search(module_name)
    if in_layer is None:
        return False
    layer, child = in_layer.groups()
    return layer == "0" and child is None


def _point_after(module_name: str) -> HookPoint | None:
    """Returns the point that a module's output is, or None if that output is not noted."""
    if LAST_NORM.fullmatch(module_name):
        return HookPoint(None, "norm")
    in_layer = LAYER.search(module_name)
    if in_layer is None:
        return None
    layer, child = in_layer.groups()
    if child is None:
        return None
    for block, pattern in BLOCKS.items():
        if re.fullmatch(pattern, child):
            norm_name = child if block == "norm" else ""
            return HookPoint(int(layer), block, norm_name)
    return None


class BlockHooks:
    """Hooks into any model that runs in this process, until it is closed.

    It writes a line to `file` for each of the token `positions` that a block computes.
    """

    def __init__(self, file: Path, positions: list[int]) -> None:
        self._file = file
        self._positions = positions
        self._seen_modules: set[int] = set()
        self._tokens_passed: dict[HookPoint, int] = {}
        self._handles: list[Any] = []
        # A process that has not imported this part of torch has no model.
        torch_module = sys.modules.get("torch.nn.modules.module")
        if torch_module:
            self._handles.append(torch_module.register_module_forward_pre_hook(self._discover))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _discover(self, root: Any, _arguments: Any) -> None:
        """Hooks the blocks within a module that is about to run. The first module to be called holds the others."""
        if id(root) in self._seen_modules:
            return
        for name, module in root.named_modules():
            if id(module) not in self._seen_modules and not NOT_FOR_TEXT.search(name):
                self._attach(name, module)
            self._seen_modules.add(id(module))

    def _attach(self, name: str, module: Any) -> None:
        if _is_first_layer(name):
            # What enters the first layer has the embedding's scale and positions in it, wherever those are applied.
            self._hook_input(module, HookPoint(None, "embedding"))
            return
        point = _point_after(name)
        if point is not None:
            self._hook_output(module, point)

    def _hook_input(self, module: Any, point: HookPoint) -> None:
        def before(_module: Any, arguments: Any, keywords: Any) -> None:
            self._note(point, [*arguments, *keywords.values()])

        self._handles.append(module.register_forward_pre_hook(before, with_kwargs=True))

    def _hook_output(self, module: Any, point: HookPoint) -> None:
        def after(_module: Any, _arguments: Any, keywords: Any, output: Any) -> None:
            outputs = list(output) if isinstance(output, tuple) else [output]
            # Some of vLLM's blocks return nothing, and write into their argument `output`.
            outputs.append(keywords.get("output"))
            self._note(point, outputs)

        self._handles.append(module.register_forward_hook(after, with_kwargs=True))

    def _note(self, point: HookPoint, values: list[Any]) -> None:
        """Writes the projections of the wanted positions in the first floating-point tensor among `values`."""
        tensor = _first_float_tensor(values)
        if tensor is None:
            return
        rows = tensor.detach().reshape(-1, tensor.shape[-1])

        # A long prompt comes in several pieces, and this one holds the positions from `start` up to `end`.
        start = self._tokens_passed.get(point, 0)
        end = start + len(rows)
        self._tokens_passed[point] = end
        wanted_rows = [position - start for position in self._positions if start <= position < end]

        projected = rows[wanted_rows].cpu().double() @ _projection(rows.shape[-1])
        with self._file.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps([point, row]) + "\n" for row in projected.tolist())


def _hooks_for(folder: Path, order: str) -> BlockHooks:
    trace_name, positions = json.loads(order)
    return BlockHooks(folder / f"{trace_name}-{os.getpid()}", positions)


def _read_order(folder: Path) -> str:
    try:
        return (folder / ORDER_FILE).read_text("utf-8")
    except FileNotFoundError:
        return ""


def watch(folder: Path) -> None:
    """Follows the orders in the mailbox `folder`. It runs in a thread in each of an engine's worker processes."""
    receipt = folder / f"{RECEIPT_PREFIX}{os.getpid()}"
    current_order = ""
    hooks = None
    waiter = Waiter(folder / f"{WORKER_SIGNAL_PREFIX}{os.getpid()}")
    with contextlib.suppress(OSError):  # The folder goes away when the run ends.
        receipt.touch()
        while True:
            waiter.wait()
            order = _read_order(folder)
            if order == current_order:
                continue
            if hooks is not None:
                hooks.close()
            hooks = _hooks_for(folder, order) if order else None
            current_order = order
            receipt.write_text(order, "utf-8")
            wake(folder / RECEIPT_SIGNAL)


def _tell_workers(folder: Path, order: str) -> None:
    """Writes an order, and waits until each worker that is alive has read it, but for no more than MOST_SECONDS."""
    draft = folder / f"{ORDER_FILE}.draft"
    draft.write_text(order, "utf-8")
    draft.replace(folder / ORDER_FILE)
    deadline = time.monotonic() + MOST_SECONDS
    with contextlib.closing(Waiter(folder / RECEIPT_SIGNAL)) as waiter:
        for receipt in folder.glob(f"{RECEIPT_PREFIX}*"):
            process_id = receipt.name.removeprefix(RECEIPT_PREFIX)
            wake(folder / f"{WORKER_SIGNAL_PREFIX}{process_id}")
            process = Path("/proc", process_id)
            while receipt.read_text("utf-8") != order and process.exists() and time.monotonic() < deadline:
                waiter.wait()


@contextlib.contextmanager
def _tracing(folder: Path, order: str) -> Iterator[None]:
    """Keeps hooks in place during the block, in this process and in the workers."""
    _tell_workers(folder, order)
    try:
        with contextlib.closing(_hooks_for(folder, order)):
            yield
    finally:
        _tell_workers(folder, "")


def _rounded(value: float) -> float | None:
    """Returns a value with seven significant digits, or None if it is not finite, which a record can't hold."""
    if not math.isfinite(value):
        return None
    return float(f"{value:.7g}")


def _read_trace(folder: Path, trace_name: str) -> dict[HookPoint, list[list[float | None]]]:
    """Returns the projected rows of each point, in the order in which the points ran.

    Of several processes, the one that saw the most counts.
    """
    most_lines: list[str] = []
    for file in sorted(folder.glob(f"{trace_name}-*")):
        lines = file.read_text("utf-8").splitlines()
        if len(lines) > len(most_lines):
            most_lines = lines

    rows_by_point: dict[HookPoint, list[list[float | None]]] = {}
    for line in most_lines:
        point, row = json.loads(line)
        rows = rows_by_point.setdefault(HookPoint(*point), [])
        rows.append([_rounded(value) for value in row])
    return rows_by_point


def trace(folder: Path, score: Callable[[Prompt], Item], prompt: Prompt, positions: list[int]) -> Item:
    """Has `score` run the prompt, and returns its logprobs with each block's output at the `positions`.

    `folder` is the mailbox. A block that did not see all of the positions is left out.
    """
    trace_name = f"trace-{uuid.uuid4().hex}"
    order = json.dumps([trace_name, positions])
    with _tracing(folder, order):
        logprobs = score(prompt)["logprobs"]

    points: list[Any] = []
    for point, rows in _read_trace(folder, trace_name).items():
        if len(rows) == len(positions):
            points.append([point.layer, point.block, point.norm_name, rows])
    return {"ids": prompt.ids, "logprobs": logprobs, "points": points}
