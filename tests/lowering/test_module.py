"""Calling a compiled module."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import TARGETS, integers, product_graph, python

import stratagemm as sg
from stratagemm.codegen import machine
from stratagemm.lowering.backends.linker import Linker
from stratagemm.lowering.planning.planner import Bindings, Planner, Specialization
from stratagemm.runtime.program import Header

A, B = integers((5, 3, 4), "float32"), integers((5, 4, 2), "float32")


@pytest.fixture(scope="module")
def module():
    graph = sg.Graph()
    graph.output("c", graph.input("a", ("batch", 3, 4)) @ graph.input("b", ("batch", 4, 2)))
    return sg.compile(graph)


def test_inputs_by_position_or_name_and_out(module):
    out = np.empty((5, 3, 2), "f4")
    for result in (
        module(A, B),
        module(A, b=B),
        module(b=B, a=A, out=None),
        module(A, B, **{"".join("out"): out}),
    ):
        assert_array_equal(result, A @ B, strict=True)
    assert module(A, B, out=out) is out


@pytest.mark.parametrize(
    ("arguments", "named", "error", "message"),
    [
        ((), {}, TypeError, "missing input 'a', 'b'"),
        ((A, B, B), {}, TypeError, "expected 2 inputs"),
        ((A,) * 5000, {}, TypeError, "got 5000"),
        ((A, B), {"a": A}, TypeError, "given twice"),
        ((A,), {"c": B}, TypeError, "not one of a, b"),
        ((A, B[:4]), {}, ValueError, r"'b' must have shape \[batch,4,2\], where batch = 5, got \[4,4,2\]"),
        ((A[0], B), {}, ValueError, "must have shape"),
        ((A.astype("f8"), B), {}, TypeError, "must be float32, got float64"),
        ((A.view("i4"), B), {}, TypeError, "got int32"),
        ((A, object()), {}, TypeError, "got object"),
    ],
)
def test_wrong_inputs_raise_and_leave_out_alone(module, arguments, named, error, message):
    out = np.empty((5, 3, 2), "f4")
    module(A, B, out=out)
    out[...] = 7
    with pytest.raises(sg.Error, match=message) as raised:
        module(*arguments, **named, out=out)
    assert isinstance(raised.value, error)
    assert (out == 7).all()


def test_several_outputs():
    graph = sg.Graph()
    x = graph.input("x", (3, 3))
    graph.output("cube", graph.output("square", x @ x) @ x)
    module, a, pair = sg.compile(graph), integers((3, 3), "float32"), np.empty((3, 3, 2), "f4")
    expected = [a @ a, a @ a @ a]
    interleaved = pair[..., 0], pair[..., 1]
    for out in (None, (a * 0, a * 0), [a * 0, a * 0], interleaved, (a, a * 0)):
        results = module(a, out=out)
        assert type(results) is tuple
        assert_array_equal(results, expected)
    for out, message in (((a, a), "share memory"), (a, "a tuple of 2")):
        with pytest.raises(sg.ArgumentError, match=message):
            module(a * 1, out=out)


def test_named_sizes_compile_nothing_more(monkeypatch):
    graph = sg.Graph()
    q, k = (graph.input(name, ("batch", "length", 64)) for name in "qk")
    graph.output("scores", sg.batch_matmul(q, k, transpose_b=True))
    module = sg.compile(graph)
    monkeypatch.delattr(machine, "LoadedCode")
    for length in [*range(70), 128, 197, 512]:
        a = integers((length % 3 + 1, length, 64), "float32")
        assert_array_equal(module(a, a), a @ a.mT)


@pytest.mark.parametrize("target", TARGETS)
def test_a_steady_call_allocates_nothing_and_keeps_no_reference(target):
    a, b = integers((4, 90, 200), "float32")[..., ::2], integers((1, 80, 100), "float32").mT
    module, out = sg.compile(product_graph(a, b), target), np.empty((4, 90, 80), "f4")
    for _ in range(2000):
        module(a, b, out=out)
    references = [sys.getrefcount(thing) for thing in (a, b, out)]
    tracemalloc.start()
    for _ in range(100):
        module(a, b, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1024  # the call's own arguments and key
    assert [sys.getrefcount(thing) for thing in (a, b, out)] == references


@pytest.mark.parametrize("target", TARGETS)
def test_scratch_does_not_grow_with_the_batch_or_the_rows(target):
    def scratch(batch, m):
        graph = sg.Graph()
        graph.output("c", graph.input("a", (batch, 3000, m)).mT @ graph.input("b", (batch, 3000, 3000)))
        planner = Planner(graph, sg.Target.parse(target))
        return (
            Linker(planner.target)
            .link(planner, Bindings({}, Specialization.GRAPH), False)[1]
            .words[Header.SCRATCH_BYTES]
        )

    assert max(scratch(1, 10**6), scratch(10**6, 3000)) < 4 * 2**20


def test_the_arena_is_reused_along_a_chain_and_refused_when_too_large():
    graph = sg.Graph()
    y = x = graph.input("x", (64, 64))
    for _ in range(20):
        y = y @ x
    graph.output("y", y)
    planner = Planner(graph, sg.Target.parse("llvm"))
    program = Linker(planner.target).link(planner, Bindings({}, Specialization.GRAPH), False)[1]
    assert program.words[Header.ARENA_BYTES] == 2 * 64 * 64 * 4

    graph = sg.Graph()
    x = graph.input("x", ("n", 1))
    graph.output("y", x.T @ (x @ x.T) @ x)
    with pytest.raises(sg.OutOfMemoryError, match="intermediate"):
        sg.compile(graph)(np.broadcast_to(np.float32(1), (2**26, 1)))


def test_a_dropped_module_frees_its_constants_at_once():
    graph = sg.Graph()
    constant = graph.constant(B)
    graph.output("c", graph.input("a", A.shape) @ constant)
    module, data = sg.compile(graph), weakref.ref(constant.attributes["load"]())
    module(A)
    del graph, constant
    gc.collect()
    assert_array_equal(module(A), A @ B)
    del module
    gc.collect()
    assert data() is None


def test_source(module):
    assert "define i64 @kernel" in module.source("llvm")
    assert "kernel:" in module.source("asm")
    with pytest.raises(sg.ArgumentError, match="Valid: asm, llvm"):
        module.source("ptx")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_thousands_of_dropped_compiles_leave_memory_flat():
    code = """
        import gc, itertools
        from support import product_graph
        def use():
            gc.collect()
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages * 4096, len(open("/proc/self/maps").readlines())
        shapes = itertools.product(range(1, 5), range(1, 9), range(1, 9), ("f4", "f8", "i4", "i8"))
        for index, (m, n, k, dtype) in enumerate(list(shapes) * 2):
            a, b = np.ones((2, m, k), dtype), np.ones((2, k, n), dtype)
            sg.compile(product_graph(a, b))(a, b)
            if index in (300, 2047):
                print(*use())
    """
    (memory, mappings), (later_memory, later_mappings) = (
        map(int, line.split()) for line in python(code).splitlines()
    )
    assert later_memory - memory < 6 * 2**20
    assert later_mappings - mappings < 20


@pytest.mark.cpu_only
def test_a_large_workspace_is_given_back():
    code = """
        from support import resident_mib, traced
        x = np.ones((2**14, 2**12), "f")
        module = sg.compile(traced(sg.log_softmax, x))
        sg.log_softmax(x[:4])
        before = resident_mib()
        for function in (sg.log_softmax, module, module.profile):
            function(x)
            sg.log_softmax(x[:4])
            print(resident_mib() - before)
    """
    assert max(map(float, python(code).split())) < 40


def test_dropped_models_do_not_pile_up():
    code = """
        from support import resident_mib, traced
        x, most, before = np.ones((2, 4096), "f"), 0, resident_mib()
        for _ in range(8):
            sg.compile(traced(lambda x: x @ np.broadcast_to(np.float32(1), (4096, 9000)), x))(x)
            most = max(most, resident_mib() - before)
        print(most / 141)
    """
    assert float(python(code)) < 5  # times the weights, which a graph and its module each hold
