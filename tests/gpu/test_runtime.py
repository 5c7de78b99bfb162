"""The GPU's runtime: arrays, memory, graphs, self-checks and failures."""

import gc
import os
import threading

import numpy as np
import pytest
from support import Foreign, assert_close, integers, on_gpu, python, traced

import stratagemm as sg
from stratagemm.core import dlpack
from stratagemm.runtime.cuda import device

pytestmark = pytest.mark.usefixtures("any_gpu")
A = integers((40, 40), "float32")


def several_steps(x):
    return sg.softmax(sg.softmax(x @ A) @ A)


def test_results_stay_where_the_inputs_were_and_are_shared_without_a_copy():
    there = on_gpu(A)
    result = sg.jit(lambda x, y: x @ y, "cuda")(there, A)
    assert there.streams == [dlpack.LEGACY_STREAM]
    assert (type(result), result.shape, result.dtype) == (sg.DeviceArray, A.shape, A.dtype)
    first, second = (dlpack.to_remote(Foreign(result, lambda x: x), 0) for _ in range(2))
    assert first.ctypes.data == second.ctypes.data
    assert "GPU" in repr(first)
    del result, second
    sg.matmul(there, there.whole, target="cuda")  # it must not be given the memory that `first` holds
    np.testing.assert_array_equal(sg.negative(first, target="cuda"), -A @ A)
    assert type(sg.matmul(A[0], A[0], target="cuda")) is np.float32


def test_an_out_on_the_cpu_may_have_any_layout():
    memory = np.zeros((40, 80), ">f4")
    out = memory[::-1, ::2]
    assert sg.matmul(on_gpu(A), A, out=out, target="cuda") is out
    np.testing.assert_array_equal(out, A @ A)
    assert not memory[:, 1::2].any()


def test_an_operand_that_starts_off_a_chunk():
    a = integers((24, 40), "float16")
    there = on_gpu(a, lambda x: x[:, 3:35])
    summary = sg.explain(sg.dense, there, there, target="cuda").nodes[0]
    assert summary.chosen == "batch_matmul.nvptx.small"
    graph = traced(sg.dense, *[a[:, 3:35]] * 2)
    result = sg.compile(graph, "cuda", force={"dense": "batch_matmul.nvptx.tensor"})(there, there)
    np.testing.assert_array_equal(result, a[:, 3:35] @ a[:, 3:35].T)


def test_arrays_in_the_wrong_place_are_refused():
    other = on_gpu(A)
    other._remote.gpu = 1
    for call, message in (
        (lambda: sg.matmul(on_gpu(A), A), "is on a GPU"),
        (lambda: sg.jit(lambda x: x + 1)(on_gpu(A)), "is on a GPU"),
        (lambda: sg.Graph().constant(on_gpu(A)), "is on a GPU"),
        (lambda: sg.matmul(on_gpu(A), other, target="cuda"), "different GPUs"),
        (lambda: sg.matmul(A, A, out=on_gpu(A[1:]), target="cuda"), "out must have shape"),
    ):
        with pytest.raises(sg.Error, match=message):
            call()


