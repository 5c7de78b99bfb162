"""cuBLAS's batched products and solves. It is column-major, so each call is put in those terms."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HALVES, INT8, INT32, DType
from ...core.gpus import GPU
from ...runtime.cuda.device import Device
from ...runtime.cuda.program import Enqueue, LibraryCall
from ...schedules.common.problem import Axis, Operand, Product, Products, Routine
from ..implementation import LIBRARY_PRIORITY, Implementation, OnDevice
from . import calling
from .nvidia import Api

COMPLEX64, COMPLEX128 = np.dtype("complex64"), np.dtype("complex128")
_LETTERS = {FLOAT32: "S", FLOAT64: "D", COMPLEX64: "C", COMPLEX128: "Z"}
_STRIDED, _GROUPED = "GemmStridedBatchedEx_64", "GemmGroupedBatchedEx_64"
_GEMV, _TRSM, _SINGLE_TRSM = "gemvStridedBatched_64", "trsmBatched_64", "trsm_v2_64"
_MOST_BATCHED_ROWS = 512  # the batched solve is meant for small matrices
_LEAST_COPIED_SIDE = 32  # of an int8 product that repays a copy of an operand
_SIGNATURES = {
    "GetProperty": "ip",
    "Create_v2": "p",
    "SetMathMode": "pi",
    "SetStream_v2": "pp",
    "SetPointerMode_v2": "pi",
    _STRIDED: "piilllppillpillppilllii",
    _GROUPED: "ppppppppippipppiplpi",
    **{letter + _GEMV: "pillppllpllpplll" for letter in _LETTERS.values()},
    **{letter + _TRSM: "piiiillpplpll" for letter in _LETTERS.values()},
    **{letter + _SINGLE_TRSM: "piiiillpplpl" for letter in _LETTERS.values()},
}
API = Api("cuBLAS", _SIGNATURES, "GetStatusName", optional=_GROUPED)
LIBRARY = API.library

_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, INT8: 3, COMPLEX64: 4, COMPLEX128: 5, INT32: 10, BFLOAT16: 14}
_SUMS = {FLOAT32: 68, COMPLEX64: 68, FLOAT64: 70, COMPLEX128: 70, INT32: 72}  # none of these allows TF32
_NO_HALF_SUMS, _DEFAULT_ALGORITHM = 16, -1


def _handle() -> int | None:
    handle = API.created("Create_v2")
    API.call("SetMathMode", handle, _NO_HALF_SUMS)
    return handle


def _queuing(
    device: Device, name: str, calls: Sequence[Sequence[Any]], factors_on_device: bool, keeps: object = None
) -> Enqueue:
    """An array among a call's arguments is passed by its address."""
    handle = API.handle(device, _handle)
    passed = [[x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments] for arguments in calls]

    def enqueue(stream: int, _: object = (calls, keeps)) -> None:
        API.call("SetStream_v2", handle, stream)
        API.call("SetPointerMode_v2", handle, factors_on_device)
        for arguments in passed:
            API.call(name, handle, *arguments)

    return enqueue


class Stored(NamedTuple):
    transposed: bool
    leading: int


def _stored(operand: Operand, rows: int, columns: int) -> Stored | None:
    """How a matrix lies, in column-major terms."""
    if leading := calling.leading(operand.T, columns, rows):
        return Stored(False, leading)
    return Stored(True, leading) if (leading := calling.leading(operand, rows, columns)) else None


def _matrices(p: Product) -> list[Any]:
    return [_stored(*each) for each in ((p.a, p.m, p.k), (p.b, p.k, p.n), (p.c, p.m, p.n))]


def _by_columns(p: Product) -> Product:
    """C cannot be transposed, so a row-major one is had as B' A'."""
    return p if calling.leading(p.c.T, p.n, p.m) else p.transposed()


