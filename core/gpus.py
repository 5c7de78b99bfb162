"""What is known about NVIDIA's GPUs. To LLVM and to the builder, one is just another CPU."""

import re
from dataclasses import dataclass
from typing import ClassVar

from .cpus import CPU
from .errors import TargetError

OLDEST = 80
REMEDY = 'Install it with: pip install "stratagemm[cuda]"'
# The driver compiles PTX for any later GPU, so these are all that LLVM need be told of.
_MODELS = (OLDEST, 86, 89, 90)
_HOPPER = "sm_90a"


@dataclass(frozen=True)
class GPU(CPU):
    capability: int = 0  # as in sm_90, or 0 for whichever GPU a call finds
    multiprocessors: int = 132  # those of an H100, until a device is at hand
    is_gpu: ClassVar[bool] = True

    @property
    def fuses_multiply_add(self) -> bool:
        return True

    @property
    def converts_float8(self) -> bool:
        return self.capability >= 89

    @property
    def has_warpgroups(self) -> bool:
        """Hopper's `wgmma`. Code that uses it runs on no later GPU."""
        return self.name == _HOPPER

    def missing_here(self) -> None:
        """Only a call can tell: asking the driver would make the process unfit to fork."""


def model(capability: int, for_it_alone: bool = False) -> GPU:
    number = max(known for known in _MODELS if known <= max(capability, OLDEST))
    name = _HOPPER if for_it_alone and capability == 90 else f"sm_{number}"
    return GPU("nvptx64-nvidia-cuda", name, ("ptx81",), capability=capability)


def named(arch: str | None) -> GPU:
    if arch is None:
        return model(0)
    if not (match := re.fullmatch(r"sm_([0-9]{2,3})[af]?", arch)) or int(match[1]) < OLDEST:
        raise TargetError(f"-arch must look like sm_90, and be sm_{OLDEST} or later; got {arch!r}")
    return model(int(match[1]), for_it_alone=arch.endswith("a"))
