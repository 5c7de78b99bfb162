"""The problems that kernels solve, as sizes and strides. Strides are in bytes."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ...codegen.formulas import Formula
from ...codegen.roster import EXTRAS, row_words
from ...core.dtypes import DType
from ...core.packing import Format, Scaling

MOST_SOLVED = 2048  # rows of a solve in a group, for which it fits in the products' scratch


class Operand(NamedTuple):
    """How one matrix of a stack lies in memory."""

    dtype: DType
    row_stride: int
    column_stride: int
    fixed: bool  # its strides are the same in every call, so code may be built round them

    @staticmethod
    def of(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], fixed: bool) -> Operand:
        """The matrix in the last two axes. An axis of length 1 has any stride, so it counts as contiguous."""
        row, column = (strides[axis] if shape[axis] > 1 else dtype.itemsize for axis in (-2, -1))
        return Operand(dtype, row, column, fixed)

    @property
    def T(self) -> Operand:
        return Operand(self.dtype, self.column_stride, self.row_stride, self.fixed)

    @property
    def by_rows(self) -> bool:
        """Whether each row is contiguous."""
        return self.column_stride == self.dtype.itemsize

    @property
    def by_columns(self) -> bool:
        return self.row_stride == self.dtype.itemsize


class Axis(NamedTuple):
    """An axis of the batch, with a stride for each operand. A shared operand's is 0."""

    extent: int
    strides: tuple[int, ...]


def merged(axes: Iterable[Axis], operands: int) -> tuple[Axis, ...]:
    """The same batch in the fewest axes, and never none. The innermost is last."""
    result: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if result and result[-1].strides == tuple(stride * axis.extent for stride in axis.strides):
            axis = Axis(result.pop().extent * axis.extent, axis.strides)
        result.append(axis)
    return tuple(result) or (Axis(1, (0,) * operands),)


def count(batch: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in batch)


class Fixed(NamedTuple):
    """Which sizes are the same in every call."""

    batch: bool
    m: bool
    n: bool
    k: bool


