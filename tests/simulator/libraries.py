"""cuBLAS on OpenBLAS's column-major routines, and cuDNN's softmax on NumPy."""

import ctypes
import functools
from pathlib import Path

import numpy as np
import scipy_openblas32

from . import native
from .native import put, read, require

INVALID_VALUE, NOT_SUPPORTED = 7, 15
_DTYPES = {0: "f4", 1: "f8", 2: "f2", 3: "i1", 4: "c8", 5: "c16", 10: "i4", 14: "bfloat16"}
# The operands', the result's and the sums' types that go together.
_GROUPED = {(0, 0, 68), (1, 1, 70), (2, 2, 68), (14, 14, 68)}
_STRIDED = {*_GROUPED, (2, 0, 68), (14, 0, 68), (4, 4, 68), (5, 5, 70), (3, 10, 72)}
_TEXT = ctypes.create_string_buffer(b"a simulated failure")
_BLAS = ctypes.CDLL(str(next(Path(scipy_openblas32.get_lib_dir()).glob("libscipy_openblas*"))))
_COLUMN_MAJOR = 102


def _blas(name, *arguments):
    """In complex128, which holds every dtype."""
    held = [np.array(x, complex) if isinstance(x, complex) else x for x in arguments]
    passed = (ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else int(x) for x in held)
    _BLAS[f"scipy_cblas_z{name}"](_COLUMN_MAJOR, *passed)


