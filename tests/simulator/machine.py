"""Runs a kernel's IR with a coroutine for each thread.

An address holds its allocation's number in its top bits, so the CPU cannot follow it, and every access is
checked for bounds and alignment. To expose races, each warp runs as far as it can before the next starts,
shared memory starts as NaN, and an asynchronous copy spoils its target at once and lands as late as it may.
"""

import ctypes
import re

import llvmlite.binding as llvm
import numpy as np

from stratagemm.codegen import machine
from stratagemm.codegen.builder import Unit
from stratagemm.codegen.conversions import convert
from stratagemm.codegen.values import I32, I64, PTR, VOID, Type, choose, equal
from stratagemm.core import cpus
from stratagemm.core.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32

SHARED, SHIFT = 1, 48  # shared memory is allocation 1, and the CPU's own addresses are all in number 0
OUT_OF_BOUNDS, MISALIGNED, DIVERGED = 700, 716, 715  # the driver's codes
RUNNABLE, AT_WARP, AT_BARRIER, DONE = range(4)
THREAD, BLOCK, BLOCKS, THREADS, FAULT, START, PARAMETERS = range(7)
FLOAT, I16, MOST_THREADS, CONTEXT, STACK = Type("float"), Type("i16"), 256, 8192, 2**17

state, spans = np.zeros(8, np.int64), np.zeros((2**15, 2), np.int64)
_waits, _turns = np.zeros((2, MOST_THREADS), np.int64)
_exchange, _nowhere = np.zeros((2, 32, 8), np.int32), np.zeros(256, np.uint8)
# For each thread: a count and a set's number, and then each copy's target, source, size and set.
_copies = np.zeros((MOST_THREADS, 256, 4), np.int64)
_contexts, _stacks = (
    np.zeros((MOST_THREADS + 1, CONTEXT), np.uint8),
    np.zeros((MOST_THREADS, STACK), np.uint8),
)
_unit, _libc = Unit(cpus.host()), ctypes.CDLL(None)


def _pointer(f, thing):
    address = (
        thing.ctypes.data if isinstance(thing, np.ndarray) else ctypes.cast(thing, ctypes.c_void_p).value
    )
    return f.value(address).cast("inttoptr", PTR)


def _word(f, array, index):
    return _pointer(f, array) + index * 8


def _thread(f):
    return _word(f, state, THREAD).load()


def _define(name, result, *parameters):
    def decorator(body):
        f = _unit.function(f"sim_{name}", result, parameters)
        f.finish(body(f, *f.parameters))

    return decorator


def _four(values):
    f, type = values[0].function, Type(f"{{{', '.join([str(values[0].type)] * 4)}}}")
    whole = f.emit(type, f"freeze {type} poison")
    for index, value in enumerate(values):
        whole = f.emit(type, f"insertvalue {whole}, {value}, {index}")
    return whole


def _wait(f, how):
    _word(f, _waits, _thread(f)).store(how)
    own = _pointer(f, _contexts) + _thread(f) * CONTEXT
    f.call(I32, _pointer(f, _libc.swapcontext), own, _pointer(f, _contexts[-1]))


def _exchanged(f, words):
    """Gives a reader of any lane's words. Two boards take turns, as a lane can be one exchange ahead."""
    turn = _word(f, _turns, _thread(f))
    turn.store(turn.load() ^ 1)
    board = _pointer(f, _exchange) + turn.load() * _exchange[0].nbytes
    for index, word in enumerate(words):
        (board + _thread(f) % 32 * 32 + index * 4).store(word)
    _wait(f, AT_WARP)
    return lambda lane, offset, type: (board + lane * 32 + offset).load(type)


@_define("at", PTR, PTR, I64, I64)
def _(f, pointer, size, alignment):
    bits = pointer.cast("ptrtoint", I64)
    span, address = _word(f, spans, (bits.shifted("lshr", SHIFT) & 0x7FFF) * 2), bits & (1 << SHIFT) - 1
    outside = (address < span.word(0)) | (address + size > span.word(1))
    for _ in f.when(outside | (address & alignment - 1 > 0)):
        _word(f, state, FAULT).store(choose(outside, f.value(OUT_OF_BOUNDS), MISALIGNED))
        f.finish(_pointer(f, _nowhere))
    return address.cast("inttoptr", PTR)


for _name, _index in (("tid", THREAD), ("ctaid", BLOCK), ("nctaid", BLOCKS)):
    _define(_name, I32)(lambda f: _word(f, state, _index).load(I32))
_define("shared", PTR)(lambda f: (_word(f, spans, 2 * SHARED).load() | SHARED << SHIFT).cast("inttoptr", PTR))
_define("bar_sync", VOID)(lambda f: _wait(f, AT_BARRIER))
_define("shfl_sync_idx_b32", I32, I32, I32)(
    lambda f, x, lane: _exchanged(f, [x])(lane.cast("zext", I64), 0, I32)
)


