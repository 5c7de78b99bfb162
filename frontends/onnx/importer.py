"""Walks a model's nodes and builds its graph."""

import itertools
import re
from collections import Counter

import onnx

from ...core.errors import Error, ModelError, OutOfMemoryError
from ...core.sizes import as_shape
from ...graph.ir import Graph, check_node_count
from ...graph.value import VIEWS, Value
from . import arithmetic, attention, layers, quantised, shapes  # noqa: F401  (they register their converters)
from .evaluating import Evaluator
from .files import Weights
from .node import CONVERTERS, Node, dtype_of

LEAST_OPSET = 11
_DOMAINS = ("", "ai.onnx")


def convert(model: onnx.ModelProto, weights: Weights) -> Graph:
    check_node_count(len(model.graph.node))
    opset = max((entry.version for entry in model.opset_import if entry.domain in _DOMAINS), default=0)
    ops = (
        node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
        for node in model.graph.node
    )
    if unsupported := Counter(op for op in ops if op not in CONVERTERS):
        listed = ", ".join(
            f"{op!r} ({count} node{'s' * (count > 1)})" for op, count in sorted(unsupported.items())
        )
        raise ModelError(f"the model uses ops that are not supported: {listed}")
    if not opset:
        raise ModelError("the model is truncated or incomplete: it names no ONNX opset")
    if outdated := sorted({node.op_type for node in model.graph.node if _outdated(node.op_type, opset)}):
        raise ModelError(
            f"the model has opset {opset}, and {', '.join(outdated)} changed between that and {LEAST_OPSET}, "
            "the least that is supported. onnx.version_converter can raise it"
        )
    return Importer(model.graph, weights, opset).graph


def _outdated(op: str, opset: int) -> bool:
    return opset < LEAST_OPSET and (
        not onnx.defs.has(op, LEAST_OPSET) or onnx.defs.get_schema(op, LEAST_OPSET).since_version > opset
    )


class Importer:
    def __init__(self, source: onnx.GraphProto, weights: Weights, opset: int) -> None:
        self.graph = graph = Graph()
        graph.trusting = True
        self._weights, self._opset, self._evaluate = weights, opset, Evaluator()
        self._tensors = {tensor.name: tensor for tensor in source.initializer}
        self._values: dict[str, Value] = {}
        self._size_names: dict[object, str] = {}
        self._taken_names: set[str] = set()
        for info in source.input:
            if info.name not in self._tensors:
                self._values[info.name] = self._input(info)
        for index, node in enumerate(source.node):
            self._node(node, node.name or f"{node.op_type}_{index}")
        for info in source.output:
            graph.output(info.name, self._value(info.name))

    def _input(self, info: onnx.ValueInfoProto) -> Value:
        tensor = info.type.tensor_type
        if not tensor.HasField("shape"):
            raise ModelError(f"input {info.name!r} must be a tensor with a declared rank")
        shape = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else self._size_name(dim.dim_param, info.name, axis)
            for axis, dim in enumerate(tensor.shape.dim)
        ]
        # A module takes its outputs under the name "out".
        return self.graph.input(
            "out_" if info.name == "out" else info.name, shape, dtype_of(tensor.elem_type)
        )

    def _size_name(self, given: str, owner: str, axis: int) -> str:
        """An identifier of its own for each name in the file, and for each size without one."""
        key = given if given not in ("", "?", "None") else (owner, axis)
        if key not in self._size_names:
            name = re.sub(r"\W|^(?=\d)", "_", given if key == given else f"{owner}_{axis}", flags=re.ASCII)
            while name in self._taken_names:
                name += "_"
            self._size_names[key] = name
            self._taken_names.add(name)
        return self._size_names[key]

    def _constant(self, tensor: onnx.TensorProto) -> Value:
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        as_shape(shape, f"tensor {tensor.name!r}")
        return self.graph.deferred(self._weights.loader(tensor, dtype), shape, dtype)

    def _value(self, name: str) -> Value:
        if name not in self._values:
            if name not in self._tensors:
                raise ModelError(f"{name!r} is used before any node gives it")
            self._values[name] = self._constant(self._tensors[name])
        return self._values[name]

    def _node(self, proto: onnx.NodeProto, name: str) -> None:
        graph, nodes, conditions = self.graph, len(self.graph.nodes), len(self.graph.conditions)
        try:
            inputs = [self._value(each) if each else None for each in proto.input]
            node = Node(proto, inputs, self._opset, graph, self._evaluate, self._constant)
            made = CONVERTERS[proto.op_type](node)
            results = [made] if isinstance(made, Value) else list(made)
            if any(proto.output[len(results) :]):
                raise ModelError(f"output {len(results)} is not supported")
        except MemoryError as error:
            raise OutOfMemoryError(f"node {name!r} ({proto.op_type}) does not fit in memory") from error
        except Error as error:
            raise ModelError(f"node {name!r} ({proto.op_type}): {error}") from None
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
            # Converters take attributes and inputs to be as the specification says.
            raise ModelError(f"node {name!r} ({proto.op_type}) is malformed: {error!r}") from error
        self._values.update(zip(proto.output, results, strict=False))
        working = [value for value in graph.nodes[nodes:] if value.operands and value.op not in VIEWS]
        for position, value in enumerate(working):
            graph.labels[value] = f"{name}.{position}" if position else name
        for condition in itertools.islice(reversed(graph.conditions), len(graph.conditions) - conditions):
            graph.conditions[condition] = f"node {name!r}: {graph.conditions[condition]}"
