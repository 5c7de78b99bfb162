"""What a GPU's kernel is, and how the runtime launches one."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.cpus import CPU
from .builder import Function, Unit
from .kernel import SYMBOL, Code
from .values import VOID


class DeviceKernel(Code):
    """Its parameters are its operands' addresses and its arguments, of 64 bits each, then any tensor maps."""

    @property
    def threads(self) -> int:
        """In each block."""
        return 256

    @property
    def shared_bytes(self) -> int:
        return 0

    @property
    def cluster(self) -> int:
        """How many neighbouring blocks run together, and can reach each other's shared memory."""
        return 1

    @property
    @abstractmethod
    def family(self) -> str:
        """Kernels of one family differ only in their formulas, dtypes and strides."""

    @abstractmethod
    def summary(self) -> str:
        """A few words for an explanation."""

    @abstractmethod
    def emit(self, f: Function) -> None: ...

    def ir(self, cpu: CPU) -> str:
        return together([self], cpu)


def together(kernels: Sequence[DeviceKernel], gpu: CPU) -> str:
    """As one LLVM module."""
    unit = Unit(gpu)
    for number, kernel in enumerate(kernels):
        f = unit.function(f"{SYMBOL}{number or ''}", VOID, ())
        # Without the second, ptxas would spill registers to fit more blocks in.
        f.convention, f.attributes = "ptx_kernel ", f' "nvvm.maxntid"="{kernel.threads}" "nvvm.minctasm"="1"'
        if kernel.cluster > 1:
            f.attributes += f' "nvvm.cluster_dim"="{kernel.cluster},1,1"'
        kernel.emit(f)
    return str(unit)


class TensorMap(NamedTuple):
    """Describes an operand to the engine that copies boxes. The innermost axis is first, and contiguous."""

    operand: int
    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # of the other axes
    box: tuple[int, ...]


@dataclass(frozen=True)
class Grid:
    """A kernel with the numbers for one problem. Its result does not depend on the count of blocks."""

    kernel: DeviceKernel
    order: tuple[int, ...]  # which of the job's tensors it takes
    arguments: tuple[int, ...]
    blocks: int
    # As for a `Launch`. With it, the kernel's last operand is a word for its status.
    failure: Callable[[str, int], Exception] | None = None
    # With these, its one operand is a table in memory: the tensors' addresses, and then these words.
    table: tuple[int, ...] | None = None
    tensor_maps: tuple[TensorMap, ...] = ()
