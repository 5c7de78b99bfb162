"""The instructions of sm_90a: barriers in memory, copies of whole boxes, and the products of a warpgroup.

Matrices in shared memory have rows of 128 bytes, which are swizzled: chunk c of row r lies at c ^ r % 8.
"""

from collections.abc import Sequence

from ..core.dtypes import BFLOAT16, DType
from .builder import Function, Variable
from .ptx import CHUNK, WARP, instruction, shared_address
from .values import I32, I64, PTR, Index, Type, Value

WARPGROUP = 4 * WARP
ROW_BYTES = 128
BARRIER_BYTES = 8
SIDE = 64  # the rows of one product, and the 16-bit elements in a row
SQUARE_BYTES = SIDE * ROW_BYTES
STEP = 16  # along k, in one product


def _int(f: Function, number: Index) -> Value:
    return f.value(number, I32).cast("trunc", I32)


def keep_registers(f: Function, count: int, more: bool) -> None:
    """Each thread of the warpgroup gives some up, or waits for more."""
    instruction(f, f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count}", ())


def cluster_barrier(f: Function) -> None:
    """Waits for all the threads of the cluster's blocks."""
    instruction(f, "barrier.cluster.arrive.aligned", ())
    instruction(f, "barrier.cluster.wait.aligned", ())


def set_up_barrier(barrier: Value, arrivals: int) -> None:
    """Each phase ends after so many arrivals, and once all the bytes that are expected have come."""
    instruction(
        barrier.function, f"mbarrier.init.shared::cta.b64 [$0], {arrivals}", (), shared_address(barrier)
    )


def publish_barriers(f: Function) -> None:
    instruction(f, "fence.mbarrier_init.release.cluster", ())


def await_phase(barrier: Value, parity: Index) -> None:
    """Until the latest phase of this parity has ended. At the start, phase 1 counts as ended."""
    text = (
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1; "
        "@!ended bra again; }"
    )
    instruction(barrier.function, text, (), shared_address(barrier), _int(barrier.function, parity))


def arrive(barrier: Value, block: Index | None = None) -> None:
    """At the barrier in the same place of another `block` of the cluster, if one is given."""
    f, address = barrier.function, shared_address(barrier)
    if block is not None:
        text = "mapa.shared::cluster.u32 $0, $1, $2"
        (address,) = instruction(f, text, [I32], address, _int(f, block), pure=True)
    instruction(
        f, f"mbarrier.arrive.shared::{'cta' if block is None else 'cluster'}.b64 _, [$0]", (), address
    )


def arrive_expecting(barrier: Value, size: int) -> None:
    text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size}"
    instruction(barrier.function, text, (), shared_address(barrier))


def tensor_map_parameter(f: Function) -> Value:
    """Adds one, and gives its address."""
    return Value(f, PTR, f.parameter(Type('ptr byval([128 x i8]) align 64 "nvvm.grid_constant"')).name)


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def load_box(shared: Value, tensor_map: Value, corner: Sequence[Index], barrier: Value, blocks: int) -> None:
    """To the same place in so many blocks, each of whose barriers counts the bytes. Outside are zeros."""
    f = shared.function
    multicast, mask = (".multicast::cluster", f", {2**blocks - 1}") if blocks > 1 else ("", "")
    text = (
        f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes{multicast} "
        f"[$0], [$1, {_list(3, len(corner))}], [$2]{mask}"
    )
    operands = shared_address(shared), tensor_map, shared_address(barrier)
    instruction(f, text, (), *operands, *(_int(f, index) for index in corner))


def publish_writes(f: Function) -> None:
    """So that a copy can read what this thread wrote to shared memory."""
    instruction(f, "fence.proxy.async.shared::cta", ())


def store_box(shared: Value, tensor_map: Value, corner: Sequence[Index]) -> None:
    """What lies outside the tensor is dropped."""
    f = shared.function
    rank = len(corner)
    text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [$1, {_list(2, rank)}], [$0]"
    instruction(f, text, (), shared_address(shared), tensor_map, *(_int(f, index) for index in corner))
    instruction(f, "cp.async.bulk.commit_group", ())


def await_stores(f: Function, but: int) -> None:
    """Until this thread's, but for the latest few, have read their boxes."""
    instruction(f, f"cp.async.bulk.wait_group.read {but}", ())


def descriptor(matrix: Value, transposed: bool) -> Value:
    """Of 64 along k. It lies as [place, k], or if `transposed` as one square of [k, place] after another."""
    next_square, next_eight_rows, swizzle = SQUARE_BYTES if transposed else CHUNK, 8 * ROW_BYTES, 1
    settings = swizzle << 62 | next_eight_rows // CHUNK << 32 | next_square // CHUNK << 16
    return (shared_address(matrix) & 2**18 - 1).shifted("lshr", 4).cast("zext", I64) | settings


def moved(descriptor: Value, size: Index) -> Value:
    """By so many bytes."""
    return descriptor + size // CHUNK


def open_products(f: Function) -> None:
    instruction(f, "wgmma.fence.sync.aligned", ())


def multiply(
    dtype: DType, a: Value, b: Value, transposed: Sequence[bool], sums: Sequence[Variable], adds: Index
) -> None:
    """Starts on 64x16 times 16xn. The old sums count only if it `adds`.

    Each warp has 16 rows. Of each 8 columns, its thread t has the pair t % 4 of rows t // 4 and t // 4 + 8.
    """
    f, count, name = a.function, len(sums), "bf16" if dtype == BFLOAT16 else "f16"
    text = (
        f"{{ .reg .pred adds; setp.ne.b32 adds, ${count + 2}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{STEP}.f32.{name}.{name} "
        f"{_list(0, count)}, ${count}, ${count + 1}, adds, 1, 1, {transposed[0]:d}, {transposed[1]:d}; }}"
    )
    _update(sums, text, a, b, _int(f, adds))


def close_products(f: Function) -> None:
    """Those started since the last such call become one set."""
    instruction(f, "wgmma.commit_group.sync.aligned", ())


def await_earlier_products(f: Function) -> None:
    """All sets but the latest."""
    instruction(f, "wgmma.wait_group.sync.aligned 1", ())


def await_sums(sums: Sequence[Variable]) -> None:
    """They pass through the instruction, so that LLVM moves no read of them before it."""
    _update(sums, "wgmma.wait_group.sync.aligned 0")


def _update(sums: Sequence[Variable], text: str, *operands: Value) -> None:
    old = [total.get() for total in sums]
    new = instruction(old[0].function, text, [x.type for x in old], *operands, updated=old)
    for total, value in zip(sums, new, strict=True):
        total.set(value)
