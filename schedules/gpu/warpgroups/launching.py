"""Which products the form takes, and their tensor maps."""

from collections.abc import Sequence

from ....codegen.formulas import Formula
from ....codegen.grid import Grid, TensorMap
from ....codegen.hopper import ROW_BYTES, SIDE
from ....codegen.ptx import CHUNK
from ....core.dtypes import HALVES
from ....core.gpus import GPU
from ...common.numbers import dynamic, separate
from ...common.problem import Operand, Product
from ...elementwise.pointwise import Fused
from ..threads import dynamic_axes
from . import tiling as tilings
from .kernel import Schedule, Specialised
from .tiling import STRIP_ROWS

_MOST_AXES, _MOST_STRIDE, _MOST_SIZE = 5, 2**40, 2**31 - 2**10  # of a tensor map, and of its coordinates


def takes(problem: Product) -> bool:
    """float8 is left out, since `wgmma` sums it with fewer digits than float32 has."""
    p = problem.arranged()
    stores_boxes = p.c.by_rows and p.c.dtype.itemsize in (2, 4) and not p.n * p.c.dtype.itemsize % CHUNK
    loads_boxes = p.a.dtype in HALVES and all(x.by_rows or x.by_columns for x in (p.a, p.b))
    if not (stores_boxes and loads_boxes and p.aligned and p.k) or p.triangle:
        return False
    return all(map(_is_valid, _tensor_maps(p, (SIDE, SIDE))))


def _is_valid(tensor_map: TensorMap) -> bool:
    sizes_fit = len(tensor_map.sizes) <= _MOST_AXES and max(tensor_map.sizes) < _MOST_SIZE
    return sizes_fit and all(
        0 < stride < _MOST_STRIDE and not stride % CHUNK for stride in tensor_map.strides
    )


def launch(problem: Product, gpu: GPU) -> Grid:
    p = problem.arranged()
    tiling = tilings.choose(p, gpu.multiprocessors)
    transposed = not p.a.by_rows, not p.b.by_columns
    places = tiling.rows, tiling.columns // tiling.cluster
    box_rows = tuple(SIDE if flag else count for flag, count in zip(transposed, places, strict=True))
    schedule = Schedule(
        m=dynamic(p.m),
        n=dynamic(p.n),
        k=dynamic(p.k),
        total=dynamic(tiling.count(p)),
        axes=dynamic_axes(p.axes),
        batched=tuple(_own_axes(p, position) for position in range(3)),
        dtype=p.a.dtype,
        transposed=transposed,
        epilogue=Fused.of(p.epilogue or Formula((p.dtype,)), p.extras),
        tiling=tiling,
    )
    numbers, arguments = separate(schedule)
    clusters = min(tiling.count(p), gpu.multiprocessors // tiling.cluster)
    kernel = Specialised(numbers, len(p.order))
    return Grid(kernel, p.order, arguments, clusters * tiling.cluster, tensor_maps=_tensor_maps(p, box_rows))


def _own_axes(p: Product, position: int) -> tuple[int, ...]:
    """Those of the batch along which an operand is not shared."""
    return tuple(index for index, axis in enumerate(p.axes) if axis.strides[position])


def _tensor_maps(p: Product, box_rows: Sequence[int]) -> tuple[TensorMap, ...]:
    return (
        _tensor_map(p, 0, p.a, p.m, p.k, box_rows[0]),
        _tensor_map(p, 1, p.b.T, p.n, p.k, box_rows[1]),
        _tensor_map(p, 2, p.c, p.m, p.n, STRIP_ROWS),
    )


def _tensor_map(p: Product, position: int, x: Operand, rows: int, columns: int, box_rows: int) -> TensorMap:
    if not x.by_rows:
        x, rows, columns = x.T, columns, rows
    axes = [p.axes[index] for index in _own_axes(p, position)]
    return TensorMap(
        position,
        x.dtype.itemsize,
        sizes=(columns, rows, *(axis.extent for axis in axes)),
        strides=(x.row_stride if rows > 1 else CHUNK, *(axis.strides[position] for axis in axes)),
        box=(ROW_BYTES // x.dtype.itemsize, box_rows, *[1] * len(axes)),
    )
