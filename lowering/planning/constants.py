"""A module's constants, read when first needed and kept only in the forms that its kernels use."""

import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from ...core import arrays
from ...core.dtypes import Array, DType
from ...core.packing import Format, PackedWeights, Parts, pack, unpack
from ...core.sizes import dense_strides
from ...runtime import workspace
from ...runtime.program import aligned

_SMALL_BYTES = 2**16  # a module with no more weights than this does not cost a huge page
_SLAB_BYTES = 64 * 2**20  # only what is touched takes memory

PackedKey = tuple[int, tuple[int, ...], tuple[int, ...], Format]  # a view's offset, shape and strides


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
        self,
        load: Callable[[], Array],
        only_multiplied: bool = False,
        lasting: bool = False,
        weights: PackedWeights | None = None,
    ) -> None:
        """One that is not `lasting` belongs to a single plan. `weights` is it as the user packed it."""
        self._load: Callable[[], Array] | None = load
        self.only_multiplied, self.lasting, self.weights = only_multiplied, lasting, weights
        self._like: tuple[tuple[int, ...], DType] | None = None  # its shape and dtype, once it has been read
        self._dense: Array | None = None
        self._packed: dict[PackedKey, Array] = {}

    def dense(self) -> Array:
        if self._dense is None:
            self._dense = self._read()
            if self.weights:  # all the plans for them share one copy
                self._dense = self.weights.kept.setdefault("dense", self._dense)
        return self._dense

    def kept(self, key: PackedKey | None) -> Array | None:
        """A packed form, or for None the dense one, if it has been made."""
        return self._dense if key is None else self._packed.get(key)

    def passing(self) -> Array:
        """Its elements, without keeping them."""
        return self._read() if self._dense is None else self._dense

    @functools.cached_property
    def magnitude(self) -> int:
        """Of its largest element, if it holds integers."""
        values = self.passing()
        return max(int(values.max(initial=0)), -int(values.min(initial=0)))

    def is_whole(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
        """Whether this view is just the weights that the user packed."""
        weights = self.weights
        if not weights or offset or shape != weights.shape[weights.shape[:-2] == (1,) :]:
            return False
        dense = dense_strides(shape, weights.value_dtype.itemsize)
        return all(size < 2 or own == other for size, own, other in zip(shape, strides, dense, strict=True))

    def packed(
        self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], form: Format, slabs: Slabs
    ) -> Array:
        """The strips of a matrix within the constant, or of a stack of them."""
        if self.weights and self.is_whole(offset, shape, strides):
            return self.weights.strips(form)
        key = offset, shape, strides, form
        if key not in self._packed:
            source = self.passing()
            self._packed[key] = pack(
                Parts(np.ndarray(shape, source.dtype, source, offset, strides)), form, slabs.take
            )
        return self._packed[key]

    def shared_through(self, pool: Pool) -> Constant:
        """An equal one from the pool, or this if it is the first. Packed weights are shared already."""
        if self.weights:
            return self
        source = self.passing()
        return pool.setdefault((digest(source), source.shape, source.dtype, self.only_multiplied), self)

    def forget_forms(self) -> None:
        """For when no program uses them."""
        self._dense, self._packed = None, {}

    def release_source(self) -> None:
        """It may be a file, or a second copy. If the packed forms hold every element, only they are kept."""
        if self.weights or self._load is None:
            return
        if not self._lossless_form():
            self.dense()
        self._load = None

    def _lossless_form(self) -> PackedKey | None:
        if not (self.only_multiplied and self._like):
            return None
        dtype = self._like[1]
        return next((key for key in list(self._packed) if _holds(key[-1].dtype, dtype)), None)

    def _read(self) -> Array:
        if self._load is not None:
            array = self._load()
            self._like = array.shape, array.dtype
            return array
        key = self._lossless_form()
        assert key
        assert self._like
        offset, sides, strides, form = key
        whole = np.zeros(*self._like)
        values = unpack(self._packed[key], form, *sides[-2:]).values
        np.ndarray(sides, whole.dtype, whole, offset, strides)[...] = (
            values if whole.dtype.kind == "c" else values.real
        )
        return whole


Pool = weakref.WeakValueDictionary[Hashable, Constant]


def digest(array: Array) -> bytes:
    return hashlib.sha256(arrays.as_bytes(array)).digest()


def _holds(wide: DType, dtype: DType) -> bool:
    """NumPy calls the cast of 64-bit integers to doubles safe."""
    return wide == dtype or (
        np.can_cast(dtype, wide) and wide.itemsize > dtype.itemsize and dtype.itemsize < 8
    )
