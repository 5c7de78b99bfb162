"""Adds a row to the strategy table: outer products, done by broadcasting."""

import numpy as np

import stratagemm as sg


def outer(a, b, out):
    np.multiply(a, b, out=out)


def needs_k_of_one(problem, target):
    return None if problem.k == 1 else f"k = {problem.k}, so it is no outer product"


column, row = np.arange(3.0).reshape(3, 1), np.arange(4.0).reshape(1, 4)
with sg.register("batch_matmul.mine.outer", outer, rejects=needs_k_of_one):
    np.testing.assert_array_equal(sg.matmul(column, row), column @ row)
    print(sg.explain(sg.matmul, column, row))
    print(sg.explain(sg.matmul, row, row.T))
