"""Corners of ONNX's specification that its own node cases do not reach."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import normals

import stratagemm as sg
from stratagemm.graph.ir import MAX_NODES

HALF, BRAIN = np.float16, ml_dtypes.bfloat16


def result_of(op, opset, *arrays, constant=False, named=(), outputs=1, **attributes):
    """`named` maps a size to a name. An array of None is an input that is left out."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(arrays)]
    given = {name: x for name, x in zip(names, arrays, strict=True) if name}
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [dict(named).get(size, size) for size in x.shape]
        )
        for name, x in given.items()
    ]
    node = helper.make_node(op, names, [f"y{index}" for index in range(outputs)], **attributes)
    tensors = [numpy_helper.from_array(x, name) for name, x in given.items() if constant]
    graph = helper.make_graph(
        [node], "g", inputs, [onnx.ValueInfoProto(name=y) for y in node.output], tensors
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    return sg.compile(sg.from_onnx(model))(*() if constant else given.values())


def same(result, expected, dtype):
    np.testing.assert_array_equal(result, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize("named", [{}, {5: "keys"}])
@pytest.mark.parametrize(("opset", "width", "seen"), [(23, 1, 5), (24, 1, 1), (24, 3, 3)])
def test_a_short_attention_mask_broadcasts_until_opset_24_and_is_then_padded(opset, width, seen, named):
    q, kv = normals((1, 1, 2, 4), "f4"), normals((1, 1, 5, 4), "f4")
    weights = np.exp(q @ kv[:, :, :seen].mT / 2)
    result = result_of("Attention", opset, q, kv, kv, np.ones((2, width), bool), named=named)
    np.testing.assert_allclose(result, weights / weights.sum(-1, keepdims=True) @ kv[:, :, :seen], atol=1e-5)


def test_halves_are_computed_in_float32():
    ends = (np.array(end, BRAIN) for end in (-256, 256, 1))
    same(result_of("Range", 27, *ends, constant=True), np.arange(-256, 256), BRAIN)
    same(result_of("Pow", 15, np.array([-1], HALF), np.array([2049], "i4")), [-1], HALF)
    same(result_of("Pow", 15, np.array([1000], BRAIN), np.array([2.2], "f4")), [1000**2.2], BRAIN)
    same(result_of("ReduceL2", 13, np.full((4, 8), 100, HALF)), [[565.5]], HALF)
    x = np.array([[1000, 1000.5]], HALF)
    same(result_of("LayerNormalization", 17, x, np.ones(2, HALF), outputs=2)[1], [[1000.25]], "f4")


def test_results_have_the_types_that_the_specification_gives():
    half = np.ones((1, 1, 2, 4), HALF)
    assert result_of("RMSNormalization", 23, half.astype("f4"), half[0, 0, 0]).dtype == HALF
    assert result_of("Attention", 23, half, half, half.astype("f4")).dtype == HALF


def test_integers_round_and_never_wrap():
    same(result_of("ReduceLogSumExp", 13, np.array([1, 2, 3], "u4")), [3], "u4")
    twice = None, np.array([2], "f4")
    same(
        result_of("Resize", 19, np.array([0, 3], "u1"), *twice, constant=True, mode="linear"), range(4), "u1"
    )
    step = result_of("Resize", 19, np.array([0, 0, 255, 255], "u1"), *twice, constant=True, mode="cubic")
    assert (np.diff(step.astype(int)) >= 0).all()
    with pytest.raises(sg.ModelError, match="infinities"):
        result_of("Resize", 19, np.array([0, np.inf], "f4"), *twice, constant=True)


def test_products_with_a_vector():
    same(result_of("Gemm", 29, np.ones(3, "f4"), np.ones((3, 2), "f4"), transA=1), [3, 3], "f4")
    plain, by_rows = (np.array(1, "f4"), np.array(0, "u1")), (np.arange(1, 4, dtype="f4"), np.zeros(3, "u1"))
    result = result_of("QLinearMatMul", 21, np.ones((3, 4), "u1"), *by_rows, np.ones(4, "u1"), *plain, *plain)
    same(result, [4, 8, 12], "u1")


def test_too_many_nodes_are_refused_before_any_is_read():
    graph = onnx.GraphProto.FromString(b"\x0a\x00" * (MAX_NODES + 1))  # each is an empty node
    with pytest.raises(sg.Error, match="at most 500,000 nodes"):
        sg.from_onnx(helper.make_model(graph))
