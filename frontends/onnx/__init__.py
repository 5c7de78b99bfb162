"""Imports ONNX models."""

import os
from typing import Any

from ...codegen import machine
from ...core.errors import UnavailableError
from ...graph.ir import Graph


def from_onnx(model: str | os.PathLike[str] | bytes | Any) -> Graph:
    """The graph of a model, given as a path, as a file's bytes or as an `onnx.ModelProto`.

    A file's weights are read when the graph is compiled, so that they are held in memory only once.
    """
    with machine.locked():  # a child forked in the middle of an import would inherit its lock
        try:
            from . import files, importer
        except ModuleNotFoundError as error:
            raise UnavailableError(
                f"reading ONNX needs the onnx extra ({error}). Run `pip install onnx`"
            ) from None
    return importer.convert(*files.read(model))
