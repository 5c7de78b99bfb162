"""The code that is not searched for state, and the state in it that matters: random number generators."""

import functools
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

OURS = __name__.partition(".")[0]
_OTHERS = frozenset(
    {OURS, "numpy", "ml_dtypes", "scipy", "torch", "jax", "jaxlib", "pandas", "sklearn", "matplotlib"}
)


@functools.lru_cache(maxsize=1024)
def is_standard(module: str) -> bool:
    """A user's own file may have the name of one of Python's."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    elsewhere = path.endswith(".py") and not path.startswith(os.path.dirname(os.__file__))
    return module.partition(".")[0] in sys.stdlib_module_names and not elsewhere


def is_library(module: object) -> bool:
    return isinstance(module, str) and (module.partition(".")[0] in _OTHERS or is_standard(module))


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def as_generator(thing: Any) -> Generator | None:
    names = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(thing).__mro__}
    if "numpy.Generator" in names:
        return as_generator(thing.bit_generator)
    if "numpy.BitGenerator" in names:
        return Generator(lambda: thing.state, functools.partial(setattr, thing, "state"))
    if "numpy.RandomState" in names:
        return Generator(functools.partial(thing.get_state, legacy=False), thing.set_state)
    if "torch.Generator" in names:
        return Generator(
            lambda: thing.get_state().numpy(), lambda x: thing.set_state(sys.modules["torch"].tensor(x))
        )
    if "random.Random" in names and "random.SystemRandom" not in names:
        return Generator(thing.getstate, thing.setstate)
    return None


def global_generators() -> Iterator[Any]:
    import numpy.random  # slow to import

    yield from (random.random.__self__, numpy.random.random.__self__)  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        yield torch.default_generator
