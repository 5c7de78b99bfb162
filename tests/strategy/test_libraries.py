import ctypes.util
import importlib.metadata
import re

import numpy as np
import pytest
from support import FLOATS, integers, needs_mkl, product_graph, python

import stratagemm as sg

# A process of its own keeps a second BLAS away from the other tests.
CHECK = """
    from support import FLOATS, check_exact, product_graph
    for dtype in FLOATS:
        for layouts in [("c",) * 3, ("transposed",) * 3, ("reversed", "heads", "batch last")]:
            assert check_exact("batch_matmul.cblas", (3, 17, 9, 31), dtype, layouts)
    a = np.ones((2, 2), "f4")
    print(sg.compile(product_graph(a, a), "llvm -libs=cblas").explain())
"""


def openblas32():
    return next(
        str(file.locate())
        for file in importlib.metadata.files("scipy-openblas32")
        if "libscipy_openblas" in file.name
    )


def test_numpys_own_blas_is_the_default_cblas():
    a = np.ones((2, 2), "f4")
    version = np.show_config("dicts")["Build Dependencies"]["blas"]["version"]
    assert (
        version in sg.compile(product_graph(a, a), "llvm -libs=cblas").explain().nodes[0].candidates[0].reason
    )


def test_a_cblas_with_32_bit_integers():
    assert "scipy_cblas_sgemm," in python(CHECK, STRATAGEMM_CBLAS_PATH=openblas32())


@pytest.mark.parametrize("library", ["openblas", "blis"])
def test_the_systems_libraries(library):
    if not (path := ctypes.util.find_library(library)):
        pytest.skip(f"the system has no {library}")
    assert " cblas_sgemm," in python(CHECK, STRATAGEMM_CBLAS_PATH=path)


def test_sizes_and_strides_past_32_bits_never_reach_a_32_bit_library():
    code = """
        from schedules import test_faults
        test_faults.test_offsets_past_two_to_the_31("batch_matmul.cblas", 1)
        graph = sg.Graph()
        graph.output("c", graph.input("a", (2, 1, "k")) @ graph.input("b", (2, "k", 1)))
        print(sg.compile(graph, "llvm -libs=cblas").explain(k=2**31))
    """
    assert re.search(
        "rejected +a size is past the 32-bit integers", python(code, STRATAGEMM_CBLAS_PATH=openblas32())
    )


@needs_mkl
@pytest.mark.parametrize("interface", ["LP64", "ILP64"])
def test_mkl_itself_reports_one_batched_call_for_each_product(interface):
    code = """
        from support import FLOATS, integers
        for dtype in FLOATS:
            a, b = integers((8, 5, 6), dtype), integers((8, 6, 7), dtype)
            assert np.array_equal(sg.matmul(a, b[:1], target="llvm -libs=mkl"), a @ b[:1])
    """
    printed = python(code, MKL_VERBOSE=1, MKL_INTERFACE_LAYER=interface)
    assert re.findall(r"MKL_VERBOSE (\w)GEMM_BATCH_STRIDED", printed) == list("SDCZ")


@needs_mkl
def test_mkl_keeps_to_our_thread_count_and_gets_its_own_back():
    code = """
        a = np.ones((2, 300, 300), "f4")
        for threads in (1, 64):
            sg.set_num_threads(threads)
            sg.matmul(a, a, target="llvm -libs=mkl")
    """
    assert re.findall(r"NThr:(\d+)", python(code, MKL_VERBOSE=1, MKL_NUM_THREADS=2, MKL_DYNAMIC="FALSE")) == [
        "1",
        "2",
    ]


@pytest.mark.parametrize(("library", "remedy"), [("mkl", "pip install mkl"), ("cblas", "apt install")])
@pytest.mark.parametrize("path", ["/absent/lib.so", __file__, ctypes.util.find_library("m")])
def test_a_missing_or_wrong_library_is_an_error_with_its_remedy(library, remedy, path, monkeypatch):
    monkeypatch.setenv(f"STRATAGEMM_{library.upper()}_PATH", path)
    a, out = integers((3, 11, 11), FLOATS[0]), np.ones((3, 11, 11), "f4")
    with pytest.raises(sg.UnavailableError, match=remedy):
        sg.compile(product_graph(a, a), f"llvm -libs={library}")
    with pytest.raises(sg.UnavailableError, match=re.escape(path)):
        sg.matmul(a, a, out=out, target=f"llvm -libs={library}")
    assert (out == 1).all()


@needs_mkl
@pytest.mark.parametrize("layer", ["", "GNU", "sequential"])
def test_mkl_leaves_no_symbol_for_later_libraries_to_bind_to(layer):
    code = """
        import ctypes, threadpoolctl
        a = np.ones((300, 300), "f4")
        assert (sg.matmul(a, a, target="llvm -libs=mkl") == 300).all()
        assert "mkl" in [pool["internal_api"] for pool in threadpoolctl.threadpool_info()]
        names = "sgemm_", "cblas_sgemm", "mkl_serv_malloc", "omp_get_max_threads", "GOMP_parallel"
        print([name for name in names if hasattr(ctypes.CDLL(None), name)])
    """
    assert python(code, MKL_INTERFACE_LAYER="ILP64", MKL_THREADING_LAYER=layer) == "[]\n"


@needs_mkl
@pytest.mark.parametrize("interface", ["LP64", "ILP64"])
@pytest.mark.parametrize("order", [("ours", "theirs", "ours"), ("theirs", "ours", "theirs")])
def test_another_user_of_the_same_mkl_keeps_its_own_interface(interface, order):
    code = """
        import ctypes
        from stratagemm.strategy.libraries import mkl
        a, whole = np.ones((300, 300), "f4"), ctypes.c_int64 if sys.argv[1] == "ILP64" else ctypes.c_int32

        def ours():
            return sg.matmul(a, a, target="llvm -libs=mkl")

        def theirs():
            c, n, one = np.zeros_like(a), ctypes.byref(whole(300)), ctypes.byref(ctypes.c_float(1))
            sgemm = ctypes.CDLL(next(mkl._places())).sgemm_
            sgemm(b"N", b"N", n, n, n, one, a.ctypes, n, a.ctypes, n, one, c.ctypes, n)
            return c

        print(all((globals()[name]() == 300).all() for name in sys.argv[2:]))
    """
    assert python(code, interface, *order, MKL_INTERFACE_LAYER=interface) == "True\n"


def test_the_reason_why_nvidias_library_did_not_load_is_given():
    code = """
        import cuda.pathfinder
        from stratagemm.strategy import table

        def load(name):
            raise RuntimeError("libcublasLt.so.13: undefined symbol")

        cuda.pathfinder.load_nvidia_dynamic_lib = load
        try:
            table.library("cublas").open()
        except sg.UnavailableError as error:
            print(error)
    """
    if ctypes.util.find_library("cublas"):
        pytest.skip("the system's own cuBLAS would be found instead")
    assert "undefined symbol" in python(code)
