"""The arguments of a call on lists of matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import ArgumentError
from ...schedules.common.problem import Structure

OP = "grouped_matmul"
_LISTS = (list, tuple)


class Problems(NamedTuple):
    """Each field is a tuple with an item for each problem, or else one item for all."""

    a: Any
    b: Any
    c: Any
    transpose_a: Any = False
    transpose_b: Any = False
    alpha: Any = 1
    beta: Any = 0
    a_zero_point: Any = None
    b_zero_point: Any = None
    epilogue: Any = None
    extras: Any = None
    centring: Any = None  # what the zero points come to: the arguments of `integers.centred`
    structure: Any = Structure()
    reading: Any = 0  # bits of `Reading`, beside the transposes
    name: Any = OP  # for errors

    @staticmethod
    def of(name: str, a: Any, b: Any, out: Any, *options: Any) -> Problems:
        """Tuples of our own also keep the arrays alive, whatever other threads do to the user's lists."""
        operands = (
            _listed(name, "a", a),
            _listed(name, "b", b),
            None if out is None else _listed(name, "out", out),
        )
        problems = Problems(*operands, *[tuple(x) if isinstance(x, _LISTS) else x for x in options])
        if type(problems.alpha) is np.ndarray or type(problems.beta) is np.ndarray:
            problems = problems._replace(alpha=_numbers(problems.alpha), beta=_numbers(problems.beta))
        if not (problems.extras is None or type(problems.extras) is tuple):
            raise ArgumentError(f"{name}: extras must be a list with an entry for each problem")
        count = len(operands[0])
        for field in problems:
            if type(field) is tuple and len(field) != count:
                what = (
                    "out" if field is problems.c else Problems._fields[[*map(id, problems)].index(id(field))]
                )
                raise ArgumentError(
                    f"{name}: there are {count} problems, but {what} has {len(field)} entries"
                )
        return problems

    def at(self, index: int) -> Problems:
        """One problem, with bare operands."""
        return Problems(*[field[index] if type(field) is tuple else field for field in self])

    def taken(self, indices: Sequence[int]) -> Problems:
        """Some problems that have the same flags and epilogue."""
        some = Problems(*[tuple([x[i] for i in indices]) if type(x) is tuple else x for x in self])
        first = self.at(indices[0])
        flips = {"transpose_a": first.transpose_a, "transpose_b": first.transpose_b}
        return some._replace(**flips, epilogue=first.epilogue, structure=first.structure)


def extras_of(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else tuple(entry) if isinstance(entry, _LISTS) else (entry,)


def _listed(name: str, what: str, given: Any) -> tuple[Any, ...]:
    if not isinstance(given, _LISTS) and not (isinstance(given, np.ndarray) and given.ndim == 3):
        raise ArgumentError(f"{name}: {what} must be a list of matrices, got {type(given).__name__}")
    return tuple(given)


def _numbers(given: Any) -> Any:
    return given if type(given) is not np.ndarray else tuple(given.tolist()) if given.ndim else given.item()
