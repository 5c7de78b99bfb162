"""Which names a function's code uses, and how. Only what `dis` shows in every version of Python is read."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_PADDING = ("EXTENDED_ARG", "SWAP", "PUSH_NULL", "PRECALL", "NOP")
_FURTHEST_CALL = 200  # instructions after its function
Targets = dict[tuple[int, ...], tuple[int, ...]]  # where each ends, by where it starts
_APPENDING = ("append", "extend", "add")


@dataclass
class Names:
    """How each is used. One that is set outright counts as read, since the store depends on no other use."""

    read: set[str] = field(default_factory=set)
    called: set[str] = field(default_factory=set)
    incremented: set[str] = field(default_factory=set)  # as `n` is in `n += 1` and in `n[0] += 1`
    appended: set[str] = field(default_factory=set)

    def __contains__(self, name: object) -> bool:
        return any(name in names for names in vars(self).values())

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(set().union(*vars(self).values())))

    def update(self, other: Names) -> None:
        for use, names in vars(other).items():
            vars(self)[use] |= names

    def is_only_called(self, name: str) -> bool:
        return name in self.called and name not in self.read


@dataclass
class Uses:
    variables: Names = field(default_factory=Names)  # global, or of an enclosing function
    attributes: Names = field(default_factory=Names)
    imports: set[str] = field(default_factory=set)
    set_globals: set[str] = field(default_factory=set)
    asks_for_types: bool = False  # with `type`, which would tell a stand-in from the real thing


@functools.lru_cache(maxsize=1024)
def uses(code: types.CodeType) -> Uses:
    """With those of the functions within it."""
    found = Uses()
    for each in _nested(code):
        instructions = [x for x in dis.get_instructions(each) if x.opname not in _PADDING]
        incremented = _incremented(instructions)
        for position, instruction in enumerate(instructions):
            name, operation = instruction.argval, instruction.opname
            names = (
                found.attributes if operation.startswith((*_ATTRIBUTES, "STORE_ATTR")) else found.variables
            )
            if operation.startswith((*_VARIABLES, *_ATTRIBUTES, *_STORES)):
                _use_of(instructions, position, incremented, names).add(name)
            if operation.startswith(_VARIABLES) and name == "type":
                found.asks_for_types |= not _is_harmless_type(instructions[position + 1 : position + 5])
            elif operation == "IMPORT_NAME":
                found.imports.add(name)
            elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                found.set_globals.add(name)
            elif operation == "MATCH_CLASS":
                found.attributes.read.add("__getattribute__")
    return found


def _use_of(
    instructions: list[dis.Instruction], position: int, incremented: Targets, names: Names
) -> set[str]:
    start, end = _span(instructions[position])
    if end <= incremented.get(start, ()):
        return names.incremented
    if instructions[position].opname in _STORES or not end[1]:
        return names.read
    following = instructions[position + 1]
    if following.opname in _ATTRIBUTES and following.argval in _APPENDING:
        return names.appended
    # The next expression that starts where this one does is the one that this is the first part of.
    later = itertools.islice(instructions, position + 1, position + _FURTHEST_CALL)
    whole = next((x for x in later if _span(x)[0] == start), following)
    return names.called if whole.opname.startswith("CALL") and _span(whole)[0] == start else names.read


def _is_harmless_type(following: list[dis.Instruction]) -> bool:
    """As in `type(self)` and `type(x).__name__`."""
    return following[0].argval in ("self", "cls") or any(x.argval == "__name__" for x in following)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The line and column at which its source starts, and those at which it ends."""
    line, end_line, column, end_column = (x or 0 for x in instruction.positions or (0,) * 4)
    return (line, column), (end_line, end_column)


def _incremented(instructions: list[dis.Instruction]) -> Targets:
    """The targets of `+=` and its kin. Python may have been told to keep no columns."""
    stores = (
        x
        for before, x in itertools.pairwise(instructions)
        if before.opname == "BINARY_OP" and "=" in before.argrepr
    )
    spans = (_span(x) for x in stores if x.opname in (*_STORES, "STORE_SUBSCR"))
    return {start: end for start, end in spans if end[1]}
