"""Each contender turns a case and its operands into a call that gives the product, or None if it cannot.

Outputs are allocated beforehand wherever the contender allows it.
"""

import ctypes
import operator
from functools import partial

import numpy as np


def compiled(case, a, b, out, threads, target="llvm"):
    import stratagemm as sg

    graph = sg.Graph()
    x, y = graph.input("a", a.shape, a.dtype), graph.input("b", b.shape, b.dtype)
    graph.output("c", sg.matmul(*case.views(x, y)))
    module = sg.compile(graph, target)
    return lambda: module(a, b, out=out)


def arrays(case, a, b, out, threads):
    import stratagemm as sg

    a, b = case.views(a, b)
    return lambda: sg.matmul(a, b, out=out)


def numpy(case, a, b, out, threads):
    a, b = case.views(a, b)
    return lambda: np.matmul(a, b, out=out)


def torch(case, a, b, out, threads):
    import torch

    torch.set_num_threads(threads)
    (a, b), out = case.views(torch.from_numpy(a), torch.from_numpy(b)), torch.from_numpy(out)
    return lambda: torch.bmm(a, b, out=out)


def jitted(function, *arrays):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    compiled, held = jax.jit(function), [jax.device_put(array) for array in arrays]
    return lambda: compiled(*held).block_until_ready()


def jax(case, a, b, out, threads):
    return jitted(lambda x, y: operator.matmul(*case.views(x, y)), a, b)


def session(model, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options)


def onnx_model(nodes, inputs, constants, out):
    """`nodes` holds the arguments of `make_node`, and gives "y"."""
    from onnx import helper, numpy_helper

    *infos, output = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in (inputs | {"y": out}).items()
    )
    protos = [
        helper.make_node(op, operands, [result], **settings) for op, operands, result, settings in nodes
    ]
    graph = helper.make_graph(
        protos, "case", infos, [output], [numpy_helper.from_array(x, name) for name, x in constants.items()]
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def onnx_call(nodes, inputs, constants, out, threads):
    runner = session(onnx_model(nodes, inputs, constants, out).SerializeToString(), threads)
    binding = runner.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", "cpu", 0, out.dtype.type, out.shape, out.ctypes.data)
    return lambda: runner.run_with_iobinding(binding) or out


def onnxruntime(case, a, b, out, threads):
    nodes = [("Transpose", [name], name.upper(), {"perm": [0, 2, 1]}) for name in case.transposed]
    nodes.append(("MatMul", [name.upper() if name in case.transposed else name for name in "ab"], "y", {}))
    return None if a.dtype.kind == "c" else onnx_call(nodes, {"a": a, "b": b}, {}, out, threads)


def mkl(case, a, b, out, threads):
    """The strided batch routine, called directly."""
    from stratagemm.strategy.libraries import calling, mkl

    binding, whole = mkl.LIBRARY.open(), ctypes.c_int64
    function = binding.handle[binding.symbols[calling.GemmRoutine.of(*[a.dtype] * 3).name]]
    function.restype = None

    def factor(value):
        real = np.ctypeslib.as_ctypes_type(a.real.dtype)
        return (real * 2)(value, 0) if a.dtype.kind == "c" else real(value)

    def stack(x):  # unlike a bare address, data_as keeps the array alive
        return x.ctypes.data_as(ctypes.c_void_p), whole(x.shape[2]), whole(x[0].size)

    flags = (calling.TRANSPOSE if name in case.transposed else calling.NO_TRANSPOSE for name in "ab")
    sizes = map(whole, (case.m, case.n, case.k))
    arguments = (
        calling.ROW_MAJOR,
        *flags,
        *sizes,
        factor(1),
        *stack(a),
        *stack(b),
        factor(0),
        *stack(out),
        whole(case.batch),
    )
    return lambda: function(*arguments) or out


OURS = {"compiled": compiled, "arrays": arrays, "libs-mkl": partial(compiled, target="llvm -libs=mkl")}
PEERS = {"numpy": numpy, "torch": torch, "jax": jax, "onnxruntime": onnxruntime, "mkl": mkl}
