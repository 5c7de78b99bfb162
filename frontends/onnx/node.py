"""One ONNX node, as a converter sees it."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ...core.dtypes import FLOAT8, STORED, Array, DType
from ...core.errors import ModelError
from ...core.sizes import resolve
from ...core.symbols import Symbol, greatest, least, quotient
from ...graph import pointwise, reference
from ...graph.ir import Graph
from ...graph.value import Value

Converter = Callable[["Node"], Value | Sequence[Value]]
CONVERTERS: dict[str, Converter] = {}

_DTYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in STORED if dtype != FLOAT8
}
_MOST_ELEMENTS = 2**26  # in a value that is worked out on import
_MOST_NUMBERS = 2**16  # in a list of sizes or axes


def converts(*ops: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(ops, converter))
        return converter

    return register


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        known = code in onnx.TensorProto.DataType.values()
        raise ModelError(
            f"the element type {onnx.TensorProto.DataType.Name(code) if known else code} is not supported"
        )
    return _DTYPES[code]


class Evaluator:
    """Works out the values that depend on nothing but constants and sizes. Those may hold named sizes."""

    def __init__(self) -> None:
        self._known: dict[Value, Array | None] = {}

    def __call__(self, value: Value) -> Array | None:
        pending = [value]
        while pending:
            node = pending[-1]
            missing = [operand for operand in node.operands if operand not in self._known]
            if missing and self._possible(node):
                pending += missing
            elif pending.pop() not in self._known:
                self._known[node] = self._compute(node) if self._possible(node) else None
        return self._known[value]

    def _possible(self, node: Value) -> bool:
        numbers = (*node.shape, *node.attributes.get("starts", ()), node.attributes.get("start", 0))
        static = all(isinstance(number, int) for number in numbers)
        return node.op != "input" and static and math.prod(resolve(node.shape, {})) <= _MOST_ELEMENTS

    def _compute(self, node: Value) -> Array | None:
        if any(isinstance(size, Symbol) for size in node.attributes.get("values", ())):
            return np.array(node.attributes["values"], np.object_).reshape(resolve(node.shape, {}))
        operands = [x for operand in node.operands if (x := self._known[operand]) is not None]
        if len(operands) < len(node.operands):
            return None
        if not any(operand.dtype == object for operand in operands):
            return reference.compute(node, operands, {})
        try:
            result = _symbolic(node, operands)
        except (TypeError, IndexError, ValueError):  # it takes more than arithmetic, or the sizes' values
            return None
        return (
            result
            if result is None or any(isinstance(x, Symbol) for x in result.flat)
            else result.astype(node.dtype)
        )


def _equal(left: Any, right: Any) -> bool:
    return bool(left == right or (left >= right and right >= left))


def _truncated(dividend: Any, divisor: Any) -> Any:
    if not divisor >= 0:
        return _truncated(-dividend, -divisor)
    above, below = (quotient(greatest(part, 0), divisor) for part in (dividend, -dividend))
    return operator.sub(above, below)


_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "negative": lambda x: -x,
    "truncate_divide": _truncated,
    "remainder": lambda x, y: x % y,
    "maximum": greatest,
    "minimum": least,
    "equal": _equal,
    "less": lambda x, y: x < y,
    "greater": lambda x, y: x > y,
    "where": lambda condition, x, y: x if condition else y,
    "cast": lambda x: x,
}


def _symbolic(node: Value, operands: list[Array]) -> Array | None:
    if node.op not in _SYMBOLIC:
        return None if node.op in pointwise.OPS else reference.compute(node, operands, {})
    if node.dtype.kind not in ("i" if node.op == "cast" else "ib"):
        return None
    result = np.empty(resolve(node.shape, {}), np.object_)
    arguments = np.broadcast_arrays(*(operand.astype(object) for operand in operands))
    for index in np.ndindex(result.shape):
        result[index] = _SYMBOLIC[node.op](*(argument[index] for argument in arguments))
    return result


class Node:
    def __init__(
        self,
        proto: onnx.NodeProto,
        inputs: list[Value | None],
        opset: int,
        graph: Graph,
        evaluate: Evaluator,
        constant: Callable[[onnx.TensorProto], Value],
    ) -> None:
        self.op, self.output_count, self.opset, self.graph = proto.op_type, len(proto.output), opset, graph
        self._inputs, self._evaluate, self.constant = inputs, evaluate, constant
        self.attributes = {item.name: onnx.helper.get_attribute_value(item) for item in proto.attribute}

    def __getitem__(self, index: int) -> Value:
        if (value := self.optional(index)) is None:
            raise ModelError(f"input {index} is missing")
        return value

    @property
    def inputs(self) -> list[Value]:
        return [self[index] for index in range(max(1, len(self._inputs)))]

    def optional(self, index: int) -> Value | None:
        return self._inputs[index] if index < len(self._inputs) else None

    def get(self, name: str, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def array(self, index: int) -> Array:
        """An input that must be known before the model runs."""
        if (array := self._evaluate(self[index])) is None:
            raise ModelError(f"input {index} must be a constant or follow from shapes by arithmetic alone")
        return array

    def numbers(self, index: int, attribute: str = "") -> Any:
        """A list that is an attribute in older opsets and an input in newer ones. None if it is neither."""
        if attribute in self.attributes:
            return list(self.attributes[attribute])
        if self.optional(index) is None:
            return None
        array = self.array(index)
        self.require(array.size <= _MOST_NUMBERS, f"a list of {array.size} numbers as input {index}")
        return array.reshape(-1).tolist()

    def require(self, condition: object, otherwise: str) -> None:
        if not condition:
            raise ModelError(f"{otherwise} is not supported")
