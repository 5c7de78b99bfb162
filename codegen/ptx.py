"""What only a GPU has: threads in warps and blocks, shared memory, and matrix instructions."""

from collections.abc import Callable, Sequence

from ..core.dtypes import BFLOAT16, DType
from ..core.gpus import GPU
from .builder import Function
from .values import I32, I64, PTR, VOID, Index, Type, Value

WARP = 32
CHUNK = 16  # bytes in the widest load, and in a row of a matrix that `load_matrices` reads
SHARED_ALIGNMENT = 1024  # which is the period of the widest swizzle
_SIGNS = 0x80008000 - 2**32
_GLOBAL, _SHARED = Type("ptr addrspace(1)"), Type("ptr addrspace(3)")
_CONSTRAINTS = {
    "i16": "h",
    "i32": "r",
    "i64": "l",
    "ptr": "l",
    "float": "f",
    _GLOBAL.scalar: "l",
    _SHARED.scalar: "l",
}


def _special(f: Function, register: str) -> Value:
    return f.call(I32, f"llvm.nvvm.read.ptx.sreg.{register}.x").cast("zext", I64)


def thread(f: Function) -> Value:
    """Its number within its block."""
    return _special(f, "tid")


def block(f: Function) -> Value:
    return _special(f, "ctaid")


def blocks(f: Function) -> Value:
    return _special(f, "nctaid")


def shared_memory(f: Function) -> Value:
    """The block's own. Its size is given at launch."""
    f.unit.declare(f"@shared = external addrspace(3) global [0 x i8], align {SHARED_ALIGNMENT}")
    return Value(f, _SHARED, "@shared").cast("addrspacecast", PTR)


def shared_address(pointer: Value) -> Value:
    """As the 32 bits that instructions on shared memory take."""
    return pointer.cast("addrspacecast", _SHARED).cast("ptrtoint", I32)


def instruction(
    f: Function,
    text: str,
    results: Sequence[Type],
    *operands: Value,
    pure: bool = False,
    updated: Sequence[Value] = (),
) -> list[Value]:
    """`updated` holds the old values of results that must stay in their registers."""
    constraints = [
        *(f"={_CONSTRAINTS[type.scalar]}" for type in results),
        *(_CONSTRAINTS[operand.type.scalar] for operand in operands),
        *map(str, range(len(updated))),
        *["~{memory}"] * (not pure),
    ]
    type = Type(f"{{{', '.join(map(str, results))}}}") if len(results) > 1 else (*results, VOID)[0]
    statement = text if text.startswith("{") else f"{text};"
    call = f'call {type} asm sideeffect "{statement}", "{",".join(constraints)}"'
    call += f"({', '.join(map(str, (*operands, *updated)))}) convergent"
    if not results:
        f.do(call)
        return []
    whole = f.emit(type, call)
    return (
        [f.emit(x, f"extractvalue {whole}, {i}") for i, x in enumerate(results)] if results[1:] else [whole]
    )


def barrier(f: Function) -> None:
    """Waits for the whole block, whose writes can then be read."""
    instruction(f, "bar.sync 0", ())


def warp_barrier(f: Function) -> None:
    instruction(f, "bar.warp.sync -1", ())


def from_lane(value: Value, lane: Index) -> Value:
    """The value as another thread of the warp has it. All of the warp must ask together."""
    f, bits = value.function, value.type.bits * max(value.type.lanes, 1)
    words, whole = I32.vector(-(-bits // 32)), Type(f"i{bits}")
    padded, source = Type(f"i{32 * words.lanes}"), f.value(lane).cast("trunc", I32)
    own = value.cast("bitcast", whole).cast("zext", padded).cast("bitcast", words)
    for index in range(words.lanes):
        word = f.emit(I32, f"extractelement {own}, i32 {index}")
        (word,) = instruction(f, "shfl.sync.idx.b32 $0, $1, $2, 31, -1", [I32], word, source, pure=True)
        own = f.emit(words, f"insertelement {own}, {word}, i32 {index}")
    return own.cast("bitcast", padded).cast("trunc", whole).cast("bitcast", value.type)


def warp_total(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """The warp's values combined as a tree, with the same bits in every thread."""
    lane, distance = thread(value.function) % WARP, WARP
    while distance := distance // 2:
        value = combine(value, from_lane(value, lane ^ distance))
    return from_lane(value, 0)


def start_copy(shared: Value, source: Value, size: Value | None = None) -> None:
    """Of one aligned chunk. The bytes past any `size` are not read, and become zeros."""
    operands = shared.cast("addrspacecast", _SHARED), source.cast("addrspacecast", _GLOBAL)
    text, sizes = "cp.async.cg.shared.global [$0], [$1], 16", [] if size is None else [size]
    instruction(shared.function, text + ", $2" * len(sizes), (), *operands, *sizes)


def close_copies(f: Function) -> None:
    """This thread's copies since the last such call become one set, even if there are none."""
    instruction(f, "cp.async.commit_group", ())


def await_copies(f: Function, but: int) -> None:
    """All of this thread's sets, but for the latest few."""
    instruction(f, f"cp.async.wait_group {but}", ())


def load_matrices(row: Value, transposed: bool) -> list[Value]:
    """Four 8x8 matrices of 16-bit elements. Thread t gives row t % 8 of matrix t // 8.

    From each matrix, or its transpose, it gets the pair t % 4 of row t // 4.
    """
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4]"
    return instruction(row.function, text, [I32] * 4, row.cast("addrspacecast", _SHARED))


def multiply_matrices(
    dtype: DType, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]
) -> list[Value]:
    """Adds 16x16 times 16x8 to float32 sums. Thread t has the pair t % 4 of rows t // 4 and t // 4 + 8."""
    name = "bf16" if dtype == BFLOAT16 else "f16"
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    )
    return instruction(a[0].function, text, [x.type for x in sums], *a, *b, *sums, pure=True)


def float16_pairs(four: Value) -> list[Value]:
    """From a word of four float8 numbers, which float16 holds exactly. Their order depends on the GPU."""
    f = four.function
    assert isinstance(f.cpu, GPU)
    if f.cpu.converts_float8:
        pairs = (x.cast("trunc", Type("i16")) for x in (four, four.shifted("lshr", 16)))
        return [instruction(f, "cvt.rn.f16x2.e4m3x2 $0, $1", [I32], pair, pure=True)[0] for pair in pairs]
    # In a float16's place the bits are 256 times too small. Adding one to a NaN's carries into the top bit.
    found = []
    for pair in (four.shifted("shl", 8), four):
        size = pair & 0x7F007F00
        bits = pair & _SIGNS | (size | size + 0x01000100 & _SIGNS).shifted("lshr", 1)
        halves = bits.cast("bitcast", Type("half", 2))
        found.append(f.emit(halves.type, f"fmul {halves}, splat (half 256.0)").cast("bitcast", I32))
    return found