@pytest.mark.parametrize("target", ["cuda", "cuda -libs=cublas"])
def test_a_steady_call_is_one_graph_launch_and_sends_only_its_input(target, simulated, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    module, expected = sg.compile(traced(several_steps, A), target), sg.jit(several_steps)(A)
    module(A)
    gc.collect()  # memory that came back later would change the addresses
    for _ in range(3):
        simulated.calls.clear()
        assert_close(module(A), expected, 300)
    counted = ("cuGraphLaunch", "cuMemcpyHtoD", "cuLaunchKernel", "gemm", "cuMemAlloc")
    assert [simulated.calls[name] for name in counted] == [1, 1, 0, 0, 0]
    others = [on_gpu(A * scale) for scale in (1, 0)]
    for _ in range(3):  # a graph is never replayed on other arrays
        assert_close(module(others[0]).numpy(), expected, 300)
        assert_close(module(others[1]).numpy(), sg.jit(several_steps)(A * 0), 300)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_capture_that_fails_or_could_harm_another_thread_is_done_without(threads, simulated, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: threads)
    monkeypatch.setattr(
        simulated, "cuStreamEndCapture", lambda stream, _: simulated._capturing.clear() or 901
    )
    module = sg.compile(traced(several_steps, A), "cuda -libs=cublas")
    simulated.calls.clear()
    for _ in range(3):
        assert_close(module(A), sg.jit(several_steps)(A), 300)
    assert (simulated.calls["cuStreamBeginCapture"], simulated.calls["cuGraphLaunch"]) == (2 - threads, 0)


def test_weights_are_held_once_for_all_shapes(simulated):
    weights = integers((512, 512), "float32")
    packed, function = sg.pack(weights), sg.jit(lambda x: x @ weights, "cuda")
    for rows in range(1, 5):
        x = weights[:rows]
        assert (sg.matmul(x, packed, target="cuda") == function(x)).all()
    assert sum(x.tobytes() == weights.tobytes() for x in simulated.allocations.values()) == 1


def test_memory_that_another_library_had_is_waited_for_before_its_reuse(simulated):
    x = sg.negative(on_gpu(A).whole, target="cuda")
    device.get(0)._lent.clear()
    simulated.calls.clear()
    for _ in range(4):
        x = sg.negative(x, target="cuda")
    x.__dlpack__()
    del x
    assert not simulated.calls["cuCtxSynchronize"]
    assert [sg.negative(A, out=on_gpu(A).whole, target="cuda") for _ in range(9)]
    assert simulated.calls["cuCtxSynchronize"] == 1


def test_a_result_has_the_truth_of_its_element():
    assert not sg.less(on_gpu(A[0, :1]), -99, target="cuda")


def test_dropped_modules_and_results_give_back_what_they_held(simulated):
    def held():
        gc.collect()
        return len(simulated.allocations) - len(device.get(0)._spare), len(simulated._objects)

    def use():
        module = sg.compile(traced(several_steps, A), "cuda")
        return [module(on_gpu(A)).shape for _ in range(3)]

    use()
    before = held()
    use()
    assert held() == before


def test_running_out_of_memory_leaves_the_gpu_usable():
    with pytest.raises(sg.OutOfMemoryError):
        sg.matmul(np.ones((2**20, 1)), np.ones((1, 2**20)), target="cuda")
    np.testing.assert_array_equal(sg.matmul(A, A, target="cuda"), A @ A)


def test_threads_each_get_their_own_result():
    module, results = sg.compile(traced(lambda x: x @ x, A), "cuda"), {}

    def work(scale):
        results[scale] = all((module(A * scale) == A @ A * scale**2).all() for _ in range(5))

    threads = [threading.Thread(target=work, args=(scale,)) for scale in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert results == dict.fromkeys(range(4), True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_a_forked_child_is_told_why_it_has_no_gpu():
    result = sg.matmul(on_gpu(A), A, target="cuda")
    if not (child := os.fork()):
        try:
            del result
            sg.matmul(A, A, target="cuda")
        except sg.UnavailableError as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(result, A @ A)


HALF = A.astype("float16")
FAMILIES = {
    "small": (sg.matmul, A[:3, :3], A[:3, :3]),
    "rows": (sg.matmul, A[:1], A),
    "tiled": (sg.matmul, A, A),
    "tensor": (sg.matmul, HALF, HALF),
    "grouped_matmul": (lambda x: sg.grouped_matmul([x], [x])[0], A),
    "segment_matmul": (sg.segment_matmul, A, A[None], np.array([0, 40])),
    "pointwise": (sg.exp, A),
    "softmax": (sg.softmax, A),
    "reduce": (sg.sum, A[0]),
    "trsm_batch": (lambda a: sg.blas.trsm_batch(a, a, unit_diagonal=True), A[:3, :3]),
    "bounds": (lambda x, i: sg.take(x, i, 0), A, np.arange(3)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_faulty_kernel_never_gives_a_result(family, simulated, monkeypatch):
    gpu, (function, *operands) = device.get(0), FAMILIES[family]
    monkeypatch.setattr(gpu, "kept", {})
    monkeypatch.setattr(gpu, "_functions", {})
    # Every odd thread takes itself for its neighbour.
    odd = "call i32 @llvm.nvvm.read.ptx.sreg.tid.x()"
    even = "define i32 @even() {\n  %t = " + odd + "\n  %e = and i32 %t, -2\n  ret i32 %e\n}"
    spoilt = (
        (lambda ir: ir.replace("fadd", "fmul"))
        if family == "reduce"
        else lambda ir: ir.replace(odd, "call i32 @even()") + even
    )
    monkeypatch.setattr(simulated, "rewrite", spoilt)
    module = sg.compile(traced(function, *operands), "cuda")
    for _ in range(2):
        with pytest.raises(sg.DeviceError, match=f"{family}.* failed its self-check"):
            module(*operands)


def test_a_failure_in_the_driver_or_a_library_is_raised(simulated, monkeypatch):
    sg.matmul(A, A, target="cuda")
    with monkeypatch.context() as patch:
        patch.setattr(simulated, "cuLaunchKernel", lambda *_: 719)
        with pytest.raises(sg.DeviceError, match="cuLaunchKernel failed with CUDA_ERROR_LAUNCH_FAILED"):
            sg.matmul(A, A, target="cuda")
    monkeypatch.setattr(
        simulated,
        "memory",
        lambda at, dtype, count: simulated._destroy(0) if dtype == "f4" else np.zeros(count, dtype),
    )
    with pytest.raises(sg.DeviceError, match="cublasGemmStridedBatchedEx_64 failed with a simulated failure"):
        sg.matmul(A, A, target="cuda -libs=cublas")


def test_the_simulator_catches_a_stray_read(simulated):
    stretched = on_gpu(A, lambda x: np.lib.stride_tricks.as_strided(x, (50, 40)))
    with pytest.raises(sg.DeviceError, match="ILLEGAL_ADDRESS"):
        sg.matmul(stretched, A, target="cuda")


def test_no_device_an_old_one_and_no_library_are_each_named(simulated, tmp_path):
    code = """
    import pathlib, pytest
    from simulator.driver import GPU
    gpu, x = GPU(), np.eye(2)
    gpu.install(pathlib.Path(sys.argv[1]))
    gpu.start_status, gpu.capability = 100, 86
    with pytest.raises(sg.UnavailableError, match="no CUDA device.*NO_DEVICE"):
        sg.matmul(x, x, target="cuda")
    gpu.start_status = 0
    with pytest.raises(sg.UnavailableError, match="needs sm_90, and the Simulated GPU is sm_86"):
        sg.matmul(x, x, target="cuda -arch=sm_90")
    with pytest.raises(sg.UnavailableError, match="cublas was not found"):
        sg.compile(sg.jit(sg.matmul).trace(x, x), "cuda -libs=cublas")
    print(sg.matmul(x, x, target="cuda").sum())
    """
    assert python(code, tmp_path, STRATAGEMM_CUBLAS_PATH="missing.so") == "2.0\n"


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_another_librarys_arrays_on_its_own_stream(name, real_gpu):
    library = pytest.importorskip(name)
    big = integers((2048, 2048), "float32")
    x = library.from_dlpack(on_gpu(big).whole)
    stream = library.cuda.Stream()
    with library.cuda.stream(stream) if name == "torch" else stream:
        for _ in range(50):
            x = -x  # still queued when we are called
        result = library.from_dlpack(sg.matmul(x.T, x, target="cuda")) + 0
        assert result[:4].tolist() == (big.T[:4] @ big).tolist()


def test_memory_that_another_library_had_is_waited_for_before_it_is_freed(simulated, monkeypatch):
    monkeypatch.setattr(device, "_SPARE_BYTES", 0)
    x = sg.negative(on_gpu(A).whole, target="cuda")
    x.__dlpack__()
    simulated.calls.clear()
    del x
    assert [name for name in simulated.calls if name in ("cuCtxSynchronize", "cuMemFree")] == [
        "cuCtxSynchronize",
        "cuMemFree",
    ]


@pytest.mark.parametrize(
    ("batch", "rows", "routine"), [(3, 9, "trsm"), (1, 9, "single trsm"), (2, 513, "single trsm")]
)
def test_only_small_solves_are_batched(simulated, batch, rows, routine):
    a, b = np.tile(2 * np.eye(rows), (batch, 1, 1)), integers((batch, rows, 3), "float64")
    simulated.calls.clear()
    np.testing.assert_array_equal(sg.blas.trsm_batch(a, b.copy(), target="cuda -libs=cublas"), b / 2)
    assert simulated.calls[routine] == batch


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_int8_reaches_cublas_in_the_layout_of_its_tensor_cores(simulated, orders):
    a, b = (
        integers(shape, "int8").copy(order) for shape, order in zip([(36, 40), (40, 32)], orders, strict=True)
    )
    simulated.calls.clear()
    found = sg.matmul(a, b, out_dtype="int32", target="cuda -libs=cublas")
    np.testing.assert_array_equal(found, a.astype(int) @ b)
    assert simulated.calls["int8 on tensor cores"] == 1


@pytest.mark.parametrize(("dtype", "provider"), [("float32", "cublas"), ("float16", "nvptx")])
def test_cublas_takes_groups_at_any_address_unless_they_are_of_16_bits(dtype, provider):
    def function(x):
        return sg.grouped_matmul([x[:, 1:9]], [x[:8]])[0]

    graph = traced(function, x := A.astype(dtype))
    assert provider in sg.explain(graph, "cuda -libs=cublas").nodes[0].chosen
    if provider == "cublas":
        np.testing.assert_array_equal(sg.compile(graph, "cuda -libs=cublas")(x), x[:, 1:9] @ x[:8])


def test_a_bad_problem_in_a_list_is_found_before_any_is_written():
    outputs = [on_gpu(A[0]), on_gpu(A[0, :5])]
    with pytest.raises(sg.ShapeError, match="problem 1"):
        sg.blas.axpy_batch([A[0], A[0]], outputs, target="cuda")
    np.testing.assert_array_equal(outputs[0].whole.numpy(), A[0])


def test_a_call_that_is_known_reads_the_new_values_and_a_changed_one_is_checked_again():
    module = sg.compile(traced(lambda x: x @ x, A), "cuda")
    x, out = on_gpu(A).whole, on_gpu(A).whole
    for scale in (1, 2, 3):
        sg.multiply(A, scale, out=x, target="cuda")
        assert module(x, out=out) is out
        for result in (out, module(x), module(x0=x)):
            np.testing.assert_array_equal(result, A @ A * scale**2)
    for _ in range(2):
        sg.negative(A, out=x, target="cuda")
        np.testing.assert_array_equal(module(x, out=x), A @ A)
    with pytest.raises(sg.ArgumentError, match="expected 1 inputs"):
        module(x, out)


def test_pytorchs_tensors_are_known_by_more_than_their_address(real_gpu):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(A + 1j * A.T).cuda()
    real = x.real.contiguous()
    for view in (x, x.T, real, real.T, real.view(torch.int32), real[:20], real[::2]) * 2:
        assert torch.equal(torch.from_dlpack(sg.negative(view, target="cuda")), -view)
    for view in (x.conj(), real.detach().requires_grad_()):
        with pytest.raises(sg.ArgumentError):
            sg.negative(view, target="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        real += 1  # still queued when we are called
        np.testing.assert_array_equal(sg.negative(real, target="cuda"), -A - 1)
