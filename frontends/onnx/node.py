"""One ONNX node, as a converter sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from ...core.dtypes import FLOAT8, STORED, Array, DType
from ...core.errors import ModelError
from ...graph.ir import Graph
from ...graph.value import Value
from .evaluating import Evaluator

Converter = Callable[["Node"], Value | Sequence[Value]]
CONVERTERS: dict[str, Converter] = {}

_DTYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in STORED if dtype != FLOAT8
}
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


class Unknown(Exception):
    """Stands for an input that follows from a node that was refused, and is raised when it is needed."""


class Node:
    def __init__(
        self,
        proto: onnx.NodeProto,
        inputs: list[Value | Unknown | None],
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
        value = self._inputs[index] if index < len(self._inputs) else None
        if isinstance(value, Unknown):
            raise value
        return value

    def is_unknown(self, index: int) -> bool:
        return isinstance(self._inputs[index], Unknown)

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
