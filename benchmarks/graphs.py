"""The whole graphs that are timed: dense layers, attention, a Kalman step, narrow types and a model."""

import math
import random
from functools import partial
from typing import NamedTuple

import contenders
import numpy as np
from cases import check, fastest

import stratagemm as sg
from stratagemm.core import timing
from stratagemm.graph import reference

SUITES = {
    # gelu(x @ w + bias) with constant weights: m, n, k
    "dense": [(1, 3072, 768), (16, 1536, 384), (128, 1536, 384), (128, 3072, 768), (1024, 256, 64),
              (4096, 64, 32)],
    # batch, heads, queries, keys, depth, causal
    "attention": [
        (8, 12, 32, 32, 32, 0), (1, 12, 128, 128, 64, 0), (4, 12, 197, 197, 64, 0), (1, 12, 512, 512, 64, 0),
        (1, 12, 1024, 1024, 64, 1), (4, 8, 1, 1024, 64, 0),
    ],
    # F @ P @ F.mT + Q in float64: batch, size, whether F is shared
    "kalman": [(10000, 8, 1), (10000, 8, 0)],
    # all-MiniLM-L6-v2: batch, tokens
    "minilm": [(1, 16), (1, 128), (32, 32), (8, 256)],
    "minilm_int8": [(1, 16), (1, 128), (32, 32), (8, 256)],
    # a product with constant weights, or a batch of plain ones: dtype, batch, m, n, k
    "narrow": [
        ("bfloat16", 1, 1, 4096, 4096), ("bfloat16", 1, 128, 3072, 768), ("bfloat16", 12, 128, 128, 64),
        ("float16", 12, 128, 64, 128), ("int8", 1, 1, 4096, 4096), ("int8", 1, 128, 3072, 768),
    ],
}  # fmt: skip
# In the quantised model, one activation that rounds the other way changes all that follows.
TOLERANCES = {"narrow": 2e-2, "minilm_int8": 0.9}


def minilm_path(name="model"):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


class Case(NamedTuple):
    suite: str
    sizes: tuple[int, ...]

    def __str__(self):
        name, *sizes = self.sizes if self.suite == "narrow" else (self.suite, *self.sizes)
        flag = {"attention": " causal", "kalman": " shared F"}.get(self.suite)
        return f"{name} {'x'.join(map(str, sizes[:-1] if flag else sizes))}{(flag or '') * sizes[-1]}"

    @property
    def flops(self):
        if self.suite == "narrow":
            return 2 * math.prod(self.sizes[1:])
        first, second, *_, last = (*self.sizes, self.sizes[-1])
        return {
            "dense": 2 * math.prod(self.sizes),
            "attention": 4 * math.prod(self.sizes[:5]) / (1 + last),
            "kalman": 4 * first * second**3,
            "minilm": first * second * 6 * (24 * 384**2 + 4 * second * 384),
        }[self.suite.removesuffix("_int8")]

    def prepare(self, contender, threads):
        """The contender's call, after a check of its result; None if it has no such job."""
        graph, inputs, peers = globals()[self.suite](np.random.default_rng(0), threads, *self.sizes)
        if contender != "compiled" and contender not in peers:
            return None
        (expected,) = reference.run(graph, *inputs)
        timing.settle()
        out = np.empty_like(expected, order="C")
        if contender == "compiled":
            module = sg.compile(graph)
            calls = [lambda: module(*inputs, out=out)]
        else:
            calls = peers[contender](out)
        for call in calls:
            check(call(), expected, TOLERANCES.get(self.suite, 1e-4))
        return fastest(calls)


def fixed(suite):
    return [Case(suite, sizes) for sizes in SUITES[suite]]


def drawn(suite, seed, count):
    rng = random.Random(f"{suite}{seed}")

    def size(least, most, multiple=1):
        return max(1, round(math.exp(rng.uniform(math.log(least), math.log(most))) / multiple)) * multiple

    def draw():
        length, causal = size(16, 700), rng.random() < 0.3
        dtype = rng.choice(("bfloat16", "float16", "int8")) if suite == "narrow" else None
        queries = 1 if not causal and rng.random() < 0.2 else length
        return {
            "dense": (size(1, 2000), size(64, 3000), size(32, 1500)),
            "attention": (size(1, 6), size(2, 16), queries, length, size(32, 128, 16), causal),
            "kalman": (size(2000, 20000), size(3, 16), causal),
            "minilm": (size(1, 8), size(4, 300)),
            "narrow": (dtype, 1, size(1, 300), size(500, 4000), size(500, 4000))
            if dtype == "int8" or causal
            else (dtype, size(2, 16), *(size(32, 300) for _ in "mnk")),
        }[suite.removesuffix("_int8")]

    return [Case(suite, draw()) for _ in range(count)]


# Each gives our graph, its inputs, and for each peer a function from an output array to its ways to fill it.
def dense(rng, threads, m, n, k):
    x, w, bias = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n), n))
    w /= math.sqrt(k)

    def torch(out):
        torch, (a, b, c) = _torch(threads, x, w, bias)
        stored, gelu = b.T.contiguous(), torch.nn.GELU("tanh")
        return [lambda: gelu(torch.addmm(c, a, b)), lambda: gelu(torch.nn.functional.linear(a, stored, c))]

    def jax(out):
        from jax.nn import gelu

        return [contenders.jitted(lambda a, b, c: gelu(a @ b + c), x, w, bias)]

    def onnxruntime(out):
        nodes = [("Gemm", ["x", "w", "bias"], "s", {}), ("FastGelu", ["s"], "y", {"domain": "com.microsoft"})]
        return [contenders.onnx_call(nodes, {"x": x}, {"w": w, "bias": bias}, out, threads)]

    graph = sg.jit(lambda a: sg.gelu(a @ w + bias, "tanh")).trace(x)
    return graph, [x], {"torch": torch, "jax": jax, "onnxruntime": onnxruntime}


