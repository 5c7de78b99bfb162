"""What can be shown of the CUDA target with no GPU and no simulator."""

import ctypes.util
import re
import sys

import numpy as np
import pytest
from gpu_support import SHORT, assembled, hollow
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, python, traced

import stratagemm as sg
from stratagemm.codegen.formulas import FORMULAS
from stratagemm.graph.ops import pointwise
from stratagemm.schedules.gpu.worklists import BAND, banded
from stratagemm.strategy import table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's packages are for Linux")


def products(a, b, bias, stack, w, offsets):
    grouped = sg.grouped_matmul([a, a[:70]], [b, b], epilogue=np.add, extras=[bias, bias])
    return a @ b + bias, stack @ stack, a[:1] @ b.T, *grouped, sg.segment_matmul(a, w, offsets)


def product_graph(dtype, function=products):
    shapes = (2048, 2048), (2048, 2048), (2048,), (1000, 16, 16), (4, 2048, 64)
    return traced(function, *(hollow(*shape, dtype=dtype) for shape in shapes), hollow(5, dtype="i4"))


def others(x, ids):
    square = x[:, :9, :9]
    along = (
        f(y) for y in (x, x[..., :4], x[..., :100]) for f in (sg.softmax, sg.layer_norm, sg.rms_norm, sg.sum)
    )
    routines = (
        sg.blas.trsm_batch(square, square),
        sg.blas.syrk_batch(x),
        sg.blas.dgmm_batch(square, x[0, 0, :9]),
    )
    updates = (f(x[0, 0], x[0, 1]) for f in (sg.blas.axpy_batch, sg.blas.axpby, sg.blas.copy_batch))
    more = sg.blas.gemv_batch(x, x[0, 0]), sg.blas.gemmt(square, square), sg.concat([x, x])
    return *along, *routines, *updates, *more, sg.cumsum(x, 1), sg.take(x, ids, 1)


OTHERS = traced(others, hollow(3, 90, 4000), hollow(7, dtype="i8"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
class TestPtxas:
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_products(self, dtype, arch, tmp_path):
        ptx = assembled(product_graph(dtype), arch, tmp_path)
        assert "mma" not in ptx.replace("stratagemm", "")  # which would mean TF32

    @pytest.mark.parametrize("dtype", SHORT)
    def test_tensor_cores(self, dtype, arch, tmp_path):
        def fused(a, b, bias, *rest):
            return *products(a, b, bias, *rest), sg.gelu(a @ b.T + bias), np.sin(a.T @ b), a[:, 1:] @ b[1:]

        ptx = assembled(product_graph(dtype, fused), arch, tmp_path)
        kind = "bf16" if dtype == "bfloat16" else "f16"
        for instruction in (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32",
            "ldmatrix",
            "cp.async.cg",
        ):
            assert instruction in ptx
        assert ("e4m3x2" in ptx) == (dtype == SHORT[2] and arch == "sm_90")

    @pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "int8", "uint64"])
    def test_every_formula(self, dtype, arch, tmp_path):
        def formulas(x, mask):
            for op in FORMULAS:
                for operands in ((x,), (x, x[::-1]), (mask, x, -x)):
                    try:
                        yield pointwise.apply(op, *operands)
                        break
                    except TypeError, ValueError, IndexError:
                        continue

        assembled(
            traced(lambda *x: tuple(formulas(*x)), hollow(100, dtype=dtype), hollow(100, dtype=bool)),
            arch,
            tmp_path,
        )

    def test_all_else(self, arch, tmp_path):
        assembled(OTHERS, arch, tmp_path)


def test_those_graphs_reach_every_generated_row():
    graphs = OTHERS, product_graph("float32"), product_graph("float16")
    chosen = {node.chosen for graph in graphs for node in sg.explain(graph, "cuda").nodes}
    rows = {row.name for row in table.rows("cuda") if row.provider == "nvptx"}
    assert rows - chosen == {"pointwise.nvptx", "bounds.nvptx"} - chosen


@given(st.integers(1, 40), st.integers(1, 40))
def test_the_tile_order_covers_every_tile_once_and_in_bands(down, across):
    tiles = [banded(index, down, across) for index in range(down * across)]
    assert tiles == sorted(np.ndindex(down, across), key=lambda tile: (tile[0] // BAND, tile[1], tile[0]))


@pytest.mark.parametrize("dtype", ["float32", "complex128", "float16", "bfloat16"])
def test_cublas_outranks_every_generated_kernel(dtype):
    for sizes in ((3, 3), (1, 512), (4096, 4096)):
        a, b = hollow(2, *sizes, dtype=dtype), hollow(2, *sizes[::-1], dtype=dtype)
        for function, after in (
            (sg.matmul, []),
            (lambda a, b: abs(a @ b * 2) if dtype[0] != "c" else -(a @ b), ["pointwise.nvptx"]),
        ):
            nodes = sg.explain(traced(function, a, b), "cuda -libs=cublas").nodes
            assert [node.chosen for node in nodes] == ["batch_matmul.cublas", *after]


PROGRAM = """
    g = sg.Graph()
    x = g.input("x", (8, 8))
    g.output("y", sg.softmax(x @ x))
    def failure(call):
        try:
            call()
        except sg.UnavailableError as error:
            return str(error)
"""


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="this machine has a driver")
def test_a_call_says_all_that_is_missing():
    code = f"""{PROGRAM}
    module = sg.compile(g, "cuda -libs=cublas")
    assert ".entry" in module.source("ptx") and "cuda.bindings.driver" in sys.modules
    print(failure(lambda: module(np.eye(8, dtype="f4"))))
    print(failure(lambda: sg.grouped_matmul([np.eye(2)], [np.eye(2)], target="cuda")))
    """
    printed = python(code, STRATAGEMM_CUBLAS_PATH="missing.so")
    assert printed.count("no NVIDIA driver") == 2
    assert re.search(r"cublas was not found.*stratagemm\[cublas\]", printed)


def test_without_the_extra_a_call_says_how_to_install_it():
    code = f"""{PROGRAM}
    sys.modules["cuda"] = None
    assert "nvptx" in str(sg.explain(g, "cuda -libs=cublas,cudnn"))
    print(failure(lambda: sg.compile(g, "cuda")(np.eye(8, dtype="f4"))))
    g.output("z", np.sin(x))
    print(failure(lambda: sg.compile(g, "cuda").source("ptx")))
    """
    assert python(code).count('pip install "stratagemm[cuda]"') == 2
