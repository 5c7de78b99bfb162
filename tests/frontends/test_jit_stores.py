"""What a traced function stores in Python's objects is what the plain one would store."""

import collections
import copy
import dataclasses
import functools
import types

import numpy as np
import pytest
from support import normals, plans_and_compiles

import stratagemm as sg

SIZES = [pytest.param(4, id="small"), pytest.param(64, id="large")]  # a constant at first, and an input


def recurrent(s, x, dt):
    s.h = np.tanh(s.h @ s.w + x)
    return s.h * 2


def clock(s, x, dt):
    s.time += dt
    return x * s.time


def last_values(s, x, dt):
    s.last, s.rows = dt, len(x)
    return x + s.rows


def swap(s, x, dt):
    s.h, s.spare = s.spare, s.h
    return x + s.h


def in_a_dict(s, x, dt):
    s.table["total"] = s.table["total"] + x.sum()
    return x


def lazy(s, x, dt):
    if "mask" not in s.table:
        s.table["mask"] = np.tri(len(x))
    return s.table["mask"] @ x


def cache_of_keys(s, x, dt):
    s.h[s.position] = x[0]
    s.position = (s.position + 1) % len(s.h)
    return s.h.sum(0)


def only_stores(s, x, dt):
    s.spare = s.h * dt + x


def state_of(size):
    arrays = {name: normals((size, size), "float64", i) / size for i, name in enumerate(("h", "w", "spare"))}
    return types.SimpleNamespace(**arrays, time=0.0, last=None, rows=0, position=0, table={"total": 0.0})


def assert_alike(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_alike(found[key], expected[key])
    elif expected is not None:
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(
    "step", [recurrent, clock, last_values, swap, in_a_dict, lazy, cache_of_keys, only_stores]
)
def test_state_advances_as_in_the_plain_function_and_soon_needs_no_plan(step, captured, size):
    ours, theirs = state_of(size), state_of(size)
    traced = sg.jit(lambda x, dt: step(ours, x, dt)) if captured else functools.partial(sg.jit(step), ours)

    def check(turn):
        x, dt = normals((size, size), "float64", turn), 0.1 * (turn + 1)
        assert_alike(traced(x, dt), step(theirs, x, dt))
        assert_alike(vars(ours), vars(theirs))

    for turn in range(6):
        check(turn)
    with plans_and_compiles() as count:
        for turn in range(6, 10):
            check(turn)
    assert count() == 0


def test_a_closure_that_keeps_a_total():
    total = np.zeros(3)

    @sg.jit
    def add(x):
        nonlocal total
        total = total + x

    for _ in range(4):
        add(np.ones(3))
    assert (type(total), total.tolist()) == (np.ndarray, [4, 4, 4])


@pytest.mark.parametrize("size", SIZES)
def test_what_later_calls_could_not_store_is_refused_and_nothing_is_lost(size):
    state, log = state_of(size), []
    before = dict(vars(state))

    class Shared:
        last = None

    def in_a_log(x):
        log.append(x * 2)
        return x

    def in_a_new_object(x):
        state.h = types.SimpleNamespace(value=x * 2)
        return x

    def a_view_of_an_input(x):
        state.h = x[1:]
        return x

    def in_a_class(x):
        Shared.last = x * 2
        return x

    for function in (in_a_log, in_a_new_object, a_view_of_an_input, in_a_class):
        with pytest.raises(sg.ArgumentError, match="keeps a traced array"):
            sg.jit(function)(np.ones(size))
    assert all(value is before[name] for name, value in vars(state).items())
    assert (log, Shared.last) == ([], None)


def test_counters_and_logs_do_not_make_a_function_trace_again():
    count, counts, log, state = 0, collections.Counter(), [], state_of(64)

    @sg.jit
    def function(x):
        nonlocal count
        count += 1
        counts["calls"] += 1
        state.rows += 1
        log.append(x.shape)
        return x @ state.w

    for rows in (1, 2, 1, 2, 1):
        function(np.ones((rows, 64)))
    assert (count, counts["calls"], state.rows, len(log)) == (2, 2, 2, 2)


def test_a_number_that_a_cache_keeps_is_just_its_value():
    @functools.cache
    def rate(t):
        return t * 2

    traced = sg.jit(lambda x, t: x * rate(t))
    for t in (1.0, 2.0, 3.0, 2.0, 3.0, 4.0):
        assert traced(np.ones(2), t).tolist() == [2 * t] * 2
        assert traced(np.ones(3), t).tolist() == [2 * t] * 3
        assert rate(t) + 1 == 2 * t + 1


def test_a_frozen_object_is_traced_once():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        w: np.ndarray

    settings, traces = Settings(np.eye(64)), []

    @sg.jit
    def function(x):
        traces.append(1)
        return x @ settings.w

    for _ in range(3):
        function(np.ones(64))
    assert len(traces) == 1


def test_a_copy_is_not_its_source():
    def function(x):
        for y in (copy.copy(x), copy.deepcopy(x), +x, x.astype(x.dtype)):
            y += 1
        x.astype(x.dtype, copy=False)[0] = 5
        return y

    x = np.zeros(2)
    assert (sg.jit(function)(x).tolist(), x.tolist()) == ([1, 1], [5, 0])


def test_a_function_may_have_an_out_of_its_own():
    def function(x, out):
        out[:2] += x
        return x * 2

    out = np.ones(3)
    assert (sg.jit(function)(np.ones(2), out=out).tolist(), out.tolist()) == ([2, 2], [2, 2, 1])
