"""Holds a node that was not made by an operator, as one from a file, to its op's rules.

What cannot be settled until the named sizes are known becomes one of the graph's conditions.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.dtypes import COMPUTED, FLOAT32, FLOAT64, INT64, widened
from ..core.errors import ShapeError
from ..core.sizes import Shape
from ..core.symbols import Size, Symbol
from . import attention, blas, layout, lines, pointwise, products
from .ir import Graph
from .value import VIEWS, Value, sizes_of

_FLAG, _FACTOR, _SIDE, _BLANKS = (False, True), (0, 1, None), (-1, 0, 1), ("nan", "empty", "any")
_ROUTINE = {"inputs": (1, 2), "alpha": _FACTOR, "beta": _FACTOR, "triangle": _SIDE}
# Each op's attributes, with their type or their values.
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    **{
        op: {}
        for op in (*pointwise.OPS, "reshape", "broadcast", "ordered", "grouped_matmul", "segment_matmul")
    },
    **dict.fromkeys(blas.OPS, _ROUTINE),
    **{op: {"axis": int} for op in ("concat", "cumsum")},
    **{op: {"axis": int, "eps": int | float} for op in ("layer_norm", "rms_norm")},
    "view": {"axes": tuple},
    "slice": {"starts": tuple, "steps": tuple},
    "diagonal": {"first": int, "second": int},
    "sizes": {"values": tuple},
    "range": {"start": int | Symbol, "step": int},
    "gather": {"axis": int, "aligned": _FLAG},
    "batch_matmul": {"transpose_a": _FLAG, "transpose_b": _FLAG},
    "reduce": {"axis": int, "kind": ("sum", "mean", "prod", "max", "min")},
    "softmax": {"axis": int, "blanks": _BLANKS},
    "attention": {"scale": int | float, "causal": _FLAG, "hidden": int | float, "blanks": _BLANKS},
    "trsm_batch": _ROUTINE | {"held": (-1, 1), "unit": _FLAG},
    "dgmm_batch": _ROUTINE | {"right": _FLAG},
}


def check(node: Value, what: str) -> None:
    """Raises an `Error`, or for gross faults such as a missing operand any of Python's own."""
    rules = Rules(node, f"{what} ({node.op!s:.40}) breaks its op's rules")
    settings = {key: value for key, value in node.attributes.items() if (node.op, key) != ("cast", "implied")}
    rules.holds(node.op in _ATTRIBUTES and settings.keys() == _ATTRIBUTES[node.op].keys())
    for key, valid in _ATTRIBUTES[node.op].items():
        value = settings[key]
        rules.holds(
            value in valid and type(value) is not float
            if isinstance(valid, tuple)
            else isinstance(value, valid)
        )
    for size in node.shape:
        rules.at_least(size, 0)
    rules.holds(node.op not in VIEWS or node.dtype == node.operands[0].dtype)
    rules.equal(node.shape, rules.for_op()(*node.operands, **settings))


def check_names(graph: Graph) -> None:
    """Every named size must be one of the inputs'."""
    sizes = [side for condition in graph.conditions for side in (condition.left, condition.right)]
    sizes += [size for node in graph.nodes for size in sizes_of(node)]
    for size in set(sizes):
        if isinstance(size, Symbol) and not size.names() <= graph.size_names.keys():
            raise ShapeError(f"the size {size} is not made of the inputs' sizes")


