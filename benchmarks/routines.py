"""The BLAS routines that are timed, each on a stack of one size."""

import ctypes
import math
import random
from typing import NamedTuple

import numpy as np
from cases import check, fastest

import stratagemm as sg
from stratagemm.strategy.libraries import calling, mkl

# Each routine's operands by rank, with its output last. Factors keep repeated calls from drifting.
RANKS = {
    "gemm_batch": (2, 2, 2), "gemv_batch": (2, 1, 1), "syrk_batch": (2, 2), "gemmt": (2, 2, 2),
    "trsm_batch": (2, 2), "dgmm_batch": (2, 1, 2), "gemm_bias": (2, 2, 2),
    "axpy_batch": (1, 1), "axpby": (1, 1), "copy_batch": (1, 1),
}  # fmt: skip
OPTIONS = {
    "axpy_batch": {"alpha": 0.5},
    "axpby": {"alpha": 2, "beta": 0.5},
    "gemm_bias": {"a_offset": 3, "c_offset": 5},
}
SUITES = {"blas-small": (3, 8), "blas-large": (32, 256), "blas-vectors": (3, 8, 32, 256)}
LOWER, NON_UNIT, LEFT = 122, 131, 141


class Case(NamedTuple):
    suite: str
    routine: str
    dtype: str
    size: int

    def __str__(self):
        dtype = "int8" if self.routine == "gemm_bias" else self.dtype
        return f"{self.routine} {dtype} {self.batch} x {self.size}"

    @property
    def batch(self):
        return max(8, min(20000, 2**18 // self.size ** max(RANKS[self.routine])))

    @property
    def flops(self):
        power = max(RANKS[self.routine]) + (min(RANKS[self.routine]) == 2)
        return self.batch * self.size**power * (2 if "gemm_" in self.routine or "gemv" in self.routine else 1)

    def prepare(self, contender, threads):
        """The contender's call, after a check of its result; None if it has no such job."""
        rng, ranks = np.random.default_rng(0), RANKS[self.routine]
        arrays = [rng.standard_normal((self.batch, *[self.size] * rank)).astype(self.dtype) for rank in ranks]
        if self.routine == "trsm_batch":
            arrays[0] = np.tril(arrays[0]) / 2**20 + np.eye(self.size, dtype=self.dtype)
        if self.routine == "gemm_bias":
            arrays = [
                rng.integers(0, 100, x.shape).astype(t)
                for x, t in zip(arrays, ("u1", "i1", "i4"), strict=True)
            ]
        if contender not in CONTENDERS:
            return None
        old, calls = arrays[-1].copy(), CONTENDERS[contender](self.routine, threads, *arrays)
        expected = numpy(self.routine, 1, *(x.copy() for x in arrays))[0]().copy()
        seen = np.tril if self.routine in ("syrk_batch", "gemmt") else np.asarray
        for call in calls:
            arrays[-1][...] = old
            check(seen(np.asarray(call()).reshape(old.shape)), seen(expected), 1e-4)
        return fastest(calls)


def _routines(suite):
    return [name for name, ranks in RANKS.items() if (max(ranks) == 1) == (suite == "blas-vectors")]


def fixed(suite):
    return [
        Case(suite, name, dtype, size)
        for name in _routines(suite)
        for size in SUITES[suite]
        for dtype in ("float32", "float64")[: 1 if name == "gemm_bias" else 2]
    ]


def drawn(suite, seed, count):
    rng, (least, most) = (
        random.Random(f"{suite}{seed}"),
        {"blas-small": (2, 16), "blas-large": (17, 400)}.get(suite, (2, 400)),
    )
    sizes = (round(math.exp(rng.uniform(math.log(least), math.log(most)))) for _ in range(count))
    dtypes = ("float32", "float64", "complex64", "complex128")
    return [
        Case(
            suite,
            name := rng.choice(_routines(suite)),
            "float32" if name == "gemm_bias" else rng.choice(dtypes),
            size,
        )
        for size in sizes
    ]


# Each gives its ways to do a routine's job. Where it has no triangular product, the whole one stands in.
def ours(name, threads, *arrays):
    routine, options = getattr(sg.blas, name), OPTIONS.get(name, {})
    return [lambda: routine(*arrays, **options)]


def numpy(name, threads, a, *others):
    b, c = others[0], others[-1]
    return {
        **{each: [lambda: np.matmul(a, b, out=c)] for each in ("gemm_batch", "gemmt")},
        "gemv_batch": [
            lambda: np.matmul(a, b[..., None], out=c[..., None])[..., 0],
            lambda: np.einsum("bij,bj->bi", a, b, out=c),
        ],
        "syrk_batch": [lambda: np.matmul(a, a.mT, out=c)],
        "trsm_batch": [lambda: np.linalg.solve(a, b)],
        "dgmm_batch": [lambda: np.multiply(a, b[..., None], out=c)],
        "gemm_bias": [
            lambda wide=wide: np.add(
                np.subtract(a, 3, dtype=wide) @ b.astype(wide), 5, out=c, casting="unsafe"
            )
            for wide in ("f8", "i4")[: 1 + (a.shape[-1] < 20)]
        ],
        "axpy_batch": [lambda: np.add(c, 0.5 * a, out=c)],
        "axpby": [lambda: np.add(np.multiply(c, 0.5, out=c), 2 * a, out=c)],
        "copy_batch": [lambda: np.copyto(c, a) or c],
    }[name]


def scipy(name, threads, a, *others):
    from scipy import linalg

    b, (syrk, trsm, axpy) = others[0], linalg.get_blas_funcs(("syrk", "trsm", "axpy"), dtype=a.dtype)

    def each(function):
        return lambda: [function(x.T, y.T) for x, y in zip(a, b, strict=True)] and b

    return {
        "syrk_batch": [each(lambda x, y: syrk(1, x, c=y, trans=1, overwrite_c=True))],
        "trsm_batch": [
            each(lambda x, y: trsm(1, x, y, side=1, overwrite_b=True)),
            lambda: linalg.solve_triangular(a, b, lower=True, check_finite=False),
        ],
        "axpy_batch": [lambda: axpy(a.reshape(-1), b.reshape(-1), a=0.5)],
    }.get(name, [])


def torch(name, threads, *arrays):
    import torch

    torch.set_num_threads(threads)
    a, *others = map(torch.from_numpy, arrays)
    b, c = others[0], others[-1]
    return {
        **{each: [lambda: torch.bmm(a, b, out=c)] for each in ("gemm_batch", "gemmt")},
        "gemv_batch": [lambda: torch.bmm(a, b[..., None], out=c[..., None])],
        "syrk_batch": [lambda: torch.bmm(a, a.mT, out=c)],
        "trsm_batch": [lambda: torch.linalg.solve_triangular(a, b, upper=False)],
        "dgmm_batch": [lambda: torch.mul(a, b[..., None], out=c)],
        "gemm_bias": [lambda: torch.bmm(a.int() - 3, b.int(), out=c).add_(5)],
        "axpy_batch": [lambda: c.add_(a, alpha=0.5)],
        "axpby": [lambda: c.mul_(0.5).add_(a, alpha=2)],
        "copy_batch": [lambda: c.copy_(a)],
    }[name]


def direct(name, threads, *arrays):
    """MKL's batch routine. Where there is none, its plain one, on each item or on the whole stack."""
    handle, (batch, size), whole, dtype = (
        mkl.LIBRARY.open().handle,
        arrays[0].shape[:2],
        ctypes.c_int64,
        arrays[0].dtype,
    )
    n, rows, plain = whole(size), calling.ROW_MAJOR, calling.NO_TRANSPOSE

    def factor(value):
        real = np.ctypeslib.as_ctypes_type(arrays[0].real.dtype)
        return (real * 2)(value, 0) if dtype.kind == "c" else real(value)

    def operand(x):
        return x.ctypes.data_as(ctypes.c_void_p), n if x.ndim == 3 else whole(1), whole(x[0].size)

    if name == "gemm_bias":
        fixed, one, zero, offset = (
            calling.FIXED_OFFSET,
            ctypes.c_float(1),
            ctypes.c_float(0),
            ctypes.pointer(ctypes.c_int32(5)),
        )
        symbol, stacks = "gemm_s8u8s32", zip(*(map(operand, x[:, None]) for x in arrays), strict=True)
        lists = [
            (rows, plain, plain, fixed, n, n, n, one, *a[:2], -3, *b[:2], 0, zero, *c[:2], offset)
            for a, b, c in stacks
        ]
    elif name == "gemmt":
        symbol, stacks = "?gemmtr", zip(*(map(operand, x[:, None]) for x in arrays), strict=True)
        lists = [
            (rows, LOWER, plain, plain, n, n, factor(1), *a[:2], *b[:2], factor(0), *c[:2])
            for a, b, c in stacks
        ]
    else:
        (a, *others), one, zero, count = map(operand, arrays), factor(1), factor(0), whole(batch)
        b, c = others[0], others[-1]
        symbol = "?axpby" if name == "axpby" else f"?{name}_strided"
        lists = [
            {
                "gemm_batch": (rows, plain, plain, n, n, n, one, *a, *b, zero, *c, count),
                "gemv_batch": (rows, plain, n, n, one, *a, *b, zero, *c, count),
                "syrk_batch": (rows, LOWER, plain, n, n, one, *a, zero, *c, count),
                "trsm_batch": (rows, LEFT, LOWER, plain, NON_UNIT, n, n, one, *a, *b, count),
                "dgmm_batch": (rows, LEFT, n, n, *a, *b, *c, count),
                "axpy_batch": (n, factor(0.5), *a, *b, count),
                "axpby": (whole(size * batch), factor(2), *a[:2], factor(0.5), *b[:2]),
                "copy_batch": (n, *a, *b, count),
            }[name]
        ]
    function = handle[f"cblas_{symbol.replace('?', calling.LETTERS.get(dtype.name, ''))}_64"]
    return [lambda: [function(*arguments) for arguments in lists] and arrays[-1]]


CONTENDERS = {"arrays": ours, "numpy": numpy, "scipy": scipy, "torch": torch, "mkl": direct}
