"""Walks a model's nodes and builds its graph."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import onnx

from ...core.errors import Error, ModelError, OutOfMemoryError
from ...core.sizes import as_shape
from ...graph.ir import Graph, check_node_count
from ...graph.value import Value
from . import arithmetic, attention, layers, quantised, shapes  # noqa: F401  (they register their converters)
from .evaluating import Evaluator
from .files import Weights
from .node import CONVERTERS, Node, Unknown, dtype_of

LEAST_OPSET = 11
_MOST_REASONS = 100
_DOMAINS = ("", "ai.onnx")


def convert(model: onnx.ModelProto, weights: Weights) -> Graph:
    check_node_count(len(model.graph.node))
    opset = max((entry.version for entry in model.opset_import if entry.domain in _DOMAINS), default=0)
    if not opset and all(_op_of(node) in CONVERTERS for node in model.graph.node):
        raise ModelError("the model is truncated or incomplete: it names no ONNX opset")
    return Importer(model.graph, weights, opset).graph


def _op_of(node: onnx.NodeProto) -> str:
    return str(node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}")


def _unsupported_ops(nodes: Sequence[onnx.NodeProto], opset: int) -> tuple[set[str], list[str]]:
    """Those ops, and the reasons."""
    counts, reasons = Counter(map(_op_of, nodes)), []
    if unknown := sorted(counts.keys() - CONVERTERS.keys()):
        listed = ", ".join(f"{op!r} ({counts[op]} node{'s' * (counts[op] > 1)})" for op in unknown)
        reasons.append(f"the model uses ops that are not supported: {listed}")
    if outdated := sorted(op for op in counts.keys() & CONVERTERS.keys() if _outdated(op, opset)):
        reasons.append(
            f"the model has opset {opset}, and {', '.join(outdated)} changed between that and {LEAST_OPSET}, "
            "the least that is supported. onnx.version_converter can raise it"
        )
    return {*unknown, *outdated}, reasons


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
        self._refusals: dict[tuple[str, str], list[str]] = {}  # for each op and reason, the nodes
        self._unknown: set[str] = set()  # the tensors that follow from those nodes
        skipped, reasons = _unsupported_ops(source.node, opset)
        for info in source.input:
            try:
                if info.name not in self._tensors:
                    self._values[info.name] = self._input(info)
            except ModelError as error:
                reasons.append(f"input {info.name!r}: {error}")
                self._unknown.add(info.name)
        for index, node in enumerate(source.node):
            if _op_of(node) in skipped or not self._node(node, node.name or f"{node.op_type}_{index}"):
                self._unknown.update(node.output)
        for (op, reason), (first, *others) in itertools.islice(self._refusals.items(), _MOST_REASONS):
            reasons.append(f"node {first!r} ({op}){f' and {len(others)} more' if others else ''}{reason}")
        if len(self._refusals) > _MOST_REASONS:
            reasons.append(f"there are {len(self._refusals) - _MOST_REASONS} more reasons")
        if reasons:
            raise ModelError("\n".join(reasons))
        for info in source.output:
            graph.output(info.name, self._value(info.name))

    def _input(self, info: onnx.ValueInfoProto) -> Value:
        tensor = info.type.tensor_type
        if not tensor.HasField("shape"):
            raise ModelError("it must be a tensor with a declared rank")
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

    def _operand(self, name: str) -> Value | Unknown | None:
        return None if not name else Unknown() if name in self._unknown else self._value(name)

    def _node(self, proto: onnx.NodeProto, name: str) -> bool:
        """Says whether it was converted. After a refusal, later nodes are checked as far as they can be."""
        graph, nodes, conditions = self.graph, len(self.graph.nodes), len(self.graph.conditions)
        try:
            node = Node(
                proto, [*map(self._operand, proto.input)], self._opset, graph, self._evaluate, self._constant
            )
            made = CONVERTERS[proto.op_type](node)
            results = [made] if isinstance(made, Value) else list(made)
            if any(proto.output[len(results) :]):
                raise ModelError(f"output {len(results)} is not supported")
        except Unknown:
            return False
        except MemoryError as error:
            raise OutOfMemoryError(f"node {name!r} ({proto.op_type}) does not fit in memory") from error
        except (
            Error,
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            ArithmeticError,
            RuntimeError,
        ) as error:
            # Converters take attributes and inputs to be as the specification says.
            reason = f": {error}" if isinstance(error, Error) else f" is malformed: {error!r}"
            self._refusals.setdefault((proto.op_type, reason), []).append(name)
            return False
        self._values.update(zip(proto.output, results, strict=False))
        working = [value for value in graph.nodes[nodes:] if value.operands and not value.op.is_view]
        for position, value in enumerate(working):
            graph.labels[value] = f"{name}.{position}" if position else name
        for condition in itertools.islice(reversed(graph.conditions), len(graph.conditions) - conditions):
            graph.conditions[condition] = f"node {name!r}: {graph.conditions[condition]}"
        return True
