"""The groups of products that are timed."""

import ctypes
import math
import random
from typing import NamedTuple

import numpy as np
from cases import check

import stratagemm as sg
from stratagemm.core import timing
from stratagemm.strategy.libraries import calling, mkl

# The dtype, the count of problems, and the ranges of m, n and k.
SUITES = {
    "grouped": [
        ("float32", 5, (40, 150), (20, 2700), (600, 2000)),
        ("float32", 2000, (2, 24), (2, 24), (2, 24)),
        ("float64", 300, (8, 96), (8, 96), (8, 96)),
        ("float32", 32, (1, 48), (512, 512), (256, 256)),
    ]
}


class Case(NamedTuple):
    suite: str
    dtype: str
    problems: int
    ranges: tuple[tuple[int, int], ...]

    def __str__(self):
        sizes = " x ".join(f"{low}..{high}" if low < high else str(low) for low, high in self.ranges)
        return f"{self.problems} of {self.dtype} {sizes}"

    @property
    def shapes(self):
        rng = random.Random(str(self))
        return [[rng.randint(*each) for each in self.ranges] for _ in range(self.problems)]

    @property
    def flops(self):
        return 2 * sum(map(math.prod, self.shapes))

    def prepare(self, contender, threads):
        """The contender's call, after a check of its result; None if it has no such job."""
        rng, shapes = np.random.default_rng(0), self.shapes
        a, b = (
            [rng.standard_normal((shape[i], shape[j]), self.dtype) for shape in shapes]
            for i, j in ((0, 2), (2, 1))
        )
        out = [np.empty((m, n), self.dtype) for m, n, _ in shapes]
        call = CONTENDERS.get(contender, lambda *_: None)(a, b, out, threads)
        if call:
            call()
            for x, y, z in zip(a, b, out, strict=True):
                check(z, x @ y, 1e-4)
            timing.settle()
        return call


def fixed(suite):
    return [Case(suite, dtype, count, tuple(ranges)) for dtype, count, *ranges in SUITES[suite]]


def drawn(suite, seed, count):
    rng, cases = random.Random(f"{suite}{seed}"), []
    for index in range(count):
        dtype, problems, *ranges = SUITES[suite][index % len(SUITES[suite])]
        scaled = (
            tuple(math.ceil(end * factor) for end in each)
            for each in ranges
            for factor in [rng.uniform(0.5, 1.4)]
        )
        cases.append(
            Case(
                suite,
                rng.choice((dtype, "float32", "float64")),
                math.ceil(problems * rng.uniform(0.5, 1.4)),
                tuple(scaled),
            )
        )
    return cases


def looped(function, *lists):
    rows = list(zip(*lists, strict=True))
    return lambda: [function(x, y, out=z) for x, y, z in rows]


def torch(a, b, out, threads):
    import torch

    torch.set_num_threads(threads)
    return looped(torch.mm, *(map(torch.from_numpy, each) for each in (a, b, out)))


def direct(a, b, out, threads):
    """MKL's group routine, with its arguments made beforehand."""
    (m, k), (_, n) = (np.array([x.shape for x in each]).T.copy() for each in (a, b))
    x, y, z = (np.array([matrix.ctypes.data for matrix in each]) for each in (a, b, out))
    plain, ones = np.full(len(a), calling.NO_TRANSPOSE, np.int32), np.ones(len(a), a[0].dtype)
    *arguments, sizes = (
        each.ctypes for each in (plain, plain, m, n, k, ones, x, k, y, n, ones * 0, z, n, m**0)
    )
    function = mkl.LIBRARY.open().handle[f"cblas_{calling.LETTERS[a[0].dtype.name]}gemm_batch_64"]
    return lambda: (function(calling.ROW_MAJOR, *arguments, ctypes.c_int64(len(a)), sizes), b, out)


CONTENDERS = {
    "arrays": lambda a, b, out, _: lambda: sg.grouped_matmul(a, b, out=out),
    "numpy": lambda a, b, out, _: looped(np.dot, a, b, out),
    "torch": torch,
    "mkl": direct,
}
