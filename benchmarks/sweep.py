"""Random cases over ops, dtypes, layouts, sizes and interfaces. Every operand has three axes."""

import math
import random
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import contenders
import numpy as np
from cases import check

import stratagemm as sg
from stratagemm.core import timing
from stratagemm.graph import reference

SUITES = {"sweep": ()}
REAL = ("float32", "float32", "float32", "float64", "float16", "bfloat16")
WHOLE, EVERY = (*REAL, "int32", "int64"), (*REAL, "int32", "int64", "complex64", "complex128")
# For an operand's shape: that of its memory, and the view of it, in terms that all the peers share.
LAYOUTS = {
    "c": (lambda b, r, c: (b, r, c), lambda x: x),
    "transposed": (lambda b, r, c: (b, c, r), lambda x: x.mT),
    "sliced": (lambda b, r, c: (b, r + 1, c + 3), lambda x: x[:, 1:, 3:]),
    "stepped": (lambda b, r, c: (b, r, 2 * c), lambda x: x[:, :, ::2]),
    "batch last": (lambda b, r, c: (r, c, b), lambda x: x.swapaxes(0, 2).mT),
}


class Op(NamedTuple):
    """Each function takes its library, the operands, and `out` if that library has it for this op."""

    dtypes: tuple[str, ...]
    operands: int
    ours: Callable
    numpy: Callable | None
    torch: Callable
    jax: Callable
    onnx: tuple | None = None  # an op and its attributes


def named(name, onnx, dtypes=REAL, operands=1, torch_name=None):
    def call(name, library, *arrays, **out):
        return getattr(library, name)(*arrays, **out)

    same, in_jax = partial(call, name), lambda jax, *arrays: call(name, jax.numpy, *arrays)
    return Op(dtypes, operands, same, same, partial(call, torch_name or name), in_jax, onnx and (onnx, {}))


def along(name, axis, dtypes=WHOLE, torch_name=None):
    def call(name, library, x, **out):
        return getattr(library, name)(x, axis, **out)

    same, in_jax = partial(call, name), lambda jax, x: call(name, jax.numpy, x)
    return Op(dtypes, 1, same, same, partial(call, torch_name or name), in_jax)


def neural(ours, torch, jax, onnx, operands=1):
    """NumPy has none of these."""
    return Op(REAL, operands, ours, None, lambda t, *x, out: torch(t.nn.functional, *x), jax, onnx)


@cache
def shuffled(count, convert=np.asarray):
    return convert(np.random.default_rng(0).permutation(count))


def copying(_, x, out):
    out[...] = x
    return out


