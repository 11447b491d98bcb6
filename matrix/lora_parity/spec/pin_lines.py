"""Reads pins from plain text, line by line: from an installer's output, from a bug report, or as typed by hand."""

import re

from packaging.utils import canonicalize_name

from lora_parity.core.errors import InputError
from lora_parity.spec.document import LINE_END
from lora_parity.spec.pin_collector import (
    ALIASES,
    EXTRAS,
    NAME,
    NO_RELEASE,
    NOT_FROM_AN_INDEX,
    NOT_PACKAGES,
    PinCollector,
    applies_on_linux,
    is_python_build,
)
from lora_parity.spec.versions import NOT_FOR_PIP

MAX_LINE_LENGTH = 4000

_VERSION = r"v?\d[\w.+!*-]*"
_DOTTED_VERSION = r"\d+\.[\w.+!]*"

# These are taken off a line before it is read.
_BOM_OR_COLOUR = re.compile(r"\ufeff|\x1b\[[\d;]*m")
_COMMENT_OR_CONTINUATION = re.compile(r"(^|\s)#.*|\s*\\$")
#: The engines' collect_env scripts put `[pip3]` or `[conda]` before each package, like a list's bullet.
_BULLET_OR_HASH = re.compile(r"^([-*•]|\d+[.)]|\[(pip3?|conda)\])\s+|\s+--hash=\S+")
_MARKER = re.compile(r";\s*(?P<marker>\(*\s*(?:python_|sys_|platform_|os_|implementation_).*)")

# Each of these matches a whole line of a list.
#: Table headings, pip's advice, hashes, and the keys of a conda environment file are passed over without a note.
_NOISE = re.compile(
    r"Package\s+Version.*|Using Python .*|Resolved \d+ packages.*|\(\*\) .*"
    r"|[-\s]+|\[notice\].*|WARNING:.*|--hash=.*|(dependencies|channels|pip):|```\w*"
)
#: This is one of conda's own packages, like `_libgcc_mutex`, or a row of `pip list` that ends in a project's folder.
_LOCAL_PACKAGE = re.compile(rf"_[\w-]+[\s=].*|{NAME}\s+\S+\s+(/|[A-Za-z]:\\).*")
_CONDA_ROW = re.compile(
    rf"(?P<name>{NAME})(?:\s+|=)(?P<version>\d[^\s=]*)(?:\s+|=)"
    r"(?P<build>\w*_\d+|\w*_\d+_\w+|py[\w.]+|\d+|main)(?:\s+\S+)?"
)
#: This is a row of `poetry show`, which has a description, or of `uv tree`, which may have lines before it.
_DESCRIBED_ROW = re.compile(
    rf"[│├└─\s]*(?P<name>{NAME}){EXTRAS}\s+(?:\(!\)\s+)?(?P<version>v?{_DOTTED_VERSION})"
    r"(?:\s+[A-Z]\D.*|\s+[a-z]+ \D+ \D+|\s+\(.*\))?"
)

# These are for any other line, which may hold several pins among other words.
_QUOTES_AND_BRACES = re.compile(r"[\"'`{}]")
#: A mark separates two pins unless a version follows it or it is among a package's extras.
_SEPARATOR = re.compile(r"[,;|\t](?!\s*v?\d)(?![^\[]*\])")
_NAME_THEN_VERSION = re.compile(rf"(?P<name>{NAME})[\s,;|]+(?P<version>{_VERSION})")
_PIN = re.compile(rf"(?<![\w.-])(?P<name>{NAME}){EXTRAS}\s*(?:={{1,3}}|:)\s*(?P<version>{_VERSION})")
_FILLER_WORDS = re.compile(r"((uv |!)?pip3? install( -U)?|and|with|[-: ]+|\.)")

# These are for a report on a machine: the output of vLLM's collect_env, SGLang's check_env or `transformers env`.
_SIGN_OF_REPORT = re.compile(
    r"(?im)^\W*(PyTorch version\b|Collecting environment info|CUDA available\s*:|transformers`? version:)"
)
_LABELLED_VERSION = re.compile(
    rf"(?i)[-*\s]*`?(?P<label>{NAME})`?(?P<says_version>\s+version)?(?:\s*\(GPU\?\))?\s*:\s*"
    rf"(?P<version>{_DOTTED_VERSION})(?:\s+\(.*\))?\s*"
)


