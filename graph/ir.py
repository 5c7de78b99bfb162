"""Graphs and their values."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from ..core import arrays
from ..core.dtypes import DType, as_dtype
from ..core.errors import ArgumentError
from ..core.sizes import Shape, as_shape, show

if TYPE_CHECKING:
    import networkx

MAX_INPUTS_AND_OUTPUTS = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A node of a graph, and the tensor that it gives."""

    graph: "Graph"
    op: str
    operands: tuple["Value", ...]
    attributes: Mapping[str, Any]
    shape: Shape
    dtype: DType

    __array_ufunc__ = None  # so that `array @ value` comes to us

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "Value":
        """All axes reversed."""
        return ops.transpose(self)

    @property
    def mT(self) -> "Value":
        """The last two axes swapped."""
        return ops.matrix_transpose(self)

    def __matmul__(self, other: Any) -> "Value":
        return ops.matmul(self, self.graph.lift(other))

    def __rmatmul__(self, other: Any) -> "Value":
        return ops.matmul(self.graph.lift(other), self)

    def __array__(self, *_: object, **__: object) -> None:
        raise ArgumentError("a graph value holds no data. Compile its graph and call the module")

    def __repr__(self) -> str:
        return f"<Value {self.op} {self.dtype} {show(self.shape)}>"


class Graph:
    """A function from named inputs to named outputs. Operators add nodes to it, checking each."""

    def __init__(self) -> None:
        self.nodes: list[Value] = []  # each after its operands
        self.inputs: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}

    def input(self, name: str, shape: Shape | list[int | str], dtype: DTypeLike = "float32") -> Value:
        """Adds an input. A string in `shape` names a size that is known at call time."""
        self._check_name(name, self.inputs, "an input")
        if name == "out":
            raise ArgumentError("an input cannot be named 'out': a module takes its outputs under that name")
        what = f"input {name!r}"
        self.inputs[name] = self.add("input", (), as_shape(shape, what), as_dtype(dtype, what))
        return self.inputs[name]

    def constant(self, array: Any) -> Value:
        """Adds a copy of an array, so that later changes to it do not reach the graph."""
        given = arrays.view(array, "a constant")
        data = np.array(given, as_dtype(given.dtype, "a constant"), order="C")
        data.flags.writeable = False
        return self.add("constant", (), data.shape, data.dtype, data=data)

    def output(self, name: str, value: Value) -> Value:
        """Makes a value the next output. Its node takes this name in explanations and in `force`."""
        self._check_name(name, self.outputs, "an output")
        if not isinstance(value, Value):
            raise ArgumentError(f"output {name!r} must be a value of this graph, got {type(value).__name__}")
        self.outputs[name] = self.lift(value)
        return value

    def lift(self, operand: Any) -> Value:
        """A value of this graph as it is, and an array as a constant."""
        if not isinstance(operand, Value):
            return self.constant(operand)
        if operand.graph is not self:
            raise ArgumentError(f"{operand!r} belongs to another graph")
        return operand

    def add(
        self, op: str, operands: tuple[Value, ...], shape: Shape, dtype: DType, **attributes: Any
    ) -> Value:
        self.nodes.append(Value(self, op, operands, attributes, shape, dtype))
        return self.nodes[-1]

    def names(self) -> dict[Value, str]:
        """A name for each node: its input's or output's, else its op and a number."""
        names = {value: name for name, value in self.inputs.items()}
        for name, value in self.outputs.items():
            names.setdefault(
                value.operands[0] if value.op == "view" and value.operands[0] not in names else value, name
            )
        taken, counters = {*self.inputs, *self.outputs}, {node.op: itertools.count() for node in self.nodes}
        for node in self.nodes:
            if node not in names:
                numbered = (f"{node.op}_{number}" for number in counters[node.op])
                names[node] = next(name for name in numbered if name not in taken)
        return names

    def to_networkx(self) -> "networkx.MultiDiGraph":
        """The nodes, with an edge from each operand that is keyed by its position."""
        import networkx  # it takes longer to import than a graph takes to compile

        network, names = networkx.MultiDiGraph(), self.names()
        for node in self.nodes:
            network.add_node(node, name=names[node], op=node.op, shape=node.shape, dtype=node.dtype)
            network.add_edges_from(
                (operand, node, position) for position, operand in enumerate(node.operands)
            )
        return network

    def __str__(self) -> str:
        names = {node: display(name) for node, name in self.names().items()}
        lines = []
        for node in self.nodes:
            settings = (f"{key}={value}" for key, value in node.attributes.items() if key != "data" and value)
            arguments = ", ".join([*(names[operand] for operand in node.operands), *settings])
            lines.append(f"{names[node]}: {node.dtype} {show(node.shape)} = {node.op}({arguments})")
        lines += [f"output {display(name)} = {names[value]}" for name, value in self.outputs.items()]
        return "\n".join(lines)

    def _check_name(self, name: object, used: Mapping[str, Value], role: str) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"{role} needs a name, as a string, got {name!r}")
        if name in used:
            raise ArgumentError(f"the graph already has {role} named {name!r}")
        if len(self.inputs) + len(self.outputs) >= MAX_INPUTS_AND_OUTPUTS:
            raise ArgumentError(f"a graph takes at most {MAX_INPUTS_AND_OUTPUTS} inputs and outputs")


def display(name: str) -> str:
    """A user's name, quoted if it could break a line or steer a terminal."""
    return name if name.isprintable() else repr(name)


from . import ops  # noqa: E402  (ops builds on Value, whose methods spell some of the ops)
