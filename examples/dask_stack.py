"""A stack of matrices that no one worker could hold, spread over a Dask cluster of processes."""

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import stratagemm as sg

COUNT, CHUNK, WORKER_BYTES = 4_000_000, 50_000, 1e9


def propagate(covariances, module):
    return module(covariances)


def main():
    step = np.linalg.qr(np.random.default_rng(0).standard_normal((8, 8))).Q
    graph = sg.Graph()
    p = graph.input("p", ("batch", 8, 8), "float64")  # the last chunk may be shorter
    graph.output("next", step @ p @ step.T)
    module = sg.compile(graph, "llvm -num-cores=1")  # Dask has the cores
    print(module.explain())

    stack = da.random.default_rng(0).random((COUNT, 8, 8), chunks=(CHUNK, 8, 8))
    assert stack.nbytes > 2 * WORKER_BYTES
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "memory_limit": WORKER_BYTES,
        "dashboard_address": None,
    }
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        # A module pickles. Sent this way, each worker loads it once.
        shared = client.scatter(module, broadcast=True)
        moved = da.map_blocks(propagate, stack, shared, meta=np.empty((0, 8, 8)))
        before, after = da.compute(stack.mean(0), moved.mean(0))
    np.testing.assert_allclose(after, step @ before @ step.T, atol=1e-9)
    print(f"Propagated {stack.nbytes / 1e9:.1f} GB on workers of {WORKER_BYTES / 1e9:.0f} GB each.")


if __name__ == "__main__":
    main()
