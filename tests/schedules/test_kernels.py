"""Every row of the table against an independent reference."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    FLOATS,
    GENERATED,
    IMPLEMENTATIONS,
    LAYOUTS,
    PRODUCT_ROWS,
    check_exact,
    integers,
    laid_out,
    normals,
    product_graph,
    reference,
    run,
    traced,
)

import stratagemm as sg
from stratagemm.core import cpus
from stratagemm.lowering.planning import tiering
from stratagemm.schedules.matmul import blocking, dots

# Between them, these reach every generated row and both forms of `rows`.
SHAPES = [(3, 5, 2, 3), (3, 2, 5, 7), (2, 1, 37, 45), (2, 2, 301, 67), (2, 19, 21, 13), (1, 53, 83, 131)]
TRANSPOSES = list(itertools.product(("c", "transposed"), repeat=2))


def takes(name, dtype):
    return PRODUCT_ROWS[name].provider == "llvm" or dtype in FLOATS


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_exact_for_every_transpose(name, dtype):
    served = [check_exact(name, shape, dtype, (*pair, "c")) for shape in SHAPES for pair in TRANSPOSES]
    assert any(served) == takes(name, dtype)


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_exact_for_every_layout_of_each_operand(name, layout):
    choices = [(layout, "transposed", "c"), ("c", layout, "c"), ("c", "c", layout), (layout,) * 3]
    assert sum(check_exact(name, shape, "float32", layouts) for shape in SHAPES[:5] for layouts in choices)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", GENERATED[2:])
def test_any_size_kernels_at_every_edge_of_a_tile(name, dtype):
    cpu = cpus.host()
    nr = cpu.vector_registers // 8 * cpu.vector_bytes // np.dtype(dtype).itemsize
    module = sg.compile(product_graph(*[integers((2, 1, 1), dtype)] * 2, named=True), force={"c": name})
    for m, n, k in itertools.product(range(1, 14), range(1, 2 * nr + 2), (1, 4, 9)):
        a, b = integers((2, m, k), dtype), integers((2, k, n), dtype)
        np.testing.assert_array_equal(module(a, b), reference(a, b), f"{m} {n} {k}")
    for n, layouts in itertools.product(
        range(1, 2 * nr + 2, 3), [("c",) * 3, ("transposed",) * 2 + ("padded",)]
    ):
        assert check_exact(name, (1, 7, n, 7), dtype, layouts, named=True)


@pytest.mark.parametrize("name", ["batch_matmul.llvm.small", "batch_matmul.llvm.direct"])
def test_exact_kernels_at_every_edge_of_a_tile(name):
    sweeps = [(2, m, 9, 5) for m in range(1, 14)] + [(2, 5, n, 3) for n in range(1, 34)]
    sweeps += [(2, 5, 8, k) for k in range(1, 18)]
    for shape, layout in zip(sweeps, itertools.cycle(("c", "transposed")), strict=False):
        may_decline = name.endswith("small") and max(shape) > (12 if cpus.host().vector_bytes > 16 else 5)
        assert check_exact(name, shape, "float32", ("c", layout, "c")) or may_decline


@pytest.mark.parametrize("named", [False, True])
def test_both_sides_of_each_block_and_regime(named):
    depth, few, tall = blocking.MAX_DEPTH, blocking.FEW_ROWS, blocking.TALL
    cases = [
        *(((1, 20, 33, k), "c", "c") for k in (depth, depth + 1, 2 * depth + 9)),
        *(((1, m, 300, 70), "c", "c") for m in (2, 3, few, few + 1)),
        *(((1, m, 50, 130), "c", "transposed") for m in (dots.MAX_ROWS, dots.MAX_ROWS + 1)),
        *(
            ((1, 2, 9, dots.DEPTH_BYTES // 4 + extra), "every second column", "transposed")
            for extra in (0, 5)
        ),
        *(((1, m, 3, 3), "c", "c") for m in (tall - 1, tall, tall + 1)),
        *(((1, m, 40, 300), "transposed", "c") for m in (48, 49, 97)),
        ((1, 16, 2100, 20), "transposed", "c"),  # several blocks of streamed sums
        ((1, 800, 150, depth), "transposed", "c"),  # several tall panels and groups of strips
    ]
    for shape, a_layout, b_layout in cases:
        served = [check_exact(name, shape, "float32", (a_layout, b_layout, "c"), named) for name in GENERATED]
        assert served[-1]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_error_is_within_the_bound_of_a_plain_sum(name, dtype):
    served = 0
    for batch, m, n, k in [*SHAPES, (1, 9, 17, 3000)]:
        a, b = normals((batch, m, k), dtype), normals((batch, k, n), dtype, 1)
        if (result := run(name, a, b)) is not None:
            served += 1
            assert np.all(abs(result - reference(a, b)) <= (k + 3) * np.finfo(dtype).eps * (abs(a) @ abs(b)))
    assert served


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_wrap_as_numpy_does(dtype):
    limits = np.iinfo(dtype)
    for batch, m, n, k in SHAPES:
        a, b = (
            np.random.default_rng(k).integers(limits.min, limits.max, s, dtype)
            for s in ((batch, m, k), (k, n))
        )
        np.testing.assert_array_equal(sg.matmul(a, b), a @ b)


BIT_SHAPES = [
    (50, 1, 1, 3),
    *SHAPES,
    (4000, 4, 4, 4),
    (1, 200, 300, 1100),
    (3, 130, 70, 90),
    (1, 1, 3000, 500),
    (1, 2000, 3, 5),
]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_bits_do_not_depend_on_threads_or_on_what_was_known_in_advance(dtype, transposed, monkeypatch):
    monkeypatch.setattr(tiering, "COMPILE", 10**15)  # so that arrays stay on any-size kernels
    for batch, m, n, k in BIT_SHAPES:
        a = normals((batch, m, k), dtype)
        b = normals((batch, n, k), dtype, 1) if transposed else normals((batch, k, n), dtype, 1)
        graph = sg.Graph()
        x, y = graph.input("a", a.shape, dtype), graph.input("b", b.shape, dtype)
        graph.output("c", sg.batch_matmul(x, y, transpose_b=transposed))
        module, results = sg.compile(graph), set()
        for threads in (1, 2, 3, 8):
            sg.set_num_threads(threads)
            results |= {module(a, b).tobytes(), sg.batch_matmul(a, b, transpose_b=transposed).tobytes()}
        assert len(results) == 1, (batch, m, n, k)


sizes = st.one_of(st.integers(1, 5), st.integers(1, 40), st.integers(1, 200))


@settings(max_examples=80)
@given(
    shape=st.tuples(st.integers(1, 3), sizes, sizes, sizes),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    named=st.booleans(),
    threads=st.integers(1, 5),
)
def test_random_problems(shape, dtype, layouts, named, threads):
    sg.set_num_threads(threads)
    assert [check_exact(name, shape, dtype, layouts, named) for name in GENERATED][-1]


@pytest.mark.parametrize(("n", "k", "order"), [(1, 3, "C"), (1, 1, "C"), (9, 4, "F")])
def test_complex_bits_survive_a_batch_being_folded_and_transposed(n, k, order):
    a, b = normals((50, 1, k), "complex64"), normals((k, n), "complex64")
    outs = [np.empty((50, 1, n), "c8", order) for _ in "ab"]
    sg.matmul(a, b, out=outs[0])
    for _ in range(6000):
        sg.matmul(a, b, out=outs[1])
    assert outs[0].tobytes() == outs[1].tobytes()


@pytest.mark.parametrize("shape", [(1, 1, 1, 2**17), (1, 3, 40, 8200), (3, 9, 9, 9001)])
def test_a_long_sum_into_a_small_result_goes_in_parts(shape):
    batch, m, n, k = shape
    a, b = integers((batch, k, m), "float32").mT, integers((batch, k, n), "float32")
    graph = traced(lambda a, b: sg.relu(a @ b + 1), a, b, names={k: "k"})
    assert "y0.total" in [node.name for node in sg.explain(graph, k=k).nodes]
    np.testing.assert_array_equal(sg.compile(graph)(a, b), np.maximum(reference(a, b) + 1, 0))
    np.testing.assert_array_equal(sg.matmul(a, b), reference(a, b))


@pytest.mark.parametrize("layout", ["every second column", "reversed", "batch last"])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.cpu_only
def test_dot_products_gather_a_matrix_that_has_no_contiguous_axis(layout, named):
    name = "batch_matmul.llvm.rows"
    _, a = laid_out((2, 37, 131), "float32", layout)
    a[...], b = integers(a.shape, "float32"), integers((2, 131, 2), "float32", 1)
    np.testing.assert_array_equal(run(name, a, b, named=named), a @ b, strict=True)
