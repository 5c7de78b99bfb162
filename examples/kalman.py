"""10,000 Kalman filters, each tracking a point in a plane. A whole step is one compiled call."""

import numpy as np

import stratagemm as sg
from stratagemm import blas

F = np.eye(4) + np.eye(4, k=2)  # the state is a position and a velocity
H = np.eye(2, 4)  # only the position is seen
Q, R = 1e-4 * np.eye(4), 0.25 * np.eye(2)


def cholesky(S):
    """Of a stack of 2x2 matrices, from their lower triangles. The upper corner is never read."""
    first = S[:, :, :1] / sg.sqrt(S[:, :1, :1])
    last = sg.sqrt(S[:, 1:, 1:] - first[:, 1:] ** 2)
    return sg.concat([first, sg.concat([last, last], 1)], 2)


@sg.jit
def step(x, P, z):
    x, P = blas.gemv_batch(F, x), F @ P @ F.T + Q
    L = cholesky(H @ P @ H.T + R)
    W = blas.trsm_batch(L, H @ P)  # the gain is W' / L
    surprise = blas.trsm_batch(L, (z - x @ H.T)[..., None])[..., 0]
    return blas.gemv_batch(W, surprise, x, beta=1, trans="t"), blas.gemm_batch(
        W, W, P, alpha=-1, beta=1, trans_a="t"
    )


def textbook_step(x, P, z):
    x, P = x @ F.T, F @ P @ F.T + Q
    K = P @ H.T @ np.linalg.inv(H @ P @ H.T + R)
    return x + (K @ (z - x @ H.T)[..., None])[..., 0], P - K @ H @ P


rng = np.random.default_rng(0)
truth = rng.standard_normal((10_000, 4))
ours = expected = np.zeros_like(truth), np.tile(np.eye(4), (len(truth), 1, 1))
for _ in range(20):
    truth = truth @ F.T
    z = truth @ H.T + rng.normal(0, 0.5, (len(truth), 2))
    ours, expected = step(*ours, z), textbook_step(*expected, z)

np.testing.assert_allclose(ours[0], expected[0], atol=1e-10)
print(f"Readings are off by 0.50, and the filtered positions by {(ours[0] - truth)[:, :2].std():.2f}.")
print(step.explain(*ours, z))
