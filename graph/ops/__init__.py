"""The ops, by family. A file has each op's definition, and the functions that add it to a graph."""

from . import (
    attention,
    blas,
    groups,
    indexing,
    layout,
    numpy_functions,
    pointwise,
    products,
    reductions,
    routines,
    sources,
)

__all__ = [
    "attention",
    "blas",
    "groups",
    "indexing",
    "layout",
    "numpy_functions",
    "pointwise",
    "products",
    "reductions",
    "routines",
    "sources",
]