@_define("cvt_rn_f16x2_e4m3x2", I32, I16)
def _(f, pair):
    return convert(pair.cast("bitcast", Type("i8", 2)), FLOAT8, FLOAT16).cast("bitcast", I32)


def _load_matrices(transposed):
    def body(f, row):
        read, lane = _exchanged(f, [f.call(PTR, "sim_at", row, 16, 16)]), _thread(f) % 32
        words = []
        for matrix in range(4):
            places = [(lane // 4, lane % 4 * 2 + half)[:: -1 if transposed else 1] for half in (0, 1)]
            low, high = (
                (read(i + 8 * matrix, 0, PTR) + j * 2).load(I16).cast("zext", I32) for i, j in places
            )
            words.append(low | high.shifted("shl", 16))
        return _four(words)

    return body


def _multiply(dtype):
    def body(f, *registers):
        read, lane, sums = _exchanged(f, registers[:6]), _thread(f) % 32, list(registers[6:])

        def number(line, register, k):
            bits = read(line * 4 + k % 8 // 2, register * 4 + k % 2 * 2, I16.vector(1))
            return convert(bits, dtype, FLOAT32).cast("bitcast", FLOAT)

        for k in range(16):
            a = [number(lane // 4, lower + 2 * (k // 8), k) for lower in (0, 1)]
            b = [number(lane % 4 * 2 + odd, 4 + k // 8, k) for odd in (0, 1)]
            sums = [total + a[index // 2] * b[index % 2] for index, total in enumerate(sums)]
        return _four(sums)

    return body


for _suffix in ("", "_trans"):
    _define(f"ldmatrix_sync_aligned_m8n8_x4{_suffix}_shared_b16", Type("{i32, i32, i32, i32}"), PTR)(
        _load_matrices(_suffix)
    )
for _name, _dtype in (("f16", FLOAT16), ("bf16", BFLOAT16)):
    _define(
        f"mma_sync_aligned_m16n8k16_row_col_f32_{_name}_{_name}_f32",
        Type("{float, float, float, float}"),
        *[I32] * 6,
        *[FLOAT] * 4,
    )(_multiply(_dtype))


def _queue(f):
    return _pointer(f, _copies) + _thread(f) * _copies[0].nbytes


@_define("cp_async_cg_shared_global", VOID, PTR, PTR, I32)
def _(f, shared, source, size):
    queue, size, target = _queue(f), size.cast("zext", I64), f.call(PTR, "sim_at", shared, 16, 16)
    target.store(f.value(-1, I64.vector(2)))
    queue.store(queue.load() + 1)
    for index, word in enumerate((target, f.call(PTR, "sim_at", source, size, 16), size, queue.word(1))):
        (queue + queue.load() * 32 + index * 8).store(word)


_define("cp_async_commit_group", VOID)(lambda f: (_queue(f) + 8).store(_queue(f).word(1) + 1))


@_define("cp_async_wait_group", VOID, I64)
def _(f, but):
    queue, kept, byte = _queue(f), f.variable(0), Type("i8")
    for index in f.range(1, queue.load() + 1):
        copy = queue + index * 32
        for lands in f.branch(copy.word(3) < queue.word(1) - but):
            if lands:
                copy.word(0, PTR).store(f.value(0, I64.vector(2)))
                for offset in f.range(copy.word(2)):
                    (copy.word(0, PTR) + offset).store((copy.word(1, PTR) + offset).load(byte))
            else:
                kept.set(kept.get() + 1)
                (queue + kept.get() * 32).store(copy.load(I64.vector(4)))
    queue.store(kept.get())


@_define("thread", VOID)
def _(f):
    f.call(VOID, _word(f, state, START).load(PTR), _word(f, state, PARAMETERS).load(PTR))
    _word(f, _waits, _thread(f)).store(DONE)


@_define("block_without_waits", VOID)
def _(f):
    for thread in f.range(_word(f, state, THREADS).load()):
        _word(f, state, THREAD).store(thread)
        f.call(VOID, "sim_thread")


@_define("block", VOID)
def _(f):
    threads, home, live = _word(f, state, THREADS).load(), _pointer(f, _contexts[-1]), f.variable(1)
    for thread in f.range(threads):
        context = _pointer(f, _contexts) + thread * CONTEXT
        f.call(I32, _pointer(f, _libc.getcontext), context)
        for index, word in ((1, home), (2, _pointer(f, _stacks) + thread * STACK), (4, STACK)):
            (context + index * 8).store(word)
        f.call(VOID, _pointer(f, _libc.makecontext), context, f.address_of("sim_thread"), 0)
        _word(f, _waits, thread).store(RUNNABLE)
    for _ in f.repeat(lambda: live.get() > 0):
        live.set(0)
        for first in f.range(0, threads, 32):
            waiting = f.variable(32)
            for _ in f.repeat(lambda: equal(waiting.get(), 32)):
                waiting.set(0)
                for thread in f.range(first, first + 32):
                    for _ in f.when(_word(f, _waits, thread).load() < DONE):
                        _word(f, state, THREAD).store(thread)
                        f.call(
                            I32,
                            _pointer(f, _libc.swapcontext),
                            home,
                            _pointer(f, _contexts) + thread * CONTEXT,
                        )
                        wait = _word(f, _waits, thread).load()
                        waiting.set(waiting.get() + equal(wait, AT_WARP).cast("zext", I64))
                        live.set(live.get() + equal(wait, AT_BARRIER).cast("zext", I64))
            for _ in f.when(waiting.get() > 0):
                _word(f, state, FAULT).store(DIVERGED)
                f.finish()
        for _ in f.when(live.get() % threads > 0):  # some threads passed a barrier by
            _word(f, state, FAULT).store(DIVERGED)
            f.finish()


def _loaded(ir, opt_level):
    """The product's own loader refuses code that refers to outside symbols."""
    target = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target, use_lmm=False)
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine.object_code(ir, cpus.host(), opt_level)))
    engine.finalize_object()
    return engine


_runtime = _loaded(str(_unit), 2)
_DECLARATIONS = "\n".join(f"declare {head}" for head in re.findall(r"^define (.*) #0", str(_unit), re.M))
for _name in re.findall(r"@(\w+)", _DECLARATIONS):
    llvm.add_symbol(_name, _runtime.get_function_address(_name))


def _checked(match):
    head, type, pointer, alignment = match.group("head", "type", "pointer", "alignment")
    lanes, scalar = re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", type).groups()
    size, name = int(lanes or 1) * Type(scalar).bits // 8, f"%at{match.start()}"
    check = f"  {name} = call ptr @sim_at(ptr {pointer}, i64 {size}, i64 {alignment})"
    return f"{check}\n{head}, ptr {name}, align 1"


def _instruction(match):
    name, _, rest = match[1].partition(" ")
    operands = f"i64 {rest}" if name == "cp.async.wait_group" else match[2]
    operands += ", i32 16" * rest.endswith("], 16")
    return f"@sim_{name.replace('.', '_')}({operands})"


def _for_cpu(ir):
    ir = ir.replace("nvptx64-nvidia-cuda", cpus.host().triple).replace("ptx_kernel ", "")
    ir = re.sub(r"addrspacecast ptr addrspace\(3\) @shared to ptr", "call ptr @sim_shared()", ir)
    ir = re.sub(r"^@shared.*| addrspace\(\d\)", "", ir, flags=re.M).replace("addrspacecast", "bitcast")
    ir = re.sub(r"@llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x", r"@sim_\1", ir)
    ir = re.sub(r'asm sideeffect "(.*?);", ".*?"\((.*)\) convergent', _instruction, ir)
    ir = ir.replace("@__nv_", "@")  # libdevice has the C library's functions
    access = (
        r"^(?P<head>  (?:%\w+ = load|store) (?P<type><.*?>|\w+).*), "
        r"ptr (?P<pointer>%[vp]\d+), align (?P<alignment>\d+)"
    )
    types = re.findall(r"(\w+) %p", re.search(r"@kernel\((.*?)\)", ir)[1])
    loads = "".join(
        f"  %a{i} = getelementptr ptr, ptr %all, i64 {i}\n  %b{i} = load ptr, ptr %a{i}\n"
        f"  %c{i} = load {type}, ptr %b{i}\n"
        for i, type in enumerate(types)
    )
    arguments = ", ".join(f"{type} %c{i}" for i, type in enumerate(types))
    call = f"  call void @kernel({arguments})\n"
    start = f"define void @start(ptr %all) {{\n{loads}{call}  ret void\n}}"
    return f"{re.sub(access, _checked, ir, flags=re.M)}\n{_DECLARATIONS}\n{start}", len(types)


class Kernel:
    def __init__(self, ir):
        self.most_threads, self.most_shared = int(re.search(r'maxntid"="(\d+)', ir)[1]), 48 * 1024
        (text, self.parameters), self._waits = _for_cpu(ir), " asm " in ir
        self._code = _loaded(text, 1)

    def run(self, blocks, threads, shared_bytes, words):
        """Gives a fault, or 0."""
        pointers = words.ctypes.data + 8 * np.arange(len(words))
        shared = np.empty(shared_bytes + 128, np.uint8)
        spans[SHARED] = shared.ctypes.data + -shared.ctypes.data % 128 + np.array([0, shared_bytes])
        block = ctypes.CFUNCTYPE(None)(
            _runtime.get_function_address("sim_block" if self._waits else "sim_block_without_waits")
        )
        state[BLOCKS : PARAMETERS + 1] = (
            blocks,
            threads,
            0,
            self._code.get_function_address("start"),
            pointers.ctypes.data,
        )
        for state[BLOCK] in reversed(range(blocks)):
            shared[:], _copies[:, 0], _turns[:] = 0xFF, 0, 0
            block()
        return int(state[FAULT])
