"""Object code on disk: one checksummed file an entry. Anything wrong with it is only a miss."""

import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

from ..codegen import machine
from ..core import signals

MAX_BYTES = 256 * 2**20
SUFFIX = ".kernel"
_DIGEST_BYTES = 32
# The layers whose source decides what code a description stands for.
_LAYERS = ("core", "codegen", "schedules", "strategy", "runtime")


def folder() -> Path:
    chosen = os.environ.get("STRATAGEMM_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("stratagemm")


def key(description: str) -> str:
    return hashlib.sha256(f"{description}|{machine.VERSION}|{_SOURCE}".encode()).hexdigest()


def read(key: str) -> bytes | None:
    with signals.suppress_system_errors():
        path = folder() / (key + SUFFIX)
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            # An entry is code that we will run, so nobody else may have had a hand in it.
            if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022:
                checksum, code = file.read(_DIGEST_BYTES), file.read()
                if checksum == _checksum(key, code):
                    return code
    return None


def write(key: str, code: bytes) -> None:
    # Signals wait, as `mkdir` and `glob` would swallow a handler's `TimeoutError`.
    with signals.deferred(), signals.suppress_system_errors():
        directory = folder()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(SUFFIX, key + "-draft-", directory)
        with open(descriptor, "wb") as file:
            file.write(_checksum(key, code) + code)
        os.replace(draft, directory / (key + SUFFIX))
        if key.startswith("0"):  # one write in sixteen, as listing a full folder takes a while
            trim(directory)


def trim(directory: Path) -> None:
    """Removes the entries that were used longest ago, down to the size limit."""
    entries = [(path.stat(), path) for path in directory.glob("[0-9a-f]" * 64 + "*" + SUFFIX)]
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
        kept += status.st_size
        if kept > MAX_BYTES:
            path.unlink(missing_ok=True)


def _checksum(key: str, code: bytes) -> bytes:
    """It covers the key, so an entry for another kernel or CPU does not pass under this name."""
    return hashlib.sha256(key.encode() + code).digest()


def _source_digest() -> str:
    root = Path(__file__).parents[1]
    sources = (path.read_bytes() for layer in _LAYERS for path in sorted((root / layer).rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


# Read at import: an upgrade may replace the files while this process still runs the old code.
_SOURCE = _source_digest()
