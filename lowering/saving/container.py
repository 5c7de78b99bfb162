"""The bytes of a saved module: a preamble, a header and arrays, under one checksum."""

import contextlib
import hashlib
import math
import os
import secrets
import shutil
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from ...core import signals
from ...core.dtypes import INT4, UINT8, Array, DType, as_dtype
from ...core.errors import FileError, OutOfMemoryError
from ...core.packing import split_int4
from ...core.sizes import as_shape, resolve

MAGIC, VERSION = b"\x89SGM\r\n\x1a\n", 1
ALIGNMENT, MAX_HEADER_BYTES = 64, 2**28
_PREAMBLE = struct.Struct("<8sQQQ")  # the magic, the version, and the sizes of the header and of the file
_DIGEST_BYTES = 32


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _stored_bytes(shape: tuple[int, ...], dtype: DType) -> int:
    return -(-math.prod(shape) // 2) if dtype == INT4 else math.prod(shape) * dtype.itemsize


class Arrays:
    """Those that are to be written. Each is read only when its turn comes, so one is in memory at a time."""

    def __init__(self) -> None:
        self.size, self.loads = 0, list[Callable[[], Array]]()

    def add(self, load: Callable[[], Array], shape: tuple[int, ...], dtype: DType) -> dict[str, Any]:
        """Gives its entry for the header."""
        entry = {"offset": self.size, "shape": shape, "dtype": dtype.name}
        self.size += _aligned(_stored_bytes(shape, dtype))
        self.loads.append(load)
        return entry


def write(file: BinaryIO, header: bytes, arrays: Arrays) -> None:
    digest = hashlib.sha256()

    def put(data: Any) -> None:
        for piece in (data, bytes(-len(data) % ALIGNMENT)):
            digest.update(piece)
            file.write(piece)

    size = _aligned(_PREAMBLE.size + len(header)) + arrays.size + _DIGEST_BYTES
    put(_PREAMBLE.pack(MAGIC, VERSION, len(header), size) + header)
    for load in arrays.loads:
        array = np.ascontiguousarray(load())
        data: Array = array.reshape(-1).view(UINT8)
        if array.dtype == INT4:
            data = data[::2] & 15 | np.append(data[1::2], np.zeros(len(data) % 2, UINT8)) << 4
        put(data)
    file.write(digest.digest())


def read(data: Any, name: str) -> tuple[bytes, Callable[[dict[str, Any]], Array]]:
    """The header, and what gives the array for an entry. Only those of int4 are copied."""
    start = bytes(data[: _PREAMBLE.size])
    if not start or not MAGIC.startswith(start[: len(MAGIC)]):
        raise FileError(f"{name} is not a stratagemm module" if start else f"{name} is empty")
    if len(start) < _PREAMBLE.size:
        raise FileError(f"{name} is truncated: it has only {len(start)} bytes")
    _, version, header_bytes, size = _PREAMBLE.unpack(start)
    if version > VERSION:
        raise FileError(
            f"{name} has format version {version}, which is newer than {VERSION}. Upgrade stratagemm"
        )
    if len(data) < size:
        raise FileError(f"{name} is truncated: it has {len(data)} of its {size} bytes")
    body = memoryview(data)[:-_DIGEST_BYTES]
    if hashlib.sha256(body).digest() != bytes(data[-_DIGEST_BYTES:]):
        raise FileError(f"{name} has been altered or damaged: its checksum does not match")
    if header_bytes > MAX_HEADER_BYTES:
        raise FileError(f"{name} has a header above the limit of {MAX_HEADER_BYTES} bytes")
    stored = np.frombuffer(body, UINT8)[_aligned(_PREAMBLE.size + header_bytes) :]

    def array(entry: dict[str, Any]) -> Array:
        shape, dtype = resolve(as_shape(entry["shape"], "an array"), {}), as_dtype(entry["dtype"], "an array")
        offset, count = entry["offset"], _stored_bytes(shape, dtype)
        if offset % ALIGNMENT or not 0 <= offset <= len(stored) - count:
            raise ValueError(f"an array at {offset} is out of place")
        part = stored[offset : offset + count]
        return split_int4(part, shape) if dtype == INT4 else part.view(dtype).reshape(shape)

    return bytes(body[_PREAMBLE.size : _PREAMBLE.size + header_bytes]), array


def contents(path: Any) -> Array:
    """They are read, not mapped, so that nothing that later happens to the file can reach them."""
    try:
        with open(path, "rb") as file:
            is_ours = file.read(len(MAGIC)) == MAGIC
            file.seek(0)
            return np.fromfile(file, UINT8, -1 if is_ours else _PREAMBLE.size)
    except MemoryError:
        raise OutOfMemoryError(f"{os.fspath(path)} does not fit in memory") from None
    except OSError as error:
        signals.raise_if_timeout(error)
        raise FileError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from None


def starts_like_one(path: Any) -> bool:
    with signals.suppress_system_errors(), open(path, "rb") as file:
        return file.read(1) == MAGIC[:1]
    return False


@contextlib.contextmanager
def replacing(path: Any) -> Iterator[BinaryIO]:
    """A new file beside the path, which takes its place only when it is whole and on disk."""
    final = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(final), f".stratagemm-{secrets.token_hex(8)}.draft")
    try:
        if os.path.exists(final) and not os.path.isfile(final):
            raise OSError(0, "it is not a regular file")
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(final, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, final)
    except OSError as error:
        signals.raise_if_timeout(error)
        raise FileError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
    finally:
        with signals.suppress_system_errors():
            os.unlink(draft)
