"""A roster lists products of any sizes, as rows of words that a kernel reads when it runs.

    row = its fields | for A, B, C and each extra of its epilogue: address, row stride, column stride

A packed B has a row stride of 0, and its strips' bytes for each column as its column stride.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from .values import PTR, WORD, Index, Value, select

A, B, C, EXTRAS = range(4)
OPERAND_WORDS = 3


class Field(enum.IntEnum):
    """END is the `work` of this row and all before it. BODY and EPILOGUE are addresses of code, or 0."""

    M, N, K, END, BODY, EPILOGUE, OPERANDS = range(7)


def row_words(operands: int) -> int:
    return Field.OPERANDS + OPERAND_WORDS * operands


def work[Size: (int, Index)](m: Size, n: Size, k: Size) -> Size:
    """In multiply-adds, with the traffic and the overheads counted as some more."""
    return select((m > 0) & (n > 0), (m + 6) * (n + 6) * (k + 6), 0) + 1000


class Entry(NamedTuple):
    """One row, in generated code."""

    address: Value

    def __call__(self, field: Field) -> Value:
        return self.address.word(field)

    @property
    def sizes(self) -> tuple[Value, Value, Value]:
        return self(Field.M), self(Field.N), self(Field.K)

    def code(self, field: Field) -> Value:
        return self.address.word(field, PTR)

    def operand(self, index: Index) -> tuple[Value, Value, Value]:
        words = self._operand(index)
        return words.word(0, PTR), words.word(1), words.word(2)

    def put(self, field: Field, word: Index) -> None:
        (self.address + field * WORD).store(word)

    def put_operand(self, index: Index, words: Sequence[Index]) -> None:
        for position, word in enumerate(words):
            (self._operand(index) + position * WORD).store(word)

    def put_sizes(self, m: Index, n: Index, k: Index, work_before: Value) -> Value:
        """Gives the work up to the end of this row."""
        end = work_before + work(m, n, k)
        for field, word in ((Field.M, m), (Field.N, n), (Field.K, k), (Field.END, end)):
            self.put(field, word)
        return end

    def _operand(self, index: Index) -> Value:
        return self.address + index * (OPERAND_WORDS * WORD) + Field.OPERANDS * WORD


class Roster(NamedTuple):
    address: Value
    length: Value
    words: Value  # in a row

    def entry(self, index: Index) -> Entry:
        return Entry(self.address + index * self.words * WORD)
