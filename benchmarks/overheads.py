"""Times what is not arithmetic: importing, compiling, a call, and a call through to MKL."""

import importlib
import itertools
import operator
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import cases
import contenders
import graphs
import numpy as np
import sweep

import stratagemm as sg
from stratagemm.core import timing
from stratagemm.lowering.tuning.node_tuning import timed


def once(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def prepared(contender, case):
    a, b = case.operands()
    return contender, case, a, b, np.empty((case.batch, case.m, case.n), case.dtype), sg.get_num_threads()


def compile_seconds(case):
    return once(*prepared(contenders.compiled, case))


def thousand_shapes():
    sizes = np.random.default_rng(0).choice(40**3, 1000, replace=False)
    shapes = np.transpose(np.unravel_index(sizes, (40, 40, 40))) + 1
    pairs = [(np.ones((4, m, k), "f4"), np.ones((4, k, n), "f4")) for m, n, k in shapes]
    return sum(once(sg.matmul, *pair) for pair in pairs)


def call_seconds(name, case):
    call = case.prepare(name, sg.get_num_threads())
    return min(timing.seconds(call) for _ in range(3))


def new_numbers():
    """Seconds for a call with a number that it has not had before, on 3x3 matrices."""
    x, numbers = np.ones((3, 3), "f4"), itertools.count(0.5, 1e-3)
    calls = {
        "np.multiply": partial(np.multiply, x),
        "sg.multiply": partial(sg.multiply, x),
        "jit": partial(sg.jit(lambda x, dt: x + 0.5 * dt * x), x),
    }
    for call in (*calls.values(),) * 3:
        call(next(numbers))
    return {name: timing.seconds(lambda: call(next(numbers))) for name, call in calls.items()}


def minilm():
    """Seconds to import onnx, to compile and to plan a new length, and the memory over the file's size."""

    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    path = graphs.minilm_path()
    sg.matmul(np.ones((99, 99)), np.ones((99, 99)))
    before, importing, start = resident("VmRSS"), once(importlib.import_module, "onnx"), time.perf_counter()
    module = sg.compile(sg.from_onnx(path))
    compiling = time.perf_counter() - start
    module(*np.ones((3, 8, 128), "i8"))
    share = (resident("VmHWM") - before) / os.path.getsize(path)
    inputs = (np.ones((3, 1, length), "i8") for length in range(10, 20))
    return importing, compiling, np.median([once(module, *x) - once(module, *x) for x in inputs]), share


def long_graph(nodes):
    graph = sg.Graph()
    x, weights = graph.input("x", ("rows", 16)), graph.constant(np.eye(16, dtype="f4"))
    while len(graph.nodes) < nodes:
        x = sg.relu(x @ weights)
    graph.output("y", x)
    return once(sg.compile, graph)


def first_answer():
    """Of a new process with a saved MiniLM and a warm cache, from its start, with onnx out of reach."""
    code = """import sys; sys.modules["onnx"] = None
import numpy as np, stratagemm as sg
sg.load(sys.argv[1])(*np.ones((3, 1, 16), "i8"))"""
    with tempfile.TemporaryDirectory() as folder:
        sg.compile(sg.from_onnx(graphs.minilm_path())).save(path := Path(folder, "minilm.sgm"))
        return min(once(subprocess.check_call, [sys.executable, "-c", code, path]) for _ in range(4))


def named_over_static():
    """For the sweep's cases that take over 50 us."""
    ratios = []
    for case in (case for case in sweep.drawn("sweep", 0, 300) if case.op != "take"):
        static = case._replace(interface="graph").prepare("compiled", 0)
        if (
            timing.seconds(static, 0.01) > 50e-6
        ):  # both get the same arrays, as alignment alone moves the time
            named = case._replace(interface="named").prepare("compiled", 0).func
            ratios.append(
                operator.truediv(*timed([partial(named, *static.args, **static.keywords), static], 0.3))
            )
    return ratios


def growth(side):
    """For ten times the batch: the time's ratio, and that of NumPy's addition of the same arrays."""
    times = []
    for batch in (4_000_000 // side**2, 40_000_000 // side**2):
        a, b, out = np.ones((3, batch, side, side), "f4")
        times.append([timing.seconds(partial(function, a, b, out=out)) for function in (sg.matmul, np.add)])
    return np.divide(times[1], times[0])


def afresh(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    code = "import numpy, time; t = time.perf_counter(); import stratagemm; print(time.perf_counter() - t)"
    code += "; stratagemm.matmul(*numpy.ones((2, 3, 3))); print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as folder:  # with bytecode, as pip leaves an install
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        runs = [subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(20)]
    importing, answering = np.array([run.split() for run in runs], float).min(0) * 1e3
    print(f"import, after NumPy's: {importing:.0f} ms, and {answering:.0f} ms with a first, cached product")

    cold, warm = [], []
    for case in (case for suite in cases.SUITES for case in cases.fixed(suite)):
        with tempfile.TemporaryDirectory() as os.environ["STRATAGEMM_CACHE_DIR"]:
            cold.append(afresh(compile_seconds, case))
            warm.append(afresh(compile_seconds, case))
    for name, times in (("an empty cache", cold), ("the cache", warm)):
        median, worst = np.median(times) * 1e3, max(times) * 1e3
        print(f"a process's first compile, from {name}: median {median:.1f} ms, worst {worst:.1f} ms")

    with tempfile.TemporaryDirectory() as os.environ["STRATAGEMM_CACHE_DIR"]:
        print(
            f"1,000 different shapes through sg.matmul, from an empty cache: {afresh(thousand_shapes):.2f} s"
        )
        for cache in ("an empty cache", "the cache"):
            importing, compiling, planning, share = afresh(minilm)
            print(f"MiniLM from {cache}: {compiling:.2f} s, after {importing:.2f} s to import onnx")
        print(
            f"MiniLM: {planning * 1e3:.0f} ms for a new length, and {share:.2f}x the file in memory at 8x128"
        )
        print("graphs of 5,000 and 50,000 nodes:", *(f"{afresh(long_graph, n):.1f} s" for n in (5000, 50000)))
        print(f"a new process's first answer from a saved MiniLM: {afresh(first_answer):.2f} s")
        print("a new number:", *(f"{name} {x * 1e6:.2f} us" for name, x in afresh(new_numbers).items()))
        costs = afresh(named_over_static)
        print(f"named sizes over static: geometric mean {geometric_mean(costs):.2f}, worst {max(costs):.2f}")
        for side in (4, 16, 64):
            print(
                "{0}x{0}, ten times the batch: {1:.1f}x; np.add {2:.1f}x".format(side, *afresh(growth, side))
            )
        small, medium, large = (cases.fixed(suite) for suite in cases.SUITES)
        for case, names in [
            (small[0], ("compiled", "arrays", "numpy")),
            *((case, ("libs-mkl", "mkl")) for case in (small[0], small[7], medium[1], large[0])),
        ]:
            print(
                f"{case}: "
                + ", ".join(f"{name} {afresh(call_seconds, name, case) * 1e6:,.2f} us" for name in names)
            )


if __name__ == "__main__":
    main()
