"""What a product costs, and how its items are cut into tasks so that threads end together."""

import math

from ...codegen.dot import dot_for
from ...codegen.values import ceil_div
from ...core.cpus import CPU
from ...core.dtypes import DType, parts
from ..common.problem import Product
from .shapes import PORTS

MIN_TASK_CYCLES = 8000
SHARED_LINE_CYCLES = 100
PLENTY = 16  # tasks for each thread, at which cutting items further gains nothing


def arithmetic_cycles(terms: float, sums: DType, cpu: CPU) -> float:
    """For so many terms of sums, on one core."""
    return terms * parts(sums) * sums.itemsize / cpu.datapath_bytes / PORTS


def cycles(product: Product, cpu: CPU) -> float:
    """A rough cost on one core: the arithmetic, or the traffic from a near cache."""
    arithmetic = arithmetic_cycles(product.m * product.n * product.k, product.dtype, cpu)
    if dot := product.converts and dot_for(cpu, product.a.dtype, product.b.dtype, product.dtype):
        arithmetic /= dot.depth
    if product.epilogue:
        arithmetic += (
            product.epilogue.cycles * product.m * product.n * product.dtype.itemsize / cpu.datapath_bytes
        )
    return product.batch * (4 + max(arithmetic, product.item_bytes / 24))


def _most_tasks(product: Product, cpu: CPU) -> int:
    return int(cycles(product, cpu) / product.batch // MIN_TASK_CYCLES)


def can_be_cut(product: Product, cpu: CPU) -> bool:
    return _most_tasks(product, cpu) >= 2


def column_blocks(product: Product, cpu: CPU, threads: int, least: int, most: int) -> int:
    """For kernels bound by memory: as few blocks as share out evenly, since each cut shortens the reads."""
    if product.batch * least >= PLENTY * threads:
        return least
    multiple = threads // math.gcd(threads, product.batch)
    return max(least, min(ceil_div(least, multiple) * multiple, most, _most_tasks(product, cpu)))


def grid(
    product: Product, cpu: CPU, threads: int, least: int, tiles: tuple[int, int], pack_a: bool, pack_b: bool
) -> tuple[int, int]:
    """For kernels bound by arithmetic: blocks down and across, with at least `least` across."""
    most_tasks, (row_tiles, strips) = _most_tasks(product, cpu), tiles
    if threads == 1 or most_tasks < 2 or product.batch * least >= PLENTY * threads:
        return 1, least

    row_cycles = cycles(product, cpu) / product.batch / product.m

    def time(blocks: tuple[int, int]) -> float:
        down, across = blocks
        # Threads that each start on whole rows of blocks get wide and narrow ones alike.
        side_by_side = across > 1 and product.batch * down % threads > 0
        width = ceil_div(strips, across) / strips if side_by_side else 1 / across
        share = (ceil_div(row_tiles, down) / row_tiles * width * 3 + 1 / (down * across)) / 4
        # Each task reads or packs its own rows of A and its own columns of B.
        overhead = 1 + (24 if pack_a else 2) * across / product.n + (6 if pack_b else 1) * down / product.m
        # Blocks side by side fight over a cache line of C in every row.
        overhead += side_by_side * across * SHARED_LINE_CYCLES / row_cycles
        # Cores differ in speed, so a little of a task is lost at the end even when the count is even.
        return (ceil_div(product.batch * down * across, threads) + 0.05) * share * overhead

    counts = {count * factor for count in (1, 2, 3, 4, 6, 8, 16) for factor in (1, threads)}
    options = [
        (down, across)
        for down in sorted(counts)
        for across in sorted({least, ceil_div(least, threads) * threads, *counts})
        if down <= row_tiles and least <= across <= strips and down * across <= max(most_tasks, least)
    ]
    return min(options, key=time)
