"""The products that are timed: three fixed suites, and fresh draws of the same kinds."""

import math
import random
from typing import NamedTuple

import contenders
import numpy as np

from stratagemm.core import arrays, timing
from stratagemm.core.dtypes import widened


def check(result, expected, tolerance):
    if not isinstance(result, np.ndarray):
        result = arrays.view(result, "a result")
    result, expected = (x.astype(np.promote_types(widened(x.dtype), float)) for x in (result, expected))
    error = np.abs(result - expected).max() / (np.abs(expected).max() or 1)
    if not error < tolerance:
        raise SystemExit(f"a wrong result: relative error {error:.1e}")


def fastest(calls):
    timing.settle()
    return (
        min(calls, key=lambda call: timing.seconds(call, 0.05)) if len(calls) > 1 else next(iter(calls), None)
    )


class Case(NamedTuple):
    suite: str
    dtype: str
    batch: int
    m: int
    n: int
    k: int
    transposed: str = ""  # "a", "b" or both

    def __str__(self) -> str:
        short = f"{self.dtype[0]}{np.dtype(self.dtype).itemsize * 8}"
        flags = "".join(f" {name.upper()}'" for name in self.transposed)
        return f"{short} {self.batch} x {self.m}x{self.n}x{self.k}{flags}"

    @property
    def flops(self) -> int:
        return self.batch * self.m * self.n * self.k * (8 if "complex" in self.dtype else 2)

    def operands(self) -> tuple[np.ndarray, np.ndarray]:
        """As they lie in memory, so a transposed one has its last two axes swapped."""
        rng = np.random.default_rng(0)

        def draw(name: str, rows: int, columns: int) -> np.ndarray:
            shape = (self.batch, columns, rows) if name in self.transposed else (self.batch, rows, columns)
            imaginary = 1j * rng.standard_normal(shape) if "complex" in self.dtype else 0
            return (rng.standard_normal(shape) + imaginary).astype(self.dtype)

        return draw("a", self.m, self.k), draw("b", self.k, self.n)

    def prepare(self, contender, threads):
        """The contender's call, after a check of its result; None if it has no such job."""
        a, b = self.operands()
        make = {**contenders.OURS, **contenders.PEERS}.get(contender)
        call = make and make(self, a, b, np.empty((self.batch, self.m, self.n), self.dtype), threads)
        if call:  # against a random vector, by einsum, which wakes no BLAS threads to disturb the timing
            (a, b), probe = self.views(a, b), np.random.default_rng(1).standard_normal(self.n)
            expected = np.einsum("bmk,bk->bm", a, np.einsum("bkn,n->bk", b, probe))
            check(np.einsum("bmn,n->bm", np.asarray(call()), probe), expected, 200 * np.finfo(self.dtype).eps)
        return call

    def views(self, a, b):
        """The operands as they are multiplied."""
        return (a.mT if "a" in self.transposed else a), (b.mT if "b" in self.transposed else b)


F32, F64, C64, C128 = "float32", "float64", "complex64", "complex128"
SUITES = {
    "small": [
        (F32, 1, 4, 4, 4), (F32, 8, 16, 16, 16), (C128, 20000, 2, 2, 2), (F64, 20000, 3, 3, 3),
        (F32, 20000, 4, 4, 4), (F64, 20000, 3, 1, 3), (F64, 5000, 6, 6, 6, "b"), (F32, 5000, 8, 8, 8),
        (C64, 2000, 8, 8, 8), (F32, 1000, 16, 16, 16), (F64, 500, 20, 9, 20), (F64, 256, 23, 23, 23),
        (F32, 256, 32, 32, 32), (F32, 256, 32, 32, 32, "b"),
    ],
    "medium": [
        (F32, 64, 64, 64, 64), (F32, 12, 128, 128, 64, "b"), (F32, 12, 128, 64, 128),
        (F32, 96, 40, 40, 32, "b"), (F32, 96, 49, 32, 49), (F32, 12, 197, 197, 64, "b"),
        (F32, 12, 384, 64, 384), (F32, 32, 1, 512, 128, "b"), (F32, 32, 1, 128, 512),
        (F32, 30, 16, 20, 32, "b"), (F64, 16, 96, 96, 96),
    ],
    "large": [
        (F32, 1, 512, 512, 512), (F32, 1, 1024, 1024, 1024), (F32, 1, 2048, 2048, 2048),
        (F32, 8, 512, 512, 512, "b"), (F64, 1, 1024, 1024, 1024), (F32, 1, 92, 1479, 589),
        (C64, 1, 512, 512, 512),
    ],
}  # fmt: skip

# For fresh draws: the range of each size, and the multiply-adds that the batch should come to.
_KINDS = {"small": (2, 32, 4e6), "medium": (24, 400, 2e7), "large": (200, 2000, 1)}


def fixed(suite: str) -> list[Case]:
    return [Case(suite, *row) for row in SUITES[suite]]


def drawn(suite: str, seed: int, count: int) -> list[Case]:
    rng, (least, most, work) = random.Random(f"{suite}{seed}"), _KINDS[suite]
    cases = []
    for _ in range(count):
        sizes = [round(math.exp(rng.uniform(math.log(least), math.log(most)))) for _ in "mnk"]
        if rng.random() < 0.2:  # a vector, or a few
            sizes[rng.randrange(2)] = rng.choice((1, 1, 2, 4))
        m, n, k = sizes
        batch = max(1, min(int(work / (m * n * k)), int(1e6 / (m * k + k * n + m * n))))
        dtype = rng.choice((F32, F32, F32, F64, F64, C64, C128))
        cases.append(Case(suite, dtype, batch, m, n, k, rng.choice(("", "", "", "b", "b", "a"))))
    return cases
