"""What many tests share: data, layouts, guarded memory and one implementation at a time."""

import contextlib
import ctypes
import importlib.metadata
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import stratagemm as sg
from stratagemm.core import cpus, dlpack
from stratagemm.core.target import LIBRARIES
from stratagemm.lowering.planning.planner import Planner
from stratagemm.runtime.cuda import device, driver
from stratagemm.strategy import table

ROOT = Path(__file__).parents[1]
FLOATS = ("float32", "float64", "complex64", "complex128")
DTYPES = (*FLOATS, "int32", "int64")
HAS_MKL = any(importlib.metadata.distributions(name="mkl"))
needs_mkl = pytest.mark.skipif(not HAS_MKL, reason="MKL is not installed")

STAND_IN = os.environ.get("TEST_TARGET")  # such as `cuda`, which then takes the place of plain `llvm`
PRODUCT_ROWS = {
    row.name: row
    for row in table.rows("cuda" if STAND_IN else "llvm")
    if row.op == "batch_matmul" and "tensor" not in row.name
}
# The row for constant weights needs another kind of graph, so `run` makes B a constant for it.
PACKED = "batch_matmul.llvm.packed"
LANES = "batch_matmul.llvm.lanes"  # it takes one layout alone, which `test_einsum` covers
GENERATED = [name for name, row in PRODUCT_ROWS.items() if row.generated and name not in (PACKED, LANES)]
IMPLEMENTATIONS = [
    pytest.param(name, marks=[needs_mkl] * (row.provider == "mkl"), id=name.rpartition(".")[2])
    for name, row in PRODUCT_ROWS.items()
    if name != LANES
]
TARGETS = [
    "llvm",
    *(
        pytest.param(f"llvm -libs={name}", marks=[needs_mkl] * (name == "mkl"))
        for name in (() if STAND_IN else sorted(LIBRARIES["llvm"]))
    ),
]
# This one, and those that it can stand in for. They differ in vectors' width, and in their masks.
CPUS = [
    "llvm",
    *(
        f"llvm -mcpu={name}"
        for name in ("haswell", "x86-64") * (cpus.host().architecture == "x86_64")
        if not (cpu := sg.Target.parse(f"llvm -mcpu={name}").cpu).missing_here()
        and cpu.vector_bytes < cpus.host().vector_bytes
    ),
]


def target_of(name):
    row = PRODUCT_ROWS[name]
    return "llvm" if row.generated else f"{row.kind} -libs={row.provider}"


def integers(shape, dtype, seed=0):
    """Small whole numbers, whose products are exact in every dtype."""
    rng = np.random.default_rng([seed, *shape])
    imaginary = 1j * rng.integers(-4, 5, shape) if np.dtype(dtype).kind == "c" else 0
    return np.asarray(rng.integers(-4, 5, shape) + imaginary).astype(dtype)


def narrow_numbers(shape, dtype):
    """Over the whole range of a byte or an int4, and otherwise small."""
    if np.dtype(dtype).name not in ("int8", "uint8", "int4"):
        return integers(shape, dtype, 3)
    info = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([3, *shape]).integers(info.min, info.max + 1, shape).astype(dtype)


def normals(shape, dtype, seed=0):
    rng = np.random.default_rng([seed, *shape])
    imaginary = 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else 0
    return (rng.standard_normal(shape) + imaginary).astype(dtype)


def reference(a, b):
    """In a wider type, and without any BLAS."""
    wide = {"f": np.longdouble, "c": np.clongdouble}.get(np.result_type(a, b).kind, np.int64)
    return np.matmul(a.astype(wide), b.astype(wide))


def poison(dtype):
    return np.nan if "int" not in np.dtype(dtype).name else 123


def guarded(shape, dtype, at_end):
    """A poisoned array that touches a protected page, at its end or at its start."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page, flags=mmap.MAP_PRIVATE), np.uint8)
    for offset in (0, page + inner):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0)
            == 0
        )
    start = page + (inner - size if at_end else 0)
    array = memory[start : start + size].view(dtype).reshape(shape)
    array[...] = poison(dtype)
    return array


# For a stack of (batch, rows, columns): the shape of the memory, and the view of it.
LAYOUTS = {
    "c": (lambda b, r, c: (b, r, c), lambda x: x),
    "transposed": (lambda b, r, c: (b, c, r), lambda x: x.mT),
    "padded": (lambda b, r, c: (b, r + 1, c + 3), lambda x: x[:, 1:, 3:]),
    "every second column": (lambda b, r, c: (b, r, 2 * c), lambda x: x[:, :, 1::2]),
    "reversed rows": (lambda b, r, c: (b, r, c), lambda x: x[:, ::-1]),
    "reversed": (lambda b, r, c: (b, r, c), lambda x: x[::-1, ::-1, ::-1]),
    "heads": (lambda b, r, c: (r, b, c), lambda x: x.transpose(1, 0, 2)),
    "batch last": (lambda b, r, c: (r, c, b), lambda x: x.transpose(2, 0, 1)),
}


def laid_out(shape, dtype, layout, at_end=True):
    """Guarded, poisoned memory, and the view of it that has this shape."""
    memory_shape, view = LAYOUTS[layout]
    memory = guarded(memory_shape(*shape), dtype, at_end)
    return memory, view(memory)


def product_graph(a, b, named=False, transposed=(False, False)):
    """`named` leaves the sizes of the matrices to the call. A transposed operand's input is its `.mT`."""
    graph, operands = sg.Graph(), []
    for name, array, names, flip in zip("ab", (a, b), ("mk", "kn"), transposed, strict=True):
        sizes = tuple(names) if named else array.shape[-2:]
        value = graph.input(name, (*array.shape[:-2], *sizes[:: -1 if flip else 1]), array.dtype.name)
        operands.append(value.mT if flip else value)
    graph.output("c", sg.matmul(*operands))
    return graph


