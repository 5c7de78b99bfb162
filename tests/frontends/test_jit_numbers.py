"""A Python number under `jit` keeps its meaning, and a new one costs no plan."""

import math
import types

import numpy as np
import pytest
from support import normals, plans_and_compiles

import stratagemm as sg

SCALE = 2.0


@pytest.mark.parametrize("kind", [float, np.float16, np.float32, np.float64, complex, np.complex64])
@pytest.mark.parametrize("wrap", [tuple, list, lambda x: dict(enumerate(x))])
def test_zeros_keep_their_signs(kind, wrap):
    traced = sg.jit(lambda x, by: x * by[0])
    for zero in (0.0, -0.0, 0.0, -0.0):
        assert np.signbit(traced(np.ones(1), wrap([kind(zero)])).real) == np.signbit(zero)


WITH_A_NUMBER = {
    "scaled": lambda x, t: x + 0.5 * t * x / (1 + t**2),
    "branch": lambda x, t: x * t if t > 0 else x - t,
    "math": lambda x, t: x * math.cos(t) + math.sqrt(abs(float(t))),
    "ufunc": lambda x, t: np.exp(-t) * x,
    "least": lambda x, t: x * min(t, 3),
    "clip": lambda x, t: np.clip(x, -abs(t), abs(t)) + np.where(x > t, t, 0),
    "power": lambda x, t: abs(x) ** (t / 64 + 0.01),
    "matrix": lambda x, t: x[:, :2] @ np.array([[1, t], [0, 1]]),
    "with a constant": lambda x, t: x + np.arange(4, dtype="float32") * t,
    "settled": lambda x, t: x * round(t * 3) + np.linspace(0, t, 4),
    "index": lambda x, t: x[..., round(t) % 4] + x[int(t) % 3, None, :3],
    "operators": lambda x, t: sg.layer_norm(sg.maximum(x, t), eps=abs(t)) + sg.attention(x, x, x, scale=t),
    "factors": lambda x, t: sg.blas.gemm_batch(x, x.T, alpha=t),
}


@pytest.mark.parametrize("source", ["argument", "keyword", "attribute", "a method's global"])
@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_number_that_changes_costs_no_plan_and_no_compile(name, source):
    body, holder, x = WITH_A_NUMBER[name], types.SimpleNamespace(), normals((3, 4), "float32")

    class Model:
        def step(self, x):
            return body(x, SCALE)

    function = {
        "attribute": lambda x, t: body(x, holder.rate),
        "a method's global": lambda x, t: Model().step(x),
    }.get(source, body)
    traced = sg.jit(function)

    def check(t):
        holder.rate = globals()["SCALE"] = t
        found = traced(x, t=t) if source == "keyword" else traced(x, t)
        np.testing.assert_allclose(found, function(x, t), rtol=1e-4, atol=1e-5, strict=True)

    numbers = np.random.default_rng(0).uniform(-4, 4, 70).tolist()
    for t in numbers[:60]:
        check(t)
    with plans_and_compiles() as count:
        for t in numbers[60:]:
            check(t)
    assert count() == 0


def test_whole_numbers_keep_numpys_rules_once_they_are_inputs():
    def function(x, n):
        return x + n, x < n * 1000, x[n % 3], x.sum(n % 2), n // 2

    traced, x = sg.jit(function), np.arange(9, dtype="int8").reshape(3, 3)
    for n in (1, 2, 3, -100, 100, 4, True):
        for found, expected in zip(traced(x, n), function(x, n), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    with pytest.raises(sg.DTypeError, match="300 is outside"):
        traced(x, 300)
    divide = sg.jit(lambda x, n: x * (1 / n))
    assert [divide(np.ones(1), n).item() for n in (1, 2, 4)] == [1, 0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        divide(np.ones(1), 0)
