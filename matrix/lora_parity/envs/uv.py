"""Calls uv, with the index, proxy and certificates that the user has given pip or uv."""

from __future__ import annotations

import configparser
import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
import tomli
from packaging.utils import canonicalize_name

from lora_parity.core.cache import Cache
from lora_parity.core.errors import InputError, not_fetched
from lora_parity.envs.lock import Target, commit_time, requirements, wheel_of
from lora_parity.envs.quirks import quirks

if TYPE_CHECKING:
    import requests

PREFIXES = ("PIP_", "UV_", "XDG_CONFIG", "SSL_CERT", "REQUESTS_CA", "HOME")


@dataclass(frozen=True)
class InstallerSettings:
    """What the user has configured for pip or uv, which this tool's own requests go by too."""

    #: None for the clients' default.
    index: str | None
    extra_indexes: tuple[str, ...]
    #: Whether those are pip's, among which the best release wins.
    by_pip: bool
    proxy: str | None
    certificates: str | None

    @property
    def indexes(self) -> tuple[str | None, ...]:
        return self.index, *self.extra_indexes

    def for_uv(self) -> dict[str, str]:
        variables = {
            "UV_DEFAULT_INDEX": self.index,
            "UV_EXTRA_INDEX_URL": " ".join(self.extra_indexes) if self.by_pip else None,
            "UV_INDEX_STRATEGY": os.environ.get("UV_INDEX_STRATEGY") or ("unsafe-best-match" * self.by_pip),
            "SSL_CERT_FILE": self.certificates,
            "HTTP_PROXY": self.proxy,
            "HTTPS_PROXY": self.proxy,
        }
        return {name: value for name, value in variables.items() if value}

    def session(self) -> requests.Session:
        """Its own settings count before the variables that requests would read."""
        import requests

        session = requests.Session()
        proxies = dict.fromkeys(("http", "https"), self.proxy) if self.proxy else None
        request = functools.partial(session.request, verify=self.certificates, proxies=proxies)
        session.request = request  # type: ignore[method-assign]
        return session


def installer_settings() -> InstallerSettings:
    """Variables count before files, and uv's before pip's."""
    return _settings(tuple((name, os.environ[name]) for name in os.environ if name.startswith(PREFIXES)))


@functools.cache
def _settings(variables: tuple[tuple[str, str], ...]) -> InstallerSettings:
    env = dict(variables)
    uv, pip = _uv_files(env), _pip_files(env)
    listed = [entry for entry in uv.get("index", ()) if isinstance(entry, dict) and "url" in entry]
    indexes = [
        *map(env.get, ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")),
        *(entry["url"] for entry in listed if entry.get("default")),
        uv.get("index-url"),
        pip.get("index-url"),
    ]
    of_uv = [
        *(_unnamed(url) for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL") for url in env.get(name, "").split()),
        *(entry["url"] for entry in listed if not entry.get("default") and not entry.get("explicit")),
        *uv.get("extra-index-url", ()),
    ]
    of_pip = env.get("PIP_EXTRA_INDEX_URL", pip.get("extra-index-url", "")).split()
    bundles = [*map(env.get, ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE")), pip.get("cert")]
    return InstallerSettings(
        _unnamed(next(filter(None, indexes), "")) or None,
        tuple(of_uv or of_pip),
        bool(of_pip and not of_uv),
        env.get("PIP_PROXY") or pip.get("proxy"),
        next((os.path.expanduser(path) for path in bundles if path), None),
    )


def _unnamed(index: str) -> str:
    """uv lets an index be written as NAME=URL."""
    return re.sub(r"^[\w.-]+=", "", index)


def _uv_files(env: dict[str, str]) -> dict[str, Any]:
    home = Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    usual = [] if env.get("UV_NO_CONFIG") else [Path("/etc/uv/uv.toml"), home / "uv/uv.toml"]
    found: dict[str, Any] = {}
    for path in filter(os.path.isfile, [Path(env["UV_CONFIG_FILE"])] if env.get("UV_CONFIG_FILE") else usual):
        try:
            content = tomli.loads(path.read_text("utf-8"))
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: uv's settings can't be read: {error}") from error
        found |= content | content.get("pip", {})
    return found


def _pip_files(env: dict[str, str]) -> dict[str, str]:
    named = env.get("PIP_CONFIG_FILE")
    own = [Path.home() / ".pip", Path.home() / ".config/pip", platformdirs.user_config_path("pip")]
    folders = [Path("/etc/xdg/pip"), Path("/etc"), *own, Path(sys.prefix)]
    paths = [] if named == os.devnull else [*(str(folder / "pip.conf") for folder in folders), named or os.devnull]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(paths, "utf-8")
    except (configparser.Error, ValueError) as error:
        raise InputError(
            f"A pip.conf can't be read ({type(error).__name__}). `pip config debug` lists them."
        ) from error
    sections = (parser.items(name) for name in ("global", "install") if parser.has_section(name))
    return {key.replace("_", "-"): value for section in sections for key, value in section}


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


class Offline(UvError):
    """It would have to fetch something, which `--offline` forbids."""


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
class ResolverInput:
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
        environment |= installer_settings().for_uv()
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
            raise Offline(f"error: {not_fetched('a package')}")
        if done.returncode:
            # uv also finds no solution when the index turns it away.
            answered = not re.search(r"network was disabled|could not be queried|40[13] (Unauth|Forb)", done.stderr)
            raise (Conflict if "No solution found" in done.stderr and answered else UvError)(done.stderr)
        return done.stdout

    def compile(self, question: ResolverInput, target: Target) -> dict[str, str]:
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
