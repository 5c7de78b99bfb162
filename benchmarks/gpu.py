"""Times our kernels on a GPU beside cuBLAS, through PyTorch, and beside a Triton kernel.

Each contender writes into an array that is on the GPU already. A call's time includes Python and the
wait for its end. Its kernels' time is what PyTorch's profiler records. The contenders take turns, since the
GPU's clock follows its load.
"""

import statistics
import sys
from functools import partial

import torch
import triton
import triton.language as tl

import stratagemm as sg
from stratagemm.core import timing

ROUNDS = 3
LARGE = [(8192, 8192, 512), (4096, 4096, 4096), (2048, 3072, 768), (128, 4096, 4096), (1, 4096, 4096)]


@triton.jit
def kernel(a, w, bias, out, m, n, k, FUSED: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    down, across = tl.cdiv(m, SIDE), tl.cdiv(n, SIDE)
    for tile in range(tl.program_id(0), down * across, tl.num_programs(0)):
        top, within = tile // (8 * across) * 8, tile % (8 * across)
        height = tl.minimum(down - top, 8)
        rows = (top + within % height) * SIDE + tl.arange(0, SIDE)[:, None]
        columns = within // height * SIDE + tl.arange(0, SIDE)[None, :]
        steps, sums = tl.arange(0, DEPTH), tl.zeros((SIDE, SIDE), tl.float32)
        for start in range(0, k, DEPTH):  # k is a multiple of it
            x = tl.load(a + rows % m * k + start + steps[None, :])
            sums = tl.dot(x, tl.load(w + columns % n * k + start + steps[:, None]), sums)
        if FUSED:
            sums += tl.load(bias + columns % n).to(tl.float32)
            sums = sums * (1 + tl.erf(sums * 0.7071067811865476)) / 2
        tl.store(out + rows * n + columns, sums.to(tl.float16), (rows < m) & (columns < n))


def triton_product(a, w, bias, out, fused):
    """`a @ w.T` in persistent, banded tiles."""
    blocks = torch.cuda.get_device_properties(0).multi_processor_count
    launch = kernel[(blocks,)]
    return partial(launch, a, w, bias, out, *out.shape, a.shape[1], fused, 128, 64, num_warps=8, num_stages=4)


def call_seconds(call):
    return timing.seconds(call, budget=0.03)


def kernel_seconds(call, count=20):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(count):
            call()
    return sum(event.device_time_total for event in profile.key_averages()) / count / 1e6


def waited_for(launch):
    return lambda: (launch(), torch.cuda.synchronize())


def race(title, flops, out, expected, contenders):
    for call in contenders.values():
        out.fill_(torch.nan)
        call()
        torch.testing.assert_close(out, expected, rtol=1e-2, atol=1e-2)
    print(title)
    for what, measure in (("call", call_seconds), ("kernels", kernel_seconds)):
        rounds = [{name: measure(call) for name, call in contenders.items()} for _ in range(ROUNDS)]
        seconds = {name: statistics.median(each[name] for each in rounds) for name in contenders}
        figures = (f"{name} {x * 1e6:,.1f} us ({seconds['cuBLAS'] / x:.2f}x)" for name, x in seconds.items())
        print(f"  {what}: {flops / seconds['cuda'] / 1e12:.1f} TFLOP/s; {', '.join(figures)}", flush=True)


def ours(function, *arrays, out):
    """Our calls wait by themselves."""
    graph = sg.jit(function).trace(*arrays)
    targets = ["cuda", "cuda -libs=cublas"]
    if torch.cuda.get_device_capability() == (9, 0):
        targets.append("cuda -arch=sm_90a")
    return {target: partial(sg.compile(graph, target), *arrays, out=out) for target in targets}


def large(m, n, k, fused):
    a, w, bias, out = (
        torch.randn(shape, dtype=torch.float16, device="cuda") / k**0.25
        for shape in ((m, k), (n, k), (n,), (m, n))
    )

    def cublas():
        return (
            torch.ops.aten.gelu_(torch.addmm(bias, a, w.T, out=out)) if fused else torch.mm(a, w.T, out=out)
        )

    contenders = {
        "cuBLAS": waited_for(cublas),
        "Triton": waited_for(triton_product(a, w, bias, out, fused)),
        **ours(lambda a, w, bias: sg.gelu(a @ w.T + bias) if fused else a @ w.T, a, w, bias, out=out),
    }
    race(
        f"float16 {m}x{n}x{k}{' with bias and GELU' * fused}",
        2 * m * n * k,
        out,
        cublas().clone(),
        contenders,
    )


def stack(size, batch=100_000):
    a, b, out = torch.randn((3, batch, size, size), device="cuda")
    contenders = {"cuBLAS": waited_for(partial(torch.bmm, a, b, out=out)), **ours(sg.matmul, a, b, out=out)}
    race(f"float32 {batch} x {size}x{size}", 2 * batch * size**3, out, a @ b, contenders)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and a build of PyTorch for CUDA")
    print(torch.cuda.get_device_name(0))
    for sizes in LARGE:
        for fused in (False, True):
            large(*sizes, fused)
    for size in (3, 4, 6, 8, 12, 16):
        stack(size)
