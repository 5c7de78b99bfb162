"""The ops that have no operands: inputs, constants, and tensors made of sizes."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ...core.dtypes import INT64, Array, DType
from ...core.errors import ArgumentError
from ...core.sizes import Shape
from ..op import SIZE, Op, Sizes, TensorType, expect
from ..value import Value


def _as_declared(what: str, *, shape: Shape, dtype: DType, **_: Any) -> TensorType:
    return shape, dtype


def _missing(node: Value, **_: Any) -> NoReturn:
    raise ArgumentError("an input has no value until the graph is called")


def _loaded(node: Value, *, load: Callable[[], Array], **_: Any) -> Array:
    return load()


INPUT = Op("input", infer=_as_declared, reference=_missing, declared=("shape", "dtype"))
# `load` gives its elements. If the user packed them, they are in `packed` too.
CONSTANT = Op("constant", infer=_as_declared, reference=_loaded, declared=("shape", "dtype"))


def _infer_sizes(what: str, *, values: Shape, shape: Shape) -> TensorType:
    expect(math.prod(shape) == len(values), what, "there must be a value for each element")
    return shape, INT64


def _infer_range(what: str, *, start: Any, step: int, shape: Shape) -> TensorType:
    expect(len(shape) == 1 and abs(step) < 2**63, what, "a range is a vector of int64")
    return shape, INT64


def _rows(sample: Any) -> Any:
    return sample.given(np.zeros(5), names=("rows",)).shape[0]


SIZES = Op(
    "sizes",
    infer=_infer_sizes,
    reference=lambda _, values, shape: np.reshape(values, shape),
    samples=[lambda s: s.graph.lift(2 * _rows(s) + 1)],
    attributes={"values": Sizes},
    declared=("shape",),
)
RANGE = Op(
    "range",
    infer=_infer_range,
    reference=lambda _, start, step, shape: start + step * np.arange(*shape),
    samples=[lambda s: s.graph.range(_rows(s), -3, -2)],
    attributes={"start": SIZE, "step": int},
    declared=("shape",),
)
