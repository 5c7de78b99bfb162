"""The stiffness matrices of 200,000 quadrilateral finite elements in plane stress."""

import numpy as np

import stratagemm as sg

CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
POINTS = CORNERS / np.sqrt(3)  # Gauss's, each of weight 1
# [point, corner, direction]: the slopes of the shape functions on the reference square.
SLOPES = CORNERS * (1 + POINTS[:, None] * CORNERS)[..., ::-1] / 4
ELASTICITY = np.array([[1, 0.3, 0], [0.3, 1, 0], [0, 0, 0.35]]) / (1 - 0.3**2)
# [strain, displacement, direction]: which derivatives make up each strain.
STRAINS = np.array([[[1, 0], [0, 0]], [[0, 0], [0, 1]], [[0, 1], [1, 0]]], float)
TURN = np.array([[0.0, 1], [-1, 0]])


def stiffness(nodes):
    J = np.einsum("qar,eax->eqrx", SLOPES, nodes)
    area = J[..., 0, 0] * J[..., 1, 1] - J[..., 0, 1] * J[..., 1, 0]
    slopes = np.einsum("xy,rs,eqsy,qar->eqax", TURN, TURN, J, SLOPES)  # times the area
    B = np.einsum("kux,eqax->eqkau", STRAINS, slopes).reshape(-1, 4, 3, 8)
    return np.einsum("eqki,kl,eqlj,eq->eij", B, ELASTICITY, B, 1 / area)


nodes = CORNERS + np.random.default_rng(0).uniform(-0.3, 0.3, (200_000, 4, 2))
compiled = sg.jit(stiffness)  # np.einsum on graph values is sg.einsum
K = compiled(nodes)

np.testing.assert_allclose(K[:50], stiffness(nodes[:50]), atol=1e-12)
rotation = (nodes @ TURN).reshape(-1, 8)
np.testing.assert_allclose(sg.einsum("eij,ej->ei", K, rotation), 0, atol=1e-12)  # it strains nothing
print(compiled.explain(nodes))
