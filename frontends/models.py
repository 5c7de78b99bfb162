"""Runs a model on arrays from files, for the command line."""

import contextlib
import os
import time
import urllib.parse
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core import arrays, timing
from ..core.dtypes import Array
from ..core.errors import ArgumentError, unknown
from ..core.sizes import show
from ..graph.ir import display
from ..lowering import saving
from ..lowering.module import DEFAULT_BUDGET, Module, compile, load
from ..lowering.saving.container import replacing
from .onnx import from_onnx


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
        given[name]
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


def _read(text: str) -> dict[str, Array]:
    name, _, path = ("", "", text) if os.path.exists(text) or "=" not in text else text.partition("=")
    try:
        found = np.load(path)
        if isinstance(found, np.ndarray) != bool(name):
            raise ValueError("give an .npy file as NAME=FILE, and an .npz file by itself")
        return {name: found} if name else dict(found)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ArgumentError(f"cannot read the input {path}: {error}") from None


def _save(path: Path, results: Mapping[str, Array]) -> None:
    """`np.savez` takes names as keywords, so it would trip over an output named "file"."""
    with replacing(path) as whole, zipfile.ZipFile(whole, "w") as archive:
        for name, array in results.items():
            with archive.open(f"{urllib.parse.quote(name, safe=' :')}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def refuse_to_replace(path: Path | None, option: str, kind: bytes) -> None:
    """An output may replace only a file of its own kind, so that a slip of the Tab key loses no model."""
    with contextlib.suppress(OSError):
        if path and path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                own = file.read(len(kind)).lower() == kind.lower()
            if not own:
                raise ArgumentError(
                    f"{option} would replace {path}, which is another kind of file. Remove it first"
                )
