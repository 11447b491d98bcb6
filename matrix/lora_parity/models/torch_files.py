"""Reads the tensors in a file that torch.save wrote, as a zip archive or in its older format, without running it."""

import io
import math
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lora_parity.models.inert_pickle import PickledCall, PickledName, PickledReference, Unsupported, read_pickle
from lora_parity.models.tensors import FLOATS, Tensor, register_with_numpy

#: The part of a file that names its tensors may have this many bytes, which is enough for about 150,000 of them.
MOST_PICKLE_BYTES = 32 * 2**20
#: A tensor has at most this many dimensions. Each of its sizes, its strides and its offset is below the limit.
MOST_DIMENSIONS = 8
NUMBER_LIMIT = 2**48
#: The first pickle in a file of the older format holds this number.
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
ZIP_MAGIC = b"PK\x03\x04"
#: For each of torch's types of storage, these are safetensors' name for its dtype and NumPy's.
STORAGE_TYPES = {
    "torch.DoubleStorage": ("F64", FLOATS["F64"]),
    "torch.FloatStorage": ("F32", FLOATS["F32"]),
    "torch.HalfStorage": ("F16", FLOATS["F16"]),
    "torch.BFloat16Storage": ("BF16", FLOATS["BF16"]),
    "torch.LongStorage": ("I64", "int64"),
    "torch.IntStorage": ("I32", "int32"),
    "torch.CharStorage": ("I8", "int8"),
    "torch.ByteStorage": ("U8", "uint8"),
    "torch.BoolStorage": ("BOOL", "bool"),
}
_NUMPY_TYPES = dict(STORAGE_TYPES.values())
_PARAMETER_MAKERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")


