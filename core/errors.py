"""The errors raised on purpose. Each is also the built-in that a caller would expect."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that stratagemm raises on purpose."""


class ShapeError(Error, ValueError):
    """Shapes that do not fit an op, a module or each other."""


class DTypeError(Error, TypeError):
    """An element type that an op or a module does not take."""


class ArgumentError(Error, TypeError, ValueError):
    """An argument that is missing, of the wrong kind, or outside its range."""


class TargetError(Error, ValueError):
    """A target that cannot be understood."""


class SelectionError(Error, ValueError):
    """No implementation, or not the forced one, can serve a node."""


class UnavailableError(Error, RuntimeError):
    """A library, a CPU feature or a GPU that this machine lacks."""


class DeviceError(Error, RuntimeError):
    """A GPU, its driver or one of its libraries failed, or a kernel gave a wrong result on it."""


class OutOfMemoryError(Error, MemoryError):
    """An output or an intermediate result that does not fit in memory."""


class OutOfRangeError(Error, IndexError):
    """An index past the end of what it indexes."""

    @classmethod
    def of(cls, node: str, index: int, size: int) -> OutOfRangeError:
        return cls(
            f"{node!r}: index {index} is outside the range {-size} to {size - 1} of an axis of size {size}"
        )


class ModelError(Error, ValueError):
    """A model file that cannot be read, or that uses what is not supported."""


class FileError(Error, OSError, ValueError):
    """A saved module that cannot be written or read, or that is truncated, altered or too new."""


class UnusedLibraryWarning(UserWarning):
    """A library named in `-libs=` serves no node."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    """The message for a name that is not among the valid ones."""
    names = sorted(valid)
    close = difflib.get_close_matches(str(name)[:100], names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"unknown {kind} {name!r}.{hint} Valid: {', '.join(names)}"
