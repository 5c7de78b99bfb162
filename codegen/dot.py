"""Instructions that add several neighbouring products of narrow numbers to each 32-bit lane."""

from typing import NamedTuple

from ..core.cpus import CPU
from ..core.dtypes import BFLOAT16, BYTES, FLOAT32, INT8, INT16, INT32, UINT8, DType
from .conversions import lane_type
from .values import Type, Value

SHORT_WEIGHT = 64  # two such weights times 255 still fit in 16 bits

# By the bytes in a vector: the feature, and the names of pmaddwd and pmaddubsw.
_PAIRS = {
    16: ("sse2", "llvm.x86.sse2.pmadd.wd", "llvm.x86.ssse3.pmadd.ub.sw.128"),
    32: ("avx2", "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pmadd.ub.sw"),
    64: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx512.pmaddubs.w.512"),
}
_QUADS = {32: ("avxvnni", "llvm.x86.avx512.vpdpbusd.256"), 64: ("avx512vnni", "llvm.x86.avx512.vpdpbusd.512")}


class Dot(NamedTuple):
    intrinsic: str
    a: DType  # what each operand's elements are packed as
    b: DType
    # The instruction wants A with the other sign. Flipping each top bit gives that, and moves A by 128,
    # so a tile takes off one more row of sums, made with the flipped form of 0.
    flips: bool = False
    before: str = ""  # an instruction that first adds pairs of products into 16 bits

    @property
    def depth(self) -> int:
        return 4 // self.a.itemsize

    @property
    def spare_registers(self) -> int:
        return 2 if self.before or self.a == INT16 else 0

    def load(self, address: Value, lanes: int) -> Value:
        """A row of packed B."""
        raw = address.load(lane_type(self.b).vector(lanes * self.depth))
        return raw.cast("sext" if self.b == INT8 else "zext", lane_type(self.a).vector(lanes * self.depth))

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        f, type = total.function, Type("bfloat", right.type.lanes) if self.a == BFLOAT16 else right.type
        factors = [left.cast("bitcast", type), right.cast("bitcast", type)]
        if self.before:
            pairs = Type("i16", 2 * total.type.lanes)
            factors = [f.call(pairs, self.before, *factors), f.value(1, pairs)]
        if self.spare_registers:
            return (f.call(total.type, self.intrinsic, *factors) + total).pinned()
        # The unsigned factor comes first.
        return f.call(total.type, self.intrinsic, total, *factors[:: -1 if self.b == UINT8 else 1])


def dot_for(cpu: CPU, a: DType, b: DType, sums: DType, short: bool = False) -> Dot | None:
    """All the integer ones are exact. `pmaddubsw` saturates unless B's elements are known to be `short`."""
    if a == b == BFLOAT16 and sums == FLOAT32 and "avx512bf16" in cpu.features:
        return Dot("llvm.x86.avx512bf16.dpbf16ps.512", a, b)
    if a not in BYTES or b not in BYTES or sums != INT32:
        return None
    if "dotprod" in cpu.features:
        return Dot(f"llvm.aarch64.neon.{'s' if b == INT8 else 'u'}dot.v4i32.v16i8", b, b, flips=a != b)
    feature, intrinsic = _QUADS.get(cpu.vector_bytes, ("", ""))
    if feature in cpu.features:
        return Dot(intrinsic, UINT8 if b == INT8 else INT8, b, flips=a == b)
    feature, intrinsic, for_bytes = _PAIRS[cpu.vector_bytes]
    if feature not in cpu.features:
        return None
    if short and b == INT8 and "ssse3" in cpu.features:
        return Dot(intrinsic, UINT8, b, a == b, for_bytes)
    return Dot(intrinsic, INT16, b)
