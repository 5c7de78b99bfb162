"""What lets other libraries take our results, and limit our threads."""

from typing import Any

import threadpoolctl

from ..core import arrays, dlpack
from ..core.target import MAX_THREADS
from ..runtime import threads
from .settings import set_num_threads


def to_dlpack(array: Any) -> Any:
    """For another library's `from_dlpack`. NumPy itself will not export bfloat16 or float8."""
    return array if arrays.is_foreign(array) else dlpack.Exported(arrays.view(array, "the array"))


def register_pool(version: str) -> None:
    class Pool(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "stratagemm"
        # It knows a pool by a shared library, and ours is code that this one has loaded.
        filename_prefixes = ("libllvmlite",)

        def get_num_threads(self) -> int:
            return threads.count()

        def set_num_threads(self, count: int) -> None:
            set_num_threads(None if count == threads.default()[0] else max(1, min(count, MAX_THREADS)))

        def get_version(self) -> str:
            return version

    threadpoolctl.register(Pool)
