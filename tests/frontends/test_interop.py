"""Living beside PyTorch, JAX and threadpoolctl."""

import numpy as np
import pytest
import threadpoolctl
from support import integers, python

import stratagemm as sg


def test_threadpoolctl_sees_and_limits_the_pool():
    def ours():
        return [
            pool["num_threads"]
            for pool in threadpoolctl.threadpool_info()
            if pool["user_api"] == "stratagemm"
        ]

    usual = sg.get_num_threads()
    with threadpoolctl.threadpool_limits(usual + 2, "stratagemm"):
        assert ours() == [sg.get_num_threads()] == [usual + 2]
        with threadpoolctl.threadpool_limits(1, "blas"):
            assert ours() == [usual + 2]
    assert ours() == [usual]


def test_a_limit_keeps_the_workers_from_starting():
    code = """
    import threadpoolctl
    a = np.ones((300, 300))
    before = len(os.listdir("/proc/self/task"))
    with threadpoolctl.threadpool_limits(1):
        sg.matmul(a, a)
    print(len(os.listdir("/proc/self/task")) - before)
    sg.matmul(a, a)
    print(len(os.listdir("/proc/self/task")) - before)
    """
    assert python(code, STRATAGEMM_NUM_THREADS=2).split() == ["0", "1"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_results_go_back_to_jax_without_a_copy(dtype):
    code = """
    import jax.numpy as jnp
    for size, make in ((3, jnp.ones), (17, jnp.ones), (800, np.ones)):
        for function in (sg.maximum, sg.jit(sg.maximum)):
            for result in [function(*[make((size, size), sys.argv[1])] * 2) for _ in range(4)]:
                theirs = jnp.from_dlpack(result if result.dtype == "f4" else sg.to_dlpack(result))
                assert (theirs.unsafe_buffer_pointer(), theirs.dtype) == (result.ctypes.data, sys.argv[1])
                assert float(theirs[2, 2]) == 1
    print("shared")
    """
    assert python(code, dtype) == "shared\n"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_results_go_back_to_pytorch_without_a_copy_and_gradients_are_refused(dtype):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(integers((5, 5), "float32")).to(getattr(torch, dtype))
    result = sg.matmul(x, x)
    theirs = torch.from_dlpack(sg.to_dlpack(result))
    assert theirs.data_ptr() == result.ctypes.data
    assert torch.equal(theirs, x @ x)
    for call in (sg.matmul, sg.jit(np.matmul), lambda a, b: sg.grouped_matmul([a], [b])):
        with pytest.raises(sg.ArgumentError, match="requires gradients"):
            call(x, x.clone().requires_grad_())
