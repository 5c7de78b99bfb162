"""Runs a model on arrays from files, for the command line."""

import os
import time
import urllib.parse
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.dtypes import Array, widened
from ..core.errors import ArgumentError, OutOfMemoryError, unknown
from ..core.sizes import as_shape, resolve, show
from ..graph.ir import Graph, display
from ..graph.value import Value
from ..lowering.module import compile
from . import timing


def run(
    graph: Graph, target: str, files: Sequence[str], sizes: Mapping[str, int], output: Path | None
) -> dict[str, Any]:
    given = {name: array for text in files for name, array in _read(text).items()}
    for kind, names, valid in (("input", given, graph.inputs), ("size", sizes, graph.size_names)):
        for name in names.keys() - valid.keys():
            raise ArgumentError(unknown(kind, name, valid))
    seen = {
        size: actual
        for name, array in given.items()
        for size, actual in zip(graph.inputs[name].shape, array.shape, strict=False)
        if isinstance(size, str)
    }
    known: dict[Any, int] = {**dict.fromkeys(graph.size_names, 1), **seen, **sizes}
    inputs = [
        given[name] if name in given else _made_up(name, value, known) for name, value in graph.inputs.items()
    ]
    start = time.perf_counter()
    module = compile(graph, target)
    compile_seconds = time.perf_counter() - start
    found = module(*inputs)
    results = dict(zip(graph.outputs, found if isinstance(found, tuple) else (found,), strict=True))
    if output:
        _save(output, results)
    return {
        "made_up": [name for name in graph.inputs if name not in given],
        "outputs": {
            name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in results.items()
        },
        "compile_seconds": compile_seconds,
        "seconds": timing.seconds(lambda: module(*inputs)),
    }


def describe(report: Mapping[str, Any]) -> str:
    lines = [f"Made up {', '.join(map(display, report['made_up']))}."] * bool(report["made_up"])
    lines += [
        f"{display(name)}: {found['dtype']} {show(found['shape'])}"
        for name, found in report["outputs"].items()
    ]
    times = f"Compiled in {report['compile_seconds']:.2f} s. A call takes {report['seconds'] * 1e3:.3f} ms."
    return "\n".join([*lines, times])


def _read(text: str) -> dict[str, Array]:
    name, _, path = ("", "", text) if os.path.exists(text) or "=" not in text else text.partition("=")
    try:
        found = np.load(path)
        if isinstance(found, np.ndarray) != bool(name):
            raise ValueError("give an .npy file as NAME=FILE, and an .npz file by itself")
        return {name: found} if name else dict(found)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ArgumentError(f"cannot read the input {path}: {error}") from None


def _made_up(name: str, value: Value, sizes: Mapping[str, int]) -> Array:
    """Random floats, and ones otherwise, which suit both masks and token ids."""
    shape = resolve(as_shape(resolve(value.shape, sizes), f"input {name!r}"), {})
    try:
        if widened(value.dtype).kind == "f":
            return np.random.default_rng(0).standard_normal(shape).astype(value.dtype)
        return np.ones(shape, value.dtype)
    except MemoryError as error:
        raise OutOfMemoryError(f"input {name!r} does not fit in memory: {error}") from None


def _save(path: Path, results: Mapping[str, Array]) -> None:
    """`np.savez` takes names as keywords, so it would trip over an output named "file"."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in results.items():
                with archive.open(
                    f"{urllib.parse.quote(name, safe=' :')}.npy", "w", force_zip64=True
                ) as file:
                    np.save(file, array)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
