"""Inputs that have broken other libraries, through every implementation."""

import mmap

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from support import IMPLEMENTATIONS, PRODUCT_ROWS, integers, reference, run

import stratagemm as sg
from stratagemm.core.cpus import host

pytestmark = pytest.mark.parametrize("name", IMPLEMENTATIONS)


def sizes_for(name):
    """An m, n and k that this implementation takes."""
    if name.endswith("nvptx.rows"):
        return 2, 4, 50
    if name.endswith("rows"):  # B must not fit the nearest cache, whatever this machine's is
        return 2, 200 * host().l1_bytes // 2**15, 50
    return (2, 200, 50) if name.endswith("packed") else (4, 2, 3)


def operands(name, batches=(3, 3), dtype="float32"):
    m, n, k = sizes_for(name)
    return integers((batches[0], m, k), dtype), integers((batches[1], k, n), dtype, 1)


@pytest.mark.parametrize("batches", [(1, 8), (8, 1)])
def test_a_batch_of_one_is_shared(name, batches):
    a, b = operands(name, batches)
    assert_array_equal(run(name, a, b), reference(a, b))


@pytest.mark.parametrize("batches", [(0, 1), (1, 0), (0, 0)])
def test_an_empty_batch_gives_an_empty_result(name, batches):
    dtype = "int64" if PRODUCT_ROWS[name].generated else "float64"
    a, b = operands(name, batches, dtype)
    result = run(name, a, b)
    assert (result.shape, result.dtype) == ((0, *sizes_for(name)[:2]), dtype)


def test_a_sum_of_nothing_is_zero(name, capfd):
    out = np.full((4, 4), np.nan, "f4")
    result = run(name, np.ones((4, 0), "f4"), np.ones((0, 4), "f4"), out)
    assert result is None if name.endswith(("llvm.rows", "packed")) else not out.any()
    assert capfd.readouterr() == ("", "")  # where a library would complain of its arguments


def test_broadcast_axes_within_a_matrix(name):
    if name.endswith("cublas"):
        pytest.skip("it declines matrices that have no contiguous axis")
    a, b = operands(name)
    for x in (np.broadcast_to(a[:, :, :1], a.shape), np.broadcast_to(a[:, :1], a.shape)):
        assert_array_equal(run(name, x, b), reference(x, b))
    y = np.broadcast_to(b[:, :1], b.shape)
    assert_array_equal(run(name, a, y), reference(a, y))


def shifted(array, offset):
    moved = np.empty(array.nbytes + offset, np.uint8)[offset:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@pytest.mark.parametrize(
    "change", [lambda x: shifted(x, 4), lambda x: shifted(x, 1), lambda x: x.astype(">f4")]
)
def test_misaligned_and_big_endian_data(name, change):
    a, b = operands(name)
    out = change(np.zeros(reference(a, b).shape, "f4"))
    assert run(name, change(a), change(b), out) is out
    assert_array_equal(out, reference(a, b))


def test_strides_that_are_no_multiple_of_the_element(name):
    a, b = operands(name, dtype="complex64")
    records = np.zeros(a.shape, [("value", "c8"), ("other", "f4")])
    records["value"] = a
    assert_array_equal(run(name, records["value"], b), reference(a, b))


def test_read_only_inputs_work_and_a_read_only_out_is_refused(name):
    a, b = operands(name)
    out = np.ones(reference(a, b).shape, "f4")
    a.flags.writeable = b.flags.writeable = out.flags.writeable = False
    assert_array_equal(run(name, a, b), reference(a, b))
    with pytest.raises(sg.ArgumentError, match="read-only"):
        run(name, a, b, out)
    assert out.all()


def test_out_may_be_an_input(name):
    served = 0
    for m, size in ((4, 4), (50, 50), (2, 200)):
        b = integers((size, size), "float32")
        expected = reference(b[:m], b)
        if run(name, b[:m], b, b[:m]) is not None:
            served += 1
            assert_array_equal(b[:m], expected)
    assert served


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_one_nan_spoils_exactly_one_row(name, dtype):
    a, b = operands(name, dtype=dtype)
    a[1, 1, 2] = np.nan
    spoilt = np.zeros(reference(a, b).shape, bool)
    spoilt[1, 1] = True
    assert_array_equal(np.isnan(run(name, a, b)), spoilt)


def test_zero_times_infinity_is_nan(name):
    a, b = operands(name)
    b[2, -1, -1] = np.inf
    spoilt = np.zeros((3, *sizes_for(name)[:2]), bool)
    spoilt[2, :, -1] = True
    assert_array_equal(np.isnan(run(name, a * 0, b)), spoilt)


def test_float32_keeps_all_its_bits(name):
    a, b = operands(name)
    scale = np.float32(1 + 2**-20)
    assert_array_equal(
        run(name, a, np.eye(*b.shape[1:], dtype="f4")[None] * scale), (a * scale) @ np.eye(*b.shape[1:])
    )


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.cpu_only
def test_offsets_past_two_to_the_31(name, axis):
    """The memory is mapped but never touched, so this costs a few pages."""
    a, b = operands(name, (2, 2))
    out, far = np.empty(reference(a, b).shape, "f4"), (2**31 + 64) * 4

    def spread(array):
        strides = list(array.strides)
        strides[axis] = far
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
        memory = np.frombuffer(mmap.mmap(-1, far * array.shape[axis], flags=flags), "f4")
        view = as_strided(memory, array.shape, strides)
        view[...] = array
        return view

    assert_array_equal(run(name, spread(a), b, spread(out)), reference(a, b))
