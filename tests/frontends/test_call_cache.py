"""An operator's second call with the same options runs no Python, and must still be that very call."""

import gc
import inspect
import pickle
import pydoc
import sys
import weakref

import numpy as np
import pytest
from support import integers, plans_and_compiles, python

import stratagemm as sg
from stratagemm.runtime import routes

X, Y = integers((3, 3), "float32"), integers((3, 3), "float32") + 9


@pytest.fixture(autouse=True)
def _with_the_runtime_loaded():
    sg.negative(X)


def python_calls(function, *positional, **named):
    events = []
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        function(*positional, **named)
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("function", "positional", "named"),
    [
        (sg.matmul, (X, Y), {"out": X.copy()}),
        (sg.matmul, (X, sg.pack(Y)), {}),
        (sg.add, (X, 1.5), {}),
        (sg.sum, (X, (0, 1)), {"keepdims": True}),
        (sg.concat, ([X, Y],), {"axis": 1}),
        (sg.einsum, ("ij,kj", X, Y), {}),
        (sg.blas.axpy_batch, (), {"y": X.copy(), "x": Y, "alpha": 0.5}),
        (sg.jit(lambda x: x + x), (X,), {}),
    ],
)
def test_a_repeated_call_runs_no_python(function, positional, named):
    counts = [python_calls(function, *positional, **named) for _ in range(4)]
    assert counts[-1] == 0


WHOLE = X.astype("int8")
WITH_A_NUMBER = {
    "multiply": (lambda t: sg.multiply(X, t), lambda t: X * t),
    "reflected": (lambda t: sg.subtract(t, WHOLE), lambda t: t - WHOLE),
    "whole": (lambda t: sg.add(WHOLE, round(t * 20)), lambda t: WHOLE + round(t * 20)),
    "beyond": (lambda t: sg.less(WHOLE, round(t * 99) - 250), lambda t: round(t * 99) - 250 > WHOLE),
    "halves": (lambda t: sg.less(X.astype("f2") / 3, t), lambda t: X.astype("f2") / 3 < t),
    "scalar": (lambda t: sg.add(X, np.float64(t)), lambda t: X + np.float64(t)),
    "complex": (lambda t: sg.multiply(X, t * 1j), lambda t: X * (t * 1j)),
    "where": (lambda t: sg.where(X > 0, t, X), lambda t: np.where(X > 0, t, X)),
    "clip": (lambda t: sg.clip(X, -t, t), lambda t: np.clip(X, -t, t)),
    "power": (lambda t: sg.power(Y, t), lambda t: Y**t),
    "take": (lambda t: sg.take(X, round(t) % 3, 1), lambda t: X[:, round(t) % 3]),
    "requantize": (lambda t: sg.requantize(X, t, 3), lambda t: np.rint(X * t + 3).astype("int8")),
    "eps": (lambda t: sg.rms_norm(X, eps=t), lambda t: X / np.sqrt((X * X).mean(-1, keepdims=True) + t)),
    "scale": (lambda t: sg.attention(X, X, Y, scale=t / 9), lambda t: sg.softmax(X @ X.T * (t / 9)) @ Y),
    "alpha": (lambda t: sg.blas.axpby(X, Y.copy(), alpha=t, beta=-t), lambda t: t * X - t * Y),
}


@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_new_number_costs_no_plan(name):
    ours, numpys = WITH_A_NUMBER[name]
    numbers = np.random.default_rng(0).uniform(0.1, 4, 60).tolist()
    for t in numbers[:50]:
        np.testing.assert_allclose(ours(t), numpys(t), rtol=1e-5, strict=True)
    with plans_and_compiles() as count:
        for t in numbers[50:]:
            np.testing.assert_allclose(ours(t), numpys(t), rtol=1e-5, strict=True)
    assert count() == 0


def test_a_bad_number_is_refused_after_good_ones():
    for number in (1, 2, 3):
        sg.add(WHOLE, number), sg.layer_norm(X, eps=number / 9), sg.power(Y, number / 9)
    with pytest.raises(sg.DTypeError, match="200 is outside"):
        sg.add(WHOLE, 200)
    for eps in (-0.5, float("nan")):
        with pytest.raises(sg.ArgumentError, match="eps"):
            sg.layer_norm(X, eps=eps)


def test_calls_that_differ_only_a_little_stay_apart():
    whole, axes = X.astype("int32"), [0]
    for _ in range(3):
        for a, b in ((X, X), (X, Y), (Y, X)):
            np.testing.assert_array_equal(sg.subtract(a, b), a - b)
            np.testing.assert_array_equal(sg.matmul(b=a, a=b), b @ a)
            np.testing.assert_array_equal(sg.matmul(a=a, b=b), a @ b)
            np.testing.assert_array_equal(sg.concat([a, b]), np.concatenate([a, b]))
        for number in (1, 1.0, True, 2.5, float("2.5"), 1j, 1000, int("1001")):
            np.testing.assert_array_equal(sg.add(whole, number), whole + number, strict=True)
        for zero in (0.0, -0.0):
            assert (np.signbit(sg.multiply(Y, zero)) == np.signbit(Y * zero)).all()
        for axes[0] in (0, 1):
            for x in (X, X[:2]):
                np.testing.assert_array_equal(sg.sum(x, axes), x.sum(axes[0]))
        for alpha in (2.0, np.array(2.0), np.array(3.0), np.float32(4)):
            np.testing.assert_array_equal(sg.blas.gemm_batch(X, Y, alpha=alpha), alpha * X @ Y)
        np.testing.assert_array_equal(sg.matmul(list(X), Y), X @ Y)
        np.testing.assert_array_equal(sg.concat([X] * 40), np.tile(X, (40, 1)))
        with pytest.raises(sg.ShapeError):
            sg.matmul(X, Y[:2])
        with pytest.raises(TypeError):
            sg.matmul(X, Y, outt=X)


def test_options_at_addresses_that_are_used_again():
    for turn in range(3 * routes.MOST_ROUTES):
        subscripts = "".join(["ij->", ("ij", "ji")[turn % 3 % 2]])
        np.testing.assert_array_equal(sg.einsum(subscripts, Y), np.einsum(subscripts, Y))
    assert len(sg.einsum.routes) <= routes.MOST_ROUTES
    for scale in range(1, 9):
        weights = sg.pack(Y * scale)
        for _ in range(2):
            np.testing.assert_array_equal(sg.matmul(X, weights), X @ Y * scale)
        reference = weakref.ref(weights)
        del weights
        gc.collect()
        assert reference() is None


def test_no_path_keeps_an_array():
    x = X.copy()
    before = sys.getrefcount(x)
    for _ in range(3):
        sg.concat([x, x]), sg.concat([x] * 40), sg.add(x, [1]), sg.blas.gemm_batch([x], [x])
        for options in ({"axis": 5}, {"target": "none"}):
            with pytest.raises(sg.Error):
                sg.concat([x, x], **options)
    gc.collect()
    assert sys.getrefcount(x) == before


@pytest.mark.parametrize("function", [sg.matmul, sg.abs, sg.sum, sg.blas.trsm_batch])
def test_an_operator_is_like_any_function(function):
    assert pickle.loads(pickle.dumps(function)) is function
    assert inspect.signature(function).parameters["target"].default == "llvm"
    assert "target:" in pydoc.plain(pydoc.render_doc(function))


def test_an_operator_stays_the_same_key_once_it_is_native():
    code = "kept = {sg.exp: 1}; [sg.exp(np.ones(3)) for _ in range(3)]; print(kept[sg.exp])"
    assert python(code) == "1\n"