@dataclass(frozen=True, eq=False, kw_only=True)
class PickledTensor(Tensor):
    """A tensor in a file of torch's. It is a view of a storage, which other tensors may share."""

    #: These are the storage's name, how many values it has, and the byte of the file at which those start.
    storage: str
    storage_size: int
    storage_start: int = 0
    #: These are counted in values, and not in bytes.
    offset: int
    strides: tuple[int, ...]

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        register_with_numpy(self.dtype)
        return np.dtype(_NUMPY_TYPES[self.dtype])

    @property
    def storage_bytes(self) -> int:
        return self.storage_size * self.numpy_dtype.itemsize

    @property
    def span(self) -> int:
        """It is how many of the storage's values lie between the tensor's first and its last, with both of those."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def stored(self, rows: int | None = None) -> Any:
        width = self.numpy_dtype.itemsize
        values = np.fromfile(self.file, self.numpy_dtype, self.span, offset=self.storage_start + self.offset * width)
        strides = [stride * width for stride in self.strides]
        view = np.ndarray(self.shape, self.numpy_dtype, values.view(np.uint8).data, strides=strides)
        return view if rows is None else view[:rows]


def pickled_tensors(file: Path) -> dict[str, Tensor]:
    """Returns the tensors of a pickled dict by their keys. Its entries that are plain data or dicts are left out.

    Raises ValueError if the file is damaged, and Unsupported if it holds other objects or is past this tool's limit.
    """
    with file.open("rb") as stream:
        is_zip = stream.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        stream.seek(0)
        try:
            tensors, starts = _read_zip(file, stream) if is_zip else _read_legacy(file, stream)
        except (zipfile.BadZipFile, struct.error, KeyError, TypeError, EOFError) as error:
            raise ValueError("it is cut short or damaged") from error
    file_bytes = file.stat().st_size
    placed: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        start = starts.get(tensor.storage)
        if start is None or start + tensor.storage_bytes > file_bytes:
            raise ValueError(f"it is cut short or damaged, and lacks the values of {key}")
        placed[key] = replace(tensor, storage_start=start)
    return placed


def _read_zip(file: Path, stream: BinaryIO) -> tuple[dict[str, PickledTensor], dict[str, int]]:
    """Returns the tensors of an archive, and the byte at which each storage starts."""
    with zipfile.ZipFile(stream) as archive:
        # Every name starts with one folder, which is named after the file that was first written.
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1 for entry in entries.values()):
            raise Unsupported("this tool doesn't read an archive that was compressed or encrypted")
        if entries["data.pkl"].file_size > MOST_PICKLE_BYTES:
            raise Unsupported(f"this tool reads no pickle of more than {MOST_PICKLE_BYTES // 2**20} MiB")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise Unsupported("this tool doesn't read values from a big-endian machine")
        tensors = _tensors_in(file, read_pickle(io.BytesIO(archive.read(entries["data.pkl"]))))
    starts = {}
    for tensor in tensors.values():
        # An entry's own header has 26 bytes, the lengths of its name and its padding, and then those two.
        stream.seek(entries[f"data/{tensor.storage}"].header_offset + 26)
        name_bytes, padding_bytes = struct.unpack("<HH", stream.read(4))
        starts[tensor.storage] = stream.tell() + name_bytes + padding_bytes
    return tensors, starts


def _read_legacy(file: Path, stream: BinaryIO) -> tuple[dict[str, PickledTensor], dict[str, int]]:
    """Returns the tensors of a file of five pickles and then the storages, and the byte at which each one starts."""
    head = io.BytesIO(stream.read(MOST_PICKLE_BYTES))
    try:
        is_torchs = read_pickle(head) == LEGACY_MAGIC
    except ValueError:
        is_torchs = False
    if not is_torchs:
        raise ValueError("it is no file that torch.save wrote")
    try:
        _version, _machine, content, storages = (read_pickle(head) for _ in range(4))
    except ValueError as error:
        if head.tell() == MOST_PICKLE_BYTES:
            raise Unsupported(f"this tool reads no pickle of more than {MOST_PICKLE_BYTES // 2**20} MiB") from error
        raise
    tensors = _tensors_in(file, content)
    sizes = {tensor.storage: tensor.storage_bytes for tensor in tensors.values()}
    starts = {}
    position = head.tell()
    for storage in storages if tensors else ():
        if not isinstance(storage, str) or storage not in sizes:
            raise Unsupported("this tool doesn't read tensors within other objects")
        # Each storage begins with its length, in 8 bytes.
        starts[storage] = position + 8
        position += 8 + sizes[storage]
    return tensors, starts


def _tensors_in(file: Path, content: object) -> dict[str, PickledTensor]:
    if not isinstance(content, Mapping):
        raise Unsupported("this tool reads only a pickle that holds a dict of tensors")
    return {key: _tensor(file, key, value) for key, value in content.items() if isinstance(value, PickledCall)}


def _tensor(file: Path, key: str, call: PickledCall) -> PickledTensor:
    """Returns the tensor that torch would make by this call."""
    match call:
        case PickledCall(function, (PickledCall() as inner, *_)) if function in _PARAMETER_MAKERS:
            call = inner
    match call:
        case PickledCall(
            "torch._utils._rebuild_tensor_v2",
            (
                PickledReference(("storage", PickledName(storage_type), str(storage), _, int(size), *_)),
                int(offset),
                tuple(shape),
                tuple(strides),
                *_,
            ),
        ) if storage_type in STORAGE_TYPES:
            dtype, _ = STORAGE_TYPES[storage_type]
            tensor = PickledTensor(
                file, key, list(shape), dtype, storage=storage, storage_size=size, offset=offset, strides=strides
            )
            _check_bounds(tensor)
            return tensor
    raise Unsupported(f"this tool doesn't read {key}, which is no plain tensor")


def _check_bounds(tensor: PickledTensor) -> None:
    """Raises ValueError unless the tensor lies within its storage, so that reading it takes no more than the file."""
    numbers = [*tensor.shape, *tensor.strides, tensor.offset, tensor.storage_size]
    has_valid_numbers = all(_is_valid_number(number) for number in numbers)
    if len(tensor.shape) > MOST_DIMENSIONS or not has_valid_numbers:
        raise ValueError(f"{tensor.key} has no valid shape")
    if tensor.span and tensor.offset + tensor.span > tensor.storage_size:
        raise ValueError(f"it holds only a part of the values of {tensor.key}")
    if math.prod(tensor.shape) > tensor.storage_size:
        raise Unsupported(f"this tool doesn't read {tensor.key}, whose values are repeated")


def _is_valid_number(number: object) -> bool:
    """Returns whether a value from a pickle can be a size, a stride or an offset."""
    return isinstance(number, int) and 0 <= number < NUMBER_LIMIT
