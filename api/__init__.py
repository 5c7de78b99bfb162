"""A tensor compiler for batched matrix products, and the graphs round them."""

import importlib as _importlib
import typing as _typing

from stratagemm.codegen.machine import locked as _locked
from stratagemm.core.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    FileError,
    ModelError,
    OutOfMemoryError,
    OutOfRangeError,
    SelectionError,
    ShapeError,
    TargetError,
    UnavailableError,
    UnusedLibraryWarning,
)
from stratagemm.core.packing import PackedWeights
from stratagemm.core.target import Target
from stratagemm.frontends.eager import operators as _operators
from stratagemm.frontends.eager.dispatch import explain
from stratagemm.frontends.eager.operators import (
    astype,
    attention,
    batch_matmul,
    broadcast_to,
    clip,
    concat,
    cumsum,
    dense,
    einsum,
    expand_dims,
    gelu,
    integer_matmul,
    layer_norm,
    log_softmax,
    matmul,
    requantize,
    reshape,
    rms_norm,
    segment_matmul,
    softmax,
    squeeze,
    take,
    take_along_axis,
    transpose,
)
from stratagemm.frontends.interop import register_pool as _register_pool
from stratagemm.frontends.interop import to_dlpack
from stratagemm.frontends.onnx import from_onnx
from stratagemm.frontends.settings import get_num_threads, set_num_threads
from stratagemm.frontends.tracing.jit import jit
from stratagemm.frontends.weights import pack, pack_int4, quantize_int4
from stratagemm.graph.ir import Graph
from stratagemm.graph.value import Value
from stratagemm.lowering.module import Module, compile, load
from stratagemm.strategy.explanation import Explanation
from stratagemm.strategy.table import register

if _typing.TYPE_CHECKING:
    from stratagemm import blas
    from stratagemm.frontends.grouped import grouped_matmul
    from stratagemm.runtime.cuda.arrays import DeviceArray
else:
    # Most programs use none of these, so each is imported when it is first asked for.
    _HOMES = {"blas": ".blas", "grouped_matmul": ".frontends.grouped", "DeviceArray": ".runtime.cuda.arrays"}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _locked():  # a child forked in the middle of an import would inherit its lock
            home = _importlib.import_module(_HOMES[name], __name__)
        return globals().setdefault(name, getattr(home, name, home))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


__version__ = "0.1.0"
_register_pool(__version__)
# sum, max, min and abs are left out, as they would hide the built-in ones.
__all__ = [
    "ArgumentError", "DTypeError", "DeviceArray", "DeviceError", "Error", "Explanation", "FileError",
    "Graph", "ModelError", "Module", "OutOfMemoryError", "OutOfRangeError", "PackedWeights",
    "SelectionError", "ShapeError", "Target", "TargetError", "UnavailableError", "UnusedLibraryWarning",
    "Value", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "astype", "attention",
    "batch_matmul", "blas", "broadcast_to", "ceil", "clip", "compile", "concat", "concatenate", "conj",
    "conjugate", "cos", "cosh", "cumsum", "dense", "divide", "einsum", "equal", "erf", "exp", "expand_dims",
    "explain", "expm1", "floor", "floor_divide", "fmod", "from_onnx", "gelu", "get_num_threads", "greater",
    "greater_equal", "grouped_matmul", "integer_matmul", "isinf", "isnan", "jit", "layer_norm", "less",
    "less_equal", "load", "log", "log1p", "log_softmax", "matmul", "maximum", "mean", "minimum", "multiply",
    "negative", "not_equal", "pack", "pack_int4", "power", "prod", "quantize_int4", "register", "relu",
    "remainder", "requantize", "reshape", "rint", "rms_norm", "segment_matmul", "set_num_threads",
    "sigmoid", "sign", "silu", "sin", "sinh", "softmax", "sqrt", "squeeze", "subtract", "take",
    "take_along_axis", "tan", "tanh", "to_dlpack", "transpose", "where",
]  # fmt: skip

concatenate = concat
sum, mean, prod, max, min = map(_operators.reduction, ("sum", "mean", "prod", "max", "min"))
add, subtract, multiply, divide = map(_operators.elementwise, ("add", "subtract", "multiply", "divide"))
floor_divide, remainder, fmod, power = map(
    _operators.elementwise, ("floor_divide", "remainder", "fmod", "power")
)
maximum, minimum, where = map(_operators.elementwise, ("maximum", "minimum", "where"))
negative, sign, sqrt = map(_operators.elementwise, ("negative", "sign", "sqrt"))
floor, ceil, rint = map(_operators.elementwise, ("floor", "ceil", "rint"))
exp, expm1, log, log1p = map(_operators.elementwise, ("exp", "expm1", "log", "log1p"))
tanh, erf, sigmoid, silu, relu = map(_operators.elementwise, ("tanh", "erf", "sigmoid", "silu", "relu"))
sin, cos, tan, sinh, cosh = map(_operators.elementwise, ("sin", "cos", "tan", "sinh", "cosh"))
arcsin, arccos, arctan = map(_operators.elementwise, ("arcsin", "arccos", "arctan"))
arcsinh, arccosh, arctanh = map(_operators.elementwise, ("arcsinh", "arccosh", "arctanh"))
equal, not_equal, isnan, isinf = map(_operators.elementwise, ("equal", "not_equal", "isnan", "isinf"))
less, less_equal = map(_operators.elementwise, ("less", "less_equal"))
greater, greater_equal = map(_operators.elementwise, ("greater", "greater_equal"))
abs = _operators.elementwise("abs", "absolute")
conj = conjugate = _operators.elementwise("conjugate")
