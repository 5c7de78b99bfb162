"""The operators. Given graph values they add a node. Given arrays they run at once."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from numpy.typing import DTypeLike

from ...core import arrays
from ...core.dtypes import as_dtype, promoted
from ...core.errors import ArgumentError, Error
from ...core.target import TargetLike
from ...graph import reference
from ...graph.ir import Graph
from ...graph.ops import attention as attending
from ...graph.ops import einsum as contracting
from ...graph.ops import groups, indexing, integers, layout, pointwise, products, reductions
from ...graph.value import Value
from ..tracing import numbers
from ..tracing.tracers import Tracer
from .call_cache import operator
from .dispatch import DEFAULT_TARGET as LLVM
from .dispatch import call, graph_of, needed, parsed, scalar, weak

_MOST_PIECES = 256


@operator
def matmul(
    a: Any, b: Any, *, out_dtype: DTypeLike | None = None, out: Any = None, target: TargetLike = LLVM
) -> Any:
    """`a @ b` by NumPy's rules: any rank, broadcasting, vectors and type promotion."""
    return call(products.matmul, (a, needed(b)), (out_dtype,), out, target)


@operator
def batch_matmul(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    out: Any = None,
    target: TargetLike = LLVM,
) -> Any:
    """Multiplies two stacks of matrices, each of rank 3. Either batch may be 1."""
    options = transpose_a, transpose_b, out_dtype
    return call(products.batch_matmul, (a, needed(b)), options, out, target)


@operator
def dense(
    x: Any, w: Any, *, out_dtype: DTypeLike | None = None, out: Any = None, target: TargetLike = LLVM
) -> Any:
    """`x @ w.T`, with `w` as [units, depth]."""
    return call(products.dense, (x, needed(w)), (out_dtype,), out, target)


@operator
def einsum(
    subscripts: Any, *operands: Any, optimize: Any = True, out: Any = None, target: TargetLike = LLVM
) -> Any:
    """As `np.einsum`, in the cheapest order whatever `optimize` is. Labels may follow each operand."""
    if not isinstance(subscripts, str):
        subscripts, operands = _interleaved((subscripts, *operands))
    if not operands:
        raise ArgumentError("einsum was given no operands")
    return call(_einsum, [needed(operand) for operand in operands], (subscripts,), out, target)


def _einsum(*arguments: Any) -> Value:
    return contracting.einsum(arguments[-1], *arguments[:-1])