PRODUCT = named("matmul", "MatMul", EVERY, 2)
OPS = {
    "matmul": PRODUCT,
    "weights": PRODUCT._replace(dtypes=REAL),  # the second operand is one constant matrix
    **{name: named(name, name.title()) for name in ("exp", "log", "tanh", "sqrt", "sin", "cos")},
    "negative": named("negative", "Neg", EVERY),
    "add": named("add", "Add", EVERY, 2),
    "multiply": named("multiply", "Mul", EVERY, 2),
    "divide": named("divide", "Div", REAL, 2),
    "maximum": named("maximum", "Max", WHOLE, 2),
    "less": named("less", "Less", WHOLE, 2),
    "power": named("power", "Pow", REAL, 2, "pow"),
    "astype": Op(
        ("float64", "float16", "int32", "uint8"),
        1,
        lambda sg, x, **out: sg.astype(x, "float32", **out),
        copying,
        copying,
        lambda _, x: x.astype("float32"),
        ("Cast", {"to": 1}),
    ),
    **{f"sum {axis}": along("sum", axis) for axis in (0, 1, 2, (0, 1, 2))},
    **{f"max {axis}": along("max", axis, torch_name="amax") for axis in (1, 2)},
    "mean 2": along("mean", 2, REAL),
    **{f"cumsum {axis}": along("cumsum", axis, ("float32", "float64", "int64")) for axis in (1, 2)},
    **{
        f"softmax {axis}": neural(
            lambda sg, x, axis=axis, **out: sg.softmax(x, axis, **out),
            lambda f, x, axis=axis: f.softmax(x, axis),
            lambda jax, x, axis=axis: jax.nn.softmax(x, axis),
            ("Softmax", {"axis": axis}),
        )
        for axis in (1, 2)
    },
    "gelu": neural(
        lambda sg, x, **out: sg.gelu(x, **out),
        lambda f, x: f.gelu(x),
        lambda j, x: j.nn.gelu(x, False),
        ("Gelu", {}),
    ),
    "layer_norm": neural(
        lambda sg, x, **out: sg.layer_norm(x, **out),
        lambda f, x: f.layer_norm(x, x.shape[-1:]),
        lambda jax, x: jax.nn.standardize(x, epsilon=1e-5),
        None,
    ),
    "attention": neural(
        lambda sg, *x, **out: sg.attention(*x, **out),
        lambda f, *x: f.scaled_dot_product_attention(*(y[None] for y in x))[0],
        lambda jax, q, k, v: jax.nn.softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v,
        None,
        3,
    ),
    "take": Op(
        EVERY,
        1,
        lambda sg, x, **out: sg.take(x, shuffled(x.shape[1]), 1, **out),
        lambda np, x, out: np.take(x, shuffled(x.shape[1]), 1, out, "clip"),
        lambda torch, x, out: torch.index_select(x, 1, shuffled(x.shape[1], torch.from_numpy), out=out),
        lambda _, x: x[:, shuffled(x.shape[1])],
    ),
    **{
        f"einsum {text}": Op(
            ("float32", "float64"),
            2,
            lambda sg, *x, text=text, **out: sg.einsum(text, *x, **out),
            lambda np, *x, out, text=text: np.einsum(text, *x, out=out),
            lambda torch, *x, out, text=text: torch.einsum(text, *x),
            lambda jax, *x, text=text: jax.numpy.einsum(text, *x),
        )
        for text in ("bij,bij->b", "bij,bij->ij")
    },
    "concat": Op(
        EVERY,
        2,
        lambda sg, *x, **out: sg.concat(x, 2, **out),
        lambda np, *x, out: np.concatenate(x, 2, out),
        lambda torch, *x, out: torch.cat(x, 2, out=out),
        lambda jax, *x: jax.numpy.concatenate(x, 2),
        ("Concat", {"axis": 2}),
    ),
}
WEIGHTS = {"matmul": 14, "weights": 4, "attention": 2}


class Case(NamedTuple):
    suite: str
    op: str
    dtype: str
    shapes: tuple[tuple[int, int, int], ...]
    layouts: tuple[str, ...]
    interface: str

    def __str__(self):
        operands = (
            "x".join(map(str, shape)) + f" {layout}" * (layout != "c")
            for shape, layout in zip(self.shapes, self.layouts, strict=True)
        )
        return f"{self.op} {self.dtype} {', '.join(operands)} by {self.interface}"

    @property
    def flops(self):
        first, last = self.shapes[0], self.shapes[-1]
        return 2 * math.prod(first) * last[2] if OPS[self.op].ours is PRODUCT.ours else math.prod(first)

    def views(self, memories):
        return [LAYOUTS[layout][1](memory) for memory, layout in zip(memories, self.layouts, strict=True)]

    def prepare(self, contender, threads):
        """The contender's call, or None if it has no such job. Ours is checked first."""
        if contender not in ("compiled", "numpy", "torch", "jax", "onnxruntime"):
            return None
        op, rng = OPS[self.op], np.random.default_rng(0)
        # Long sums must stay within float16.
        long = self.dtype == "float16" and self.op in (*WEIGHTS, *(x for x in OPS if "sum" in x))
        scale = 4 if "int" in self.dtype else 1 / 512 if long else 1
        memories = [
            ((rng.random(LAYOUTS[layout][0](*shape), np.float32) + 0.25) * scale).astype(self.dtype)
            for shape, layout in zip(self.shapes, self.layouts, strict=True)
        ]
        arrays = self.views(memories)
        (result,) = sg.jit(partial(op.ours, sg)).trace(*arrays).outputs.values()
        out = np.empty(result.shape, result.dtype)
        if contender == "compiled":
            return self._ours(op, arrays, out, self.interface)
        if contender == "numpy" and op.numpy and (self.dtype != "bfloat16" or op.ours is not PRODUCT.ours):
            slow = (
                op.ours is PRODUCT.ours and self.flops > 1e8 and self.dtype in ("float16", "int32", "int64")
            )
            return None if slow else partial(op.numpy, np, *arrays, out=out)
        if contender == "torch":
            import torch

            torch.set_num_threads(threads)
            *tensors, result = (torch.from_dlpack(sg.to_dlpack(x)) for x in (*memories, out))
            return partial(op.torch, torch, *self.views(tensors), out=result)
        if contender == "jax":
            import jax

            return contenders.jitted(lambda *x: op.jax(jax, *self.views(x)), *memories)
        if contender == "onnxruntime" and self._in_onnx and self.dtype in ("float32", "float64"):
            return self._by_onnxruntime(arrays, out, threads)
        return None

    @property
    def _in_onnx(self):
        return OPS[self.op].onnx and set(self.layouts) == {"c"} and "complex" not in self.dtype

    def _onnx_parts(self, arrays):
        given, (name, attributes) = dict(zip("ab", arrays, strict=False)), OPS[self.op].onnx
        constants = {"b": given.pop("b")[0]} if self.op == "weights" else {}
        return [(name, [*given, *constants], "y", attributes)], given, constants

    def _by_onnxruntime(self, arrays, out, threads):
        from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as Lacking

        try:
            return contenders.onnx_call(*self._onnx_parts(arrays), out, threads)
        except Lacking:
            return None

    def _ours(self, op, arrays, out, interface):
        function = partial(op.ours, sg)
        parts = interface == "onnx" and self._onnx_parts(arrays)
        if self.op == "weights":
            arrays, function = arrays[:1], partial(_by_weights, sg.pack(arrays[1][0]))
        graph = sg.jit(function).trace(*arrays)
        if interface == "named":
            graph = sg.Graph()
            inputs = (graph.input(f"x{i}", self._named(i), x.dtype) for i, x in enumerate(arrays))
            graph.output("y", function(*inputs))
        elif parts:
            graph = sg.from_onnx(contenders.onnx_model(*parts, out))
        runner = {"arrays": function, "jit": sg.jit(function), "blas": _gemm}.get(interface) or sg.compile(
            graph
        )
        call = partial(runner, *arrays, out=out)
        tolerance = {"float16": 1e-2, "bfloat16": 5e-2}.get(self.dtype, 1e-4)
        check(call(), reference.run(graph, *arrays)[0], tolerance)
        timing.seconds(call, 0.15)  # long enough for its exact kernels to be compiled
        return call

    def _named(self, position):
        """The batch and the rows have names, as in a server."""
        batch, rows, columns = self.shapes[position]
        summed = position and self.op == "matmul"
        return "batch" if batch > 1 else 1, rows if summed or rows == 1 else f"rows{rows}", columns


