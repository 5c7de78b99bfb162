"""Operators on arrays, which stand in for NumPy's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as nps
from numpy.testing import assert_array_equal
from support import DTYPES, FLOATS, TARGETS, integers

import stratagemm as sg
from stratagemm.codegen import machine
from stratagemm.runtime import dispatcher


@st.composite
def strided(draw, shape, dtype):
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from((1, 1, 1, 2, -1))) for _ in shape]
    memory = integers(tuple(shape[axis] * abs(steps[axis]) for axis in order), dtype)
    return memory.transpose(np.argsort(order))[*(slice(None, None, step) for step in steps), ...]


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=250)
@given(data=st.data())
def test_matmul_agrees_with_numpy(target, data):
    shapes = data.draw(
        nps.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=9, max_dims=3)
    )
    dtype = data.draw(st.sampled_from(DTYPES if target == "llvm" else FLOATS))
    a, b = (data.draw(strided(shape, dtype)) for shape in shapes.input_shapes)
    expected = np.matmul(a, b)
    result = sg.matmul(a, b, target=target)
    assert type(result) is type(expected)
    assert_array_equal(result, expected, strict=True)
    out = data.draw(strided(shapes.result_shape, dtype))
    assert sg.matmul(a, b, out=out, target=target) is out
    assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("f4", "f8"),
        ("c8", "f4"),
        ("f8", "c8"),
        ("i4", "f4"),
        ("i8", "i4"),
        ("u1", "f4"),
        ("f4", "?"),
        ("u8", "i1"),
        ("u4", "i2"),
    ],
)
def test_types_promote_as_in_numpy(first, second):
    for m, n, k in ((7, 19, 21), (1, 9, 70)):
        a, b = (
            integers((2, m, k), "i1").astype(first) if first != "u8" else np.ones((2, m, k), "u8"),
            integers((n, k), second).T,
        )
        assert_array_equal(sg.matmul(a, b), a @ b, strict=True)
        if (a @ b).dtype.kind != "i":
            assert_array_equal(sg.matmul(a, b, target="llvm -libs=cblas"), a @ b, strict=True)


def test_out_dtype_is_the_type_of_the_sum():
    assert sg.matmul(np.array([255, 255], "u1"), np.array([127, 127], "i1"), out_dtype="int32") == 64770
    a = np.array([2**24, 1], "f4")
    assert sg.matmul(a, np.ones(2, "f4"), out_dtype="float64") == 2**24 + 1
    assert sg.matmul(np.ones(3), np.ones(3), out_dtype="float32").dtype == "float32"


class Foreign:
    """Another library's tensor."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_lists_subclasses_and_dlpack_objects():
    a = integers((3, 3), "int64")
    for operand in (a.tolist(), a.view(np.recarray), Foreign(a), np.ma.array(a)):
        assert_array_equal(sg.matmul(operand, operand), a @ a, strict=True)
    memory = np.zeros_like(a)
    out = Foreign(memory)
    assert sg.matmul(a, a, out=out) is out
    assert_array_equal(memory, a @ a)
    assert sg.matmul(a, a, out=(memory,)) is memory
    assert_array_equal(sg.dense(a, a, target={"kind": "llvm"}), a @ sg.transpose(a))


SQUARE = np.ones((3, 3), "f4")


@pytest.mark.parametrize(
    ("a", "options", "message"),
    [
        (np.ones((3, 4), "f4"), {}, "got 4 and 3"),
        (np.ones((2, 3), "f4"), {}, r"out must have shape \[2,3\], got \[3,3\]"),
        (np.ones((3, 3)), {}, "out must be float64, got float32"),
        (2.0, {}, "scalar"),
        (None, {}, "is None|not supported"),
        ("text", {}, "not supported"),
        ([[1, 2], [3]], {}, "cannot be read as an array"),
        (np.ma.array(SQUARE, mask=np.eye(3)), {}, "masked"),
        (SQUARE * 1j, {"out_dtype": "float32"}, "without losing data"),
        (SQUARE, {"out_dtype": ["float32"]}, "not a dtype"),
        (SQUARE, {"out_dtype": "int8"}, "without losing data"),
        (SQUARE, {"target": "llvm -libs=blas"}, "Did you mean 'cblas'"),
        (SQUARE, {"target": ["llvm"]}, "a target is a string"),
    ],
)
def test_bad_arguments_name_the_cause_and_leave_out_alone(a, options, message):
    out = np.full((3, 3), 7, "f4")
    with pytest.raises(sg.Error, match=message):
        sg.matmul(a, SQUARE, out=out, **options)
    assert (out == 7).all()


@pytest.mark.parametrize(
    "out", [[[0] * 3] * 3, (), (SQUARE, SQUARE), 5, np.lib.stride_tricks.as_strided(SQUARE, strides=(0, 4))]
)
def test_things_that_cannot_be_an_out(out):
    with pytest.raises(sg.ArgumentError, match="out"):
        sg.matmul(SQUARE, SQUARE, out=out)


def test_an_empty_operand_inside_out():
    out = np.ones((3, 3), "f4")
    assert not sg.matmul(out[1:, 1:1][:1].repeat(3, 0), out[1:1], out=out).any()


def test_a_result_too_large_for_memory():
    column = np.broadcast_to(np.float32(1), (2**24, 1))
    with pytest.raises(sg.OutOfMemoryError, match="does not fit"):
        sg.matmul(column, column.T)


@pytest.fixture
def loads(monkeypatch):
    """The code that is loaded from now on."""
    loaded, original = [], machine.LoadedCode
    sg.matmul(SQUARE, SQUARE)
    monkeypatch.setattr(machine, "LoadedCode", lambda code, cpu: loaded.append(code) or original(code, cpu))
    return loaded


def test_shapes_seen_once_share_a_few_kernels_and_old_programs_make_room(loads, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_PROGRAMS", 64)
    for batch, m, n, k in np.random.default_rng(0).integers(1, 100, (1000, 4)):
        assert (sg.matmul(np.ones((batch % 4 + 1, m, k), "f4"), np.ones((k, n), "f4")) == k).all()
    assert len(loads) <= 4


@pytest.mark.cpu_only
def test_a_shape_in_steady_use_gets_one_kernel_of_its_own_whatever_its_batch(loads):
    a = integers((5000, 3, 11), "float64")
    sg.matmul(a[:2], a[:2].mT)
    loads.clear()
    for batch in [*range(4000, 4100), *[5000] * 100]:
        result = sg.matmul(a[:batch], a[:batch].mT)
    assert len(loads) == 1
    assert_array_equal(result, a @ a.mT)


def test_a_refused_option_does_not_spoil_an_equal_one():
    stack = SQUARE[None]
    with pytest.raises(sg.ArgumentError):
        sg.batch_matmul(stack, stack, transpose_a=0.0, out_dtype="f8")
    assert sg.batch_matmul(stack, stack, transpose_a=False, out_dtype="f8").all()


def test_copies_too_large_for_memory():
    swapped = np.broadcast_to(np.ones(1, ">f4"), (2**23, 2**23))  # beyond any address space
    for mistake in (lambda: sg.matmul(swapped, swapped[0]), lambda: sg.Graph().constant(swapped)):
        with pytest.raises(sg.OutOfMemoryError):
            mistake()
