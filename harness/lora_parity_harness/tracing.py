"""Notes the output of each block of a model during one request, in whichever process the model is.

It goes by the names of torch's modules, which the engines take from the checkpoints.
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
from typing import Any

from lora_parity_harness.module_places import NOT_FOR_TEXT
from lora_parity_harness.protocol import Item

#: Each output is projected onto this many fixed random directions, which keeps distances about as they are.
DIRECTIONS = 16
LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)(?:\.(\w+))?$")
BLOCKS = {
    "attention": r"(self_|linear_)?(attn|attention)",
    "mlp": r"mlp|block_sparse_moe|feed_forward",
    "norm": r"\w*norm\w*|ln_\d",
}
LAST_NORM = re.compile(r"(\D*\.)?(norm|norm_f|ln_f|final_layer_?norm)")
#: In the mailbox: what the workers are to trace, and the start of the file in which each says what it has read.
ORDER, WATCHER = "tracing", "watcher-"
POLL_SECONDS = 0.1
MOST_SECONDS = 20


@functools.cache
def _projection(width: int) -> Any:
    """Python's own generator gives the same signs with every torch."""
    import torch

    draw = random.Random(0).random
    signs = [[1.0 if draw() < 0.5 else -1.0 for _ in range(DIRECTIONS)] for _ in range(width)]
    return torch.tensor(signs, dtype=torch.float64, device="cpu") / width**0.5


def _first_floats(values: list[Any]) -> Any:
    return next((value for value in values if hasattr(value, "is_floating_point") and value.is_floating_point()), None)


class Hooks:
    """Writes a line to `file` for each of the `positions` that a block computes."""

    def __init__(self, file: Path, positions: list[int]) -> None:
        self._file, self._positions = file, positions
        self._seen: set[int] = set()
        self._rows: dict[tuple[Any, ...], int] = {}
        self._handles: list[Any] = []
        # Until its module is there, a process has no model.
        if modules := sys.modules.get("torch.nn.modules.module"):
            self._handles.append(modules.register_module_forward_pre_hook(self._discover))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _discover(self, root: Any, _arguments: Any) -> None:
        """The first module to be called holds the others."""
        if id(root) in self._seen:
            return
        for name, module in root.named_modules():
            if id(module) not in self._seen and not NOT_FOR_TEXT.search(name):
                self._attach(name, module)
            self._seen.add(id(module))

    def _attach(self, name: str, module: Any) -> None:
        found = LAYER.search(name)
        child = (found and found[2]) or ""
        block = next((block for block, pattern in BLOCKS.items() if re.fullmatch(pattern, child)), None)
        if found and found[1] == "0" and not child:
            # What enters the first layer has the embedding's scale and positions in it, wherever those are applied.
            def before(_module: Any, arguments: Any, keywords: Any) -> None:
                self._note((None, "embedding", ""), [*arguments, *keywords.values()])

            self._handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
        elif (found and block) or LAST_NORM.fullmatch(name):
            point = (int(found[1]), block, child * (block == "norm")) if found else (None, "norm", "")

            def after(_module: Any, _arguments: Any, keywords: Any, output: Any) -> None:
                # Some of vLLM's blocks return nothing, and write into `output`.
                self._note(point, [*(output if isinstance(output, tuple) else [output]), keywords.get("output")])

            self._handles.append(module.register_forward_hook(after, with_kwargs=True))

    def _note(self, point: tuple[Any, ...], values: list[Any]) -> None:
        """A long prompt comes in several pieces."""
        if (tensor := _first_floats(values)) is None:
            return
        rows, done = tensor.detach().reshape(-1, tensor.shape[-1]), self._rows.get(point, 0)
        self._rows[point] = done + len(rows)
        chosen = [at - done for at in self._positions if 0 <= at - done < len(rows)]
        projected = rows[chosen].cpu().double() @ _projection(rows.shape[-1])
        with self._file.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps([point, row]) + "\n" for row in projected.tolist())


def _hooks(folder: Path, order: str) -> Hooks:
    name, positions = json.loads(order)
    return Hooks(folder / f"{name}-{os.getpid()}", positions)


def watch(folder: Path) -> None:
    """For a thread in each of an engine's worker processes."""
    known, hooks, own = "", None, folder / f"{WATCHER}{os.getpid()}"
    with contextlib.suppress(OSError):  # The folder goes away when the run ends.
        own.touch()
        while True:
            time.sleep(POLL_SECONDS)
            if (order := _order_in(folder)) != known:
                if hooks:
                    hooks.close()
                known, hooks = order, _hooks(folder, order) if order else None
                own.write_text(order, "utf-8")


def _order_in(folder: Path) -> str:
    try:
        return (folder / ORDER).read_text("utf-8")
    except FileNotFoundError:
        return ""


def _tell_workers(folder: Path, order: str) -> None:
    """Returns when each one that is alive has read it."""
    (draft := folder / f"{ORDER}.draft").write_text(order, "utf-8")
    draft.replace(folder / ORDER)
    deadline = time.monotonic() + MOST_SECONDS
    for file in folder.glob(f"{WATCHER}*"):
        process = Path("/proc", file.name.removeprefix(WATCHER))
        while file.read_text("utf-8") != order and process.exists() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)


@contextlib.contextmanager
def _tracing(folder: Path, order: str) -> Iterator[None]:
    _tell_workers(folder, order)
    try:
        with contextlib.closing(_hooks(folder, order)):
            yield
    finally:
        _tell_workers(folder, "")


def trace(folder: Path, score: Callable[[list[int]], Item], ids: list[int], positions: list[int]) -> Item:
    """`folder` is the mailbox. Of several workers, the one that saw the most counts."""
    name = f"trace-{uuid.uuid4().hex}"
    with _tracing(folder, json.dumps([name, positions])):
        logprobs = score(ids)["logprobs"]
    written = (file.read_text("utf-8").splitlines() for file in sorted(folder.glob(f"{name}-*")))
    points: dict[tuple[Any, ...], list[Any]] = {}
    longest: list[str] = max(written, key=len, default=[])
    for point, row in map(json.loads, longest):
        points.setdefault(tuple(point), []).append([float(f"{x:.7g}") if math.isfinite(x) else None for x in row])
    whole = [[*point, rows] for point, rows in points.items() if len(rows) == len(positions)]
    return {"ids": ids, "logprobs": logprobs, "points": whole}
