"""Times each case untuned, tuned and with each implementation forced, taking turns in one process."""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial

import cases
import graphs
import numpy as np

import stratagemm as sg
from stratagemm.lowering.tuning.node_tuning import timed

SUITES = {**dict.fromkeys(cases.SUITES, cases), **dict.fromkeys(graphs.SUITES, graphs)}


def problem(case):
    if isinstance(case, graphs.Case):
        return getattr(graphs, case.suite)(np.random.default_rng(0), sg.get_num_threads(), *case.sizes)[:2]
    return sg.jit(lambda a, b: sg.matmul(*case.views(a, b))).trace(*case.operands()), case.operands()


def compare(case, target):
    """The seconds that tuning took, and the tuned time over the untuned and over the best forced."""
    graph, inputs = problem(case)
    shapes = zip(graph.inputs.values(), inputs, strict=True)
    sizes = {
        n: size for x, a in shapes for n, size in zip(x.shape, a.shape, strict=True) if isinstance(n, str)
    }
    start = time.perf_counter()
    modules = [sg.compile(graph, target, tune=sizes or True)]
    seconds, nodes = time.perf_counter() - start, modules[0].explain(**sizes).nodes
    modules.append(sg.compile(graph, target))
    for candidate in nodes[0].candidates if len(nodes) == 1 else ():
        if candidate.seconds:
            modules.append(sg.compile(graph, target, force={nodes[0].op: candidate.name}))
    out = modules[0](*inputs)
    calls = [partial(module, *inputs, out=out) for module in modules]
    tuned, *others = np.min([timed(calls, 1) for _ in range(2)], 0)
    choice = max((node.candidates[0] for node in nodes), key=lambda chosen: chosen.seconds or 0)
    ratios = f"untuned {others[0] / tuned:.2f}  best forced {min(others) / tuned:.2f}"
    print(f"{case!s:34} {seconds:5.1f} s  {ratios}  {choice.name}{choice.reason.rpartition('vectors')[2]}")
    return seconds, others[0] / tuned, min(others) / tuned


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="all of them if none is given")
    parser.add_argument("--seed", type=int, help="draw fresh cases in place of the fixed ones")
    parser.add_argument("--target", default="llvm")
    options = parser.parse_args()
    print("The time to tune, and other modules' times over the tuned one's")
    with tempfile.TemporaryDirectory() as os.environ["STRATAGEMM_CACHE_DIR"]:
        rows = [
            compare(case, options.target)
            for suite in options.suite or SUITES
            for case in (
                SUITES[suite].fixed(suite)
                if options.seed is None
                else SUITES[suite].drawn(suite, options.seed, 12)
            )
        ]
    seconds, untuned, forced = zip(*rows, strict=True)
    print(f"tuning: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s")
    print(f"untuned: geometric mean {statistics.geometric_mean(untuned):.2f}, worst {max(untuned):.2f}")
    print(f"best forced: least {min(forced):.2f}")


if __name__ == "__main__":
    main()
