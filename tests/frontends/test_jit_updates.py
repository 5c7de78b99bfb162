"""Updates in place under `jit` reach what they reach in NumPy, or are refused."""

import operator

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from support import integers, normals

import stratagemm as sg
from stratagemm import blas


def outcomes(function, *arrays):
    """Of the plain function and the traced one, twice each: the results, and what the arguments then hold."""
    for call in (function, sg.jit(function)):
        own = [array.copy(order="K") for array in arrays]
        yield [np.array(call(*own), float) for _ in range(2)], own


def check(function, *arrays):
    (expected, left), (found, also_left) = outcomes(function, *arrays)
    for ours, theirs in zip((*found, *also_left), (*expected, *left), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9, strict=True)


def through_a_column(x):
    y = x * 1
    column = y[:, 0]
    column += 1
    return y


def of_the_argument(x):
    x += 1
    return x * 2


def with_no_result(x):
    x[1:, ::-2] *= x[0, 0]


def of_a_scalar(x):
    total = kept = x.sum()
    total += 1
    element = x[0, 0]
    x[0, 0] = 9
    return total - kept + element


def of_a_copy(x):
    for y in (x.copy(), np.copy(x), x.astype(x.dtype), x**1, x[[0, 1]], x.T.reshape(-1), x.sum(())):
        y += 1
    return x * 1


def of_a_view(x):
    for y in (x.conj(), x.reshape(-1), np.swapaxes(x, 0, 1), sg.expand_dims(x, 0), *x):
        y += 1


def by_assignment(x):
    y = 0 * x
    y[0], y[1:, 1] = 7, x[:2, 0]
    y[x < 0] = -1
    y[...] = y.T
    return y


def by_out(x):
    np.multiply(x, 2, out=x)
    sg.add(x[0], x[1], out=x[2])
    return sg.matmul(x, x, out=x * 1)


@pytest.mark.parametrize(
    "function",
    [
        through_a_column,
        of_the_argument,
        with_no_result,
        of_a_scalar,
        of_a_copy,
        of_a_view,
        by_assignment,
        by_out,
    ],
)
def test_updates(function):
    check(function, integers((3, 3), "float32"))


def test_an_update_keeps_its_arrays_dtype_and_shape():
    def function(a, b):
        a = a * 1
        a += b
        return a

    check(function, normals((5,), "float32"), normals((5,), "float64"))
    with pytest.raises(sg.DTypeError, match="float64 into an array of int64"):
        sg.jit(function)(np.arange(3), np.ones(3))
    for shape in ((1, 3), (3,)):
        with pytest.raises(sg.ShapeError):
            sg.jit(function)(np.ones(shape[:-1] or 1), np.ones((1, 3)))


def test_blas_routines_update_their_outputs():
    def function(L, B, C):
        blas.trsm_batch(L, B)
        blas.gemm_batch(B, B.mT, C, beta=2)
        blas.axpy_batch([B[0, 0], B[0, 1]], [C[1, 0], C[1, 2]], alpha=[2, 3])
        return B

    arrays = np.tril(normals((5, 4, 4), "float64")) + 4 * np.eye(4), *normals((2, 5, 4, 4), "float64")
    check(function, *arrays)
    assert sg.jit(function)(*arrays) is arrays[1]


@pytest.mark.parametrize("size", [3, 1000])
def test_a_captured_array_is_updated(size):
    total = np.zeros(size)

    @sg.jit
    def add(x):
        total[:] += x

    for _ in range(3):
        add(np.ones(size))
    assert (total == 3).all()


def test_updates_that_cannot_be_made_are_refused_and_change_nothing():
    def two(a, b):
        a += 1
        return b * 1

    def into_numpys_own(x):
        total = np.zeros((3, 3))
        blas.gemm_batch(x, x, total)
        return total

    def after_a_reshape(x):
        y = x.T * 1
        flat = y.reshape(-1)
        flat += 1
        return y

    x = np.ones((3, 3))
    for function, arguments, message in (
        (two, (x, x[0]), "shares its memory"),
        (two, (np.broadcast_to(x, x.shape), x.copy()), "read-only"),
        (lambda a: two(a, x), (x,), "shares its memory"),
        (lambda a: two(np.broadcast_to(a, (2, 3, 3)), a), (x,), "read-only"),
        (into_numpys_own, (x,), "not traced"),
        (after_a_reshape, (x,), "copy"),
    ):
        with pytest.raises(sg.ArgumentError, match=message):
            sg.jit(function)(*arguments)
    assert (x == 1).all()


def test_the_same_shape_in_another_order_is_traced_for_itself():
    @sg.jit
    def function(x):
        flat = x.reshape(-1)
        flat += 1
        return flat

    for order, expected in (("C", 1), ("F", 0), ("C", 1)):
        function(x := np.zeros((2, 3), order=order))
        assert (x == expected).all()


VIEWS = [
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x[1:] if len(x) > 1 else x,
    lambda x: x[..., ::2],
    lambda x: x[-1] if x.ndim > 1 else x[None],
    lambda x: x.reshape(-1),
    lambda x: x.reshape(2, -1) if x.size % 2 == 0 else x,
    lambda x: np.einsum("...i->i...", x),
]
COPIES = [lambda x: x * 2, lambda x: x.copy(), lambda x: x - x[:1], lambda x: np.concatenate([x, x])]
UPDATES = [
    lambda x: operator.iadd(x, 1),
    lambda x: operator.isub(x, x[::-1] * 3),
    lambda x: x.__setitem__(0, 5) or x,
]


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from([*VIEWS, *COPIES, *UPDATES * 2]), st.integers(0, 7)), min_size=3, max_size=9
    ),
    st.sampled_from("CF"),
)
def test_random_programs_of_views_and_updates(steps, order):
    def function(x):
        arrays = [x]
        for step, back in steps:
            arrays.append(step(arrays[-1 - back % len(arrays)]))
        return np.concatenate([array.copy().reshape(-1) for array in arrays])

    try:
        check(function, integers((2, 3, 4), "float64").copy(order))
    except sg.ArgumentError as error:
        assert "depends on how it lays them out" in str(error)  # noqa: PT017
        event("refused")
