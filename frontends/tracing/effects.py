"""What a function has changed in Python while it was traced."""

import collections
import itertools
import pickle
import types
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ...core.errors import ArgumentError
from . import numbers
from .state import holders
from .state.history import has_bytes
from .state.holders import MISSING
from .state.reads import ArrayRead, Read, State
from .tracers import Tracer


class Effects:
    """Made before the function runs. `contents` are the bytes of the arrays that it is given as they are."""

    def __init__(self, state: State, contents: Mapping[ArrayRead, bytes]) -> None:
        self._state, self._contents = state, contents
        self.keepers: set[Read] = set()  # the objects that traced arrays were taken back from
        self._generator_states = [generator.get_state() for generator in state.generators]

    def drew_random_numbers(self) -> bool:
        now = [generator.get_state() for generator in self._state.generators]
        return pickle.dumps(now) != pickle.dumps(self._generator_states)

    def rewind_generators(self) -> None:
        for generator, earlier in zip(self._state.generators, self._generator_states, strict=True):
            if pickle.dumps(generator.get_state()) != pickle.dumps(earlier):
                generator.set_state(earlier)

    def changed_state(self) -> bool:
        """Counters and logs aside."""
        for holder, read in self._state.watched:
            if read and not all(read.is_tally(*change) for change in holder.changes()):
                return True
        return bool(self._changed_arrays())

    def take_back_stand_ins(self) -> None:
        """From the objects that were not copied. It raises if one was an array."""
        place = None
        for holder, read in self._state.watched:
            for key, value in reversed(list(holder.changes())):
                if holds_a_tracer(value):
                    holder.put(holder.thing, key, holder.before.get(key, MISSING))
                    self.keepers.update([read] if read else [])
                    place = f"{read.path.removeprefix('&')} {key}".strip() if read else "a list or a dict"
                elif numbers.is_stand_in(value) and not isinstance(holder.thing, set):
                    holder.put(holder.thing, key, numbers.peek(value))
        if place is not None:
            raise kept_in(place)

    def take_back_writes_to(self, inputs: Collection[ArrayRead]) -> None:
        """Those that NumPy made through other arrays. The module would see them too soon, so it raises."""
        changed = self._changed_arrays()
        pairs = itertools.product(changed, inputs)
        shared = next(((a, b) for a, b in pairs if np.may_share_memory(a.plain.value, b.plain.value)), None)
        if shared is None:
            return
        for read in changed:
            array = read.plain.value
            array[...] = np.ndarray(array.shape, array.dtype, self._contents[read])
        raise sharing_memory(shared[0].path, shared[1].path)

    def _changed_arrays(self) -> list[ArrayRead]:
        return [read for read, old in self._contents.items() if not has_bytes(read.plain.value, old)]


def holds_a_tracer(thing: Any) -> bool:
    """In its items or its attributes."""
    pending, seen = [thing], set[int]()
    while pending:
        if type(thing := pending.pop()) is Tracer:
            return True
        if (
            id(thing) in seen
            or numbers.is_stand_in(thing)
            or isinstance(thing, type | types.ModuleType | Read)
        ):
            continue
        seen.add(id(thing))
        is_container = isinstance(thing, tuple | list | dict | set | collections.deque)
        pending += (holders.Items if is_container else holders.Attributes)(thing).before.values()
    return False


def kept_in(place: str) -> ArgumentError:
    return ArgumentError(
        f"the function keeps a traced array in {place}, where later calls could not update it. "
        "Return the array, or write it in place with `[...] =`"
    )


def sharing_memory(changed: str, other: str) -> ArgumentError:
    return ArgumentError(
        f"the function changes {changed} in place, and {other} shares its memory. Pass a copy of one of them"
    )