def run(name, a, b, out=None, named=False, target=None):
    """Multiplies through one implementation. Gives None if that refuses the problem."""
    if name == PACKED:
        return _run_packed(a, b, out, named, target)
    transposed = [x.strides[-2] == x.itemsize != x.strides[-1] for x in (a, b)]
    try:
        module = sg.compile(
            product_graph(a, b, named, transposed), target or target_of(name), force={"c": name}
        )
        return module(*(x.mT if flip else x for x, flip in zip((a, b), transposed, strict=True)), out=out)
    except sg.SelectionError:
        return None


def _run_packed(a, b, out, named, target):
    """One module for each matrix of B."""
    results = []
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    for index in np.ndindex(b.shape[:-2]):
        where = index if b.size > b[index].size else ...
        x, graph = a if a.shape[:-2] == (1,) else a[where], sg.Graph()
        x = x[0] if x.ndim > 2 and where is not ... else x
        rows = "m" if named else x.shape[-2]
        graph.output("c", graph.input("a", (*x.shape[:-2], rows, x.shape[-1]), a.dtype.name) @ b[index])
        try:
            module = sg.compile(graph, target or "llvm", force={"c": PACKED})
            results.append(module(x, out=None if out is None else out[where]))
        except sg.SelectionError:
            return None
    return out if out is not None else np.reshape(np.array(results, a.dtype), shape)


def check_exact(name, shape, dtype, layouts=("c", "c", "c"), named=False, target=None):
    """Whether the implementation took the problem. If so it was exact, and touched nothing else."""
    batch, m, n, k = shape
    for at_end in (True, False):
        shapes = ((batch, m, k), (batch, k, n), (batch, m, n))
        memories, (a, b, c) = zip(
            *(laid_out(s, dtype, layout, at_end) for s, layout in zip(shapes, layouts, strict=True)),
            strict=True,
        )
        a[...], b[...] = integers(a.shape, dtype, 1), integers(b.shape, dtype, 2)
        before = [memory.tobytes() for memory in memories]
        poison_scratch()
        if run(name, a, b, c, named, target) is None:
            return False
        np.testing.assert_array_equal(c, reference(a, b), f"{name} {shape} {dtype} {layouts}")
        c[...] = poison(dtype)
        assert [memory.tobytes() for memory in memories] == before
    return True


def poison_scratch():
    from stratagemm.runtime import workspace

    workspace.shared.buffer[: 2**20] = 0xFF


def python(code, *arguments, timeout=120, **environment):
    """Runs code in a new interpreter, and gives what it printed."""
    prelude = "import os, sys, threading, time\nimport numpy as np\nimport stratagemm as sg\n"
    done = subprocess.run(
        [
            sys.executable,
            "-Xfaulthandler",
            "-Wignore::DeprecationWarning",
            "-c",
            prelude + textwrap.dedent(code),
            *arguments,
        ],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=ROOT / "tests",
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


@contextlib.contextmanager
def plans_and_compiles():
    """Gives a function that counts those made within it. Each compile starts with a plan."""
    with mock.patch.object(Planner, "plan", autospec=True, side_effect=Planner.plan) as plan:
        yield lambda: plan.call_count


def traced(function, *arrays, names=None):
    """The graph of a function. `names` maps sizes to the names that stand for them."""
    graph, names = sg.Graph(), names or {}
    shapes = ([names.get(size, size) for size in array.shape] for array in arrays)
    result = function(
        *(graph.input(f"x{i}", s, a.dtype) for i, (s, a) in enumerate(zip(shapes, arrays, strict=True)))
    )
    for index, value in enumerate(result if isinstance(result, tuple) else (result,)):
        graph.output(f"y{index}", value)
    return graph


def steps(graph, target="llvm", **sizes):
    """Each kernel's op, and what is fused into it."""
    return [(node.op, *node.fused) for node in sg.explain(graph, target=target, **sizes).nodes]


def assert_close(result, expected, scale=30):
    """Exactly for integers. For floats, to so many epsilons of the largest finite element."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(result, expected)
        return
    largest = abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(result, expected, rtol=0, atol=scale * np.finfo(expected.dtype).eps * largest)


def placed(array, at_end=True):
    """A copy against a protected page."""
    copy = guarded(array.shape, array.dtype, at_end)
    copy[...] = array
    return copy


class Foreign:
    """A view of an array on a GPU, as another library would hold it. `whole` is that array."""

    def __init__(self, whole, view):
        self.whole, self.streams = whole, []
        self._remote = dlpack.Remote.of(view(whole._remote.view()), 0)

    def __dlpack_device__(self):
        return dlpack.CUDA, self._remote.gpu

    def __dlpack__(self, stream=None, max_version=None, **_):
        self.streams.append(stream)
        return dlpack.capsule_of(self._remote, max_version)


def on_gpu(array, view=lambda x: x):
    """A copy. One that is stored transposed stays so."""
    if not array.flags.c_contiguous:
        stored = on_gpu(array.mT, lambda x: x.mT)
        stored.whole = Transposed(stored.whole)
        return stored
    gpu = device.get(0)
    whole = gpu.run(sg.DeviceArray, gpu, array.shape, array.dtype)
    if array.size:
        gpu.run(driver.call, "cuMemcpyHtoD", whole.address, array.ctypes.data, array.nbytes)
    return Foreign(whole, view)


class Transposed(NamedTuple):
    stored: sg.DeviceArray

    def numpy(self):
        return self.stored.numpy().mT


def command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "stratagemm", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
