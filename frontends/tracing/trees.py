"""Nested tuples, lists and dicts."""

import copy
from collections.abc import Callable, Container
from typing import Any


def mapped(change: Callable[[Any], Any], tree: Any, whole: Container[int] = ()) -> Any:
    """With each leaf changed, in order. A container whose id is among `whole` is a leaf."""
    if id(tree) in whole:
        return change(tree)
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [mapped(change, item, whole) for item in tree])
    if isinstance(tree, list):
        return [mapped(change, item, whole) for item in tree]
    if isinstance(tree, dict):
        changed = copy.copy(tree)
        for key, item in tree.items():
            changed[key] = mapped(change, item, whole)
        return changed
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def filled(tree: Any, items: Any) -> Any:
    """With these in the places of its leaves."""
    remaining = iter(items)
    return mapped(lambda _: next(remaining), tree)
