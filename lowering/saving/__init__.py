"""A module as one file of data. `docs/saving.md` gives the format."""

import json
import os
from typing import Any, BinaryIO

from ...core.errors import ArgumentError, Error, FileError, SelectionError
from ...core.target import Target, TargetLike
from ...strategy.measurements import Measurement, Tuned
from ..planning.planner import Planner
from . import container, graphs

Path = str | os.PathLike[str]
is_saved = container.starts_like_one


def save(planner: Planner, path: Path) -> None:
    with container.replacing(_checked(path)) as file:
        write(planner, file)


def write(planner: Planner, file: BinaryIO) -> None:
    arrays = container.Arrays()
    tuned = [{"sizes": each.sizes, "nodes": each.records} for each in planner.tunings]
    header = {
        "target": str(planner.target),
        "force": planner.force,
        "tuned": tuned,
        "tuned_on": planner.target.cpu.name,
        **graphs.encode(planner, arrays),
    }
    container.write(file, json.dumps(header, separators=(",", ":")).encode(), arrays)


def load(path: Path, target: TargetLike | None) -> Planner:
    return read(container.contents(_checked(path)), os.fspath(path), target)


def read(data: Any, name: str, target: TargetLike | None) -> Planner:
    chosen, (text, arrays) = None if target is None else Target.parse(target), container.read(data, name)
    try:
        header = json.loads(text)
        graph, saved = graphs.decode(header, arrays), Target.parse(header["target"])
        tunings = [_tuned(each, list(graph.size_names)) for each in header["tuned"]]
        force, tuned_on = dict(header["force"]), header["tuned_on"]
    except (
        Error,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise FileError(f"{name} is not a valid module: {type(error).__name__}: {error!s:.300}") from None
    used = chosen or _for_this_machine(saved)
    same = (used.kind, used.libs) == (saved.kind, saved.libs)
    try:
        planner = Planner(graph, used, force if same else None)
    except SelectionError as error:
        raise SelectionError(
            f"{name}: {error}. A row of your own must be registered before the load"
        ) from None
    graph.forget_constants()
    if used.cpu.name == tuned_on and same:
        planner.tunings = tunings
    elif tunings:
        planner.notes.append(
            "It was tuned for another machine or other libraries, so priorities decide here."
        )
    return planner


def _checked(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise ArgumentError(f"expected the path of a file, got {path!r:.80}")
    return path


def _tuned(entry: dict[str, Any], names: list[str]) -> Tuned:
    records = {
        node: {
            row: Measurement(
                None if seconds is None else max(float(seconds), 1e-12), str(variation), str(objection)
            )
            for row, (seconds, variation, objection) in record.items()
        }
        for node, record in entry["nodes"].items()
    }
    return Tuned({name: int(entry["sizes"][name]) for name in names}, records)


def _for_this_machine(saved: Target) -> Target:
    """Without the options that name a CPU, if this one is not up to it."""
    return saved.without("mcpu", "mattr", "mtriple") if saved.cpu.missing_here() else saved
