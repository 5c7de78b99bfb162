"""Holds a target to its word that a library is never ignored."""

import itertools
import sys
import traceback
import warnings

from ..core.errors import UnusedLibraryWarning
from ..core.target import Target
from ..strategy import table
from .planning.planner import Plan


def open_all(target: Target) -> None:
    for name in target.libs:
        table.library(name).open()


def warn_of_unused(target: Target, plan: Plan, whole_graph: bool = True) -> None:
    """A library that loses only to an earlier one, or to the user's own choice, has had its turn."""
    idle = []
    for library in target.libs:
        reasons = [
            job.selection.shown_rejection(row)
            for job in plan.nodes()
            for row in job.selection.rows
            if row.provider == library
        ]
        if all(reasons) and (reasons or whole_graph):
            absent = f"the graph has no {'softmax' if library == 'cudnn' else 'product'}"
            idle.append(f"{library} serves no node: {reasons[0] if reasons else absent}")
    if idle:
        message = f"{'; '.join(idle)}. Generated kernels run instead; explain() has the details"
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = itertools.takewhile(lambda name: name.split(".")[0] == __name__.split(".")[0], callers)
        warnings.warn(message, UnusedLibraryWarning, stacklevel=len(list(ours)) + 1)
