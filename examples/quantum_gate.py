"""Gates on a state vector of 18 qubits: a Hadamard and a chain of CNOTs make the GHZ state."""

import numpy as np

import stratagemm as sg

QUBITS = 18
HADAMARD = np.array([[1, 1], [1, -1]], np.complex64) / np.float32(np.sqrt(2))
CNOT = np.eye(4, dtype=np.complex64)[[0, 1, 3, 2]].reshape(2, 2, 2, 2)

state = np.zeros(2**QUBITS, np.complex64)
state[0] = 1
state = sg.einsum("ab,bj->aj", HADAMARD, state.reshape(2, -1))
for control in range(QUBITS - 1):
    state = sg.einsum("abcd,icdj->iabj", CNOT, state.reshape(2**control, 2, 2, -1))

chances = abs(state.ravel()) ** 2
np.testing.assert_allclose([chances[0], chances[-1], chances[1:-1].max()], [0.5, 0.5, 0], atol=1e-6)
print(sg.explain(sg.einsum, "abcd,icdj->iabj", CNOT, state.reshape(256, 2, 2, -1)))
