"""The tiles of a batch, a group or segments, in one order. Block p takes tiles p, p + blocks, ..."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...codegen import ptx
from ...codegen.builder import Function, map_leaves
from ...codegen.grid import DeviceKernel, Grid
from ...codegen.values import PTR, WORD, Index, Value, ceil_div, minimum, select
from ...core.dtypes import DType
from ..common.numbers import assemble, dynamic, separate
from ..common.problem import Axis, Product, Products, Segmented
from ..grouped import filling
from .products import Bound, Numbers
from .threads import dynamic_axes, item

BAND = 8  # rows of tiles
Tiled = Product | Products | Segmented
Tile = tuple[Bound, Index, Index]  # with its first row and column


def banded[Size: (int, Index)](index: Size, down: Size, across: Size) -> tuple[Size, Size]:
    """A tile's row and column. Going down each column of a band in turn, neighbours share operands in L2."""
    band = index // (across * BAND)
    within, height = index - band * across * BAND, minimum(down - band * BAND, BAND)
    return band * BAND + within % height, within // height


def _tile(p: Bound, index: Index, side: int) -> Tile:
    row, column = banded(index, ceil_div(p.m, side), ceil_div(p.n, side))
    return p, row * side, column * side


def _tile_count[Size: (int, Index)](m: Size, n: Size, side: int) -> Size:
    return ceil_div(m, side) * ceil_div(n, side)


class Batch(NamedTuple):
    product: Numbers
    total: Index
    axes: tuple[Axis, ...]

    def tiles(self, f: Function, addresses: list[Value], side: int) -> Iterator[Tile]:
        each = _tile_count(self.product.m, self.product.n, side)
        for index in f.range(ptx.block(f), self.total, ptx.blocks(f)):
            yield _tile(self.product.bind(item(self.axes, addresses, index // each)), index % each, side)


class Listed(NamedTuple):
    """After the addresses, its table has a row for each member: its first tile, and its dynamic numbers."""

    product: Numbers  # with None for each of those
    total: Index
    members: Index
    words: int

    def tiles(self, f: Function, addresses: list[Value], side: int) -> Iterator[Tile]:
        (table,), operands = addresses, 3 + len(self.product.epilogue.layouts)
        rows = table + self.members * operands * WORD
        for index in f.range(ptx.block(f), self.total, ptx.blocks(f)):
            low, high = f.variable(0), f.variable(self.members)
            for _ in f.repeat(lambda: high.get() - low.get() > 1):
                middle = (low.get() + high.get()) // 2
                before = rows.word(middle * self.words) <= index
                low.set(select(before, middle, low.get()))
                high.set(select(before, high.get(), middle))
            row = rows + low.get() * self.words * WORD
            numbers, _ = assemble(map_leaves(self.product, type(None), lambda _: ...), row + WORD)
            p = numbers.bind([table.word(low.get() * operands + i, PTR) for i in range(operands)])
            yield _tile(p, index - row.word(0), side)


class Segments(NamedTuple):
    """Every block reads all the offsets. The rows outside them are products too, with nothing to sum."""

    product: Numbers
    groups: Index
    offset_dtype: DType
    offset_stride: Index
    weight_stride: Index

    def tiles(self, f: Function, addresses: list[Value], side: int) -> Iterator[Tile]:
        *operands, offsets, status = addresses
        whole, top, index = self.product.bind(operands), f.variable(0), f.variable(ptx.block(f))
        for number in f.range(self.groups + 2):
            address = offsets + number * self.offset_stride
            end, fault = filling.segment_end(
                address, self.offset_dtype, number, self.groups, top.get(), whole.m
            )
            for _ in f.when(fault > 0):
                status.store(fault)
                f.finish()
            p = whole.part(top.get(), 0)._replace(
                m=end - top.get(),
                k=select((number > 0) & (number <= self.groups), whole.k, 0),
                b=whole.b._replace(address=whole.b.address + (number - 1) * self.weight_stride),
            )
            count = _tile_count(p.m, p.n, side)
            for _ in f.repeat(lambda: index.get() < count):
                yield _tile(p, index.get(), side)
                index.set(index.get() + ptx.blocks(f))
            index.set(index.get() - count)
            top.set(end)


Worklist = Batch | Listed | Segments


def arranged(problem: Tiled) -> Product:
    """The product that its kernel is built round."""
    if isinstance(problem, Product):
        return problem.arranged()
    if isinstance(problem, Products):
        return problem.members[0].oriented()
    return replace(problem.product, axes=(Axis(problem.groups, (0, problem.segments.weight_stride, 0)),))


def launch(
    problem: Tiled, side: int, most_blocks: int, kernel: Callable[[Worklist, int], DeviceKernel]
) -> Grid:
    """`kernel` is given the work list and its count of operands."""
    p = arranged(problem)
    if isinstance(problem, Product):
        total = p.batch * _tile_count(p.m, p.n, side)
        batch, arguments = separate(Batch(Numbers.of(p), dynamic(total), dynamic_axes(p.axes)))
        return Grid(kernel(batch, len(p.order)), p.order, arguments, min(total, most_blocks))
    if isinstance(problem, Segmented):
        (dtype, *strides), order = problem.segments, tuple(range(len(p.order) + 1))
        layer, arguments = separate(
            Segments(Numbers.of(p), dynamic(problem.groups), dtype, *map(dynamic, strides))
        )
        most = _tile_count(p.m + side * problem.groups, p.n, side)
        failure = partial(filling.bad_offset, p.m)
        return Grid(kernel(layer, len(order) + 1), order, arguments, max(1, min(most, most_blocks)), failure)
    members = [member.oriented() for member in problem.members]
    *firsts, total = itertools.accumulate((_tile_count(x.m, x.n, side) for x in members), initial=0)
    rows = [(first, *separate(Numbers.of(x))[1]) for first, x in zip(firsts, members, strict=True)]
    numbers = map_leaves(separate(Numbers.of(p))[0], type(...), lambda _: None)
    listed, arguments = separate(Listed(numbers, dynamic(total), dynamic(len(rows)), len(rows[0])))
    order = tuple(number * len(x.order) + index for number, x in enumerate(members) for index in x.order)
    return Grid(
        kernel(listed, 1), order, arguments, min(total, most_blocks), table=tuple(itertools.chain(*rows))
    )
