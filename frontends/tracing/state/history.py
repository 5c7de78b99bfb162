"""Guards on the values of numbers and arrays, and the memory of which of those have changed."""

import pickle
from collections.abc import Container

import numpy as np

from ....core import arrays
from ....core.dlpack import Remote
from ....core.dtypes import Array
from ....runtime.routes import Recorder
from .. import numbers
from .reads import ArrayRead, Read, State

LARGE_BYTES = 4096  # comparing more than this would cost a good part of a call
_MOST_REMEMBERED = 65536


class History:
    """What a function's earlier traces saw, by each thing's path."""

    def __init__(self) -> None:
        self._contents: dict[str, bytes] = {}
        self._changing: set[str] = set()

    def has_changed(self, read: Read) -> bool:
        if read.path not in self._changing:
            self._present_contents(read)
        return read.path in self._changing

    def guard_values(
        self, recorder: Recorder, state: State, replaced: Container[Read]
    ) -> dict[ArrayRead, bytes]:
        """Of the numbers and arrays that are not replaced by stand-ins. Gives those arrays' bytes."""
        for number in state.numbers:
            if number not in replaced:
                numbers.require_same(recorder, number.register)
        constant = (x for x in state.arrays if x not in replaced and not isinstance(x.plain.value, Remote))
        contents = {read: self._present_contents(read) for read in constant}
        for read, data in contents.items():
            if len(data) > LARGE_BYTES:
                recorder.require_matching(read.plain, recorder.hold(data), has_bytes)
            else:
                recorder.require_equal(recorder.call(np.ndarray.tobytes, read.plain))
        return contents

    def _present_contents(self, read: Read) -> bytes:
        """The same object while they stay the same, so that all traces share it."""
        now: bytes = read.plain.value.tobytes() if isinstance(read, ArrayRead) else pickle.dumps(read.value)
        if len(self._contents) >= _MOST_REMEMBERED:
            self._contents.clear()
        earlier = self._contents.setdefault(read.path, now)
        if now == earlier:
            return earlier
        self._changing.add(read.path)
        self._contents[read.path] = now
        return now


def has_bytes(array: Array, expected: bytes) -> bool:
    return not array.dtype.hasobject and expected.startswith(arrays.as_bytes(array))
