"""A signal's handler, as for Ctrl-C or a timeout, may raise between any two lines of the main thread."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

_SIGNALS = signal.valid_signals()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Handlers written in Python run when the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Any] = {number: x for number in _SIGNALS if callable(x := signal.getsignal(number))}
    arrived: dict[int, FrameType | None] = {}
    is_deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            arrived[number] = frame
        else:  # another handler has raised before this one was put back
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:
            is_deferring = False
            with contextlib.ExitStack() as calls:  # each is made even if an earlier one raises
                for number, frame in reversed(arrived.items()):
                    calls.callback(handlers[number], number, frame)


@contextlib.contextmanager
def suppress_system_errors(*others: type[Exception]) -> Iterator[None]:
    """As `suppress(OSError, *others)`, but for a handler's `TimeoutError`."""
    suppressed: tuple[type[Exception], ...] = (OSError, *others)
    try:
        yield
    except suppressed as error:
        raise_if_timeout(error)


def raise_if_timeout(error: BaseException) -> None:
    """`TimeoutError` is an `OSError`, so code that handles a failure of the system would take it for one."""
    if isinstance(error, TimeoutError) and error.errno is None:
        raise error
