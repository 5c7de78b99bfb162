"""What this machine offers."""

import os
import platform
from typing import Any

import numpy as np

from ...codegen import machine
from ...core import cpus
from ...core.errors import DeviceError, UnavailableError
from ...runtime import cache, threads
from ...runtime.cuda import device
from ...strategy import table


def report() -> dict[str, Any]:
    cpu, folder = cpus.host(), cache.folder()
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    libraries: dict[str, Any] = {}
    for name in table.LIBRARIES:
        try:
            binding = table.library(name).open()
            libraries[name] = {"found": True, "title": binding.title, "path": binding.path}
        except UnavailableError as error:
            libraries[name] = {"found": False, "reason": str(error)}
    return {
        "versions": {"python": platform.python_version(), "numpy": np.__version__, "llvm": machine.VERSION},
        "cpu": {
            "name": cpu.name,
            "triple": cpu.triple,
            "features": list(cpu.features),
            "vector_bits": cpu.vector_bytes * 8,
            "l1_bytes": cpu.l1_bytes,
            "l2_bytes": cpu.l2_bytes,
        },
        "threads": {"count": threads.count(), "from": threads.origin()},
        "cache": {"folder": str(folder), "writable": existing.is_dir() and os.access(existing, os.W_OK)},
        "gpu": _gpu(),
        "libraries": libraries,
    }


def _gpu() -> dict[str, Any]:
    try:
        found = device.get(0)
    except (UnavailableError, DeviceError) as error:
        return {"found": False, "reason": str(error)}
    sizes = f"sm_{found.capability}, {found.multiprocessors} multiprocessors, {found.bytes >> 20} MiB"
    return {"found": True, "title": f"{found.name}, {sizes}"}


def describe(found: dict[str, Any]) -> str:
    cpu, kernels = found["cpu"], found["cache"]
    rows = {
        "versions": ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
        "cpu": f"{cpu['name']} ({cpu['triple']}), {cpu['vector_bits']}-bit vectors, "
        f"L1 {cpu['l1_bytes'] // 1024} KiB, L2 {cpu['l2_bytes'] // 1024} KiB",
        "features": " ".join(cpu["features"]),
        "threads": f"{found['threads']['count']}, from {found['threads']['from']}",
        "cache": kernels["folder"]
        + ("" if kernels["writable"] else " (not writable: each process compiles anew)"),
    }
    rows["gpu"] = found["gpu"].get("title") or found["gpu"]["reason"]
    for name, library in found["libraries"].items():
        rows[name] = f"{library['title']} at {library['path']}" if library["found"] else library["reason"]
    return "\n".join(f"{name:10}{text}".replace("\n", "\n" + " " * 10) for name, text in rows.items())