def read_lines(text: str, collector: PinCollector) -> None:
    """Gives the collector all the pins in a text."""
    read_line = _read_report_line if _SIGN_OF_REPORT.search(text) else _read_list_line
    for number, line in enumerate(LINE_END.split(text), 1):
        read_line(line, f"{collector.path}:{number}", collector)


def _read_list_line(line: str, where: str, collector: PinCollector) -> None:
    """Reads a line of a list of packages. What it holds beside pins gets a note."""
    if len(line) > MAX_LINE_LENGTH:
        raise InputError(f"{where}: a line may have {MAX_LINE_LENGTH:,} characters. Put each package on its own.")
    line = _bare_line(line)
    if not line or _NOISE.fullmatch(line):
        return
    if "://" in line or re.match(r"-e\b|--editable", line):
        collector.add_url(where, line)
        return
    if _LOCAL_PACKAGE.fullmatch(line):
        collector.skip(where, line, NOT_FROM_AN_INDEX)
        return
    if row := _CONDA_ROW.fullmatch(line):
        if is_python_build(row["build"]):
            collector.add(where, row["name"], row["version"])
        else:
            collector.skip_conda_only(row["name"])
        return
    row = _DESCRIBED_ROW.fullmatch(line)
    if row and not _PIN.search(line):
        collector.add(where, row["name"], row["version"])
        return
    for part in _SEPARATOR.split(_QUOTES_AND_BRACES.sub("", line)):
        _read_free_text(part.strip(" \t,;|"), where, collector)


def _bare_line(line: str) -> str:
    """Returns a line without colours, comments, bullets, hashes and its marker. It is empty if not for Linux."""
    line = _BOM_OR_COLOUR.sub("", line).removeprefix(NOT_FOR_PIP)
    line = _COMMENT_OR_CONTINUATION.sub("", line).strip()
    line = _BULLET_OR_HASH.sub("", line)
    match = _MARKER.search(line)
    if not match:
        return line
    if not applies_on_linux(match["marker"]):
        return ""
    return line[: match.start()].strip()


def _read_free_text(text: str, where: str, collector: PinCollector) -> None:
    """Reads `name version`, or any number of pins like `name==version` in a command or a sentence."""
    if pair := _NAME_THEN_VERSION.fullmatch(text):
        collector.add(where, pair["name"], pair["version"])
        return
    for pin in _PIN.finditer(text):
        collector.add(where, pin["name"], pin["version"])
    other_words = " ".join(_PIN.sub("", text).split())
    if other_words and not _FILLER_WORDS.fullmatch(other_words):
        collector.skip(where, other_words, NO_RELEASE)


def _read_report_line(line: str, where: str, collector: PinCollector) -> None:
    """Reads a line of a report. Most of a report describes the machine, and is passed over without a note."""
    line = _BOM_OR_COLOUR.sub("", line)
    if labelled := _LABELLED_VERSION.fullmatch(line):
        label = labelled["label"]
        name = ALIASES.get(label.lower(), label.lower())
        # Lines like `BogoMIPS: 5000.00` have this form too, but check_env writes its packages in lower case.
        is_package = labelled["says_version"] or label.islower() or label == "PyTorch"
        if is_package and name not in NOT_PACKAGES:
            collector.add(where, name, labelled["version"])
    elif re.match(r"\s*\[pip3?\]\s+\S+==", line) or re.fullmatch(rf"\s*{NAME}==\S+\s*", line):
        _read_list_line(line, where, collector)
    elif conda_row := re.match(r"\s*\[conda\]\s+(?P<name>\S+)\s+\d", line):
        name = ALIASES.get(conda_row["name"], conda_row["name"])
        # pip's line counts where both name a package.
        if canonicalize_name(name) not in collector.pins:
            _read_list_line(line, where, collector)
