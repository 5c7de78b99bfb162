"""Which names a function's code uses, and how. Only what `dis` shows in every version of Python is read."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_APPENDING = ("append", "extend", "add")


@dataclass
class Names:
    read: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)  # as `n` is in `n += 1` and in `n[0] = 1`
    appended: set[str] = field(default_factory=set)

    def __contains__(self, name: object) -> bool:
        return name in self.read or name in self.assigned or name in self.appended

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.read | self.assigned | self.appended))

    def update(self, other: "Names") -> None:
        self.read |= other.read
        self.assigned |= other.assigned
        self.appended |= other.appended


@dataclass
class Uses:
    variables: Names = field(default_factory=Names)  # global, or of an enclosing function
    attributes: Names = field(default_factory=Names)
    imports: set[str] = field(default_factory=set)
    sets_globals: bool = False


@functools.lru_cache(maxsize=1024)
def uses(code: types.CodeType) -> Uses:
    """With those of the functions within it."""
    found = Uses()
    for each in _nested(code):
        instructions = [x for x in dis.get_instructions(each) if x.opname != "EXTENDED_ARG"]
        targets = _assignment_targets(instructions)
        for instruction, following in itertools.pairwise(instructions):
            name, operation = instruction.argval, instruction.opname
            if operation.startswith(_VARIABLES + _ATTRIBUTES):
                names = found.variables if operation.startswith(_VARIABLES) else found.attributes
                if following.opname in _ATTRIBUTES and following.argval in _APPENDING:
                    names.appended.add(name)
                elif _span(instruction)[1] <= targets.get(_span(instruction)[0], ()):
                    names.assigned.add(name)
                else:
                    names.read.add(name)
            elif operation == "IMPORT_NAME":
                found.imports.add(name)
            found.sets_globals |= operation in ("STORE_GLOBAL", "DELETE_GLOBAL")
        if any(instruction.opname == "MATCH_CLASS" for instruction in instructions):
            found.attributes.read.add("__getattribute__")
    return found


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The line and column at which its source starts, and those at which it ends."""
    line, end_line, column, end_column = (x or 0 for x in instruction.positions or (0,) * 4)
    return (line, column), (end_line, end_column)


def _assignment_targets(instructions: list[dis.Instruction]) -> dict[tuple[int, ...], tuple[int, ...]]:
    """Where each ends, by where it starts. Python may have been told to keep no columns."""
    spans = (_span(x) for x in instructions if x.opname.startswith("STORE_") and "FAST" not in x.opname)
    return {start: end for start, end in spans if end[1]}
