"""The prediction step of 10,000 Kalman filters, as one pass over the batch."""

import numpy as np

import stratagemm as sg


@sg.jit
def predict(F, P, Q):
    return F @ P @ F.mT + Q


rng = np.random.default_rng(0)
F, (P, Q) = rng.standard_normal((8, 8)), rng.standard_normal((2, 10_000, 8, 8))

np.testing.assert_allclose(predict(F, P, Q), F @ P @ F.T + Q, atol=1e-12)
print(predict.explain(F, P, Q))
