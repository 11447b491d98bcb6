"""Calls uv to resolve and install packages, and turns what it says on failure into errors."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from packaging.utils import canonicalize_name

from lora_parity.core.cache import Cache
from lora_parity.envs.installer_settings import installer_settings
from lora_parity.envs.lock import Target, commit_time, requirements, wheel_of
from lora_parity.envs.quirks import quirks

#: Matches a requirement for one exact version, such as transformers[torch]==4.40.0.
PINNED = re.compile(r"(?P<name>[\w.-]+)(?P<extra>\[\w+\])?==(?P<version>\S+)")
#: These would change what uv resolves or where it installs, so it is not given them.
WITHHELD_VARIABLES = (
    "VIRTUAL_ENV",
    "UV_PYTHON",
    "UV_EXCLUDE_NEWER",
    "UV_CONSTRAINT",
    "UV_OVERRIDE",
    "UV_SYSTEM_PYTHON",
)
#: Matches what uv says when an index did not answer it, or turned it away.
INDEX_UNAVAILABLE = re.compile(r"network was disabled|could not be queried|40[13] (Unauth|Forb)")
#: Matches what uv says when it has found no release that a requirement allows.
NO_SUCH_RELEASE = re.compile(r"there (is|are) no versions? of|(is|are) available|not found in the package registry")
#: Matches the parts of uv's errors that tell a user nothing: markers in braces, labels, and the usual first line.
NOISE = re.compile(r"\{[^{}]*\}|\b(error|cause):|No solution found when resolving dependencies")
#: Of a reason that is longer than twice this, only this many characters from each end are kept.
KEPT_AT_EACH_END = 300


class UvError(Exception):
    """uv failed. `str()` gives the reason in one line."""

    def __init__(self, output: str) -> None:
        #: All that uv said.
        self.output = output
        #: The last line of a failed build's traceback.
        self.exception = _last_match(r"^\s*(\w*(?:Error|Exception): .{1,200})", output)
        super().__init__(_shortened(_reason(output, self.exception)))


def _reason(output: str, exception: str | None) -> str:
    """Returns uv's error on one line, without hints or addresses. A failed build is told by its cause alone."""
    start = max(0, output.find("error:"))
    error, _, _hints = output[start:].partition("\nhint:")
    one_line = " ".join(NOISE.sub("", error).split())
    reason = re.sub(r"https?://[^\s`)]+", "<url>", one_line)
    failed_build = re.search(r"Failed to build `[^`]*`", reason)
    # setuptools and compilers fail without an exception. uv indents what they say.
    cause = exception or _last_match(r"^ +(error: .{1,200})", output)
    if failed_build and cause:
        return f"{failed_build[0]}: {cause}"
    return reason


def _last_match(line_pattern: str, output: str) -> str | None:
    matches = re.findall(line_pattern, output, re.MULTILINE)
    return matches[-1] if matches else None


def _shortened(text: str) -> str:
    if len(text) <= 2 * KEPT_AT_EACH_END:
        return text
    return f"{text[:KEPT_AT_EACH_END]} … {text[-KEPT_AT_EACH_END:]}"


class Offline(UvError):
    """uv would have to fetch something, which `--offline` or UV_OFFLINE forbids."""


class Conflict(UvError):
    """The requirements have no solution."""

    @property
    def blocked_by_date(self) -> set[str]:
        """The packages whose date limit was in the way."""
        too_new = re.findall(r"`([\w.-]+)` was filtered by `exclude-newer", self.output)
        undated = re.findall(r"([\w.]+)-\d\S* is missing an upload date", self.output)
        return {*too_new, *map(canonicalize_name, undated)}

    @property
    def about_python(self) -> bool:
        """Whether another Python might have a solution."""
        return bool(re.search(r"Python version|Python ABI|Python implementation|no usable wheels", self.output))


@dataclass(frozen=True)
class ResolverInput:
    """What `Uv.compile` solves. The first four fields are lines of the files that uv takes by those names."""

    requires: Sequence[str]
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    excludes: Sequence[str] = ()
    #: Versions that packages keep if they can.
    preferred: dict[str, str] = field(default_factory=dict)
    #: Nothing that was uploaded after this is used.
    date_limit: datetime | None = None
    #: The packages that have a limit of their own instead. With None, they have none.
    package_limits: dict[str, datetime | None] = field(default_factory=dict)
    #: Whether the newest releases are wanted, so that uv may not go by the pages of the index that it has kept.
    wants_newest: bool = False

    def date_arguments(self) -> list[str]:
        """Returns the arguments that tell uv the date limits."""
        arguments = []
        if self.date_limit:
            arguments.append(f"--exclude-newer={self.date_limit.isoformat()}")
        for package, limit in self.package_limits.items():
            value = limit.isoformat() if limit else "false"
            arguments.append(f"--exclude-newer-package={package}={value}")
        return arguments


