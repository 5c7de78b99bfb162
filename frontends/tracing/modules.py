"""The modules for a function's traces. Traces that differ only in their constants' values share one."""

import copy
import weakref
from collections.abc import Hashable

from ...core.dtypes import Array
from ...core.packing import PackedWeights
from ...core.target import Target
from ...graph.ir import Graph
from ...graph.ops.sources import CONSTANT
from ...graph.value import Value
from ...lowering.module import DEFAULT_BUDGET, Module, planned
from ...lowering.planning.constants import Pool, digest

_MOST_STRUCTURES, _MOST_RECENT = 1024, 64


class Modules:
    """Each lasts while a route has it, or until another is asked for."""

    def __init__(self, target: Target, tune: bool = False) -> None:
        self._target, self._tune = target, tune
        self._digests: dict[
            Hashable, list[Hashable]
        ] = {}  # for each structure. None for a constant that varies
        self._modules = weakref.WeakValueDictionary[Hashable, Module]()
        self._recent: list[Module] = []
        self._constants = Pool()
        self._packed = weakref.WeakValueDictionary[Hashable, PackedWeights]()

    def compiled(self, graph: Graph) -> tuple[Module, list[Array]]:
        """The module takes the graph's inputs, and then these arrays: the constants that have varied.

        The graph is left without its constants' data.
        """
        nodes = list(dict.fromkeys([*graph.inputs.values(), *graph.live_nodes()]))
        structure = _structure(graph, nodes)
        constants = [node for node in nodes if node.op is CONSTANT and "packed" not in node.attributes]
        digests: list[Hashable] = [digest(node.attributes["load"]()) for node in constants]
        earlier = self._digests.get(structure, digests)
        if len(self._digests) >= _MOST_STRUCTURES:
            self._digests.clear()
        fixed = self._digests[structure] = [
            new if new == old else None for new, old in zip(digests, earlier, strict=True)
        ]
        varying = [node for node, each in zip(constants, fixed, strict=True) if each is None]

        key = structure, tuple(fixed)
        if (module := self._modules.get(key)) is None:
            rebuilt = self._rebuilt(graph, varying)
            planner = planned(rebuilt, self._target, None, self._tune, DEFAULT_BUDGET)
            planner.share_constants(self._constants)
            module = self._modules[key] = Module(planner)
            rebuilt.forget_constants()
        arrays = [node.attributes["load"]() for node in varying]
        graph.forget_constants()
        return module, arrays

    def keep(self, module: Module) -> None:
        """For one that no route has."""
        self._recent = [*(other for other in self._recent[-_MOST_RECENT:] if other is not module), module]

    def _rebuilt(self, graph: Graph, varying: list[Value]) -> Graph:
        new = Graph()
        names = graph.names()
        mapped = {
            node: new.input(names[node], node.shape, node.dtype)
            for node in (*graph.inputs.values(), *varying)
        }
        for node in graph.live_nodes():
            if weights := node.attributes.get("packed"):
                # A twin shares their memory, and does not keep the user's own from being collected.
                mapped[node] = new.constant(self._packed.setdefault(_packed_key(weights), copy.copy(weights)))
            elif node not in mapped:
                operands = tuple(mapped[operand] for operand in node.operands)
                mapped[node] = new.add_copy(node, operands)
        for name, value in graph.outputs.items():
            new.output(name, mapped[value])
        return new


def _structure(graph: Graph, nodes: list[Value]) -> Hashable:
    numbers = {node: number for number, node in enumerate(nodes)}

    def settings(node: Value) -> Hashable:
        if weights := node.attributes.get("packed"):
            return _packed_key(weights)
        return None if node.op is CONSTANT or not node.attributes else repr(node.attributes)

    described = [(x.op, x.shape, x.dtype, settings(x), *[numbers[y] for y in x.operands]) for x in nodes]
    return tuple(described), tuple([numbers[value] for value in graph.outputs.values()])


def _packed_key(weights: PackedWeights) -> Hashable:
    if "digest" not in weights.kept:
        weights.kept["digest"] = weights.shape, weights.format, digest(weights.strips(weights.format))
    key: Hashable = weights.kept["digest"]
    return key
