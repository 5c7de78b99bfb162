"""Graphs."""

import gc
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from ..core import arrays
from ..core.dtypes import Array, DType, as_dtype
from ..core.errors import ArgumentError, ShapeError, unknown
from ..core.packing import PackedWeights
from ..core.sizes import Shape, as_shape, show
from ..core.symbols import Size, Symbol, evaluate, greatest, quotient, surely_at_least
from .op import Op
from .ops.sources import CONSTANT, INPUT, RANGE, SIZES
from .value import Parameter, Value, source_of

if TYPE_CHECKING:
    import networkx

MAX_INPUTS_AND_OUTPUTS, MAX_NODES = 4096, 500_000


class Condition(NamedTuple):
    """Something about named sizes that is checked when they get their values."""

    left: Size
    relation: str  # "==" or ">="
    right: Size

    def failure(self, sizes: Mapping[str, int]) -> str | None:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        if left == right or (self.relation == ">=" and left > right):
            return None
        return f"needs {self.left} {self.relation} {self.right}, but they are {left} and {right}"


class _Collector:
    """A graph and its values form cycles. Python collects those by their count, however much they hold."""

    _DUE_BYTES = 2**28
    _bytes = 0

    @classmethod
    def count(cls, size: int) -> None:
        cls._bytes += size

    @classmethod
    def run_if_due(cls) -> None:
        if cls._bytes > cls._DUE_BYTES:
            cls._bytes = 0
            gc.collect()