def _by_weights(weights, x, **out):
    return sg.matmul(x, weights, **out)


def _gemm(a, b, out):
    return sg.blas.gemm_batch(a, b, out)


def fixed(suite):
    return drawn(suite, 0, 100)


def drawn(suite, seed, count):
    rng = random.Random(f"{suite}{seed}")
    return [_draw(rng, suite) for _ in range(count)]


def _draw(rng, suite):
    (name,) = rng.choices([*OPS], [WEIGHTS.get(name, 1) for name in OPS])
    op, multiplies = OPS[name], name in WEIGHTS

    def sizes(total, count):
        """With about this product. A third are powers of two, and some are 1."""
        shares = [rng.random() * (rng.random() > 0.15) + 1e-9 for _ in range(count)]
        exponents = (math.log2(total) * share / sum(shares) for share in shares)
        return [2 ** round(x) if rng.random() < 1 / 3 else round(2**x) for x in exponents]

    while True:
        batch, rows, columns, *depth = sizes(2 ** rng.uniform(0, 31 if multiplies else 24), 3 + multiplies)
        shapes = [(batch, rows, columns)] * op.operands
        if multiplies:
            shared = name == "weights" or (name == "matmul" and rng.random() < 0.2)
            shapes = [(batch, rows, *depth), (1 if shared else batch, *depth, columns)]
        if name == "attention":
            shapes[1:] = [(batch, columns, *depth)] * 2
        elif (
            op.operands == 2
            and not multiplies
            and name.split()[0] not in ("concat", "einsum")
            and rng.random() < 0.4
        ):
            shapes[1] = tuple(size if rng.random() < 0.5 else 1 for size in shapes[1])
        plausible = name != "attention" or 8 <= depth[0] <= 256
        if plausible and max(batch * rows * columns, *map(math.prod, shapes)) <= 2**24:
            break
    layouts = tuple(rng.choices([*LAYOUTS], (12, 3, 1, 1, 1), k=op.operands))
    layouts = (layouts[0], "c") if name == "weights" else layouts
    case = Case(suite, name, rng.choice(op.dtypes), tuple(shapes), layouts, "")
    interfaces = ["graph", *["named"] * (name != "take"), "arrays", "jit", *["onnx"] * bool(case._in_onnx)]
    return case._replace(
        interface=rng.choice(interfaces + ["blas"] * (name == "matmul" and "int" not in case.dtype))
    )