def _runs(
    axes: Sequence[Axis], addresses: Sequence[int], dtypes: Sequence[DType]
) -> Iterator[tuple[list[int], list[int], int]]:
    """Along the longest axis that goes forwards: the first addresses, strides in elements, and length."""
    forwards = [axis for axis in axes if min(axis.strides) >= 0]
    run = max(forwards, key=lambda axis: axis.extent, default=Axis(1, (0,) * len(addresses)))
    strides = [stride // dtype.itemsize for stride, dtype in zip(run.strides, dtypes, strict=False)]
    for starts in _items([axis for axis in axes if axis is not run], addresses).tolist():
        yield starts, strides, run.extent


def _items(axes: Sequence[Axis], addresses: Sequence[int]) -> Any:
    """A row of addresses for each item."""
    items = np.array([addresses], np.int64)
    for extent, strides in axes:
        items = (items[:, None] + np.outer(range(extent), strides[: len(addresses)])).reshape(
            -1, len(addresses)
        )
    return items


def _rejects(product: Product) -> str | None:
    p = _by_columns(product.arranged())
    a, b, c, sums = p.a.dtype, p.b.dtype, p.c.dtype, p.dtype
    if a != b or not (
        a == sums in _LETTERS or (a in HALVES and sums == FLOAT32) or (a, sums) == (INT8, INT32)
    ):
        return f"it has no product of {a} and {b} in {sums}"
    if not (p.m and p.n and p.k):
        return None
    for name, stored in zip(product.arranged().order, _matrices(product.arranged()), strict=False):
        if stored is None:
            return f"the {('first operand', 'second operand', 'result')[name]} has no leading dimension"
    if a == INT8:
        numbers = p.m, p.k, *(x.leading for x in _matrices(p)), *(x for axis in p.axes for x in axis.strides)
        if not p.aligned or any(number % 4 for number in numbers):
            return "its int8 product needs sizes, strides and addresses that are multiples of 4"
    if any(min(axis.strides) < 0 for axis in p.axes):
        return "a batch goes backwards through memory"
    rounds = c == a in HALVES and p.epilogue and p.epilogue.ops == ["cast"]
    return "it has no such epilogue" if p.epilogue and not rounds else None


def _rejects_member(p: Product) -> str | None:
    if (binding := LIBRARY.if_open()) and _GROUPED not in binding.symbols:
        return f"{binding.title} has no grouped product"
    if not (p.a.dtype == p.c.dtype in (*HALVES, FLOAT32, FLOAT64)):
        return "its grouped product takes real floats, and gives the operands' dtype"
    if p.a.dtype in HALVES and not p.aligned:
        return "its grouped product of 16-bit floats needs addresses that are multiples of 16"
    return _rejects(p)


def _wants_k_contiguous(p: Product) -> bool:
    """int8 reaches the tensor cores only so."""
    arranged = p.arranged()
    return p.a.dtype == INT8 and min(arranged.m, arranged.n) >= _LEAST_COPIED_SIDE


def _strided(product: Product, _: GPU) -> LibraryCall:
    p = _by_columns(product.arranged())
    dtypes = p.a.dtype, p.b.dtype, p.c.dtype
    (a, b, c), (one, zero) = _matrices(p), np.array([[1], [0]], p.dtype)

    def bind(device: Device, addresses: Sequence[int]) -> Enqueue:
        calls = []
        for starts, strides, length in _runs(p.axes, addresses, dtypes):
            x, y, z = zip(
                starts, map(_TYPES.get, dtypes), (a.leading, b.leading, c.leading), strides, strict=True
            )
            sizes = a.transposed, b.transposed, p.m, p.n, p.k
            calls.append((*sizes, one, *x, *y, zero, *z, length, _SUMS[p.dtype], _DEFAULT_ALGORITHM))
        return _queuing(device, _STRIDED, calls, factors_on_device=False)

    return LibraryCall(bind, p.order)


def _grouped(group: Products, _: GPU) -> LibraryCall:
    """Each member is a group of one."""
    members = [_by_columns(member) for member in group.members]
    first, count = members[0], len(members)
    stored = np.array([_matrices(member) for member in members], np.int64).T
    flags, leading = np.ascontiguousarray(stored[0], np.int32), np.ascontiguousarray(stored[1])
    sizes = np.array([(member.m, member.n, member.k) for member in members], np.int64).T.copy()
    ones, zeros, code = np.ones(count, first.dtype), np.zeros(count, first.dtype), _TYPES[first.c.dtype]

    def bind(device: Device, addresses: Sequence[int]) -> Enqueue:
        tables = [device.table(addresses[index::3]) for index in range(3)]
        a, b, c = ((table.address, code, steps) for table, steps in zip(tables, leading, strict=True))
        call = (
            *flags[:2],
            *sizes,
            ones,
            *a,
            *b,
            zeros,
            *c,
            count,
            np.ones(count, np.int64),
            _SUMS[first.dtype],
        )
        return _queuing(device, _GROUPED, [call], False, tables)

    order = itertools.chain(*([3 * number + index for index in x.order] for number, x in enumerate(members)))
    return LibraryCall(bind, tuple(order), replays=False)  # it reads arrays on the host


def _gemv(routine: Routine, device: Device, addresses: Sequence[int]) -> Enqueue:
    (m, _, k), (matrix, *vectors), size = routine.sizes, routine.operands, routine.dtype.itemsize
    stored, alpha, calls = _stored(matrix, m, k), addresses[3], []
    assert stored
    steps = stored.leading, *(vector.row_stride // size for vector in vectors)
    for starts, strides, length in _runs(routine.axes, addresses[:3], [routine.dtype] * 3):
        a, x, y = zip(starts, steps, strides, strict=True)
        calls.append(
            (
                stored.transposed,
                *((k, m) if stored.transposed else (m, k)),
                alpha,
                *a,
                *x,
                alpha + size,
                *y,
                length,
            )
        )
    return _queuing(device, _LETTERS[routine.dtype] + _GEMV, calls, factors_on_device=True)


def _trsm(routine: Routine, device: Device, addresses: Sequence[int]) -> Enqueue:
    """A row-major X is had from X' A' = B', which is a solve on the right."""
    (m, n, _), (matrix, result) = routine.sizes, routine.operands
    a, x = _stored(matrix, m, m), _stored(result, m, n)
    assert a
    assert x
    items = _items(routine.axes, addresses[:2])
    flags = x.transposed, (routine.triangle < 0) != a.transposed, a.transposed != x.transposed, routine.unit
    settings = (*flags, *((n, m) if x.transposed else (m, n)), addresses[2])
    name = _LETTERS[routine.dtype] + _trsm_name(routine)
    if name.endswith(_SINGLE_TRSM):
        calls = [(*settings, first, a.leading, second, x.leading) for first, second in items.tolist()]
        return _queuing(device, name, calls, factors_on_device=True)
    tables = [device.table(column.copy()) for column in items.T]
    call = (*settings, tables[0].address, a.leading, tables[1].address, x.leading, len(items))
    return _queuing(device, name, [call], True, tables)


def _trsm_name(routine: Routine) -> str:
    return _SINGLE_TRSM if routine.batch == 1 or routine.sizes[0] > _MOST_BATCHED_ROWS else _TRSM


def _routine_row(
    op: str, name: Callable[[Routine], str], bind: Callable[[Routine, Device, Sequence[int]], Enqueue]
) -> Implementation:
    def launch(routine: Routine, _: GPU) -> LibraryCall:
        return LibraryCall(functools.partial(bind, routine), tuple(range(len(routine.operands) + 1)))

    return _row(op, lambda _: None, lambda routine: _LETTERS[routine.dtype] + name(routine), launch)


def _row(
    op: str, rejects: Callable[[Any], str | None], name: Callable[[Any], str], launch: Any
) -> Implementation:
    return Implementation(
        f"{op}.cublas",
        LIBRARY_PRIORITY,
        lambda problem, _: rejects(problem),
        lambda problem, _: API.summary(name(problem)),
        OnDevice(launch),
        "cuda",
    )


ROWS = (
    replace(
        _row("batch_matmul", _rejects, lambda _: _STRIDED, _strided), wants_k_contiguous=_wants_k_contiguous
    ),
    _row(
        "grouped_matmul",
        lambda problem: _rejects_member(problem.members[0] if isinstance(problem, Products) else problem),
        lambda _: _GROUPED,
        _grouped,
    ),
    _row("segment_matmul", lambda _: "it needs sizes on the CPU, and the offsets are on the GPU", str, None),
    _routine_row("gemv_batch", lambda _: _GEMV, _gemv),
    _routine_row("trsm_batch", _trsm_name, _trsm),
)
