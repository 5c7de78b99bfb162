"""The product's form for sm_90a. The simulator lacks its instructions, so results need a real Hopper GPU."""

import itertools

import numpy as np
import pytest
from gpu_support import TENSOR, assembled, hollow, multiplies
from support import integers, normals, on_gpu, traced

import stratagemm as sg
from stratagemm.runtime.cuda import device
from stratagemm.schedules.gpu.warpgroups import tiling

HOPPER = "cuda -arch=sm_90a"


@pytest.fixture
def hopper(real_gpu):
    if device.get(0).capability != 90:
        pytest.skip("the GPU is not sm_90")


@pytest.fixture(params=tiling.TILINGS, ids=lambda each: "-".join(map(str, each)))
def each_tiling(request, monkeypatch):
    monkeypatch.setattr(tiling, "choose", lambda *_: request.param)


def summary(function, *arrays, target=HOPPER):
    return sg.explain(traced(function, *arrays), target).text(True)


@pytest.mark.usefixtures("each_tiling")
def test_ptxas_neither_spills_nor_serialises_the_products(tmp_path):
    def products(a, b, bias):
        return sg.gelu(a @ b.T + bias), sg.matmul(a.T, b, out_dtype="float32")

    square, bias = hollow(512, 512, dtype="float16"), hollow(512, dtype="float16")
    ptx = assembled(traced(products, square, square, bias), "sm_90a", tmp_path)
    assert ("wgmma.mma_async" in ptx, "cp.async.bulk.tensor" in ptx, "mma.sync" in ptx) == (True, True, False)


def test_the_form_is_shown_and_takes_only_what_tensor_maps_describe():
    a = hollow(512, 512, dtype="bfloat16")
    assert "with wgmma" in summary(sg.matmul, a, a)
    for target in ("cuda", "cuda -arch=sm_90"):
        assert "wgmma" not in summary(sg.matmul, a, a, target=target)
    assert "wgmma" not in summary(sg.matmul, *[hollow(512, 512, dtype="float8_e4m3fn")] * 2)
    for function in (lambda a: a @ a[:, :510], lambda a: a[:, 1:] @ a[1:], lambda a: a @ a > 0):
        assert "wgmma" not in summary(function, a)


@pytest.mark.usefixtures("hopper", "each_tiling")
class TestResults:
    @pytest.mark.parametrize(("dtype", "out_dtype"), [("float16", "float32"), ("bfloat16", "bfloat16")])
    def test_every_transposition_on_both_sides_of_each_edge(self, dtype, out_dtype):
        for sizes in ((1, 8, 8, 8), (3, 136, 264, 72), (2, 392, 120, 648)):
            for layouts in (*itertools.product(("c", "transposed"), repeat=2), ("heads", "heads")):
                assert multiplies(TENSOR, sizes, dtype, (*layouts, layouts[0]), out_dtype, HOPPER)

    @pytest.mark.parametrize("k", [40, 200, 1096])
    def test_many_tiles_for_each_block_with_an_epilogue_and_shared_operands(self, k):
        def function(a, b, bias, rest, scale):
            return sg.maximum(sg.matmul(a, b.mT, out_dtype="float32") + bias, 0) * scale + rest

        shapes = (3, 1, 1001, k), (2, 2008, k), (2008,), (3, 2, 1001, 2008), (1001, 1)
        a, b, *extras = (integers(shape, "float16") for shape in shapes)
        module = sg.compile(traced(function, a, b, *extras), HOPPER)
        assert "wgmma" in module.explain().text(True)
        for _ in range(3):
            np.testing.assert_array_equal(module(a, b, *extras), function(a, b, *extras))

    def test_a_view_of_the_result_is_all_that_is_written(self):
        a, b = integers((77, 24), "float16")[:, :19], integers((19, 40), "float16")
        memory = on_gpu(np.full((90, 64), 7, "float16"), lambda x: x[3:80, 8:48])
        sg.matmul(on_gpu(a.base, lambda x: x[:, :19]), on_gpu(b), out=memory, target=HOPPER)
        expected = np.full((90, 64), 7, "float16")
        expected[3:80, 8:48] = a @ b
        np.testing.assert_array_equal(memory.whole.numpy(), expected)


@pytest.mark.usefixtures("hopper")
def test_long_sums_keep_the_digits_of_float32_and_nan_stays_in_its_row():
    a, b = normals((300, 8192), "float16"), normals((8192, 264), "float16")
    a[7, 8191] = np.nan
    exact, size = a.astype(float) @ b.astype(float), abs(a).astype(float) @ abs(b).astype(float)
    found = sg.matmul(a, b, out_dtype="float32", target=HOPPER)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(exact))
    assert np.nanmax(abs(found - exact) / size) < 32 * np.finfo("float32").eps
