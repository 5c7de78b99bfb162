"""One way to read and set the items of a container, and the attributes of any object."""

import collections
import contextlib
import threading
import types
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any

MISSING = object()


class Holder(ABC):
    """It remembers what it held when this was made."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing
        self.before = self.contents()

    @abstractmethod
    def contents(self) -> dict[Any, Any]: ...

    @staticmethod
    @abstractmethod
    def put(thing: Any, key: Any, value: Any) -> None:
        """`MISSING` removes it."""

    def changes(self) -> Iterator[tuple[Hashable, Any]]:
        """Each key that has another value now, with that value. Removals come last key first."""
        now = self.contents()
        yield from ((key, value) for key, value in now.items() if self.before.get(key, MISSING) is not value)
        yield from ((key, MISSING) for key in reversed(self.before) if key not in now)


class Items(Holder):
    def contents(self) -> dict[Any, Any]:
        if isinstance(self.thing, dict):
            return dict(dict.items(self.thing))
        return dict(enumerate(tuple(self.thing)))

    @staticmethod
    def put(thing: Any, key: Any, value: Any) -> None:
        if value is MISSING:
            del thing[key]
        elif isinstance(thing, list | collections.deque) and key == len(thing):
            thing.append(value)
        else:
            thing[key] = value


class Attributes(Holder):
    def contents(self) -> dict[Any, Any]:
        found = dict(vars(self.thing)) if has_dict(self.thing) else {}
        for name, slot in slots(type(self.thing)).items():
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(self.thing)
        return found

    @staticmethod
    def put(thing: Any, key: Any, value: Any) -> None:
        """It passes by the class's own `__setattr__`, which has run already."""
        base: Any = next((kind for kind in (type, threading.local) if isinstance(thing, kind)), object)
        if value is MISSING:
            base.__delattr__(thing, key)
        else:
            base.__setattr__(thing, key, value)


class Cell(Holder):
    def contents(self) -> dict[Any, Any]:
        with contextlib.suppress(ValueError):
            return {"": self.thing.cell_contents}
        return {}

    @staticmethod
    def put(thing: Any, key: Any, value: Any) -> None:
        if value is MISSING:
            del thing.cell_contents
        else:
            thing.cell_contents = value


def has_dict(thing: Any) -> bool:
    return bool(type(thing).__dictoffset__) or isinstance(thing, threading.local)


def slots(kind: type) -> dict[str, Any]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: x for each in declared for name, x in each.items() if type(x) is types.MemberDescriptorType}
