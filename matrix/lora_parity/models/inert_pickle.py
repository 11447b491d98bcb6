"""Reads a pickle as plain data. Nothing that it names is imported or called: a call is only written down."""

import pickletools
from dataclasses import dataclass
from typing import Any, BinaryIO

#: These opcodes push their own argument, which is a number or a text.
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "STRING", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Unsupported(ValueError):
    """A file may be sound, but holds something that this tool doesn't read."""


@dataclass(frozen=True, eq=False)
class PickledName:
    """A class or a function that the pickle names, such as torch.FloatStorage."""

    name: str


@dataclass(frozen=True, eq=False)
class PickledCall:
    """A call that the pickle asks for, and that was not made."""

    function: str
    arguments: Any


@dataclass(frozen=True, eq=False)
class PickledReference:
    """A reference to data outside the pickle. torch keeps the values of tensors in this way."""

    fields: Any


def read_pickle(stream: BinaryIO) -> Any:
    """Returns the next pickle in the stream. Raises ValueError if it is damaged, and Unsupported if it is unusual."""
    reader = _PickleReader()
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            reader.step(opcode.name, argument)
        return reader.stack.pop()
    except (IndexError, KeyError, OverflowError) as error:
        raise ValueError("it is no valid pickle") from error


class _PickleReader:
    """Follows those of pickle's opcodes that torch.save writes, and builds only tuples, lists and dicts."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        """Follows one opcode."""
        if opcode in ("PUT", "BINPUT", "LONG_BINPUT"):
            self._memo[argument] = self.stack[-1]
        elif opcode == "MEMOIZE":
            self._memo[len(self._memo)] = self.stack[-1]
        elif opcode == "MARK":
            self._marks.append(len(self.stack))
        elif opcode in ("SETITEM", "SETITEMS"):
            self._set_items(self._take(2) if opcode == "SETITEM" else self._take_marked())
        elif opcode in ("APPEND", "APPENDS"):
            items = self._take(1) if opcode == "APPEND" else self._take_marked()
            if isinstance(self.stack[-1], list):
                self.stack[-1].extend(items)
        elif opcode == "BUILD":
            # An object's state is not needed.
            self.stack.pop()
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            self.stack.append(self._new_value(opcode, argument))

    def _new_value(self, opcode: str, argument: Any) -> Any:
        """Returns the value that an opcode pushes."""
        if opcode in _LITERALS:
            return argument
        if opcode in ("GET", "BINGET", "LONG_BINGET"):
            return self._memo[argument]
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in _SHORT_TUPLES:
            return tuple(self._take(_SHORT_TUPLES[opcode]))
        if opcode == "TUPLE":
            return tuple(self._take_marked())
        if opcode == "EMPTY_LIST":
            return []
        if opcode == "EMPTY_DICT":
            return {}
        if opcode == "GLOBAL":
            return PickledName(argument.replace(" ", "."))
        if opcode == "STACK_GLOBAL":
            return PickledName(".".join(part for part in self._take(2) if isinstance(part, str)))
        if opcode == "BINPERSID":
            return PickledReference(self.stack.pop())
        if opcode in ("REDUCE", "NEWOBJ"):
            function, arguments = self._take(2)
            name = function.name if isinstance(function, PickledName) else ""
            return {} if name == "collections.OrderedDict" else PickledCall(name, arguments)
        raise Unsupported(f"this tool doesn't read a pickle with the opcode {opcode}")

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _take_marked(self) -> list[Any]:
        return self._take(len(self.stack) - self._marks.pop())

    def _set_items(self, keys_and_values: list[Any]) -> None:
        target = self.stack[-1]
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            # Only text can name a tensor, and hashing a deeply nested key could take for ever.
            if isinstance(target, dict) and isinstance(key, str):
                target[key] = value
