"""Times what is not arithmetic: importing, compiling, a call, and a call through to MKL."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import cases
import contenders
import numpy as np

import stratagemm as sg
from stratagemm.frontends import timing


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
    contender, *arguments = prepared({**contenders.OURS, **contenders.PEERS}[name], case)
    call = contender(*arguments)
    return min(timing.seconds(call) for _ in range(3))


def afresh(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    code = "import numpy, time; t = time.perf_counter(); import stratagemm; print(time.perf_counter() - t)"
    seconds = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    print(f"import, after NumPy's: {seconds * 1e3:.0f} ms")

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
