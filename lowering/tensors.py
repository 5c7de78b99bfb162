"""Where each value of a graph lies in one call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.dtypes import Array, DType
from ..schedules.problem import Axis, Operand, merged


@dataclass(frozen=True, eq=False)
class Storage:
    """An array of the call, a constant, or (with neither) bytes of the arena."""

    array: int | None = None
    constant: Array | None = None
    size: int = 0


@dataclass(frozen=True)
class Tensor:
    storage: Storage
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # For each axis, whether these are the same in every call.
    fixed_sizes: tuple[bool, ...]
    fixed_strides: tuple[bool, ...]

    def view(self, axes: Sequence[int | None]) -> "Tensor":
        """Axis i is this tensor's `axes[i]`, or a new one of length 1 for None."""
        return replace(
            self,
            shape=tuple(1 if axis is None else self.shape[axis] for axis in axes),
            strides=tuple(0 if axis is None else self.strides[axis] for axis in axes),
            fixed_sizes=tuple(axis is None or self.fixed_sizes[axis] for axis in axes),
            fixed_strides=tuple(axis is None or self.fixed_strides[axis] for axis in axes),
        )

    def unview(self, axes: Sequence[int | None], rank: int) -> "Tensor":
        """The tensor of this rank whose view by `axes` is this one."""
        return self.view([axes.index(axis) if axis in axes else None for axis in range(rank)])

    def transposed(self) -> "Tensor":
        rank = len(self.shape)
        return self.view([*range(rank - 2), rank - 1, rank - 2])

    def with_rank(self, rank: int) -> "Tensor":
        return self.view([None] * (rank - len(self.shape)) + [*range(len(self.shape))])

    def broadcast(self, leading: tuple[int, ...], kept: int) -> "Tensor":
        """Stretches all but the last `kept` axes to these sizes."""
        tensor, rank = self.with_rank(len(leading) + kept), len(leading)
        strides = (
            stride * (size != 1) for size, stride in zip(tensor.shape[:rank], tensor.strides, strict=False)
        )
        return replace(
            tensor, shape=leading + tensor.shape[rank:], strides=(*strides, *tensor.strides[rank:])
        )

    def matrix(self) -> Operand:
        return Operand.of(self.dtype, self.shape, self.strides, all(self.fixed_strides[-2:]))


def batch_axes(tensors: Sequence[Tensor]) -> tuple[Axis, ...]:
    """The batch of stacks that share one, in the order in which the last of them lies in memory."""
    extents = tensors[-1].shape[:-2]
    axes = [
        Axis(size, tuple(tensor.strides[axis] for tensor in tensors)) for axis, size in enumerate(extents)
    ]
    return merged(sorted(axes, key=lambda axis: -abs(axis.strides[-1])), len(tensors))