class Graph:
    """A function from named inputs to named outputs. Operators add nodes to it, checking each."""

    def __init__(self) -> None:
        _Collector.run_if_due()
        self.nodes: list[Value] = []  # each after its operands
        self.inputs: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}
        self.size_names: dict[str, None] = {}  # in the order of their first use
        self.labels: dict[Value, str] = {}  # names that nodes came with, as from a model file
        self.conditions: dict[Condition, str] = {}  # each with whose it is
        # Model files name their sizes loosely, so an importer takes sizes that must be equal on trust.
        self.trusting = False

    def input(self, name: str, shape: Sequence[int | str], dtype: DTypeLike = "float32") -> Value:
        """Adds an input. A string in `shape` names a size that is known at call time."""
        self._check_name(name, self.inputs, "an input")
        if name == "out":
            raise ArgumentError("an input cannot be named 'out': a module takes its outputs under that name")
        what = f"input {name!r}"
        checked = as_shape(shape, what)
        if formula := next(
            (size for size in checked if isinstance(size, str) and not size.isidentifier()), None
        ):
            raise ShapeError(f"{what}: an input's size is a number or a name, got {formula}")
        self.size_names.update((str(size), None) for size in checked if isinstance(size, str))
        self.inputs[name] = self.add(INPUT, shape=checked, dtype=as_dtype(dtype, what))
        return self.inputs[name]

    def constant(self, array: Any) -> Value:
        """Adds a copy of an array, so that later changes to it do not reach the graph."""
        if isinstance(array, PackedWeights):  # they never change
            return self.add(
                CONSTANT, shape=array.shape, dtype=array.value_dtype, load=array.__array__, packed=array
            )
        given = arrays.view(array, "a constant")
        data = arrays.copy(given, as_dtype(given.dtype, "a constant"))
        data.flags.writeable = False
        return self.deferred(lambda: data, data.shape, data.dtype)

    def deferred(self, load: Callable[[], Array], shape: tuple[int, ...], dtype: DType) -> Value:
        """Adds a constant that is read, as a C-ordered array, each time that it is needed."""
        _Collector.count(math.prod(shape) * dtype.itemsize)
        return self.add(CONSTANT, shape=shape, dtype=dtype, load=load)

    def range(self, start: Size, stop: Size, step: int) -> Value:
        """Adds Python's `range` as a vector of int64."""
        start, stop = (size if isinstance(size, Symbol) else int(size) for size in (start, stop))
        step = int(step)
        length = greatest(-quotient(start - stop, step), 0) if step != 1 else greatest(stop - start, 0)
        return self.add(RANGE, shape=as_shape([length], "range"), start=start, step=step)

    def shape(self, shape: Any, what: str) -> Shape:
        """A user's shape, whose names must be those of the inputs' sizes."""
        checked = as_shape(shape, what)
        for size in checked:
            if isinstance(size, Symbol):
                for name in size.names() - self.size_names.keys():
                    raise ShapeError(f"{what}: {unknown('size', name, self.size_names)}")
                self.require(size, ">=", 0, what)
        return checked

    def output(self, name: str, value: Value) -> Value:
        """Makes a value the next output. Its node takes this name in explanations and in `force`."""
        self._check_name(name, self.outputs, "an output")
        if not isinstance(value, Value):
            raise ArgumentError(f"output {name!r} must be a value of this graph, got {type(value).__name__}")
        self.outputs[name] = self.lift(value)
        return value

    def lift(self, operand: Any) -> Value:
        """A value of this graph as it is, a named size as a scalar, and an array as a constant."""
        if isinstance(operand, Symbol):
            return self.add(SIZES, shape=(), values=(operand,))
        if isinstance(operand, Parameter):
            return operand.as_value(np.asarray(operand.like).dtype)
        if not isinstance(operand, Value):
            return self.constant(operand)
        if operand.graph is not self:
            raise ArgumentError(f"{operand!r} belongs to another graph")
        return operand

    def add(self, op: Op, *operands: Value, what: str = "", **settings: Any) -> Value:
        """Adds a node, whose type the op's rule gives. `what` starts the message if that refuses it."""
        shape, dtype = op.infer(what or op.name, *operands, **settings)
        for name in op.declared:
            del settings[name]
        return self._append(Value(self, op, operands, settings, shape, dtype))

    def add_copy(self, node: Value, operands: tuple[Value, ...]) -> Value:
        """Of another graph's node. The operands have the types of its own, so it needs no check."""
        return self._append(Value(self, node.op, operands, dict(node.attributes), node.shape, node.dtype))

    def _append(self, node: Value) -> Value:
        check_node_count(len(self.nodes) + 1)
        self.nodes.append(node)
        return node

    def require(self, left: Size, relation: str, right: Size, what: str) -> None:
        if left == right or (relation == ">=" and surely_at_least(left, right)):
            return
        condition = Condition(left, relation, right)
        if isinstance(left, int) and isinstance(right, int):
            raise ShapeError(what)
        self.conditions.setdefault(condition, what)

    def same(self, left: Size, right: Size, what: str, rule: str) -> Size:
        """The size that two are, which `rule` says must be equal."""
        if left == right:
            return left
        named = isinstance(left, Symbol) or isinstance(right, Symbol)
        if not (named and self.trusting):
            hint = ". Sizes that are equal need the same name" if named else ""
            raise ShapeError(f"{what}: {rule}, got {left} and {right}{hint}")
        self.require(left, "==", right, what)
        return min(left, right, key=lambda size: (isinstance(size, Symbol), len(str(size))))

    def names(self) -> dict[Value, str]:
        """A name for each node: its input's or output's, else its label, else its op and a number."""
        names = {value: name for name, value in self.inputs.items()}
        for name, value in self.outputs.items():
            source = source_of(value)
            names.setdefault(source if source.operands and source not in names else value, name)
        names = self.labels | names
        taken = {*self.inputs, *self.outputs, *self.labels.values()}
        counters = {node.op: itertools.count() for node in self.nodes}
        for node in self.nodes:
            if node not in names:
                numbered = (f"{node.op}_{number}" for number in counters[node.op])
                names[node] = next(name for name in numbered if name not in taken)
        return names

    def live_nodes(self) -> list[Value]:
        """Those that some output depends on."""
        live = set(self.outputs.values())
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.operands)
        return [node for node in self.nodes if node in live]

    def users(self) -> dict[Value, list[Value | None]]:
        """For each live node, in order, the nodes that use it, with None for each use as an output."""
        users: dict[Value, list[Value | None]] = {node: [] for node in self.live_nodes()}
        for node in users:
            for operand in node.operands:
                users[operand].append(node)
        for value in self.outputs.values():
            users[value].append(None)
        return users

    def forget_constants(self) -> None:
        """Lets go of their data now. A graph and its nodes form cycles, which may be collected late."""
        for node in self.nodes:
            cast(dict[str, Any], node.attributes).pop("load", None)

    def to_networkx(self) -> networkx.MultiDiGraph:
        """Each node by its position in `nodes`, with an edge from each operand, keyed by which that is."""
        import networkx  # it takes longer to import than a graph takes to compile

        network, names = networkx.MultiDiGraph(), self.names()
        numbers = {node: number for number, node in enumerate(self.nodes)}
        for node, number in numbers.items():
            network.add_node(number, name=names[node], op=node.op.name, shape=node.shape, dtype=node.dtype)
            network.add_edges_from(
                (numbers[operand], number, key) for key, operand in enumerate(node.operands)
            )
        return network

    def __str__(self) -> str:
        names = {node: display(name) for node, name in self.names().items()}
        lines = []
        for node in self.nodes:
            shown = (
                (key, value) for key, value in node.attributes.items() if key != "load" and value is not False
            )
            arguments = [
                *(names[operand] for operand in node.operands),
                *(f"{key}={value}" for key, value in shown),
            ]
            lines.append(
                f"{names[node]}: {node.dtype} {show(node.shape)} = {node.op}({', '.join(arguments)})"
            )
        lines += [f"output {display(name)} = {names[value]}" for name, value in self.outputs.items()]
        return "\n".join(lines)

    def _check_name(self, name: object, used: Mapping[str, Value], role: str) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"{role} needs a name, as a string, got {name!r}")
        if name in used:
            raise ArgumentError(f"the graph already has {role} named {name!r}")
        if len(self.inputs) + len(self.outputs) >= MAX_INPUTS_AND_OUTPUTS:
            raise ArgumentError(f"a graph takes at most {MAX_INPUTS_AND_OUTPUTS} inputs and outputs")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ArgumentError(f"a graph takes at most {MAX_NODES:,} nodes")


def display(name: str) -> str:
    """A user's name, quoted if it could break a line or steer a terminal."""
    return name if name.isprintable() else repr(name)
