"""Each op's lowering rule, by family. A rule turns a node, and what is fused with it, into jobs."""

from . import attention, groups, indexing, layout, products, reductions, routines, sources
from .context import Context, Placement, lower

__all__ = [
    "Context",
    "Placement",
    "attention",
    "groups",
    "indexing",
    "layout",
    "lower",
    "products",
    "reductions",
    "routines",
    "sources",
]