@dataclass(frozen=True)
class Uv:
    """The uv that comes with this tool. It keeps what it fetches in this tool's cache, and raises UvError."""

    cache: Cache

    def call(self, *arguments: str | Path, cwd: Path | None = None) -> str:
        """Runs one of uv's commands, and returns what it printed."""
        from uv import find_uv_bin

        variables = self._variables()
        self.cache.root.mkdir(parents=True, exist_ok=True)
        process = subprocess.run(
            [find_uv_bin(), "--color=never", "--no-progress", *map(str, arguments)],
            cwd=cwd or self.cache.root,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if process.returncode:
            raise self._error(process.stderr)
        return process.stdout

    def _call_resolver(self, *arguments: str | Path, cwd: Path | None = None) -> str:
        """Runs a command that resolves. uv keeps the index's pages for a while, so a missing release may be new."""
        try:
            return self.call(*arguments, cwd=cwd)
        except Conflict as conflict:
            lacks_release = NO_SUCH_RELEASE.search(" ".join(conflict.output.split()))
            if (
                not lacks_release
                or conflict.blocked_by_date
                or "--refresh" in arguments
                or self.cache.packages_offline()
            ):
                raise
        return self.call(*arguments, "--refresh", cwd=cwd)

    def _variables(self) -> dict[str, str]:
        variables = {"UV_CACHE_DIR": str(self.cache.root / "uv"), "UV_HTTP_TIMEOUT": "300", **os.environ}
        for name in WITHHELD_VARIABLES:
            variables.pop(name, None)
        variables |= installer_settings().for_uv()
        if self.cache.offline:
            variables["UV_OFFLINE"] = "1"
        return variables

    def _error(self, output: str) -> UvError:
        switch = self.cache.packages_offline()
        if switch and "network" in output.lower():
            return Offline(
                f"error: a package is not in the cache, and {switch} forbids fetching it. "
                "Run `lora-parity build` with a network first"
            )
        # uv also finds no solution when the index turns it away.
        if "No solution found" in output and not INDEX_UNAVAILABLE.search(output):
            return Conflict(output)
        return UvError(output)

    def compile(self, question: ResolverInput, target: Target) -> dict[str, str]:
        """Returns a version for every package that the requirements need. Raises Conflict if there is no solution."""
        arguments = [*target.platform_arguments(), *target.index_arguments()]
        arguments += ["--no-header", "--no-annotate", "--python", sys.executable, "--no-python-downloads"]
        arguments += [f"--only-binary={package}" for package in quirks().wheels_only]
        arguments += question.date_arguments()
        if question.wants_newest and not self.cache.packages_offline():
            arguments.append("--refresh")
        lines_by_option = {
            "constraints": question.constraints,
            "overrides": question.overrides,
            "excludes": question.excludes,
            # uv prefers the versions that its output file already has.
            "output-file": requirements(question.preferred),
        }
        with self.cache.scratch() as folder:
            self._write_requirements(folder / "requires.txt", question.requires, target)
            for option, lines in lines_by_option.items():
                if lines:
                    self._write_requirements(folder / f"{option}.txt", lines, target)
                    arguments.append(f"--{option}={option}.txt")
            output = self._call_resolver("pip", "compile", "requires.txt", *arguments, cwd=folder)
        pins = _pins_in(output.splitlines())
        # Commits and single wheels stand in the output as addresses, so their versions are taken from the question.
        for package, pin in _pins_in(question.requires).items():
            if commit_time(pin) or target.wheel_of(package):
                pins[package] = pin
        return pins

    def install(self, pins: dict[str, str], target: Target, *where: str | Path) -> None:
        """Installs exactly these pins. `where` are the arguments that tell uv into what.

        Only one installation runs at a time: unless the index calls a wheel fresh, each uv that lacks it fetches and
        keeps its own copy.
        """
        with self.cache.exclusive("installing"):
            lines = [self._with_address(line, target) for line in requirements(pins)]
            self._call_resolver("pip", "install", "--no-deps", *target.index_arguments(), *where, *lines)

    def _write_requirements(self, path: Path, lines: Sequence[str], target: Target) -> None:
        path.write_text("\n".join(self._with_address(line, target) for line in lines), "utf-8")

    def _with_address(self, line: str, target: Target) -> str:
        """Returns a requirement as uv needs it: a commit or a single wheel is named by its address, not its version."""
        pinned = PINNED.fullmatch(line)
        if not pinned:
            return line
        address = self._address_of(pinned["name"], pinned["version"], target)
        if not address:
            return line
        return f"{pinned['name']}{pinned['extra'] or ''} @ {address}"

    def _address_of(self, package: str, pin: str, target: Target) -> str | None:
        built_wheel = wheel_of(self.cache, package, pin) if commit_time(pin) else None
        if built_wheel:
            return built_wheel.as_uri()
        return target.wheel_of(package)


def _pins_in(lines: Sequence[str]) -> dict[str, str]:
    """Returns the versions of those requirements that name an exact one."""
    pins = {}
    for line in lines:
        if pinned := PINNED.fullmatch(line):
            pins[pinned["name"]] = pinned["version"]
    return pins
