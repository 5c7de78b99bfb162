"""Cache keys for arguments that are not arrays."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any


def key_of(argument: Any) -> tuple[Any, ...]:
    """Tells apart what Python calls equal and a computation does not: 1 and 1.0, or 0.0 and -0.0."""
    if isinstance(argument, tuple | list):
        return type(argument), *map(key_of, argument)
    return type(argument), repr(argument) if isinstance(argument, float | complex) else argument


@dataclass(frozen=True)
class Keyed:
    """An argument that compares by its key."""

    key: Hashable
    argument: Any = field(compare=False)


def keyed(argument: Any) -> Any:
    """The argument, wrapped if its own equality and type do not make a true key."""
    return (
        Keyed(key_of(argument), copy.copy(argument))
        if isinstance(argument, (tuple, list, float, complex))
        else argument
    )


def unkeyed(argument: Any) -> Any:
    return argument.argument if isinstance(argument, Keyed) else argument
