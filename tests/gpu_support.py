"""What the tests of the CUDA target share."""

import re
import subprocess

import numpy as np
from support import LAYOUTS, integers, on_gpu, reference

import stratagemm as sg

CUBLAS, TENSOR = "cuda -libs=cublas", "batch_matmul.nvptx.tensor"
SHORT = ("float16", "bfloat16", "float8_e4m3fn")


def target_of(name):
    return CUBLAS if "cublas" in name else "cuda"


def multiplies(name, sizes, dtype, layouts=("c", "c", "c"), out_dtype=None, target=None):
    """Whether the row took the problem. If so it was exact, and wrote nothing else."""
    batch, m, n, k = sizes
    shapes, dtypes = ((batch, m, k), (batch, k, n), (batch, m, n)), (dtype, dtype, out_dtype or dtype)
    memories, views = [], [LAYOUTS[layout][1] for layout in layouts]
    for index, (shape, each, layout) in enumerate(zip(shapes, dtypes, layouts, strict=True)):
        memories.append(np.full(LAYOUTS[layout][0](*shape), 123 if "int" in each else np.nan, each))
        if index < 2:
            views[index](memories[-1])[...] = integers(shape, each, index)
    graph = sg.Graph()
    a, b = (graph.input(x, tuple(names), dtype) for x, names in (("a", "imk"), ("b", "ikn")))
    graph.output("c", sg.matmul(a, b, out_dtype=out_dtype))
    remote = [on_gpu(memory, view) for memory, view in zip(memories, views, strict=True)]
    try:
        sg.compile(graph, target or target_of(name), force={"c": name})(*remote[:2], out=remote[2])
    except sg.SelectionError:
        return False
    a, b, c = (view(memory) for memory, view in zip(memories, views, strict=True))
    c[...] = reference(*(x.astype("f4") if dtype in SHORT else x for x in (a, b))).astype(
        np.result_type(c.dtype, "f4")
    )
    for memory, found in zip(memories, remote, strict=True):
        np.testing.assert_array_equal(
            found.whole.numpy().astype(complex), memory.astype(complex), f"{sizes} {layouts}"
        )
    return True


def hollow(*shape, dtype="float32"):
    return np.broadcast_to(np.zeros((), dtype), shape)


def assembled(graph, arch, folder):
    """The PTX, once ptxas has taken each of its kernels without a spill."""
    from cuda.pathfinder import find_nvidia_binary_utility

    ptx = sg.compile(graph, f"cuda -arch={arch}").source("ptx")
    (folder / "all.ptx").write_text(ptx)
    command = [find_nvidia_binary_utility("ptxas"), "--verbose", f"--gpu-name={arch}", "all.ptx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    spills = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", done.stderr)
    assert len(spills) >= ptx.count(".entry") > 0
    assert "Performance Loss" not in done.stderr
    assert set(spills) == {("0", "0")}, done.stderr
    return ptx
