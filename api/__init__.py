"""A tensor compiler for batched matrix products."""

from stratagemm.core.errors import (
    ArgumentError,
    DTypeError,
    Error,
    OutOfMemoryError,
    SelectionError,
    ShapeError,
    TargetError,
    UnavailableError,
    UnusedLibraryWarning,
)
from stratagemm.core.target import Target
from stratagemm.frontends.operators import batch_matmul, dense, explain, matmul, transpose
from stratagemm.frontends.settings import get_num_threads, set_num_threads
from stratagemm.graph.ir import Graph, Value
from stratagemm.lowering.module import Module, compile
from stratagemm.strategy.explanation import Explanation
from stratagemm.strategy.table import register

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "DTypeError",
    "Error",
    "Explanation",
    "Graph",
    "Module",
    "OutOfMemoryError",
    "SelectionError",
    "ShapeError",
    "Target",
    "TargetError",
    "UnavailableError",
    "UnusedLibraryWarning",
    "Value",
    "batch_matmul",
    "compile",
    "dense",
    "explain",
    "get_num_threads",
    "matmul",
    "register",
    "set_num_threads",
    "transpose",
]
