"""The base of every object in matrix.json, which also keeps keys that it doesn't know."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import GetPydanticSchema, SerializerFunctionWrapHandler, TypeAdapter, model_serializer, model_validator
from typing_extensions import Self


def stored_as(narrower_type: Any) -> GetPydanticSchema:
    """Returns an annotation that has pydantic read and write an attribute as a narrower type than mypy knows it by."""
    return GetPydanticSchema(lambda _, schema_of: schema_of(narrower_type))


@dataclass(frozen=True, kw_only=True)
class StoredObject:
    """An object in matrix.json.

    Keys that have no attribute are kept in a field. pydantic's `extra="allow"` won't do for that: it keeps them outside
    a dataclass's fields, where `dataclasses.replace` loses them.
    """

    #: The field that holds the keys which have no attribute.
    OTHER_KEYS: ClassVar[str] = "extra"
    #: The keys that are written after the rest, and only if they are not empty.
    OPTIONAL_KEYS: ClassVar[tuple[str, ...]] = ()

    #: The keys that a later release wrote, which are written again as they were.
    extra: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)

    @classmethod
    def from_json(cls, document: Any) -> Self:
        """Returns the object that parsed JSON stands for, or raises pydantic's ValidationError."""
        stored: Self = cls._type_adapter().validate_python(document)
        return stored

    def to_json(self) -> dict[str, Any]:
        """Returns the object as matrix.json holds it, ready for `json.dumps`."""
        document: dict[str, Any] = self._type_adapter().dump_python(self, mode="json", by_alias=True, warnings=False)
        return document

    @classmethod
    @functools.cache
    def _type_adapter(cls) -> TypeAdapter[Any]:
        return TypeAdapter(cls)

    @classmethod
    @functools.cache
    def _declared_keys(cls) -> set[str]:
        keys = {declared.metadata.get("alias", declared.name) for declared in dataclasses.fields(cls)}
        return keys - {"extra", cls.OTHER_KEYS}

    @model_validator(mode="before")
    @classmethod
    def _gather_other_keys(cls, document: Any) -> Any:
        if not isinstance(document, dict):
            return document
        declared_keys = cls._declared_keys()
        if declared_keys.issuperset(document):
            return document
        declared = {key: value for key, value in document.items() if key in declared_keys}
        others = {key: value for key, value in document.items() if key not in declared_keys}
        return declared | {cls.OTHER_KEYS: others}

    @model_serializer(mode="wrap")
    def _spread_other_keys(self, write_fields: SerializerFunctionWrapHandler) -> Any:
        document = write_fields(self)
        others = document.pop(self.OTHER_KEYS)
        document.pop("extra", None)
        for key in self.OPTIONAL_KEYS:
            value = document.pop(key)
            if value:
                document[key] = value
        return document | others
