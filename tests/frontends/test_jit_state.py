"""A traced function gives what the plain one would at that moment, or else says why not."""

import collections
import dataclasses
import enum
import functools
import gc
import queue
import random
import threading
import types
import weakref

import numpy as np
import pytest
from support import normals, python

import stratagemm as sg

SCALE, TABLE = 2.0, None
SIZES = [pytest.param(4, id="small"), pytest.param(64, id="large")]  # a constant at first, and an input


def agree(plain, traced, *arguments):
    np.testing.assert_allclose(traced(*arguments), plain(*arguments), rtol=1e-9, atol=1e-9, strict=True)


def from_the_table(x):
    return x @ TABLE * SCALE


class Layer:
    def __init__(self, w):
        self.w, self.rate = w, 0.5

    def __call__(self, x):
        return x @ self.w * self.rate

    @property
    def doubled(self):
        return 2 * self.w

    def by_the_table(self, x):
        return from_the_table(x)


class Derived(Layer):
    def __call__(self, x):
        return super().__call__(x) + 1


class Compiled(Layer):
    __call__ = sg.jit(Layer.__call__)


@dataclasses.dataclass(slots=True)
class Slotted:
    w: np.ndarray


def in_a_closure(w):
    def rebind(new):
        nonlocal w
        w = new

    return lambda x: x @ w, rebind


def in_a_global(function):
    def place(w):
        globals()["TABLE"] = w
        return function, functools.partial(globals().__setitem__, "TABLE")

    return place


def in_an_attribute(make, use):
    def place(w):
        holder = make(w)
        return use(holder), functools.partial(setattr, holder, "w")

    return place


def in_an_item(make, key):
    def place(w):
        holder = make(w)
        return lambda x: x @ holder[key], functools.partial(holder.__setitem__, key)

    return place


def in_nested_layers(w):
    model = {"blocks": [(Layer(w), "first"), (Layer(w.T.copy()), "second")]}

    def function(x):
        for layer, _ in model["blocks"]:
            x = np.tanh(layer(x))
        return x

    return function, functools.partial(setattr, model["blocks"][0][0], "w")


def in_a_default(w):
    def function(x, *, w=w):
        return x @ w

    return function, functools.partial(function.__kwdefaults__.__setitem__, "w")


def in_a_partial(w):
    function = functools.partial(lambda x, w: x @ w, w=w)
    return function, functools.partial(function.keywords.__setitem__, "w")


def a_module(w):
    module = types.ModuleType("settings")
    module.w = w
    return module


def a_function(w):
    def holder():
        pass

    holder.w = w
    return holder


def a_threads_own(w):
    holder = threading.local()
    holder.w = w
    return holder


def directly(holder):
    return lambda x: x @ holder.w


