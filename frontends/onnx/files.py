"""Reads a model's structure, and leaves its weights in their files until they are needed."""

import math
import mmap
import os
import re
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from ...core import signals
from ...core.dtypes import INT4, UINT8, Array, DType
from ...core.errors import ArgumentError, ModelError
from ...core.packing import split_int4

_LEAST_DEFERRED = 4096  # bytes
_LEAST_MAPPED = 2**18
_PATH_TO_WEIGHTS = (7, 5, 9)  # the fields ModelProto.graph, GraphProto.initializer and TensorProto.raw_data
_IN_MODEL = "\0"  # as a location, the model's own file
# Every string that the importer reads, and the way to it. Damage to any other does no harm.
_NAMING_FIELDS = {
    "ModelProto": ("graph",),
    "GraphProto": ("node", "initializer", "input", "output"),
    "NodeProto": ("name", "op_type", "domain", "input", "output", "attribute"),
    "AttributeProto": ("name", "t"),
    "TensorProto": ("name", "external_data"),
    "StringStringEntryProto": ("key", "value"),
    "ValueInfoProto": ("name", "type"),
    "TypeProto": ("tensor_type",),
    "Tensor": ("shape",),
    "TensorShapeProto": ("dim",),
    "Dimension": ("dim_param",),
}


class WeightFile:
    """Stays open, so that it may be moved or deleted. Being rewritten in place is noticed."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self.descriptor)
        if not path.is_file():
            raise ModelError(f"{path} is not a file")
        self._state = self._current_state()
        self.size = self._state[0]
        if os.pread(self.descriptor, 64, 0).startswith(b"version https://git-lfs"):
            raise ModelError(
                f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`"
            )

    def _current_state(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        # Most weights are dropped once they are packed. Mapped memory then goes back to the system at once.
        memory = (
            mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if size >= _LEAST_MAPPED else np.empty(size, np.uint8)
        )
        array: Array = np.ndarray(shape, dtype, memory)
        rest = array.reshape(-1).view(np.uint8)
        while rest.size and (count := os.preadv(self.descriptor, [rest.data], offset)):
            rest, offset = rest[count:], offset + count
        if rest.size or self._current_state() != self._state:
            raise ModelError(f"{self.path} has changed since it was imported. Import it again")
        return array


class Weights:
    """Finds the data of a model's tensors."""

    def __init__(self, own: WeightFile | None) -> None:
        self._own = own
        self._files = {_IN_MODEL: own} if own else {}

    def loader(self, tensor: onnx.TensorProto, dtype: DType) -> Callable[[], Array]:
        shape = tuple(tensor.dims)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            try:
                array = np.require(onnx.numpy_helper.to_array(tensor), dtype, ["C", "A"])
            except (ValueError, TypeError) as error:
                raise ModelError(
                    f"the data of tensor {tensor.name!r} does not fit its shape: {error}"
                ) from None
            return lambda: array
        entries, size = (
            {entry.key: entry.value for entry in tensor.external_data},
            (math.prod(shape) + 1) // 2 if dtype == INT4 else math.prod(shape) * dtype.itemsize,
        )
        file, offset = self._open(entries.get("location", ""), tensor.name), entries.get("offset", "0")
        if not re.fullmatch("[0-9]{1,20}", offset) or entries.get("length", str(size)) != str(size):
            raise ModelError(f"the offset or length of tensor {tensor.name!r} does not fit its shape")
        if int(offset) + size > file.size:
            raise ModelError(
                f"{file.path} is truncated: it ends at byte {file.size}, within tensor {tensor.name!r}"
            )
        if dtype == INT4:
            return lambda: split_int4(file.read(int(offset), (size,), UINT8), shape)
        return lambda: file.read(int(offset), shape, dtype)

    def _open(self, location: str, name: str) -> WeightFile:
        if location not in self._files:
            if self._own is None:
                raise ModelError(
                    f"tensor {name!r} is in the file {location!r}. Pass from_onnx the model's path"
                )
            # The name must stay within the model's folder. What the folder's owner linked there is theirs.
            if (
                not location
                or "\0" in location
                or PureWindowsPath(location).anchor
                or ".." in PureWindowsPath(location).parts
            ):
                raise ModelError(f"tensor {name!r} is said to be at {location!r}, outside the model's folder")
            path = self._own.path.parent / location
            if not _stays_inside(path, self._own.path):
                raise ModelError(
                    f"{path}, which holds tensor {name!r}, is a link to outside the model's folder"
                )
            try:
                self._files[location] = WeightFile(path)
            except OSError as error:
                signals.raise_if_timeout(error)
                raise ModelError(f"cannot read the weights file {path}: {error.strerror}") from None
        return self._files[location]


