"""Stacks of small matrices with no graph: composes 20,000 rotations and turns a point by each."""

import numpy as np

import stratagemm as sg

rng = np.random.default_rng(0)
first, second = np.linalg.qr(rng.standard_normal((2, 20_000, 3, 3))).Q
point = np.array([1.0, 2.0, 2.0])

both = sg.matmul(second, first)
turned = sg.matmul(both, point)

np.testing.assert_allclose(sg.matmul(both, both.mT), np.broadcast_to(np.eye(3), both.shape), atol=1e-12)
np.testing.assert_allclose(np.linalg.norm(turned, axis=-1), 3)
print(sg.explain(sg.matmul, second, first))
