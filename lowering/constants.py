"""A module's constants, read when first needed and kept only in the forms that its kernels use."""

from collections.abc import Callable

import numpy as np

from ..core.dtypes import Array, DType
from ..runtime import workspace
from ..runtime.program import aligned

_SMALL_BYTES = 2**16  # a module with no more weights than this does not cost a huge page
_SLAB_BYTES = 64 * 2**20  # only what is touched takes memory


class Slabs:
    """Hands out memory in order, so that small weights share huge pages."""

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)
        self._given = 0

    def take(self, size: int) -> Array:
        if size > self._free.size:
            self._free = workspace.allocate(
                max(size, _SLAB_BYTES if self._given + size > _SMALL_BYTES else _SMALL_BYTES)
            )
        taken, self._free = self._free[:size], self._free[aligned(size) :]
        self._given += size
        return taken


class Constant:
    def __init__(
        self, load: Callable[[], Array], only_multiplied: bool = False, lasting: bool = False
    ) -> None:
        """One that is not `lasting` belongs to a single plan."""
        self._load: Callable[[], Array] | None = load
        self.only_multiplied, self.lasting = only_multiplied, lasting
        self._dense: Array | None = None
        self._packed: dict[tuple[object, ...], Array] = {}

    def dense(self) -> Array:
        if self._dense is None:
            self._dense = self._read()
        return self._dense

    def packed(
        self,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
        width: int,
        slabs: Slabs,
    ) -> Array:
        """One matrix within the constant, as strips of `width` columns. The last is padded with zeros."""
        key = offset, shape, strides, dtype, width
        if key not in self._packed:
            source, (rows, columns) = self._read() if self._dense is None else self._dense, shape
            matrix: Array = np.ndarray(shape, source.dtype, source, offset, strides)
            whole, strips = columns // width, -(-columns // width)
            packed = (
                slabs.take(strips * rows * width * dtype.itemsize).view(dtype).reshape(strips, rows, width)
            )
            packed[:whole] = matrix[:, : whole * width].reshape(rows, whole, width).swapaxes(0, 1)
            packed[whole:, :, : columns % width] = matrix[:, whole * width :]
            self._packed[key] = packed
        return self._packed[key]

    def release_source(self, least_bytes: int) -> None:
        """For when no other form can ever be asked for."""
        if self.only_multiplied and sum(packed.nbytes for packed in self._packed.values()) >= least_bytes:
            self._load = None

    def _read(self) -> Array:
        assert self._load is not None, "the source is released only when every use is packed"
        return self._load()
