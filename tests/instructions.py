"""Other CPUs' code on this one: reading its assembly, and running it with dot instructions spelled out."""

import itertools
import re

SPILL = r"mm\d+, .*\(%rsp\)|str\s+q\d+, \[sp"

# From the makers' manuals: whether each of the two factors is signed, or that they are bfloat16.
_FACTORS = {
    "vpdpbusd": ("zext", "sext"),
    "pmadd.ub.sw|pmaddubs.w": ("zext", "sext"),
    "pmadd.wd|pmaddw.d": ("sext", "sext"),
    "sdot": ("sext", "sext"),
    "udot": ("zext", "zext"),
    "dpbf16ps": ("bfloat", "bfloat"),
}
_VECTOR = r"<(\d+) x (\w+)>"


def hottest_loop(assembly, instruction):
    assembly = re.sub(r"\n\s*(#|//)(NO_)?APP", "", assembly)
    loops = re.findall(r"^(\.?LBB\w+):((?:\n[^.L].*)*?\n\s+(?:j\w+|b\.\w+)\s+\1)$", assembly, re.MULTILINE)
    return max((body for _, body in loops), key=lambda body: len(re.findall(instruction, body)))


def portable(ir):
    """The same, with no instruction that only some CPUs have."""
    ir = re.sub(r'target triple = ".*"|"tune-cpu"="[^"]*"', "", ir)
    ir = re.sub(r'call (<[^>]+>) asm sideeffect "", "=v,0"\((.*)\)', r"bitcast \2 to \1", ir)
    numbers = itertools.count()
    pattern = rf"  (%\w+) = call {_VECTOR} @llvm\.(?:x86|aarch64)\.(\S+)\((.*)\)"
    return re.sub(pattern, lambda call: _spelled_out(f"%dot{next(numbers)}", *call.groups()), ir)


def _spelled_out(name, result, lanes, scalar, instruction, arguments):
    """Each lane gets the sum of the products that lie within it."""
    kinds = next(kinds for names, kinds in _FACTORS.items() if re.search(names, instruction))
    *total, left, right = arguments.split(", ")
    count, real = int(re.match(_VECTOR, left)[1]), scalar == "float"
    wide, narrow = (f"<{size} x {'float' if real else 'i32'}>" for size in (count, lanes))
    lines = []
    for side, factor, kind in zip("xy", (left, right), kinds, strict=True):
        if not real:
            lines.append(f"{name}{side} = {kind} {factor} to {wide}")
            continue
        lines += [
            f"{name}{side}0 = bitcast {factor} to <{count} x i16>",
            f"{name}{side}1 = zext <{count} x i16> {name}{side}0 to <{count} x i32>",
            f"{name}{side}2 = shl <{count} x i32> {name}{side}1, splat (i32 16)",
            f"{name}{side} = bitcast <{count} x i32> {name}{side}2 to {wide}",
        ]
    lines.append(f"{name}p = {'f' * real}mul {wide} {name}x, {name}y")
    running, depth = total[0] if total else f"{narrow} zeroinitializer", count // int(lanes)
    for step in range(depth):
        mask = ", ".join(f"i32 {lane}" for lane in range(step, count, depth))
        lines.append(f"{name}t{step} = shufflevector {wide} {name}p, {wide} poison, <{lanes} x i32> <{mask}>")
        lines.append(f"{name}s{step} = {'f' * real}add {running}, {name}t{step}")
        running = f"{narrow} {name}s{step}"
    if scalar == "i16":
        for function, bound in (("smin", 32767), ("smax", -32768)):
            lines.append(
                f"{name}{function} = call {narrow} "
                f"@llvm.{function}.v{lanes}i32({running}, {narrow} splat (i32 {bound}))"
            )
            running = f"{narrow} {name}{function}"
    lines.append(f"{result} = {'trunc' if scalar == 'i16' else 'bitcast'} {running} to <{lanes} x {scalar}>")
    return "\n".join(f"  {line}" for line in lines)