def _stays_inside(path: Path, model: Path) -> bool:
    """Links may lead to where the model's own file really is, as both do in the Hugging Face cache."""
    real = Path(os.path.realpath(path))
    return (
        real.is_relative_to(os.path.realpath(model.parent))
        or real.parent == Path(os.path.realpath(model)).parent
    )


def read(model: Any) -> tuple[onnx.ModelProto, Weights]:
    if isinstance(model, onnx.ModelProto):
        _check_names(model, "the model")
        return model, Weights(None)
    if isinstance(model, bytes):
        return _parse(model, "the data"), Weights(None)
    if not isinstance(model, str | os.PathLike):
        raise ArgumentError(
            f"from_onnx takes a path, bytes or an onnx.ModelProto, got {type(model).__name__}"
        )
    try:
        file = WeightFile(Path(model))
    except (OSError, ValueError) as error:
        signals.raise_if_timeout(error)
        if isinstance(error, ModelError):
            raise
        raise ModelError(f"cannot read {model}: {getattr(error, 'strerror', error)}") from None
    if not file.size:
        raise ModelError(f"{model} is empty")
    with mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ) as data:
        try:
            slim = _without_weights(data, 0, len(data), _PATH_TO_WEIGHTS)
        except EOFError:
            cause = (
                "is truncated" if data[0] == 8 else "is not an ONNX model"
            )  # a model starts with its IR version
            raise ModelError(f"{model} {cause}: a field runs past its end") from None
    return _parse(slim, str(model)), Weights(file)


def _parse(data: bytes, what: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise ModelError(f"{what} is truncated or is not an ONNX model: {error}") from None
    if not model.HasField("graph"):
        raise ModelError(f"{what} is truncated or is not an ONNX model: it holds no graph")
    _check_names(model, what)
    return model


def _check_names(message: Any, what: str) -> None:
    """Protobuf gives bytes in place of a string that is not UTF-8."""
    for name in _NAMING_FIELDS.get(message.DESCRIPTOR.name, ()):
        held = getattr(message, name)
        for item in [held] if isinstance(held, str | bytes | Message) else held:
            if isinstance(item, bytes):
                raise ModelError(f"{what} is damaged: the {name} {item[:60]!r} is not UTF-8 text")
            if not isinstance(item, str):
                _check_names(item, what)


def _without_weights(data: mmap.mmap, start: int, end: int, path: tuple[int, ...]) -> bytes:
    """A protobuf message, with each large tensor's data replaced by its place in the file.

    The protobuf library would read all of it, and hold a second copy while it did.
    """
    parts = []
    for number, head, body, stop in _fields(data, start, end):
        if number != path[0] or stop - body < _LEAST_DEFERRED:
            parts.append(data[head:stop])
        elif path[1:]:
            inner = _without_weights(data, body, stop, path[1:])
            parts += [_varint(number << 3 | 2), _varint(len(inner)), inner]
        else:
            place = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            for key, value in (("location", _IN_MODEL), ("offset", body), ("length", stop - body)):
                place.external_data.add(key=key, value=str(value))
            tail = place.SerializeToString()
            return b"".join(
                [*parts, data[stop:end], tail]
            )  # the last value of a field is the one that counts
    return b"".join(parts)


def _fields(data: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it, its contents and the next field start."""

    def varint() -> int:
        nonlocal position
        for length, byte in enumerate(data[position : min(position + 10, end)], 1):
            if byte < 0x80:
                position += length
                return sum(
                    (part & 0x7F) << 7 * i for i, part in enumerate(data[position - length : position])
                )
        raise EOFError

    while position < end:
        head, tag = position, varint()
        size = {1: 8, 5: 4}.get(tag & 7) or varint() * (tag & 7 == 2)
        if position + size > end or tag & 7 not in (0, 1, 2, 5) or tag < 8:
            raise EOFError
        yield tag >> 3, head, position, position + size
        position += size


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
