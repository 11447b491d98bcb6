"""Lists of installed packages, as people have them: from an installer, from a bug report, or typed by hand."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import tomli
from packaging.markers import Marker
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from lora_parity.core.errors import InputError
from lora_parity.spec.document import LONGEST_LINE, PINS_BYTES, read_text
from lora_parity.spec.versions import GIT, git_pin, same_value

NAME = r"[A-Za-z0-9][\w.-]*"
VERSION = r"v?\d[\w.+!*-]*"
DOTTED = r"\d+\.[\w.+!]*"
PIN = re.compile(rf"(?<![\w.-])({NAME})(?:\[[^\]]*\])?\s*(?:={{1,3}}|:)\s*({VERSION})")
CONDA_ROW = re.compile(rf"({NAME})(?:\s+|=)(\d[^\s=]*)(?:\s+|=)(\w*_\d+|\w*_\d+_\w+|py[\w.]+|\d+|main)(?:\s+\S+)?")
#: Table headings, pip's advice, hashes, and the keys of a conda environment file.
NOISE = re.compile(
    r"Package\s+Version.*|Using Python .*|Resolved \d+ packages.*|\(\*\) .*"
    r"|[-\s]+|\[notice\].*|WARNING:.*|--hash=.*|(dependencies|channels|pip):|```\w*"
)
MARKER = re.compile(r";\s*(\(*\s*(?:python_|sys_|platform_|os_|implementation_).*)")
#: By these, the output of vLLM's collect_env, SGLang's check_env and `transformers env` is known.
REPORT = re.compile(
    r"(?im)^\W*(PyTorch version\b|Collecting environment info|CUDA available\s*:|transformers`? version:)"
)
#: Such a report also has lines like `Stepping: 7`. Of those in this form, check_env's packages are in lower case.
LABELLED = re.compile(rf"(?i)[-*\s]*`?({NAME})`?(\s+version)?(?:\s*\(GPU\?\))?\s*:\s*({DOTTED})(?:\s+\(.*\))?\s*")
#: A row of `poetry show`, which has a description, or of `uv tree`, which may have lines before it.
DESCRIBED = re.compile(
    rf"[│├└─\s]*({NAME})(?:\[[^\]]*\])?\s+(?:\(!\)\s+)?(v?{DOTTED})(?:\s+[A-Z]\D.*|\s+[a-z]+ \D+ \D+|\s+\(.*\))?"
)
ALIASES = {"pytorch": "torch", "flashinfer": "flashinfer-python", "multipart": "python-multipart", "zmq": "pyzmq"}
#: People list these beside packages, and the index has unrelated packages of these names.
NOT_PACKAGES: tuple[str, ...] = ("python", "cuda", "cudnn", "nvcc", "driver", "gcc", "ubuntu", "version", "gpu", "os")
NOT_PACKAGES += ("clang", "cmake", "libc", "rocm", "hip", "miopen", "neuron", "platform")


@dataclass
class PinFile:
    path: Path
    #: A release or `git+URL@revision` for each package.
    pins: dict[str, str] = field(default_factory=dict)
    #: What was skipped, or not taken as written.
    notes: list[str] = field(default_factory=list)


def read_pins(path: Path) -> PinFile:
    text = read_text(path, PINS_BYTES)
    reader = _Reader(PinFile(path))
    if re.search(r"^\[\[packages?\]\]", text, re.MULTILINE):
        reader.lock_file(text)
    elif re.match(r"\s*\[\s*\{", text):
        reader.json_list(text)
    else:
        read = reader.report_line if REPORT.search(text) else reader.line
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
            read(line, f"{path}:{number}")
    return reader.finish()


def pins_of_environment(path: Path, packages: dict[str, str]) -> PinFile:
    reader = _Reader(PinFile(path))
    reader.json_list(json.dumps([{"name": name, "version": version} for name, version in packages.items()]))
    return reader.finish()


def _applies(marker: str) -> bool:
    try:
        return Marker(marker).evaluate({"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"})
    except (ValueError, KeyError):
        return True


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"an entry has no {error}"
    return str(error) if isinstance(error, ValueError) else "a value is of the wrong kind"


class _Reader:
    def __init__(self, file: PinFile) -> None:
        self._file = file
        self._places: dict[str, str] = {}
        self._builds: list[str] = []
        self._conda_only: list[str] = []

    def finish(self) -> PinFile:
        file = self._file
        if self._builds:
            file.notes.append(f"{file.path}: the index's own build stands in for {', '.join(self._builds)}.")
        if self._conda_only:
            file.notes.append(f"{file.path}: skipped what is not a Python package: {', '.join(self._conda_only)}.")
        if not file.pins:
            advice = (
                f"{file.path}: this file pins no package. Give the output of `pip freeze`, or pins like peft==0.4.0."
            )
            raise InputError("\n".join([advice, *file.notes[:3]]))
        return file

    def _skip(self, where: str, text: str, why: str) -> None:
        shown = re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", text)[:120]
        self._file.notes.append(f"{where}: skipped `{shown}`: {why}")

    def _add(self, where: str, name: str, value: str) -> None:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", name):
            return self._skip(where, name, "it is not a package's name.")
        name = ALIASES.get(name.lower(), canonicalize_name(name))
        if name in NOT_PACKAGES:
            return self._skip(where, f"{name} {value}", "it is not a package.")
        if not value.startswith(GIT):
            try:
                version = Version(value.rstrip("."))
            except InvalidVersion:
                return self._skip(where, f"{name} {value}", "it is not one release.")
            self._builds += [f"{name} {version}"] if version.local else []
            value = version.public
        if not same_value(self._file.pins.setdefault(name, value), value):
            raise InputError(f"{where}: {name} is {value} here, but {self._file.pins[name]} at {self._places[name]}.")
        self._places.setdefault(name, where)
        return None

    def line(self, line: str, where: str) -> None:
        if len(line) > LONGEST_LINE:
            raise InputError(f"{where}: a line may have {LONGEST_LINE:,} characters. Put each package on its own.")
        line = re.sub(r"(^|\s)#.*|\s*\\$", "", re.sub(r"\ufeff|\x1b\[[\d;]*m", "", line)).strip()
        # A list's bullet, or the mark that the engines' collect_env scripts put before each package.
        line = re.sub(r"^([-*•]|\d+[.)]|\[(pip3?|conda)\])\s+|\s+--hash=\S+", "", line)
        if marker := MARKER.search(line):
            line = line[: marker.start()].strip() if _applies(marker[1]) else ""
        if not line or NOISE.fullmatch(line):
            return
        if "://" in line or re.match(r"-e\b|--editable", line):
            self._url(line, where)
        elif re.fullmatch(rf"_[\w-]+[\s=].*|{NAME}\s+\S+\s+(/|[A-Za-z]:\\).*", line):
            self._skip(where, line, "it is not installed from an index.")
        elif row := CONDA_ROW.fullmatch(line):
            if re.search(r"py(pi|h|\d|_)", row[3]):
                self._add(where, row[1], row[2])
            else:
                self._conda_only.append(row[1])
        elif (row := DESCRIBED.fullmatch(line)) and not PIN.search(line):
            self._add(where, row[1], row[2])
        else:
            for part in re.split(r"[,;|\t](?!\s*v?\d)(?![^\[]*\])", re.sub(r"[\"'`{}]", "", line)):
                self._typed(part.strip(" \t,;|"), where)

    def report_line(self, line: str, where: str) -> None:
        """Most of such a report describes the machine, and is passed over without a note."""
        line = re.sub(r"\ufeff|\x1b\[[\d;]*m", "", line)
        if found := LABELLED.fullmatch(line):
            name = ALIASES.get(found[1].lower(), found[1].lower())
            is_package = found[2] or found[1].islower() or found[1] == "PyTorch"
            if is_package and name not in NOT_PACKAGES:
                self._add(where, name, found[3])
        elif re.match(r"\s*\[pip3?\]\s+\S+==", line) or re.fullmatch(rf"\s*{NAME}==\S+\s*", line):
            self.line(line, where)
        elif row := re.match(r"\s*\[conda\]\s+(\S+)\s+\d", line):
            # pip's line counts where both name a package.
            known = canonicalize_name(ALIASES.get(row[1], row[1])) in self._file.pins
            self.line("" if known else line, where)

    def _typed(self, text: str, where: str) -> None:
        if columns := re.fullmatch(rf"({NAME})[\s,;|]+({VERSION})", text):
            return self._add(where, columns[1], columns[2])
        for pin in PIN.finditer(text):
            self._add(where, pin[1], pin[2])
        rest = " ".join(PIN.sub("", text).split())
        if rest and not re.fullmatch(r"((uv |!)?pip3? install( -U)?|and|with|[-: ]+|\.)", rest):
            self._skip(where, rest, "it pins no release.")
        return None

    def _url(self, line: str, where: str) -> None:
        found = re.fullmatch(rf"(?:(?:-e|--editable)[\s=]*)?(?:({NAME})(?:\[[^\]]*\])?\s*@\s*)?(\S+)", line)
        if not found:
            return self._skip(where, line, "it pins no release.")
        url, _, fragment = found[2].partition("#")
        egg = re.search(rf"egg=({NAME})", fragment)
        name = found[1] or (egg[1] if egg else None)
        if url.startswith(GIT) and name and "subdirectory=" not in fragment:
            try:
                return self._add(where, name, git_pin(url))
            except ValueError as error:
                return self._skip(where, line, str(error))
        try:
            name, version, _, _ = parse_wheel_filename(unquote(url.rpartition("/")[2]))
        except (InvalidWheelFilename, InvalidVersion):
            return self._skip(where, line, "only a release or a named `git+URL@commit` can be installed.")
        self._builds += [] if version.local else [f"{name} {version}"]
        return self._add(where, name, str(version))

    def json_list(self, text: str) -> None:
        """What `pip list --format=json` and `conda list --json` print."""
        try:
            for row in json.loads(text):
                if not re.search(r"py(pi|h|\d|_)", row.get("build_string", "pypi")):
                    self._conda_only.append(str(row["name"]))
                elif row.get("editable_project_location"):
                    self._skip(str(self._file.path), str(row["name"]), "it is not installed from an index.")
                else:
                    self._add(str(self._file.path), row["name"].strip(), row["version"])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(f"{self._file.path}: not a JSON list of names and versions: {_cause(error)}.") from error

    def lock_file(self, text: str) -> None:
        where = str(self._file.path)
        try:
            content = tomli.loads(text)
            forks: dict[str, list[dict[str, Any]]] = {}
            for package in content.get("package") or content["packages"]:
                forks.setdefault(package["name"], []).append(package)
            for name, packages in forks.items():
                fitting = [p for p in packages if any(map(_applies, p.get("resolution-markers", [""])))] or packages
                if len(packages) > 1:
                    taken = fitting[-1].get("version")
                    self._file.notes.append(f"{where}: it holds several releases of {name}; took {taken}.")
                self._locked(name, fitting[-1], where)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(f"{where}: not a lock file with names and versions: {_cause(error)}.") from error

    def _locked(self, name: str, package: dict[str, Any], where: str) -> None:
        source = package.get("source", {})
        if "git" in source or source.get("type") == "git":
            url, _, commit = source.get("git", f"{source.get('url')}#{source.get('resolved_reference')}").partition("#")
            folder = "#subdirectory=" if "subdirectory" in url or "subdirectory" in source else ""
            self._url(f"{name} @ {GIT}{url.partition('?')[0]}@{commit}{folder}", where)
        elif "version" not in package or source.keys() & {"editable", "virtual", "directory", "path"}:
            self._skip(where, name, "it is not installed from an index.")
        else:
            self._add(where, name, package["version"])
