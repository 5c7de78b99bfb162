"""One graph, compiled for generated kernels and for CBLAS, then explained, checked and timed beside NumPy."""

import time
import timeit

import numpy as np

import stratagemm as sg

graph = sg.Graph()
q = graph.input("q", ("batch", 16, 32), "float32")
k = graph.input("k", ("batch", 16, 32), "float32")
graph.output("scores", sg.batch_matmul(q, k, transpose_b=True))
print(graph)

x, y = np.random.default_rng(0).standard_normal((2, 1000, 16, 32), np.float32)
expected, out = x @ y.mT, np.empty((1000, 16, 16), np.float32)

functions = {"NumPy": lambda x, y, out: np.matmul(x, y.mT, out=out)}
for target in ("llvm", "llvm -libs=cblas"):
    functions[target] = module = sg.compile(graph, target)
    print(f"\n{target}\n{module.explain(batch=len(x))}")
    np.testing.assert_allclose(module(x, y), expected, atol=1e-4)
print("\nBoth agree with NumPy.")

seconds = {}
for name, function in functions.items():
    time.sleep(0.2)  # lets the last contender's threads fall asleep
    seconds[name] = min(timeit.repeat(lambda: function(x, y, out=out), number=20, repeat=10)) / 20
    print(f"{name:18}{seconds[name] * 1e6:8.1f} us {seconds['NumPy'] / seconds[name]:6.2f}x")