@dataclass(frozen=True)
class Product:
    """C = A B for each item of a batch, where A is m by k and B is k by n."""

    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    c: Operand
    axes: tuple[Axis, ...]
    fixed: Fixed
    # The epilogue's first input is the product, and its others are the extras.
    epilogue: Formula | None = None
    extras: tuple[Operand, ...] = ()
    # Whether B is one constant matrix, and if so whether anything but products reads it.
    weights: Literal["no", "own", "shared"] = "no"
    scaling: Scaling | None = None  # B is a constant that is also to be had as int4
    short: bool = False  # B is a constant with no element past `SHORT_WEIGHT`
    in_place: bool = False  # the epilogue reads C
    triangle: int = 0  # if 1 or -1, only the lower or the upper one of C is touched, by the epilogue
    aligned: bool = False  # A, B and C start at multiples of 16 bytes within their buffers
    swapped: bool = False  # A and B are the node's second and first operands

    @property
    def batch(self) -> int:
        return count(self.axes)

    @property
    def dtype(self) -> DType:
        """Of the sums."""
        return self.epilogue.inputs[0] if self.epilogue else self.c.dtype

    @property
    def gathers(self) -> bool:
        """Whether the sums cannot be kept in C."""
        return self.in_place or bool(self.triangle) or self.dtype != self.c.dtype

    @property
    def order(self) -> tuple[int, ...]:
        """Which of the job's tensors A, B, C and the extras are."""
        return (int(self.swapped), int(not self.swapped), *range(2, 3 + len(self.extras)))

    @property
    def b_fixed(self) -> bool:
        """Whether B's sizes and strides are."""
        return self.fixed.n and self.fixed.k and self.b.fixed

    @property
    def layout_fixed(self) -> bool:
        """Whether all is, except perhaps m and the batch."""
        return self.b_fixed and self.a.fixed and self.c.fixed

    @property
    def exact(self) -> bool:
        return self.layout_fixed and self.fixed.m

    @property
    def converts(self) -> bool:
        return not self.a.dtype == self.b.dtype == self.dtype

    @property
    def item_bytes(self) -> int:
        sizes = self.m * self.k, self.k * self.n, self.m * self.n
        return sum(size * x.dtype.itemsize for size, x in zip(sizes, (self.a, self.b, self.c), strict=True))

    def transposed(self) -> Product:
        """The same job as C' = B' A'."""
        return replace(
            self,
            m=self.n,
            n=self.m,
            a=self.b.T,
            b=self.a.T,
            c=self.c.T,
            extras=tuple(extra.T for extra in self.extras),
            axes=tuple(Axis(extent, (b, a, *rest)) for extent, (a, b, *rest) in self.axes),
            fixed=self.fixed._replace(m=self.fixed.n, n=self.fixed.m),
            short=False,
            triangle=-self.triangle,
            swapped=not self.swapped,
        )

    def oriented(self) -> Product:
        """This or its transpose, whichever has rows of C that suit vectors."""
        tall = self.c.by_columns and self.m > 1 and (self.n == 1 or not self.c.by_rows)
        return self.transposed() if tall else self

    def arranged(self) -> Product:
        """Oriented, and folded on whichever side can be."""
        return self.folded().oriented().folded().oriented()

    def folded(self) -> Product:
        """The same job as fewer, taller products, where items share B and their rows follow on."""
        *outer, (extent, (a_step, b_step, *steps)) = self.axes
        pairs = list(zip((self.a, self.c, *self.extras), (a_step, *steps), strict=True))
        follows = self.m == 1 or all(step == self.m * operand.row_stride for operand, step in pairs)
        if extent < 2 or b_step or not follows or not self.m or self.triangle:
            return self
        a, c, *extras = (operand._replace(row_stride=step // self.m) for operand, step in pairs)
        fixed, axes = self.fixed._replace(m=self.fixed.m and self.fixed.batch), merged(outer, len(pairs) + 1)
        return replace(self, m=self.m * extent, a=a, c=c, extras=tuple(extras), axes=axes, fixed=fixed)


class Structure(NamedTuple):
    """Which triangle of C a product writes, as for `Product`; or, if it `solves`, which of A it reads."""

    triangle: int = 0
    solves: bool = False
    unit: bool = False


class Kind(NamedTuple):
    """All that the code for a product in a roster depends on."""

    a: DType
    b: DType
    sums: DType
    c: DType
    packed: Format | None
    epilogue: Formula | None
    scalars: tuple[bool, ...]  # which of its extras are one number
    structure: Structure = Structure()


@dataclass(frozen=True)
class Group:
    """The products that a roster lists."""

    kinds: tuple[Kind, ...]
    count: int
    cycles: float

    @functools.cached_property
    def words(self) -> int:
        return row_words(EXTRAS + max(len(kind.scalars) for kind in self.kinds))


class Member(NamedTuple):
    m: int
    n: int
    k: int
    operands: tuple[Operand, ...]  # A, B, C and the extras
    kind: Kind


class Segments(NamedTuple):
    offset_dtype: DType
    offset_stride: int
    weight_stride: int


@dataclass(frozen=True)
class Listing:
    """The writing of a roster: of these members, or of segments of the only one."""

    group: Group
    members: tuple[Member, ...]
    generated: bool  # no library is to run it
    segments: Segments | None


@dataclass(frozen=True)
class Products:
    """A group on a GPU. Its members all have the same kernel."""

    members: tuple[Product, ...]


@dataclass(frozen=True)
class Segmented:
    """Segments on a GPU. The product has all the rows, and the first group's weights."""

    product: Product
    groups: int
    segments: Segments


# In the problems below, the result is the last of the operands.
@dataclass(frozen=True)
class Pointwise:
    formula: Formula
    rows: int
    columns: int
    operands: tuple[Operand, ...]
    axes: tuple[Axis, ...]
    exact: bool = False  # all but the batch is to be built in
    triangle: int = 0


@dataclass(frozen=True)
class Solve:
    """A X = alpha B, where A is n by n. If `scaled`, alpha is the operand after X; otherwise it is 1."""

    n: int
    columns: int
    a: Operand
    b: Operand
    x: Operand
    axes: tuple[Axis, ...]
    triangle: int  # of A: 1 for the lower, and -1 for the upper
    unit: bool
    scaled: bool
    exact: bool

    @property
    def dtype(self) -> DType:
        return self.x.dtype


@dataclass(frozen=True)
class Routine:
    """A BLAS routine. A library is given its operands, and generated code the `work` that it comes to."""

    op: str
    dtype: DType
    sizes: tuple[int, int, int]  # the result's rows and columns, and the length of any sum
    triangle: int  # that is written, or for a solve read
    unit: bool
    right: bool
    operands: tuple[Operand, ...] = ()
    axes: tuple[Axis, ...] = ()
    work: Product | Pointwise | Solve | None = None

    @property
    def batch(self) -> int:
        return count(self.axes)


@dataclass(frozen=True)
class Lines:
    """An op along one axis, between two formulas. The first input of `after` is the op's result."""

    kind: str  # the op, or the kind of reduction
    setting: (
        str | float | None
    )  # softmax's blanks, or a norm's epsilon. With None, that is `after`'s second input
    before: Formula
    after: Formula
    along: bool  # lines are the matrices' rows, not their columns
    length: int
    length_fixed: bool
    lines: int
    operands: tuple[Operand, ...]
    axes: tuple[Axis, ...]
    terms: int = 0  # that a mean divides by, if its lines hold the sums of parts of longer ones


@dataclass(frozen=True)
class Gather:
    """The operands are the data, the indices and the result. For a check of bounds, indices alone."""

    rows: int
    columns: int
    operands: tuple[Operand, ...]
    axes: tuple[Axis, ...]
    indexed: tuple[tuple[int, int], ...]  # the size and stride of each axis that is indexed


@dataclass(frozen=True)
class Attention:
    """The operands are q, k, v, the masks and the result. All but the masks have contiguous rows."""

    queries: int
    keys: int
    depth: int
    value_depth: int
    operands: tuple[Operand, ...]
    axes: tuple[Axis, ...]
    scale: float | None  # with None, it is an operand after the masks
    causal: bool
    hidden: float
    blanks: str

    @property
    def dtype(self) -> DType:
        return self.operands[-1].dtype
