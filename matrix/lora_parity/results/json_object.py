"""The base of the objects in matrix.json, which keeps the keys that a later release wrote."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

from pydantic import SerializerFunctionWrapHandler, TypeAdapter, model_serializer, model_validator
from typing_extensions import Self

_JSON_NAMES = {"before": "from", "after": "to"}


_schema: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


@dataclass(frozen=True, kw_only=True)
class JsonObject:
    #: The attribute that takes the keys which have none of their own, and the keys that are not written when empty.
    OTHER_KEYS: ClassVar[str] = "extra"
    OPTIONAL_KEYS: ClassVar[tuple[str, ...]] = ("code", "fields")

    #: What a later release wrote, which is written again as it was.
    extra: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)

    @classmethod
    def from_json(cls, document: Any) -> Self:
        """Raises pydantic's ValidationError."""
        return cast(Self, _schema(cls).validate_python(document))

    def to_json(self) -> dict[str, Any]:
        return cast(dict[str, Any], _schema(type(self)).dump_python(self, mode="json", warnings=False))

    @classmethod
    @functools.cache
    def _own_keys(cls) -> dict[str, str]:
        """Each key in JSON, with its attribute."""
        names = (own.name for own in dataclasses.fields(cls) if own.name not in ("extra", cls.OTHER_KEYS))
        return {_JSON_NAMES.get(name, name): name for name in names}

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        own = cls._own_keys()
        others = {key: value for key, value in given.items() if key not in own}
        return {own[key]: value for key, value in given.items() if key in own} | {cls.OTHER_KEYS: others}

    @model_serializer(mode="wrap")
    def _write(self, plain: SerializerFunctionWrapHandler) -> Any:
        values, own = plain(self), self._own_keys()
        written = {key: values[name] for key, name in own.items() if key not in self.OPTIONAL_KEYS}
        written |= {key: values[key] for key in self.OPTIONAL_KEYS if values.get(key)}
        return written | values[self.OTHER_KEYS]
