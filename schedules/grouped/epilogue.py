"""The post-ops of a roster's row: any formula, from sums in scratch to a piece of C."""

from dataclasses import dataclass

from ...codegen.builder import Function
from ...codegen.formulas import Formula
from ...codegen.kernel import Subroutine
from ...codegen.roster import EXTRAS, C, Entry, Field
from ...codegen.values import I64, PTR, VOID, Index
from ...core.dtypes import DType
from ..common.matrix import Matrix
from ..elementwise import pointwise
from ..elementwise.pointwise import Expression


def matrix_of(entry: Entry, index: int, dtype: DType) -> Matrix:
    address, row_stride, column_stride = entry.operand(index)
    return Matrix(address, dtype, row_stride, column_stride)


def call(f: Function, entry: Entry, sums: Matrix, *piece: Index) -> None:
    """`piece` is its first row and column in C, and how many it has of each. The sums are by rows."""
    f.call(VOID, entry.code(Field.EPILOGUE), entry.address, sums.address, sums.row_stride, *piece)


@dataclass(frozen=True)
class Epilogue(Subroutine):
    formula: Formula
    scalars: tuple[bool, ...]  # which extras are sure to be one number
    triangle: int

    PARAMETERS = (PTR, PTR, I64, I64, I64, I64, I64)

    def emit(self, f: Function) -> None:
        row, sums, stride, top, left, rows, columns = f.parameters
        entry, (first, *others) = Entry(row), self.formula.inputs
        extras = [matrix_of(entry, EXTRAS + index, dtype) for index, dtype in enumerate(others)]
        extras = [
            extra._replace(row_stride=0, column_stride=0) if scalar else extra.at(top, left)
            for extra, scalar in zip(extras, self.scalars, strict=True)
        ]
        expression = Expression(self.formula, (Matrix.dense(sums, first, stride), *extras))
        c = matrix_of(entry, C, self.formula.dtype).at(top, left)
        for by_rows in f.branch(c.by_rows):
            target = c.known_by_rows() if by_rows else c
            pointwise.apply_to_triangle(f, expression, target, rows, columns, self.triangle, top - left)
