"""What a function has changed in Python while it was traced."""

import pickle
from collections.abc import Mapping

from ...core.errors import ArgumentError
from . import numbers, trees
from .state.history import has_bytes
from .state.holders import MISSING
from .state.reads import ArrayRead, State
from .tracers import Tracer


class Effects:
    """Made before the function runs. `contents` are the bytes of the arrays that it is given as they are."""

    def __init__(self, state: State, contents: Mapping[ArrayRead, bytes]) -> None:
        self._state, self._contents = state, contents
        self._generator_states = [generator.get_state() for generator in state.generators]

    def drew_random_numbers(self) -> bool:
        now = [generator.get_state() for generator in self._state.generators]
        return pickle.dumps(now) != pickle.dumps(self._generator_states)

    def rewind_generators(self) -> None:
        for generator, earlier in zip(self._state.generators, self._generator_states, strict=True):
            generator.set_state(earlier)

    def changed_state(self) -> bool:
        """Counters and logs aside."""
        guarded = ((holder, read) for holder, read in self._state.watched if read)
        for holder, read in guarded:
            for key, value in holder.changes():
                if type(value) not in (int, bool) or read.children.keys() & {key, (key,)}:
                    return True
        return not all(has_bytes(read.plain.value, old) for read, old in self._contents.items())

    def remove_stand_ins(self) -> ArgumentError | None:
        """From wherever it has put them. Gives the error if that loses an array."""
        place = None
        for holder, read in self._state.watched:
            for key, value in reversed(list(holder.changes())):
                kept = trees.leaves(value)
                if Tracer in map(type, kept):
                    holder.put(key, holder.before.get(key, MISSING))
                    place = f"{read.path.removeprefix('&')} {key}".strip() if read else "a list or a dict"
                elif any(map(numbers.is_stand_in, kept)) and not isinstance(holder.thing, set):
                    holder.put(key, trees.mapped(numbers.peek, value))
        if place is None:
            return None
        return ArgumentError(
            f"the function keeps a traced array in {place}, where later calls could not update it. "
            "Return the array, or write it in place with `[...] =`"
        )