def attention(rng, threads, batch, heads, queries, keys, depth, causal):
    inputs = [
        rng.standard_normal((batch, heads, length, depth), np.float32) for length in (queries, keys, keys)
    ]

    def torch(out):
        torch, tensors = _torch(threads, *inputs)
        return [lambda: torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=bool(causal))]

    def jax(out):
        from jax.nn import softmax

        hidden = np.where(np.tri(queries, keys), 0, -np.inf).astype("f4") if causal else 0
        return [contenders.jitted(lambda q, k, v: softmax(q @ k.mT * depth**-0.5 + hidden) @ v, *inputs)]

    def onnxruntime(out):
        whole = [("Attention", ["q", "k", "v"], "y", {"is_causal": int(causal)})]
        scores = (
            "FusedMatMul",
            ["q", "k"],
            "s",
            {"domain": "com.microsoft", "transB": 1, "alpha": depth**-0.5},
        )
        parts = [scores, ("Softmax", ["s"], "w", {}), ("MatMul", ["w", "v"], "y", {})]
        named = dict(zip("qkv", inputs, strict=True))
        return [
            contenders.onnx_call(nodes, named, {}, out, threads)
            for nodes in ([whole] if causal else [whole, parts])
        ]

    graph = sg.jit(lambda q, k, v: sg.attention(q, k, v, causal=bool(causal))).trace(*inputs)
    return graph, inputs, {"torch": torch, "jax": jax, "onnxruntime": onnxruntime}


def kalman(rng, threads, batch, size, shared):
    def step(F, P, Q):
        return F @ P @ F.mT + Q

    inputs = [
        rng.standard_normal(shape) for shape in [(batch, size, size)[shared:], *[(batch, size, size)] * 2]
    ]
    peers = {"numpy": lambda _: [lambda: step(*inputs)], "jax": lambda _: [contenders.jitted(step, *inputs)]}
    return sg.jit(step).trace(*inputs), inputs, peers


def narrow(rng, threads, dtype, batch, m, n, k):
    if dtype == "int8":
        x, w = rng.integers(0, 256, (m, k), np.uint8), rng.integers(-128, 128, (k, n), np.int8)
    else:
        x, w = (
            rng.standard_normal((batch, *sides)[batch == 1 :]).astype(dtype) for sides in ((m, k), (k, n))
        )
    wanted = "int32" if dtype == "int8" else dtype

    def torch(out):
        torch, tensors = _torch(threads, x.astype("f4"), w.astype("f4"))
        a, b = (tensor.to(getattr(torch, dtype)) for tensor in tensors)
        stored = b.mT.contiguous()
        return [lambda: a @ b, lambda: a @ stored.mT]

    def jax(out):
        from jax.lax import dot
        from jax.numpy import matmul

        return [contenders.jitted(partial(matmul if batch > 1 else dot, preferred_element_type=wanted), x, w)]

    def onnxruntime(out):  # as uint8 twice over, since its kernel for int8 weights saturates on AVX2
        constants = {"w": w.view("u1") ^ 128, "zx": np.array(0, "u1"), "zw": np.array(128, "u1")}
        return [
            contenders.onnx_call(
                [("MatMulInteger", ["x", *constants], "y", {})], {"x": x}, constants, out, threads
            )
        ]

    inputs = [x, w][: 1 + (batch > 1)]
    graph = sg.jit(lambda a, b=w: sg.matmul(a, b, out_dtype=wanted)).trace(*inputs)
    return (
        graph,
        inputs,
        {"jax": jax, **({"onnxruntime": onnxruntime} if dtype == "int8" else {"torch": torch})},
    )


def minilm_int8(rng, threads, batch, tokens):
    """ONNX Runtime is set to make exact sums, as ours are."""
    _, inputs, _ = minilm(rng, threads, batch, tokens)
    path = minilm_path("model_quantized")
    graph = sg.from_onnx(path)

    def onnxruntime(out):
        session, feeds = contenders.session(path, threads), dict(zip(graph.inputs, inputs, strict=True))
        return [lambda: session.run(None, feeds)[0]]

    return graph, inputs, {"onnxruntime": onnxruntime}


def minilm(rng, threads, batch, tokens):
    ids, lengths = rng.integers(1000, 20000, (batch, tokens)), rng.integers(tokens // 2, tokens, (batch, 1))
    feeds = {
        "input_ids": ids,
        "attention_mask": (np.arange(tokens) <= lengths) * 1,
        "token_type_ids": ids * 0,
    }

    def onnxruntime(out):
        session = contenders.session(minilm_path(), threads)
        return [lambda: session.run(None, feeds)[0]]

    def openvino(out):
        from openvino import Core

        settings = {
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
        }
        request = Core().compile_model(minilm_path(), "CPU", settings).create_infer_request()
        return [lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]]

    return (
        sg.from_onnx(minilm_path()),
        list(feeds.values()),
        {"onnxruntime": onnxruntime, "openvino": openvino},
    )


def _torch(threads, *arrays):
    import torch

    torch.set_num_threads(threads)
    return torch, [torch.from_numpy(array) for array in arrays]
