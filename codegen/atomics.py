"""Words that threads share. Every access is sequentially consistent."""

from .builder import Function
from .values import BOOL, I64, Index, Value


def read(address: Value) -> Value:
    return address.function.emit(I64, f"load atomic i64, {address} seq_cst, align 8")


def update(address: Value, operation: str, operand: Index) -> Value:
    """Applies `xchg` or `add`, and gives the word as it was."""
    f = address.function
    return f.emit(I64, f"atomicrmw {operation} {address}, {f.value(operand)} seq_cst")


def replace(address: Value, expected: int, new: int) -> Value:
    """Writes `new` if the word is `expected`, and says whether it did."""
    f = address.function
    outcome = f.emit(I64, f"cmpxchg {address}, i64 {expected}, i64 {new} seq_cst seq_cst")
    return f.emit(BOOL, f"extractvalue {{ i64, i1 }} {outcome.name}, 1")


def pause(f: Function) -> None:
    """Idles for some tens of cycles in a spin loop."""
    x86 = f.cpu.architecture == "x86_64"
    f.do("call void @llvm.x86.sse2.pause()" if x86 else "call void @llvm.aarch64.isb(i32 15)")
