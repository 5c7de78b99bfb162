"""Kernels that pass along one axis: reductions, running sums, softmax and the norms.

Vectors lie along the line where it is the finest axis in memory, and otherwise across neighbouring lines.
"""
