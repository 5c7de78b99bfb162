"""Settings that hold for the whole process."""

from ..runtime import threads
from ..runtime.dispatcher import forget_programs


def set_num_threads(count: int | None) -> None:
    """Sets how many threads later calls may use. None goes back to the default."""
    if threads.choose(count):
        forget_programs()


def get_num_threads() -> int:
    return threads.count()
