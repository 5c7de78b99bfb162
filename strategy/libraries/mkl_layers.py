"""Loads MKL without making its symbols global.

`libmkl_rt` opens MKL's layers, and OpenMP, with RTLD_GLOBAL. Whatever is loaded later, such as PyTorch, would
then run on those in the place of its own. The layers need each other's symbols and do not say so, so they are
opened together, as the dependencies of an empty shared library.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Sequence

import threadpoolctl

DISPATCHER = "libmkl_rt.so"
_FIRST_PROCESS = os.getpid()
_CLOSE_ON_EXEC = 1
# By the values of MKL_THREADING_LAYER: the layer, and the library that runs its threads.
_THREADING = {
    "INTEL": ("intel_thread", "libiomp5.so"),
    "GNU": ("gnu_thread", "libgomp.so.1"),
    "TBB": ("tbb_thread", "libtbb.so.12"),
    "SEQUENTIAL": ("sequential", "libc.so.6"),
}


class _Threads(threadpoolctl.MKLController):  # type: ignore[misc]
    """threadpoolctl knows MKL only by its dispatcher."""

    filename_prefixes = ("libmkl_intel_lp64",)


def load(dispatcher: str) -> ctypes.CDLL:
    """The MKL that this `libmkl_rt` belongs to."""
    with contextlib.suppress(OSError):  # then it is someone else's, and their choice of layers holds
        return ctypes.CDLL(dispatcher, os.RTLD_NOLOAD)
    folder, name = os.path.split(os.path.realpath(dispatcher) if os.path.dirname(dispatcher) else dispatcher)
    threading, runtime = _THREADING[_threading_layer()]
    layers = [
        os.path.join(folder, name.replace("rt", layer, 1)) for layer in ("intel_lp64", threading, "core")
    ]
    beside = os.path.join(folder, runtime)
    # Portable builds of Python lack `os.memfd_create`. It stays open: the loader knows a library by its path.
    descriptor = ctypes.CDLL(None).memfd_create(b"mkl", _CLOSE_ON_EXEC)
    os.write(descriptor, _needing([*layers, beside if os.path.exists(beside) else runtime]))
    try:
        handle = ctypes.CDLL(f"/proc/self/fd/{descriptor}", ctypes.RTLD_LOCAL)
    except OSError as error:
        os.close(descriptor)
        raise OSError(f"{dispatcher}: {error}") from None
    threadpoolctl.register(_Threads)
    return handle


def usable_threads(wanted: int) -> int:
    """GNU's OpenMP waits for ever, in a forked child, for the threads that only its parent has."""
    return 1 if os.getpid() != _FIRST_PROCESS and _threading_layer() == "GNU" else wanted


def _threading_layer() -> str:
    """An OpenMP that is global already would serve some of another's calls, so it must be the one."""
    process = ctypes.CDLL(None)
    only_gnu = hasattr(process, "GOMP_parallel") and not hasattr(process, "__kmpc_fork_call")
    chosen = os.environ.get("MKL_THREADING_LAYER", "").upper()
    return chosen if chosen in _THREADING else "GNU" if only_gnu else "INTEL"


def _needing(libraries: Sequence[str]) -> bytes:
    """An ELF shared object for x86-64, with nothing in it but its list of dependencies."""
    header, segment, entry = (
        struct.Struct("<16sHHIQQQIHHHHHH"),
        struct.Struct("<IIQQQQQQ"),
        struct.Struct("<qQ"),
    )
    needed, string_table, symbol_table, end = 1, 5, 6, 0  # the tags of dynamic entries
    loaded, dynamic, stack = 1, 2, 0x6474E551  # the types of segments
    shared_object, x86_64, read_and_write, symbol_bytes = 3, 62, 6, 24

    entries_at = header.size + 3 * segment.size
    symbols_at = entries_at + (len(libraries) + 3) * entry.size
    strings, entries = b"\0", b""
    for library in libraries:
        entries += entry.pack(needed, len(strings))
        strings += os.fsencode(library) + b"\0"
    for tag, value in ((string_table, symbols_at + symbol_bytes), (symbol_table, symbols_at), (end, 0)):
        entries += entry.pack(tag, value)
    body = entries + bytes(symbol_bytes) + strings

    spans = {loaded: (0, entries_at + len(body)), dynamic: (entries_at, len(entries)), stack: (0, 0)}
    segments = (
        segment.pack(kind, read_and_write, at, at, at, size, size, 4096) for kind, (at, size) in spans.items()
    )
    sizes = header.size, segment.size, len(spans), 0, 0, 0
    start = header.pack(b"\x7fELF\x02\x01\x01", shared_object, x86_64, 1, 0, header.size, 0, 0, *sizes)
    return start + b"".join(segments) + body