PLACES = {
    "closure": in_a_closure,
    "global": in_a_global(from_the_table),
    "a helper's global": in_a_global(lambda x: from_the_table(x) + 1),
    "a method's global": in_a_global(Layer(None).by_the_table),
    "a traced helper's global": in_a_global(lambda x, inner=sg.jit(from_the_table): inner(x) + 1),  # noqa: B008
    "a decorated helper's global": in_a_global(np.errstate(all="ignore")(from_the_table)),
    "attribute": in_an_attribute(Layer, directly),
    "callable object": in_an_attribute(Layer, lambda layer: layer),
    "bound method": in_an_attribute(Layer, lambda layer: layer.__call__),
    "base class's method": in_an_attribute(Derived, lambda layer: layer),
    "property": in_an_attribute(Layer, lambda layer: lambda x: x @ layer.doubled),
    "getattr": in_an_attribute(Layer, lambda layer: lambda x: x @ getattr(layer, "W".lower())),
    "slot": in_an_attribute(Slotted, directly),
    "namespace": in_an_attribute(lambda w: types.SimpleNamespace(w=w), directly),
    "class": in_an_attribute(lambda w: type("Settings", (), {"w": w}), directly),
    "module": in_an_attribute(a_module, directly),
    "function": in_an_attribute(a_function, directly),
    "thread's own": in_an_attribute(a_threads_own, directly),
    "weak reference": in_an_attribute(Layer, lambda layer: lambda x, to=weakref.ref(layer): x @ to().w),  # noqa: B008
    "traced call": in_an_attribute(Compiled, lambda layer: lambda x: layer(x) + 1),
    "dict": in_an_item(lambda w: {"w": w}, "w"),
    "list": in_an_item(lambda w: [w], 0),
    "deque": in_an_item(lambda w: collections.deque([w]), 0),
    "UserDict": in_an_item(lambda w: collections.UserDict(w=w), "w"),
    "nested": in_nested_layers,
    "default": in_a_default,
    "partial": in_a_partial,
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("place", PLACES)
def test_weights_are_read_at_each_call_wherever_they_are(place, size):
    w = normals((size, size), "float64")
    function, rebind = PLACES[place](w)
    traced, x = sg.jit(function), normals((3, size), "float64")
    for turn in range(3):
        for change in (lambda: None, lambda: w.__setitem__(0, 5 + turn), lambda: rebind(w)):
            change()
            agree(function, traced, x)
            agree(function, traced, x[: turn + 1])
        w = 2 * w
        rebind(w)
        agree(function, traced, x)
    rebind(w[:, :1] * np.ones(size, "float32"))
    agree(function, traced, x)


USES = {
    "transposed": lambda x, w: x @ w.T,
    "scaled": lambda x, w: x @ (2 * w),
    "an element": lambda x, w: x * w[0, 0],
    "as a float": lambda x, w: x * float(w[0, 0]),
    "summed": lambda x, w: x / w.sum(),
    "inverted": lambda x, w: x @ np.linalg.inv(w),
    "converted": lambda x, w: x @ np.asarray(w, "float32"),
    "listed": lambda x, w: x + w.tolist()[0][0],
    "branched on": lambda x, w: x if w[0, 0] > 4 else -x,
    "tested for its type": lambda x, w: x @ w if isinstance(w, np.ndarray) and type(w) is np.ndarray else x,
    "looped over": lambda x, w: sum(x * row for row in w[:3]),
    "by an operator": lambda x, w: x @ sg.matmul(w, w),
    "indexed by data": lambda x, w: w[(x[:, 0] > 0).astype("int64")],
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("use", USES)
def test_what_numpy_makes_of_captured_weights_follows_them(use, size):
    w, x = normals((size, size), "float64"), normals((3, size), "float64")

    def function(x, body=USES[use]):
        return body(x, w)

    traced = sg.jit(function)
    for element in (1, 5, 5, 3, 1):
        w[0, 0] = element
        agree(function, traced, x)


def test_a_read_only_view_follows_its_base():
    base, x = normals((64, 64), "float64"), normals((64,), "float64")
    w = np.broadcast_to(base, base.shape)
    traced = sg.jit(lambda x: x @ w)
    traced(x)
    base[0] = 9
    np.testing.assert_allclose(traced(x), x @ w)


def test_flags_functions_and_structure_that_change():
    class Mode(enum.Enum):
        UP, DOWN = range(2)

    class Marker:
        pass

    special = Marker()
    state = types.SimpleNamespace(mode=Mode.UP, activation=np.tanh, steps=[1.0], marker=Marker(), name="a")
    state.many = [0.5] * 100

    def function(x):
        x = state.activation(x if state.mode is Mode.UP else -x) + len(state.name) + sum(state.many)
        for step in state.steps:
            x = x * step
        return (x if state.marker is special else 2 * x) + (state.extra if hasattr(state, "extra") else 0)

    traced, x = sg.jit(function), normals((5,), "float64")
    for change in (
        lambda: None,
        lambda: setattr(state, "mode", Mode.DOWN),
        lambda: setattr(state, "activation", np.exp),
        lambda: setattr(state, "activation", lambda x: x * x),
        lambda: setattr(state, "activation", lambda x: x * x * x),
        lambda: state.steps.append(3),
        lambda: state.many.__setitem__(77, 4.0),
        lambda: setattr(state, "marker", special),
        lambda: setattr(state, "name", "abc"),
        lambda: setattr(state, "extra", 7),
        lambda: delattr(state, "extra"),
    ):
        change()
        agree(function, traced, x)


def test_a_method_that_is_replaced():
    class Model(Layer):
        def act(self, x):
            return x

        @sg.jit
        def forward(self, x):
            return self.act(x)

    model, one = Model(None), np.ones(1)
    assert model.forward(one) == 1
    Model.act = lambda self, x: x + 1
    assert model.forward(one) == 2
    model.act = lambda x: x + 2
    assert model.forward(one) == 3
    assert model.forward.explain(one).nodes


@pytest.mark.parametrize("size", SIZES)
def test_state_that_the_function_advances_itself(size):
    def run(wrap):
        state, rng, source = Layer(np.eye(size)), np.random.default_rng(0), iter(range(100))
        state.time, state.cache = 0.0, None
        np.random.seed(0)
        random.seed(0)

        def clock(x):
            state.time += 0.25
            return state(x) * state.time

        def decay(x):
            state.w *= 0.5
            return x @ state.w

        def lazy(x):
            if state.cache is None:
                state.cache = np.arange(size)
            return x + state.cache

        functions = [
            clock,
            decay,
            lazy,
            lambda x: x @ np.linalg.inv(state.w + rng.normal(size=size) / 1e6),
            lambda x: x + np.random.rand(size),
            lambda x: x * random.random(),
            lambda x: x + next(source),
        ]
        results = [function(np.ones(size)) for function in map(wrap, functions) for _ in range(4)]
        return [*results, state.w[0], np.full(size, state.time)]

    np.testing.assert_allclose(run(sg.jit), run(lambda function: function), rtol=1e-6)


def test_annotations_that_only_a_type_checker_can_resolve():
    @sg.jit
    def function(x: Unimported) -> Unimported:  # noqa: F821
        return x + 1

    assert function(np.ones(1)) == 2


def test_a_class_attribute_that_is_added_later():
    class Settings:
        pass

    settings, one = Settings(), np.ones(1)
    traced = sg.jit(lambda x: x * getattr(settings, "scale", 1))
    assert traced(one) == 1
    Settings.scale = 3
    assert traced(one) == 3


def test_a_refusal_that_the_function_catches_is_still_raised():
    def function(x):
        try:
            return x * float(x[0])
        except TypeError, ValueError:
            return x

    with pytest.raises(sg.ArgumentError, match="holds no data"):
        sg.jit(function)(np.full(2, 3.0))


def test_tied_weights_are_one_input():
    w, x = normals((64, 64), "float64"), normals((64,), "float64")
    first, second = Layer(w), Layer(w)

    def function(x):
        first.w *= 0.5
        return second(x)

    expected = x @ w * 0.25
    np.testing.assert_allclose(sg.jit(function)(x), expected)


def test_lists_dicts_and_objects_as_arguments_are_what_they_are():
    single, double = np.ones(3, "float32"), np.full(3, 2.0)
    first, second = sg.jit(lambda pair: [x * 2 for x in pair])([single, double])
    assert (first.dtype, second.dtype, second[0]) == ("float32", "float64", 4)

    def function(x, parts, settings, factors):
        return {"y": (x * factors[0] + parts["a"][1]) * settings.w, "rest": [len(factors), (x + 1, None)]}

    traced = sg.jit(function)
    for turn in range(4):
        arguments = (
            single,
            {"a": (double, single * turn)},
            Slotted(single + turn),
            [0.5 * turn] * (1 + turn // 2),
        )
        found, expected = traced(*arguments), function(*arguments)
        np.testing.assert_equal(found, expected)
        assert found["y"].dtype == "float32"
    with pytest.raises(sg.ArgumentError, match="matrix"), pytest.warns(PendingDeprecationWarning):
        sg.jit(lambda a: a * a)(np.matrix(np.eye(2)))


def test_a_traced_epilogue_follows_what_it_captures():
    one, bias = np.ones((1, 1)), np.zeros(1)
    epilogue = sg.jit(lambda y: y + bias)
    for bias[0] in (1, 2, 2):
        assert sg.grouped_matmul([one], [one], epilogue=epilogue)[0] == 1 + bias[0]


def test_other_threads_see_their_own_weights_while_a_function_is_traced():
    w = np.eye(64)
    layer, requests, answers = Layer(w), queue.SimpleQueue(), queue.SimpleQueue()
    threading.Thread(target=lambda: answers.put(requests.get() and layer.w is w)).start()

    def function(x):
        requests.put(True)
        return layer(x) * answers.get()

    assert sg.jit(function)(np.ones(64)).all()


def test_traces_keep_neither_instances_nor_weights_that_were_replaced():
    class Model(Layer):
        forward = sg.jit(Layer.__call__)

    for make in (np.array, sg.pack):
        model = Model(make(np.eye(64)))
        model.forward(np.ones(64))
        references = weakref.ref(model), weakref.ref(model.w)
        del model
        gc.collect()
        assert all(reference() is None for reference in references)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "body", ["x @ w", "x @ packed", "x @ np.asarray(w).T.copy()", "x @ np.full((2048, 2048), 2, 'f')"]
)
def test_weights_are_held_once_however_many_shapes_are_traced(body):
    code = f"""
        from support import resident_mib
        w = np.ones((2048, 2048), "f")
        packed, function = sg.pack(w), sg.jit(lambda x: {body})
        for rows in range(1, 41):
            function(w[:rows])
            if rows == 3:
                before = resident_mib()
        print(resident_mib() - before)
    """
    assert float(python(code)) < 64
