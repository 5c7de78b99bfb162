"""Writes the roster for a graph's products, or for the segments that an array of offsets marks out.

Both copy templates: rows that hold an operand's number for its address, and a subroutine's for its code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch, Subroutine
from ...codegen.roster import OPERAND_WORDS, B, Entry, Field, Roster, row_words
from ...codegen.values import I64, WORD, Index, Value, equal, select
from ...core.cpus import CPU
from ...core.dtypes import DType
from ...core.errors import ArgumentError
from ..common.problem import Listing, Member
from ..indexing.gather import read_index
from .body import code_for

_HEADER = 6  # words of arguments before the templates


def launch(listing: Listing, cpu: CPU, threads: int) -> Launch:
    """The operands are the roster, each member's own, and then any offsets."""
    group, code = listing.group, dict[Subroutine | None, int]({None: -1})
    templates, packed, first = list[int](), [], 1
    for member in listing.members:
        body, epilogue = code_for(member.kind)
        numbers = [
            code.setdefault(each, len(code) - 1) for each in (body if listing.generated else None, epilogue)
        ]
        templates += _template(member, numbers, first, group.words)
        packed += [(first + B, member.kind.packed)] if member.kind.packed else []
        first += len(member.operands)
    segments = listing.segments
    steps = (segments.offset_stride, _weight_stride(listing), first) if segments else (0, 0, 0)
    return Launch(
        Segmenting(segments.offset_dtype) if segments else Filling(),
        tuple(range(first + bool(segments))),
        (group.count, group.words, *steps, len(templates), *templates),
        tasks=1,
        cycles=40 * group.count,
        failure=partial(bad_offset, listing.members[0].m) if segments else None,
        prepacked=tuple(packed),
        subroutines=tuple(each for each in code if each),
    )


def _template(member: Member, code: Sequence[int], first: int, words: int) -> list[int]:
    row = [member.m, member.n, member.k, 0, *code]
    for index, operand in enumerate(member.operands):
        form = member.kind.packed if index == B else None
        row += [first + index, *((0, form.column_bytes(member.k)) if form else operand[1:3])]
    return row + [0] * (words - row_words(len(member.operands)))


def _weight_stride(listing: Listing) -> int:
    assert listing.segments
    member = listing.members[0]
    form = member.kind.packed
    if not form or not listing.segments.weight_stride:
        return listing.segments.weight_stride
    size: int = form.column_bytes(member.k) * (member.n + -member.n % form.width)
    return size


def bad_offset(rows: int, node: str, status: int) -> Exception:
    index, too_large = divmod(status - 1, 2)
    fault = (
        f"is past the {rows} rows" if too_large else "is less than the one before" if index else "is negative"
    )
    return ArgumentError(f"{node!r}: offsets[{index}] {fault}")


def _roster(frame: Frame) -> tuple[Roster, Roster]:
    """The roster to write, and the templates to copy."""
    count, words = frame.arguments.word(0), frame.arguments.word(1)
    return Roster(frame.operand(0), count, words), Roster(frame.arguments + _HEADER * WORD, count, words)


def _copy(f: Function, frame: Frame, template: Entry, entry: Entry, top: Index, b_offset: Index) -> None:
    """All but the sizes, from row `top` on."""
    subroutines = frame.arguments + (_HEADER + frame.arguments.word(_HEADER - 1)) * WORD
    for field in (Field.BODY, Field.EPILOGUE):
        entry.put(field, select(template(field) < 0, 0, subroutines.word(template(field))))
    for index in f.range((frame.arguments.word(1) - Field.OPERANDS) // OPERAND_WORDS):
        number, row_stride, column_stride = template.operand(index)
        address = frame.operand(number.cast("ptrtoint", I64)) + select(
            equal(index, B), b_offset, top * row_stride
        )
        entry.put_operand(index, (address, row_stride, column_stride))


@dataclass(frozen=True)
class Filling(Kernel):
    def summary(self) -> str:
        return "lists the products"

    def emit(self, f: Function, frame: Frame) -> None:
        (roster, templates), work = _roster(frame), f.variable(0)
        for index in f.range(roster.length):
            _copy(f, frame, templates.entry(index), roster.entry(index), 0, 0)
            work.set(roster.entry(index).put_sizes(*templates.entry(index).sizes, work.get()))


@dataclass(frozen=True)
class Segmenting(Kernel):
    """The rows before the first offset and after the last are products too, with nothing to sum."""

    dtype: DType

    def summary(self) -> str:
        return "checks the offsets and lists the segments"

    def emit(self, f: Function, frame: Frame) -> None:
        (roster, templates), work, top = _roster(frame), f.variable(0), f.variable(0)
        stride, weight_stride, offsets = (frame.arguments.word(index) for index in (2, 3, 4))
        template, last = templates.entry(0), roster.length - 1
        rows, n, k = template.sizes
        for index in f.range(roster.length):
            offset = frame.operand(offsets) + index * stride
            end, fault = segment_end(offset, self.dtype, index, last - 1, top.get(), rows)
            for _ in f.when(fault > 0):
                f.finish(fault)
            entry, inside = roster.entry(index), (index > 0) & (index < last)
            _copy(f, frame, template, entry, top.get(), (index - 1) * weight_stride)
            work.set(entry.put_sizes(end - top.get(), n, select(inside, k, 0), work.get()))
            top.set(end)


def segment_end(
    offset: Value, dtype: DType, index: Index, groups: Index, top: Value, rows: Index
) -> tuple[Value, Index]:
    """Where the rows from `top` end, and a status that is 0 unless the offset is bad."""
    f = offset.function
    end = f.variable(rows)
    for _ in f.when(index <= groups):
        end.set(read_index(offset, dtype))
    too_large = end.get().compare("ugt" if dtype.kind == "u" else "sgt", rows)
    return end.get(), select(too_large | (end.get() < top), 2 * index + select(too_large, 2, 1), 0)
