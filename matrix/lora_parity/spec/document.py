"""Users' text and YAML files, read within limits, so that each value keeps its line and its spelling."""

import itertools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lora_parity.core.errors import InputError

SPEC_BYTES = 1_000_000
PINS_BYTES = 16_000_000
CONFIG_BYTES = 16_000_000
CASES_BYTES = 500_000_000
#: In a spec, with every alias written out.
MOST_VALUES = 100_000
DEEPEST = 30
MOST_CELLS = 100_000
#: In a list of packages that is read line by line.
LONGEST_LINE = 4000


KeyPath = tuple[str | int, ...]
BLOCK = 2**16


def read_text(path: Path, most: int = CONFIG_BYTES) -> str:
    """In any of the encodings that JSON may have. PowerShell writes UTF-16."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            # A pipe has no size. One read of the whole limit would reserve that much memory for any file.
            blocks = itertools.islice(iter(lambda: file.read(BLOCK), b""), most // BLOCK + 1)
            if os.fstat(file.fileno()).st_size > most or len(content := b"".join(blocks)) > most:
                raise InputError(f"{path}: such a file may have {most // 1_000_000:,} MB, and this has more.")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error


@dataclass
class Document:
    path: Path
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    #: Of the values that have been read.
    count: int = 0

    def where(self, place: KeyPath) -> str:
        """`file:line` of a value, or of the nearest value around it."""
        while place and place not in self.lines:
            place = place[:-1]
        return f"{self.path}:{self.lines.get(place, 1)}"

    def error(self, place: KeyPath, cause: str) -> InputError:
        return InputError(f"{self.where(place)}: {cause}")


def read_yaml(path: Path) -> Document:
    """Scalars stay text, so `4.40` and `on` mean what was typed. Only `options` and `settings` are typed by YAML."""
    document = Document(path)
    try:
        loader = yaml.SafeLoader(read_text(path, SPEC_BYTES))
        root = loader.get_single_node()
        document.data = None if root is None else _value(root, (), loader, document)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        context = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{path}:{mark.line + 1 if mark else 1}: not valid YAML: {error.problem}{context}.") from error
    except RecursionError as error:
        raise InputError(f"{path}:1: a spec may be nested {DEEPEST} deep; this is deeper.") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{path}:1: not valid YAML: {str(error).splitlines()[0]}.") from error
    return document


def _count(place: KeyPath, document: Document) -> None:
    document.count += 1
    if document.count > MOST_VALUES or len(place) > DEEPEST:
        raise document.error(place, f"a spec may hold {MOST_VALUES:,} values, nested {DEEPEST} deep; this has more.")


def _value(node: yaml.Node, place: KeyPath, loader: yaml.SafeLoader, document: Document) -> Any:
    document.lines.setdefault(place, node.start_mark.line + 1)
    _count(place, document)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, (*place, index), loader, document) for index, item in enumerate(node.value)]
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, place, loader, document)
    kind = node.tag.rpartition(":")[2]
    if kind == "null":
        return None
    if {"options", "settings"} & set(place[1:3]) and place[0] != "adapters" and kind in ("bool", "int", "float"):
        try:
            return loader.construct_object(node)
        except (ValueError, KeyError, IndexError) as error:
            raise document.error(place, f"`{node.value}` is not a valid {kind}.") from error
    return _encodable(node.value, place, document)


def _encodable(text: str, place: KeyPath, document: Document) -> str:
    """JSON writes a character like an emoji as two escapes, which YAML leaves apart."""
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError as error:
        raise document.error(place, "this text holds half of a surrogate pair.") from error


def _mapping(node: yaml.MappingNode, place: KeyPath, loader: yaml.SafeLoader, document: Document) -> dict[str, Any]:
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for key, value in node.value:
        at = f"{document.path}:{key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{at}: a key must be a name, not a list or a mapping.")
        if key.value in own:
            raise InputError(
                f"{at}: `{key.value}` is given twice; the first is on line {document.lines[(*place, key.value)]}."
            )
        if key.tag.endswith(":merge"):
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise InputError(f"{at}: `<<` takes a mapping or a list of mappings.")
                _count(place, document)
                merged = {**_mapping(source, place, loader, document), **merged}
        else:
            document.lines[(*place, key.value)] = key.start_mark.line + 1
            own[key.value] = _value(value, (*place, key.value), loader, document)
    return {**merged, **own}
