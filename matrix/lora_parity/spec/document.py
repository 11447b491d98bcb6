"""Reads the user's text and YAML files, within limits, so that each value keeps its line and its spelling."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lora_parity.core.errors import InputError

MAX_SPEC_BYTES = 1_000_000
MAX_CONFIG_BYTES = 16_000_000
MAX_CASES_BYTES = 500_000_000
#: The most values that a spec may hold, with every YAML alias written out.
MAX_VALUES = 100_000
#: How deep a spec or a case may be nested.
MAX_DEPTH = 30

#: `str.splitlines` is no substitute: it also splits at characters that JSON allows inside a string.
LINE_END = re.compile(r"\r\n|\r|\n")
_BLOCK_BYTES = 2**16

#: The keys and list indexes that lead from the top of a document to one of its values.
KeyPath = tuple[str | int, ...]


def read_text(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> str:
    """Returns a file's text, or raises InputError.

    The file may have any of the encodings that JSON allows, since PowerShell writes UTF-16.
    """
    return decoded(path, read_bytes(path, max_bytes))


def read_bytes(path: Path, max_bytes: int, *, gzipped: bool = False) -> bytes:
    """Returns a file's content, or raises InputError. For a gzip file, the limit holds for the unpacked bytes too."""
    open_file = gzip.open if gzipped else open
    try:
        with open_file(os.path.expanduser(path), "rb") as file:
            content = _read_at_most(file, max_bytes)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}:1: not a valid gzip file: {error}.") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    if content is None:
        raise too_large(path, max_bytes)
    return content


def decoded(path: Path, content: bytes, encoding: str | None = None, advice: str = "Save the file as UTF-8.") -> str:
    """Returns a file's content as text, or raises InputError, whose message ends with `advice`."""
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except UnicodeError as error:
        line = 1
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}:{line}: this is not {encoding or 'UTF-8'} text. {advice}") from error
    return text.removeprefix("\ufeff")


def _read_at_most(file: io.BufferedIOBase, max_bytes: int) -> bytes | None:
    """Returns the file's content, or None if it is longer than `max_bytes`."""
    if os.fstat(file.fileno()).st_size > max_bytes:
        return None
    # A pipe has no size, so the bytes are counted too. One read of the whole limit would reserve that much memory.
    blocks = []
    size = 0
    while block := file.read(_BLOCK_BYTES):
        blocks.append(block)
        size += len(block)
        if size > max_bytes:
            return None
    return b"".join(blocks)


def too_large(path: Path, max_bytes: int) -> InputError:
    """Returns the error for a file that is larger than its kind may be."""
    return InputError(f"{path}: such a file may have {max_bytes // 1_000_000:,} MB, and this has more.")


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, after its number."""
    for number, line in enumerate(LINE_END.split(text), 1):
        if line.strip():
            yield number, line


@dataclass
class Document:
    """The content of a YAML file, with the line of each value, so that an error can point at it."""

    path: Path
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def where(self, place: KeyPath) -> str:
        """Returns `file:line` of a value, or of the nearest value around it."""
        while place and place not in self.lines:
            place = place[:-1]
        return f"{self.path}:{self.lines.get(place, 1)}"

    def error(self, place: KeyPath, cause: str) -> InputError:
        """Returns an error whose message starts with the file and line of a value."""
        return InputError(f"{self.where(place)}: {cause}")


def read_yaml(path: Path) -> Document:
    """Reads a spec's YAML, or raises InputError.

    Scalars stay text, so that `4.40` and `on` mean what was typed. Only those under `options` and `settings` get the
    types that YAML gives them.
    """
    document = Document(path)
    try:
        loader = yaml.SafeLoader(read_text(path, MAX_SPEC_BYTES))
        root = loader.get_single_node()
        if root is not None:
            document.data = _NodeReader(loader, document).read(root, ())
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from error
    except RecursionError as error:
        raise InputError(f"{path}:1: a spec may be nested {MAX_DEPTH} deep; this is deeper.") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        first_line = str(error).splitlines()[0]
        raise InputError(f"{path}:1: not valid YAML: {first_line}.") from error
    return document


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> InputError:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    context = ""
    if error.context_mark:
        context = f" ({error.context} on line {error.context_mark.line + 1})"
    return InputError(f"{path}:{line}: not valid YAML: {error.problem}{context}.")


def _line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _is_typed_by_yaml(place: KeyPath) -> bool:
    """Returns whether a value is under an entry's `options` or `settings`. An adapter may have those names too."""
    keys_of_entry = place[1:3]
    if "options" not in keys_of_entry and "settings" not in keys_of_entry:
        return False
    return place[0] != "adapters"


class _NodeReader:
    """Turns YAML's nodes into plain values, and notes the line of each in the document."""

    def __init__(self, loader: yaml.SafeLoader, document: Document) -> None:
        self._loader = loader
        self._document = document
        self._values_read = 0

    def read(self, node: yaml.Node, place: KeyPath) -> Any:
        """Returns the value of the node, which is at `place` in the document."""
        self._document.lines.setdefault(place, _line_of(node))
        self._count_value(place)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*place, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        return self._scalar(node, place)

    def _count_value(self, place: KeyPath) -> None:
        """Enforces the limits, without which a few aliases could stand for billions of values."""
        self._values_read += 1
        if self._values_read > MAX_VALUES or len(place) > MAX_DEPTH:
            cause = f"a spec may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep; this has more."
            raise self._document.error(place, cause)

    def _scalar(self, node: yaml.Node, place: KeyPath) -> Any:
        yaml_type = node.tag.rpartition(":")[2]
        if yaml_type == "null":
            return None
        if yaml_type in ("bool", "int", "float") and _is_typed_by_yaml(place):
            try:
                return self._loader.construct_object(node)
            except (ValueError, KeyError, IndexError) as error:
                raise self._document.error(place, f"`{node.value}` is not a valid {yaml_type}.") from error
        try:
            # JSON writes a character like an emoji as two escapes, which YAML leaves apart. This joins them.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError as error:
            raise self._document.error(place, "this text holds half of a surrogate pair.") from error

    def _mapping(self, node: yaml.MappingNode, place: KeyPath) -> dict[str, Any]:
        """Returns a mapping, in which a key that is written out wins over one that `<<` merges in."""
        written: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            where = f"{self._document.path}:{_line_of(key)}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{where}: a key must be a name, not a list or a mapping.")
            value_place = (*place, key.value)
            if key.value in written:
                first_line = self._document.lines[value_place]
                raise InputError(f"{where}: `{key.value}` is given twice; the first is on line {first_line}.")
            if key.tag.endswith(":merge"):
                merged = self._merged_in(value, place, where) | merged
            else:
                self._document.lines[value_place] = _line_of(key)
                written[key.value] = self.read(value, value_place)
        return merged | written

    def _merged_in(self, node: yaml.Node, place: KeyPath, where: str) -> dict[str, Any]:
        """Returns what one `<<` adds to a mapping. Where it lists several mappings, the earlier ones win."""
        sources = node.value if isinstance(node, yaml.SequenceNode) else [node]
        merged: dict[str, Any] = {}
        for source in sources:
            if not isinstance(source, yaml.MappingNode):
                raise InputError(f"{where}: `<<` takes a mapping or a list of mappings.")
            self._count_value(place)
            merged = self._mapping(source, place) | merged
        return merged
