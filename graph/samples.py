"""Small graphs with their inputs, as each op's samples build them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from ..core.dtypes import Array
from .ir import Graph
from .value import Value


class Sample:
    def __init__(self, build: Callable[[Sample], Value]) -> None:
        self.graph: Graph = Graph()
        self.inputs: list[Array] = []
        self.graph.output("result", build(self))

    def given(self, array: Array, names: tuple[int | str, ...] | None = None) -> Value:
        """`names` is the shape to declare, if it has named sizes."""
        self.inputs.append(array)
        return self.graph.input(f"x{len(self.inputs)}", names or array.shape, array.dtype)

    def numbers(self, shape: tuple[int, ...], dtype: DTypeLike = "float32", by_rows: bool = True) -> Value:
        """From 0 to 3 and whole, so that sums of products are exact."""
        real, imaginary = np.random.default_rng(len(self.inputs)).integers(0, 4, (2, *shape))
        array = (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)
        return self.given(array) if by_rows else self.given(array.mT.copy()).mT
