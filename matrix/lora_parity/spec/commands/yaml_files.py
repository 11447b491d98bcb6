"""Reads the YAML of a deployment. Such a file may hold keys, so no error here quotes any of it."""

from collections.abc import Iterator
from typing import TypeVar

import pydantic
import yaml

from lora_parity.core.errors import InputError
from lora_parity.spec.commands.invocation import CommandFile, TextBudget

_Model = TypeVar("_Model", bound=pydantic.BaseModel)


class YamlMapping(dict[object, object]):
    """A mapping that knows where it is written."""

    where = ""


class _TextLoader(yaml.SafeLoader):
    """Leaves numbers and booleans as they were typed, since they become words of a command."""

    file_name = ""


def _text(loader: _TextLoader, node: yaml.ScalarNode) -> str:
    return str(loader.construct_scalar(node))


def _mapping(loader: _TextLoader, node: yaml.MappingNode) -> Iterator[YamlMapping]:
    mapping = YamlMapping()
    mapping.where = f"{loader.file_name}:{node.start_mark.line + 1}"
    yield mapping
    entries = loader.construct_mapping(node)
    mapping.update(entries.items())


for _type in ("bool", "int", "float", "timestamp", "value"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_type}", _text)
_TextLoader.add_constructor("tag:yaml.org,2002:map", _mapping)


def yaml_documents(file: CommandFile, budget: TextBudget, *, typed: bool = False) -> list[object]:
    """Returns the documents that aren't empty, or raises InputError. Without `typed`, every scalar but null is text."""
    documents = []
    try:
        loader = yaml.SafeLoader(file.text) if typed else _TextLoader(file.text)
        if isinstance(loader, _TextLoader):
            loader.file_name = file.name
        while loader.check_node():
            node = loader.get_node()
            _count(node, budget)
            documents.append(loader.construct_document(node))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line, column = (mark.line + 1, mark.column + 1) if mark else (1, 1)
        message = f"{file.name}:{line}: not valid YAML at column {column}. Check the indentation and the quotes."
        raise InputError(message) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError):
        raise InputError(f"{file.name}:1: not valid YAML: it holds a character or a value that YAML forbids.") from None
    return [document for document in documents if document is not None]


def _count(node: yaml.Node | None, budget: TextBudget) -> None:
    """Counts a node with its aliases written out, since a few of those could stand for billions of values."""
    if isinstance(node, yaml.ScalarNode):
        budget.spend(node.value)
    elif isinstance(node, yaml.SequenceNode):
        budget.spend("[]")
        for item in node.value:
            _count(item, budget)
    elif isinstance(node, yaml.MappingNode):
        budget.spend("{}")
        for key, value in node.value:
            _count(key, budget)
            _count(value, budget)


def validated(model: type[_Model], mapping: YamlMapping) -> _Model:
    """Returns the mapping as a model, or raises InputError. A key with no value counts as left out."""
    try:
        return model.model_validate({key: value for key, value in mapping.items() if value is not None})
    except pydantic.ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise InputError(
            f"{mapping.where}: `{key}` is missing or has the wrong form. "
            "If a value in it holds a colon or braces, as JSON does, put it in quotes."
        ) from None
