"""Calls uv."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from packaging.utils import canonicalize_name

from lora_parity.cache import Cache
from lora_parity.environments.commits import commit_time, wheel_of
from lora_parity.environments.lock import Target, requirements
from lora_parity.environments.quirks import quirks
from lora_parity.environments.settings import settings
from lora_parity.errors import not_fetched

PINNED = re.compile(r"([\w.-]+)(\[\w+\])?==(\S+)")


class UvError(Exception):
    """uv failed. `str()` gives the reason in one line, and `output` all that it said."""

    def __init__(self, output: str) -> None:
        error = output[max(0, output.find("error:")) :].split("\nhint:")[0]
        text = re.sub(r"\{[^{}]*\}|\b(error|cause):|No solution found when resolving dependencies", "", error)
        text = re.sub(r"https?://[^\s`)]+", "<url>", " ".join(text.split()))
        raised = re.findall(r"^\s*(\w*(?:Error|Exception): .{1,200})", output, re.MULTILINE)
        #: The last line of a failed build's traceback.
        self.exception: str | None = raised[-1] if raised else None
        # setuptools and compilers fail without one. uv indents what they say.
        causes = raised or re.findall(r"^ +(error: .{1,200})", output, re.MULTILINE)
        if causes and (what := re.search(r"Failed to build `[^`]*`", text)):
            text = f"{what[0]}: {causes[-1]}"
        super().__init__(text if len(text) <= 600 else f"{text[:300]} … {text[-300:]}")
        self.output = output


class Conflict(UvError):
    """The requirements have no solution."""

    @property
    def dated_out(self) -> set[str]:
        """The packages whose date limit was in the way."""
        undated = re.findall(r"([\w.]+)-\d\S* is missing an upload date", self.output)
        return {
            *re.findall(r"`([\w.-]+)` was filtered by `exclude-newer", self.output),
            *map(canonicalize_name, undated),
        }

    @property
    def about_python(self) -> bool:
        return bool(re.search(r"Python version|Python ABI|Python implementation|no usable wheels", self.output))


@dataclass(frozen=True)
class Question:
    """What `Uv.compile` solves."""

    requires: Sequence[str]
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    excludes: Sequence[str] = ()
    preferred: dict[str, str] = field(default_factory=dict)
    #: Nothing uploaded after this is used; and exceptions, where None lifts the limit.
    limit: datetime | None = None
    limits: dict[str, datetime | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Uv:
    cache: Cache

    def call(self, *arguments: str | Path, cwd: Path | None = None) -> str:
        from uv import find_uv_bin

        environment = {"UV_CACHE_DIR": str(self.cache.root / "uv"), "UV_HTTP_TIMEOUT": "300", **os.environ}
        for name in (
            "VIRTUAL_ENV",
            "UV_PYTHON",
            "UV_EXCLUDE_NEWER",
            "UV_CONSTRAINT",
            "UV_OVERRIDE",
            "UV_SYSTEM_PYTHON",
        ):
            environment.pop(name, None)
        environment |= settings().for_uv()
        if self.cache.offline:
            environment["UV_OFFLINE"] = "1"
        self.cache.root.mkdir(parents=True, exist_ok=True)
        done = subprocess.run(
            [find_uv_bin(), "--color=never", "--no-progress", *map(str, arguments)],
            cwd=cwd or self.cache.root,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode and self.cache.offline and "network" in done.stderr.lower():
            raise UvError(f"error: {not_fetched('a package')}")
        if done.returncode:
            # uv also finds no solution when the index turns it away.
            answered = not re.search(r"network was disabled|could not be queried|40[13] (Unauth|Forb)", done.stderr)
            raise (Conflict if "No solution found" in done.stderr and answered else UvError)(done.stderr)
        return done.stdout

    def compile(self, question: Question, target: Target) -> dict[str, str]:
        arguments = ["--no-header", "--no-annotate", "--python", sys.executable, "--no-python-downloads"]
        arguments += [f"--only-binary={name}" for name in quirks().wheels_only]
        if question.limit:
            arguments.append(f"--exclude-newer={question.limit.isoformat()}")
        for name, limit in question.limits.items():
            arguments.append(f"--exclude-newer-package={name}={limit.isoformat() if limit else 'false'}")
        files = {
            "constraints": question.constraints,
            "overrides": question.overrides,
            "excludes": question.excludes,
            "output-file": requirements(question.preferred),
        }
        with self.cache.scratch() as folder:
            (folder / "requires.txt").write_text("\n".join(self._located(question.requires, target)), "utf-8")
            for name, lines in files.items():
                if lines:
                    (folder / f"{name}.txt").write_text("\n".join(self._located(lines, target)), "utf-8")
                    arguments.append(f"--{name}={name}.txt")
            output = self.call(
                "pip", "compile", "requires.txt", *target.arguments(), *target.sources(), *arguments, cwd=folder
            )
        # These stand in the output as addresses.
        located = {
            found[1]: found[3]
            for found in map(PINNED.fullmatch, question.requires)
            if found and (commit_time(found[3]) or target.wheel_of(found[1]))
        }
        return {found[1]: found[3] for found in map(PINNED.fullmatch, output.splitlines()) if found} | located

    def install(self, pins: dict[str, str], target: Target, *where: str | Path) -> None:
        """One at a time: unless the index calls a wheel fresh, each uv that lacks it fetches and keeps its own copy."""
        wanted = self._located(requirements(pins), target)
        with self.cache.exclusive("installing"):
            self.call("pip", "install", "--no-deps", *target.sources(), *where, *wanted)

    def _located(self, lines: Sequence[str], target: Target) -> Iterator[str]:
        """A commit's pin becomes the path of its wheel, and that of a wheel in the spec its address."""
        for line in lines:
            found = PINNED.fullmatch(line)
            built = found and commit_time(found[3]) and wheel_of(self.cache, found[1], found[3])
            address = built.as_uri() if built else found and target.wheel_of(found[1])
            yield f"{found[1]}{found[2] or ''} @ {address}" if found and address else line
