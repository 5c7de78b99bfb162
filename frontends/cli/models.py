"""Runs a model on arrays from files, for the command line."""

import contextlib
import functools
import os
import time
import urllib.parse
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core import arrays, timing
from ...core.dtypes import Array, DType, widened
from ...core.errors import ArgumentError, unknown
from ...core.sizes import show
from ...graph.ir import display
from ...lowering import saving
from ...lowering.module import DEFAULT_BUDGET, Module, compile, load
from ...lowering.saving.container import MAGIC, replacing
from ..onnx import from_onnx


def opened(path: Path, target: str | None, tune: Any = False, budget: float = DEFAULT_BUDGET) -> Module:
    """A saved module, or an ONNX file compiled."""
    if not saving.is_saved(path):
        return compile(from_onnx(path), target or "llvm", tune=tune, budget=budget)
    if tune:
        raise ArgumentError(f"{path} is compiled already. Tune the model that it came from")
    return load(path, target)


def run(
    path: Path,
    target: str | None,
    files: Sequence[str],
    sizes: Mapping[str, int],
    output: Path | None,
    profiles: bool,
) -> tuple[dict[str, Any], Any]:
    """A report, and any profile."""
    start = time.perf_counter()
    module = opened(path, target)
    compile_seconds = time.perf_counter() - start
    holds_results = functools.partial(_holds_only, module.outputs)
    refuse_to_replace(output, "--output", holds_results, [_input_path(text)[1] for text in files])
    names = {size: 1 for shape, _ in module.inputs.values() for size in shape if isinstance(size, str)}
    given = {name: array for text in files for name, array in _read(text).items()}
    for kind, used, valid in (("input", given, module.inputs), ("size", sizes, names)):
        for name in used.keys() - valid.keys():
            raise ArgumentError(unknown(kind, name, valid))
    seen = {
        size: actual
        for name, array in given.items()
        for size, actual in zip(module.inputs[name][0], array.shape, strict=False)
        if isinstance(size, str)
    }
    for name in (name for name in seen.keys() & sizes.keys() if seen[name] != sizes[name]):
        raise ArgumentError(f"--size gives {name}={sizes[name]}, but the inputs have {seen[name]}")
    known: dict[Any, int] = {**names, **seen, **sizes}
    inputs = [
        _as_declared(given[name], np.dtype(dtype))
        if name in given
        else arrays.made_up(
            name, tuple(x if isinstance(x, int) else known[x] for x in shape), np.dtype(dtype)
        )
        for name, (shape, dtype) in module.inputs.items()
    ]
    found = module(*inputs)
    results = dict(zip(module.outputs, found if isinstance(found, tuple) else (found,), strict=True))
    if output:
        _save(output, results)
    report = {
        "made_up": [name for name in module.inputs if name not in given],
        "outputs": {
            name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in results.items()
        },
        "compile_seconds": compile_seconds,
        "seconds": timing.seconds(lambda: module(*inputs)),
    }
    profile = module.profile(*inputs) if profiles else None
    return report | ({"profile": profile.to_dict()} if profile else {}), profile


def describe(report: Mapping[str, Any]) -> str:
    lines = [f"Made up {', '.join(map(display, report['made_up']))}."] * bool(report["made_up"])
    lines += [
        f"{display(name)}: {found['dtype']} {show(found['shape'])}"
        for name, found in report["outputs"].items()
    ]
    times = f"Compiled in {report['compile_seconds']:.2f} s. A call takes {report['seconds'] * 1e3:.3f} ms."
    return "\n".join([*lines, times])


def _input_path(text: str) -> tuple[str, str]:
    """The input's name, if it is given, and the file."""
    name, _, path = ("", "", text) if os.path.exists(text) or "=" not in text else text.partition("=")
    return name, path


def _read(text: str) -> dict[str, Array]:
    name, path = _input_path(text)
    try:
        with open(path, "rb") as file:
            found = np.load(file)
            if isinstance(found, np.ndarray) != bool(name):
                raise ValueError("give an .npy file as NAME=FILE, and an .npz file by itself")
            given = {name: found} if name else {urllib.parse.unquote(key): found[key] for key in found}
    except Exception as error:  # what NumPy, zipfile and zlib raise for a damaged file is of every kind
        raise ArgumentError(f"cannot read the input {path}: {error or type(error).__name__}") from None
    for key in (key for key, array in given.items() if not isinstance(array, np.ndarray)):
        raise ArgumentError(f"cannot read the input {path}: {key!r} is not an array")
    return given


def _as_declared(array: Array, dtype: DType) -> Array:
    """NumPy's files have no bfloat16, float8 or int4. They hold those as raw bytes, or in a wider type."""
    if dtype.kind == "V" and array.dtype == np.dtype(f"V{dtype.itemsize}"):
        return array.view(dtype)
    if array.dtype == _storable(dtype) and np.array_equal(
        narrow := array.astype(dtype), array, equal_nan=True
    ):
        return narrow
    return array


def _storable(dtype: DType) -> DType:
    return widened(dtype) if dtype.kind == "V" else dtype


def _save(path: Path, results: Mapping[str, Array]) -> None:
    """`np.savez` takes names as keywords, so it would trip over an output named "file"."""
    with replacing(path) as whole, zipfile.ZipFile(whole, "w") as archive:
        for name, array in results.items():
            with archive.open(_member(name), "w", force_zip64=True) as file:
                np.save(file, array.astype(_storable(array.dtype), copy=False))


def refuse_to_replace(
    path: Path | None, option: str, is_own_kind: Callable[[Path], bool], inputs: Sequence[str] = ()
) -> None:
    """An output may replace only a file of its own kind, so that a slip of the Tab key loses no model."""
    if not (path and os.path.isfile(path) and path.stat().st_size):
        return
    if any(os.path.exists(other) and path.samefile(other) for other in inputs):
        raise ArgumentError(f"{option} would replace {path}, which is an input")
    with contextlib.suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        if is_own_kind(path):
            return
    raise ArgumentError(f"{option} would replace {path}, which is another kind of file. Remove it first")


def _holds_only(outputs: Iterable[str], path: Path) -> bool:
    """Any other archive may be a data set, or weights."""
    with zipfile.ZipFile(path) as archive:
        return set(archive.namelist()) <= set(map(_member, outputs)) and _start(path).startswith(b"PK")


def _member(output: str) -> str:
    return f"{urllib.parse.quote(output, safe=' :')}.npy"


def is_module(path: Path) -> bool:
    return _start(path).startswith(MAGIC)


def is_report(path: Path) -> bool:
    return _start(path).startswith(b"<!DOCTYPE html>") and b"<title>stratagemm: " in _start(path)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)
