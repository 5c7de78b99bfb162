"""The Einstein sums that are timed: from filtering, finite elements, quantum circuits and attention."""

import math
import random
from functools import partial
from typing import NamedTuple

import contenders
import numpy as np
from cases import check

import stratagemm as sg
from stratagemm.core import timing

# The field, the subscripts, the dtype and the labels' sizes. A fresh draw changes those in capitals.
SUITES = {
    "einsum": [
        ("Kalman", "Bij,Bjk,Blk->Bil", "float64", "B=5000 i=6 j=6 k=6 l=6"),
        ("Kalman", "ij,Bjk,lk->Bil", "float64", "B=5000 i=6 j=6 k=6 l=6"),
        ("Kalman", "Bi,Bij,Bj->B", "float64", "B=20000 i=4 j=4"),
        ("Kalman", "ijB,jkB,lkB->ilB", "float64", "B=10000 i=4 j=4 k=4 l=4"),
        ("elements", "Eqki,kl,Eqlj,Eq->Eij", "float64", "E=500 q=8 k=6 l=6 i=24 j=24"),
        ("elements", "Eai,qaj->Eqij", "float64", "E=5000 a=8 i=3 j=3 q=8"),
        ("elements", "ikqE,jkqE,qE->ijE", "float64", "E=5000 i=6 j=6 k=2 q=3"),
        ("elements", "ia,jb,kc,Eabc->Eijk", "float64", "E=500 i=8 j=8 k=8 a=8 b=8 c=8"),
        ("gate", "ab,IbJ->IaJ", "complex64", "a=2 b=2 I=512 J=256"),
        ("gate", "ab,Ibj->Iaj", "complex64", "a=2 b=2 I=65536 j=2"),
        ("gate", "abcd,IcJdK->IaJbK", "complex128", "a=2 b=2 c=2 d=2 I=32 J=32 K=64"),
        ("attention", "bQhd,bKhd->bhQK", "float32", "b=4 h=8 Q=128 K=128 d=64"),
        ("attention", "bhQK,bKhd->bQhd", "float32", "b=4 h=8 Q=128 K=128 d=64"),
        ("attention", "bQm,mhd->bhQd", "float32", "b=4 h=8 Q=64 m=256 d=32"),
    ]
}


class Case(NamedTuple):
    suite: str
    field: str
    subscripts: str
    dtype: str
    sizes: tuple[tuple[str, int], ...]

    def __str__(self):
        return f"{self.field} {self.subscripts}"

    @property
    def flops(self):
        """Of the cheapest order."""
        report = np.einsum_path(self.subscripts, *self._operands(), optimize=("optimal", 2**60))[1]
        return float(report.split("Optimized FLOP count:")[1].split()[0]) * (
            4 if "complex" in self.dtype else 1
        )

    def _operands(self):
        rng, sizes = np.random.default_rng(0), dict(self.sizes)
        shapes = [
            [sizes[label] for label in labels] for labels in self.subscripts.partition("->")[0].split(",")
        ]
        return [
            (rng.standard_normal(shape) * (1 + 1j if "complex" in self.dtype else 1)).astype(self.dtype)
            for shape in shapes
        ]

    def prepare(self, contender, threads):
        """The contender's call, after a check of its result; None if it has no such job. All allocate."""
        arrays, call = self._operands(), None
        if contender == "compiled":
            call = partial(sg.compile(sg.jit(partial(sg.einsum, self.subscripts)).trace(*arrays)), *arrays)
        elif contender in ("arrays", "numpy"):
            call = partial(
                sg.einsum if contender == "arrays" else partial(np.einsum, optimize=True),
                self.subscripts,
                *arrays,
            )
        elif contender == "torch":
            import torch

            torch.set_num_threads(threads)
            call = partial(torch.einsum, self.subscripts, *map(torch.from_numpy, arrays))
        elif contender == "jax":
            from jax.numpy import einsum

            call = contenders.jitted(partial(einsum, self.subscripts), *arrays)
        if call:
            check(call(), np.einsum(self.subscripts, *arrays, optimize=("optimal", 2**60)), 1e-5)
            timing.settle()
        return call


def _cases(suite, change):
    return [
        Case(suite, *row, tuple((text[0], change(text[0], int(text[2:]))) for text in sizes.split()))
        for *row, sizes in SUITES[suite]
    ]


def fixed(suite):
    return _cases(suite, lambda _, size: size)


def drawn(suite, seed, count):
    rng = random.Random(f"{suite}{seed}")
    return _cases(
        suite, lambda label, size: math.ceil(size * 2 ** rng.uniform(-2, 1)) if label.isupper() else size
    )[:count]