class Rules:
    """Each op's method takes the operands and the attributes, and gives the shape that the node must have."""

    def __init__(self, node: Value, what: str) -> None:
        self.node, self.what, self.graph = node, what, node.graph

    def holds(self, condition: object) -> None:
        if not condition:
            raise ShapeError(self.what)

    def at_least(self, left: Size, right: Size) -> None:
        self.graph.require(left, ">=", right, self.what)

    def equal(self, left: Sequence[Size], right: Sequence[Size]) -> None:
        for pair in zip(left, right, strict=True):
            self.graph.require(pair[0], "==", pair[1], self.what)

    def fits(self, shape: Shape, whole: Shape) -> None:
        """It broadcasts to the whole."""
        self.holds(len(shape) <= len(whole))
        for size, wanted in zip(shape[::-1], whole[::-1], strict=False):
            self.equal([size], [1 if size == 1 else wanted])

    def for_op(self) -> Callable[..., Sequence[Size]]:
        op = self.node.op
        if op in pointwise.OPS or op in blas.OPS:
            return self._pointwise if op in pointwise.OPS else self._routine
        if op in lines.OPS:
            return self._along
        rule: Callable[..., Sequence[Size]] = getattr(self, f"_{op}")
        return rule

    def _pointwise(self, *operands: Value) -> Shape:
        node, dtype = self.node, operands[-1].dtype
        if node.op == "cast":
            self.holds(len(operands) == 1 and (dtype.kind != "c" or node.dtype.kind == "c"))
        else:
            arity, kinds, gives_bool = pointwise.SIGNATURES[node.op]
            self.holds(
                [x.dtype for x in operands]
                == ([bool, dtype, dtype] if node.op == "where" else [dtype] * arity)
            )
            self.holds(
                dtype == widened(dtype)
                and dtype.kind in kinds
                and node.dtype == (bool if gives_bool else dtype)
            )
        return layout.broadcast_shape(self.graph, [x.shape for x in operands], self.what)

    def _view(self, x: Value, axes: tuple[Any, ...]) -> Shape:
        kept = [axis for axis in axes if axis is not None]
        self.holds(
            len(set(kept)) == len(kept) and all(type(axis) is int and 0 <= axis < x.ndim for axis in kept)
        )
        for axis in set(range(x.ndim)) - set(kept):
            self.equal([x.shape[axis]], [1])
        return tuple(1 if axis is None else x.shape[axis] for axis in axes)

    def _reshape(self, x: Value) -> Shape:
        self.equal([layout.element_count(x.shape)], [layout.element_count(self.node.shape)])
        return self.node.shape

    def _broadcast(self, x: Value) -> Shape:
        self.fits(x.shape, self.node.shape)
        return self.node.shape

    def _ordered(self, x: Value) -> Shape:
        return x.shape

    def _slice(self, x: Value, starts: Shape, steps: tuple[int, ...]) -> Shape:
        """The planner holds each slice to its bounds."""
        self.holds(x.ndim == self.node.ndim == len(starts) == len(steps))
        self.holds(all(type(step) is int and step for step in steps))
        return self.node.shape

    def _diagonal(self, x: Value, first: int, second: int) -> Shape:
        self.holds(0 <= first < second)
        self.equal([x.shape[first]], [x.shape[second]])
        return x.shape[:second] + x.shape[second + 1 :]

    def _sizes(self, values: Shape) -> Shape:
        self.holds(self.node.dtype == INT64 and layout.element_count(self.node.shape) == len(values))
        return self.node.shape

    def _range(self, start: Size, step: int) -> Shape:
        self.holds(self.node.dtype == INT64 and abs(step) < 2**63)
        return (self.node.shape[0],)

    def _concat(self, *pieces: Value, axis: int) -> Shape:
        shape = self.node.shape
        self.holds(pieces and 0 <= axis < len(shape) and all(x.dtype == self.node.dtype for x in pieces))
        for piece in pieces:
            self.equal(piece.shape, (*shape[:axis], piece.shape[axis], *shape[axis + 1 :]))
        return (*shape[:axis], sum(piece.shape[axis] for piece in pieces), *shape[axis + 1 :])

    def _gather(self, x: Value, *indices: Value, axis: int, aligned: bool) -> Shape:
        self.holds(0 <= axis <= x.ndim - len(indices) and x.dtype == self.node.dtype)
        for index in indices:
            self.holds(index.dtype.kind in "iu")
            self.equal(index.shape, indices[0].shape)
        self.equal(x.shape[: axis * aligned], indices[0].shape[: axis * aligned])
        return (*x.shape[: 0 if aligned else axis], *indices[0].shape, *x.shape[axis + len(indices) :])

    def _along(self, x: Value, axis: int, kind: str = "", **_: Any) -> Shape:
        op = kind or self.node.op
        kinds = {"max": "biuf", "min": "biuf", "prod": "iuf", "sum": "iufc", "cumsum": "iufc", "mean": "fc"}
        self.holds(x.dtype == widened(x.dtype) == self.node.dtype and x.dtype.kind in kinds.get(op, "f"))
        self.holds(0 <= axis < x.ndim and (axis == x.ndim - 1 or not op.endswith("norm")))
        return (*x.shape[:axis], 1, *x.shape[axis + 1 :]) if kind else x.shape

    def _product(self, a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Shape:
        (a_batch, m, k), (b_batch, rows, n) = (
            products.matrices(a.shape, transpose_a),
            products.matrices(b.shape, transpose_b),
        )
        sums = self.node.dtype
        self.holds(sums in COMPUTED and (sums.kind == "c" or "c" not in (a.dtype.kind, b.dtype.kind)))
        self.equal([k], [rows])
        return (*layout.broadcast_shape(self.graph, (a_batch, b_batch), self.what), m, n)

    _batch_matmul = _product

    def _grouped_matmul(self, a: Value, b: Value) -> Shape:
        self.holds(a.ndim == b.ndim == 2)
        return self._product(a, b)

    def _segment_matmul(self, x: Value, w: Value, offsets: Value) -> Shape:
        self.holds((x.ndim, w.ndim) == (2, 3) and offsets.dtype.kind in "iu")
        self.equal(offsets.shape, [w.shape[0] + 1])
        return self._product(x, w)[1:]

    def _attention(self, q: Value, k: Value, v: Value, *masks: Value, **settings: Any) -> Shape:
        dtype, kinds = self.node.dtype, "".join(mask.dtype.kind for mask in masks)
        self.holds(dtype in (FLOAT32, FLOAT64) and kinds in ("", "b", "f", "bf"))
        self.holds(all(attention.is_read_as(x.dtype, dtype) for x in (q, k, v)))
        self.holds(all(mask.dtype in (bool, dtype) for mask in masks) and min(q.ndim, k.ndim, v.ndim) > 1)
        self.holds(all(type(x.shape[-1]) is int for x in (q, k, v)) and q.shape[-1] == k.shape[-1] != 0)
        shape = attention.node(q, k, v, masks, **settings).shape
        self.graph.nodes.pop()
        return shape

    def _routine(
        self, *operands: Value, inputs: int, beta: int | None, triangle: int, **settings: Any
    ) -> Shape:
        op, shape, (a, *others) = self.node.op, self.node.shape, operands[:inputs]
        factors, *olds = operands[inputs:]
        self.holds(all(x.dtype == self.node.dtype in blas.FLOATS for x in operands) and factors.shape == (2,))
        self.holds(inputs == 1 + (op not in ("axpy_batch", "axpby", "copy_batch")) and len(shape) > 1)
        self.holds(
            len(olds) <= 1 and (olds or beta == 0) and bool(triangle) == (op in ("syrk_batch", "gemmt"))
        )
        self.holds(beta == 0 or op not in ("trsm_batch", "dgmm_batch", "copy_batch"))
        (m, n), k = shape[-2:], a.shape[-1]
        sides = {
            "trsm_batch": [(m, m), (m, n)],
            "dgmm_batch": [(m, n), (1, n) if settings.get("right") else (m, 1)],
        }
        expected = [(m, k), (k, n)] if op in blas.PRODUCTS else sides.get(op, [(m, n)])
        for x, matrix in zip((a, *others), expected, strict=True):
            self.equal(x.shape[-2:], matrix)
            self.fits(x.shape[:-2], shape[:-2])
        for old in olds:
            self.equal(old.shape, shape)
        self.equal([n], [m if triangle else n if op in sides else 1])
        return shape