def _interleaved(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    letters: dict[Any, str] = {**dict(enumerate(string.ascii_uppercase + string.ascii_lowercase)), ...: "..."}
    paired = len(arguments) // 2 * 2
    try:
        texts = [
            "".join(letters[label] for label in labels)
            for labels in (*arguments[1:paired:2], *arguments[paired:])
        ]
    except TypeError, KeyError, Error:
        raise ArgumentError(
            "einsum takes subscripts as a string, or after each operand as a list of 0 to 51 and ..."
        ) from None
    return "->".join([",".join(texts[: paired // 2]), *texts[paired // 2 :]]), arguments[:paired:2]


@operator
def segment_matmul(
    x: Any,
    w: Any,
    offsets: Any,
    *,
    out_dtype: DTypeLike | None = None,
    out: Any = None,
    target: TargetLike = LLVM,
) -> Any:
    """Rows `offsets[i]:offsets[i + 1]` of `x` times the matrix `w[i]`. Any other rows give zeros."""
    return call(groups.segment_matmul, (x, needed(w), needed(offsets)), (out_dtype,), out, target)


@operator
def integer_matmul(
    a: Any,
    b: Any,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    *,
    out: Any = None,
    target: TargetLike = LLVM,
) -> Any:
    """`(a - a_zero_point) @ (b - b_zero_point)` for int8 or uint8 operands, exactly, in int32.

    A zero point is one number, or one for each row of `a` as [m, 1], or for each column of `b` as [n].
    """
    return call(integers.integer_matmul, (a, needed(b), a_zero_point, b_zero_point), (), out, target)


@operator
def requantize(
    x: Any,
    scale: Any,
    zero_point: Any = 0,
    dtype: DTypeLike = "int8",
    *,
    out: Any = None,
    target: TargetLike = LLVM,
) -> Any:
    """`x * scale + zero_point`, rounded once with ties to even, and clipped to the range of `dtype`."""
    return call(integers.requantize, weak((x, needed(scale), needed(zero_point))), (dtype,), out, target)


@operator
def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
    target: TargetLike = LLVM,
) -> Any:
    """softmax(q k' scale + mask) v, on [batch, heads, length, depth].

    Key heads may be fewer than query heads. A boolean mask is true where a key may be seen, and a query
    that sees no key gives zeros.
    """
    return call(attending.attention, (q, needed(k), needed(v), mask), (causal, scalar(scale)), out, target)


@operator
def softmax(x: Any, axis: int = -1, *, out: Any = None, target: TargetLike = LLVM) -> Any:
    return call(reductions.softmax, (x,), (axis,), out, target)


@operator
def log_softmax(x: Any, axis: int = -1, *, out: Any = None, target: TargetLike = LLVM) -> Any:
    return call(reductions.log_softmax, (x,), (axis,), out, target)


@operator
def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    out: Any = None,
    target: TargetLike = LLVM,
) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis."""
    return call(reductions.layer_norm, (x, weight, bias), (scalar(eps, least=0),), out, target)


@operator
def rms_norm(
    x: Any, weight: Any = None, eps: float | None = None, *, out: Any = None, target: TargetLike = LLVM
) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight, over the last axis. eps defaults to the dtype's epsilon."""
    return call(reductions.rms_norm, (x, weight), (scalar(eps, least=0),), out, target)


@operator
def cumsum(x: Any, axis: int | None = None, *, out: Any = None, target: TargetLike = LLVM) -> Any:
    return call(reductions.cumsum, (x,), (axis,), out, target)


@operator
def gelu(x: Any, approximate: str = "none", *, out: Any = None, target: TargetLike = LLVM) -> Any:
    return call(pointwise.gelu, (x,), (approximate,), out, target)


@operator
def clip(x: Any, min: Any = None, max: Any = None, *, out: Any = None, target: TargetLike = LLVM) -> Any:
    operands = (x, min, max) if pointwise.is_number(numbers.peek(x)) else weak((needed(x), min, max))
    return call(pointwise.clip, operands, (), out, target)


@operator
def astype(x: Any, dtype: DTypeLike, *, out: Any = None, target: TargetLike = LLVM) -> Any:
    return call(pointwise.cast, (x,), (dtype,), out, target)


@operator
def take(x: Any, indices: Any, axis: int | None = None, *, out: Any = None, target: TargetLike = LLVM) -> Any:
    """As `np.take`. An index outside the axis raises."""
    return call(indexing.take, (x, needed(indices)), (axis,), out, target)


@operator
def take_along_axis(
    x: Any, indices: Any, axis: int = -1, *, out: Any = None, target: TargetLike = LLVM
) -> Any:
    return call(indexing.take_along_axis, (x, needed(indices)), (axis,), out, target)


@operator
def concat(pieces: Sequence[Any], axis: int = 0, *, out: Any = None, target: TargetLike = LLVM) -> Any:
    if not isinstance(pieces, tuple | list) or not pieces:
        raise ArgumentError(f"concat takes a list of one or more tensors, got {type(pieces).__name__}")
    pieces = [needed(piece) for piece in pieces]
    if len(pieces) <= _MOST_PIECES or graph_of(pieces):
        return call(_concat, pieces, (axis, None), out, target)
    # A program takes only so many arrays. Like groups of them share one.
    pieces = [arrays.view(piece, "a piece", anywhere=True) for piece in pieces]
    dtype, size = promoted(*{as_dtype(piece.dtype, "concat") for piece in pieces}), _MOST_PIECES // 4
    parts = (pieces[start : start + size] for start in range(0, len(pieces), size))
    joined = [call(_concat, part, (axis, dtype), None, parsed(target)) for part in parts]
    return concat(joined, axis, out=out, target=target)


def _concat(*arguments: Any) -> Value:
    *pieces, axis, dtype = arguments
    return indexing.concat([x if dtype is None else x.astype(dtype) for x in pieces], axis)


class Reduction(Protocol):
    def __call__(
        self, x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None, target: TargetLike = LLVM
    ) -> Any: ...


def reduction(kind: str) -> Reduction:
    def function(
        x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None, target: TargetLike = LLVM
    ) -> Any:
        return call(reductions.reduce, (x,), (kind, axis, keepdims), out, target)

    return operator(_named(function, kind, f"As `np.{kind}`."))


def elementwise(name: str, op: str | None = None) -> Callable[..., Any]:
    """`op` is the name in the graph, where that differs."""
    apply = functools.partial(pointwise.apply, op or name)

    def function(*operands: Any, out: Any = None, target: TargetLike = LLVM) -> Any:
        if not operands:
            raise ArgumentError(f"{name} was given no operands")
        return call(apply, weak([*map(needed, operands)], 1 if name == "power" else None), (), out, target)

    return operator(_named(function, name, f"Pointwise {name}, with NumPy's broadcasting and promotion."))


def viewing(op: Callable[..., Value]) -> Callable[..., Any]:
    """On an array, the graph's rule checks the arguments and NumPy makes the view."""

    def function(x: Any, *arguments: Any, **named: Any) -> Any:
        if type(x) is Tracer:
            return x.viewed(op, *arguments, **named)
        arguments, named = numbers.settled((arguments, named))
        if type(x) is Value:
            return op(x, *arguments, **named)
        array = arrays.view(x, "x")
        node = op(Graph().input("x", array.shape), *arguments, **named)
        return reference.compute(node, [array], {}) if node.operands else array

    return _named(function, op.__name__, f"As `np.{op.__name__}`.")


def _named[Function: Callable[..., Any]](function: Function, name: str, doc: str) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__module__ = doc, __name__.partition(".")[0]
    return function


transpose, reshape, squeeze = viewing(layout.transpose), viewing(layout.reshape), viewing(layout.squeeze)
expand_dims, broadcast_to = viewing(layout.expand_dims), viewing(layout.broadcast_to)