class Library:
    def __init__(self, gpu):
        self.gpu, self.settings, self.descriptors = gpu, {"stream": 0, "pointers": 0, "math": 0}, {}

    def _setter(self, name):
        return lambda _, value: self.settings.update({name: value})

    def _factor(self, address, dtype):
        """Gives a function, as one on the device is only read when its work runs."""
        if self.settings["pointers"]:
            return lambda: complex(self.gpu.memory(address, dtype, 1)[0])
        return functools.partial(complex, read(address, dtype, 1)[0])

    def _matrix(self, address, dtype, leading, rows, columns, transposed=False):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        require(leading >= max(1, rows), INVALID_VALUE)
        return self.gpu.memory(address, dtype, leading * (columns - 1) + rows)

    def _queue(self, name, work):
        self.gpu.calls[name] += 1
        self.gpu.enqueue(self.settings["stream"], work)

    def _update(self, result, leading, rows, routine):
        """`routine` changes a wide copy. The gaps between columns are left alone."""
        with np.errstate(all="ignore"):
            routine(wide := result.astype(complex))
            inside = np.arange(len(result)) % leading < rows
            result[inside] = (wide if result.dtype.kind == "c" else wide.real)[inside].astype(result.dtype)

    def _gemm(self, flip_a, flip_b, m, n, k, alpha, a, b, beta, c):
        """Each matrix is its address, its type and its leading dimension."""
        require(self.settings["math"] == 16, NOT_SUPPORTED)
        shapes = (a, m, k, flip_a), (b, k, n, flip_b), (c, m, n, False)
        x, y, z = (self._matrix(at, _DTYPES[type], ld, *shape) for (at, type, ld), *shape in shapes)

        def routine(wide):
            operands = x.astype(complex), a[2], y.astype(complex), b[2]
            _blas("gemm", 111 + flip_a, 111 + flip_b, m, n, k, alpha(), *operands, beta(), wide, c[2])

        self._queue("gemm", lambda: self._update(z, c[2], m, routine))

    def strided(self, _, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, sums, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        require(a[1] == b[1] and (a[1], c[1], sums) in _STRIDED, NOT_SUPPORTED)
        require(a[1] != 3 or not any(x % 4 for x in (m, k, a[0], b[0], *a[2:], *b[2:])), NOT_SUPPORTED)
        self.gpu.calls["int8 on tensor cores"] += (a[1], flip_a, flip_b) == (3, 1, 0)
        require(min(a[3], b[3], c[3]) >= 0, INVALID_VALUE)
        alpha, beta = (self._factor(x, _DTYPES[0 if c[1] in (2, 14) else c[1]]) for x in (alpha, beta))
        for item in range(count):
            x, y, z = (
                (at + item * step * np.dtype(_DTYPES[type]).itemsize, type, ld)
                for at, type, ld, step in (a, b, c)
            )
            self._gemm(flip_a, flip_b, m, n, k, alpha, x, y, beta, z)

    def grouped(self, _, flips_a, flips_b, ms, ns, ks, alphas, *rest):
        a, b, betas, c, (count, sizes, sums) = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10:]
        require((a[1], c[1], sums) in _GROUPED and not self.settings["pointers"], NOT_SUPPORTED)
        first, scale = 0, np.dtype("f8" if sums == 70 else "f4")
        for group, size in enumerate(read(sizes, "i8", count)):
            flips = [int(read(x, "i4", count)[group]) for x in (flips_a, flips_b)]
            sides = [int(read(x, "i8", count)[group]) for x in (ms, ns, ks)]
            alpha, beta = (self._factor(x + group * scale.itemsize, scale) for x in (alphas, betas))
            for item in range(first, first := first + size):
                x, y, z = (
                    (
                        int(self.gpu.memory(table + 8 * item, "i8", 1)[0]),
                        type,
                        int(read(lds, "i8", count)[group]),
                    )
                    for table, type, lds in (a, b, c)
                )
                require(a[1] not in (2, 14) or not (x[0] | y[0] | z[0]) % 16, INVALID_VALUE)
                self._gemm(*flips, *sides, alpha, x, y, beta, z)

    def gemv(
        self, dtype, _, flip, m, n, alpha, a, lda, step_a, x, incx, step_x, beta, y, incy, step_y, count
    ):
        size, (rows, k) = np.dtype(dtype).itemsize, (n, m) if flip else (m, n)
        alpha, beta = self._factor(alpha, dtype), self._factor(beta, dtype)

        def one(item):
            matrix = self._matrix(a + item * step_a * size, dtype, lda, m, n).astype(complex)
            vector = self._matrix(x + item * step_x * size, dtype, incx, 1, k).astype(complex)
            self._update(
                self._matrix(y + item * step_y * size, dtype, incy, 1, rows),
                incy,
                1,
                lambda wide: _blas(
                    "gemv", 111 + flip, m, n, alpha(), matrix, lda, vector, incx, beta(), wide, incy
                ),
            )

        for item in range(count):
            self._queue("gemv", functools.partial(one, item))

    def trsm(self, dtype, _, right, upper, flip, unit, m, n, alpha, a, lda, b, ldb, count=None):
        """With a count, `a` and `b` are tables of addresses."""
        alpha, flags = self._factor(alpha, dtype), (141 + right, 122 - upper, 111 + flip, 131 + unit)

        def one(item):
            at = [x if count is None else int(self.gpu.memory(x, "i8", count)[item]) for x in (a, b)]
            matrix = self._matrix(at[0], dtype, lda, *[n if right else m] * 2).astype(complex)
            result = self._matrix(at[1], dtype, ldb, m, n)
            self._update(
                result, ldb, m, lambda wide: _blas("trsm", *flags, m, n, alpha(), matrix, lda, wide, ldb)
            )

        for item in range(count or 1):
            self._queue("trsm" if count else "single trsm", functools.partial(one, item))

    def describe(self, tensor, order, type, *shape):
        require(order == 0 and min(shape) > 0, INVALID_VALUE)
        self.descriptors[tensor] = _DTYPES[type], shape

    def softmax(self, _, algorithm, mode, alpha, source_tensor, source, beta, target_tensor, target):
        dtype, shape = self.descriptors[source_tensor]
        factors = [read(x, dtype, 1)[0] for x in (alpha, beta)]
        require(
            [algorithm, mode, *factors, self.descriptors[target_tensor]] == [1, 1, 1, 0, (dtype, shape)], 3
        )
        x, y = (self.gpu.memory(at, dtype, np.prod(shape)).reshape(shape) for at in (source, target))

        def work():
            with np.errstate(all="ignore"):
                y[...] = np.exp(x - x.max(1, keepdims=True))
                y[...] /= y.sum(1, keepdims=True)

        self._queue("softmax", work)

    def _common(self, prefix, suffix):
        return {
            f"{prefix}GetProperty": ("il", lambda part, address: put(address, 9 - part, ctypes.c_int)),
            f"{prefix}Create{suffix}": ("l", lambda address: put(address, 1)),
            f"{prefix}SetStream{suffix}": ("ll", self._setter("stream")),
        }

    def cublas(self, folder):
        functions = self._common("cublas", "_v2") | {
            "cublasGetStatusName": ("i", lambda _: ctypes.addressof(_TEXT)),
            "cublasSetMathMode": ("li", self._setter("math")),
            "cublasSetPointerMode_v2": ("li", self._setter("pointers")),
            "cublasGemmStridedBatchedEx_64": ("liillll" + "lill" * 2 + "l" + "lill" + "lii", self.strided),
            "cublasGemmGroupedBatchedEx_64": ("lllllll" + "lil" * 2 + "l" + "lil" + "lli", self.grouped),
        }
        for letter, dtype in zip("SDCZ", ("f4", "f8", "c8", "c16"), strict=True):
            functions[f"cublas{letter}gemvStridedBatched_64"] = (
                "li" + "l" * 14,
                functools.partial(self.gemv, dtype),
            )
            for name, words in (("trsmBatched_64", 8), ("trsm_v2_64", 7)):
                functions[f"cublas{letter}{name}"] = (
                    "liiii" + "l" * words,
                    functools.partial(self.trsm, dtype),
                )
        return native.library(folder, "simulated_cublas.so", functions)

    def cudnn(self, folder):
        handles = iter(range(1, 2**31))
        functions = self._common("cudnn", "") | {
            "cudnnGetErrorString": ("i", lambda _: ctypes.addressof(_TEXT)),
            "cudnnCreateTensorDescriptor": ("l", lambda address: put(address, next(handles))),
            "cudnnSetTensor4dDescriptor": ("liiiiii", self.describe),
            "cudnnDestroyTensorDescriptor": ("l", lambda tensor: not self.descriptors.pop(tensor)),
            "cudnnSoftmaxForward": ("liillllll", self.softmax),
        }
        return native.library(folder, "simulated_cudnn.so", functions)
