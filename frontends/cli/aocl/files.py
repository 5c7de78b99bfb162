"""Reads a benchmark file, in any of its three forms, as blocks that are each one call."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ....core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, INT32, UINT8, DType
from ....core.errors import ArgumentError, unknown

MAX_CHARACTERS, MAX_POST_OPS = 2**24, 32
STORAGE: dict[str, DType] = {
    "f32": FLOAT32,
    "bf16": BFLOAT16,
    "f16": FLOAT16,
    "s32": INT32,
    "s8": INT8,
    "u8": UINT8,
}


class Types(NamedTuple):
    name: str
    a: DType
    b: DType
    sums: DType
    c: DType


def _family(a: str, b: str, sums: str, outputs: str) -> dict[str, Types]:
    dtypes = STORAGE | {"s4": INT4}
    names = {f"{a}{b}{sums}o{c}": c for c in outputs.split()}
    return {name: Types(name, dtypes[a], dtypes[b], dtypes[sums], dtypes[c]) for name, c in names.items()}


_STAR = {
    **_family("f32", "f32", "f32", "f32"),
    **_family("bf16", "bf16", "f32", "f32 bf16"),
    **_family("u8", "s8", "s32", "s32 s8 u8 f32 bf16"),
    **_family("s8", "s8", "s32", "s32 s8 u8 f32 bf16"),
}
TYPES = _STAR | _family("bf16", "s4", "f32", "f32 bf16") | _family("f16", "f16", "f32", "f32 f16")
_DROPPED = re.compile(r"[su]8s8s16o(s16|s8|u8)")

ACTIVATIONS = ("relu", "tanh", "sigmoid", "gelu_tanh", "gelu_erf", "prelu", "swish", "clip")
_WITH_OPERAND, _SPREADS = ("bias", "matrix_add", "matrix_mul"), ("scalar", "vector")
_SETTINGS = {
    **dict.fromkeys(("scale", "zp", "pre_op_scale", "pre_op_zp"), _SPREADS),
    **dict.fromkeys(("sf_stor_type", "zp_stor_type"), ("na", *STORAGE)),
    "pre_op_scale_type": ("na", "f32", "bf16", "f16"),
}
_LETTERS = {"order": "rc", "transa": "nt", "transb": "nt", "fmtA": "npr", "fmtB": "npr"}
_FIELDS = (*_LETTERS, "m", "n", "k", "lda", "ldb", "ldc", "postops")


class Row(NamedTuple):
    copies: int
    by_columns: bool
    transpose_a: bool
    transpose_b: bool
    prepacked: bool
    m: int
    n: int
    k: int
    leading: tuple[int, ...]
    post_ops: tuple[tuple[str, DType | None], ...]  # each with its operand's dtype, if the file names one
    settings: dict[str, str]

    def stored_shapes(self) -> list[tuple[int, int]]:
        """For A, B and C: the count of lines in memory, and their length."""
        shapes = (
            (self.m, self.k, self.transpose_a),
            (self.k, self.n, self.transpose_b),
            (self.m, self.n, False),
        )
        return [
            (columns, rows) if flip != self.by_columns else (rows, columns) for rows, columns, flip in shapes
        ]


class Block(NamedTuple):
    line: int
    name: str  # of its type, as written
    types: list[Types]  # none for a type that AOCL has dropped
    rows: list[Row]


class _Line(NamedTuple):
    place: str
    number: int
    text: str

    def error(self, field: str, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.place}, line {self.number}, {field}: {problem}")

    def whole(self, field: str, text: str, least: int = 0) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
            raise self.error(
                field, f"{text[:40]!r} is not a whole number from {least} up, of at most 18 digits"
            )
        return int(text)


def read(path: Path) -> list[Block]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ArgumentError(f"{path} is not UTF-8 text") from None
    if len(text) > MAX_CHARACTERS:
        raise ArgumentError(f"{path} is above the limit of {MAX_CHARACTERS:,} characters")
    tidied = (
        re.sub(r" ?([:=,]) ?", r"\1", " ".join(line.partition("#")[0].split()))
        for line in text.lower().split("\n")
    )
    lines = (_Line(str(path), number, line) for number, line in enumerate(tidied, 1) if line)
    blocks = [_block(line, lines) for line in lines]
    if not blocks:
        raise ArgumentError(f"{path} lists no problems")
    return blocks


def _block(line: _Line, rest: Iterator[_Line]) -> Block:
    start, _, last = line.text.rpartition(" ")
    name, colon, tail = last.partition(":")
    if start:
        if not colon:
            _row(line, 1)
            raise line.error("postops", "a row that no header counts must end in TYPE:postops")
        return Block(line.number, name, _types(line, name), [_row(line._replace(text=f"{start} {tail}"), 1)])
    form, _, amount = tail.partition("=")
    if form not in ("bs", "group_count"):
        raise line.error("header", f"expected TYPE:bs=N, TYPE:group_count=G or a row, got {line.text[:60]!r}")
    types, count, rows = _types(line, name), line.whole(form, amount, 1), list[Row]()

    def following() -> _Line:
        found = next(rest, None)
        if found is None or re.match(r"\S+:(bs|group_count)=", found.text):
            raise line.error(form, f"it promises {count}, but only {len(rows)} follow")
        return found

    while len(rows) < count:
        copies = 1
        if form == "group_count":
            key, _, amount = (size := following()).text.partition("=")
            if key != "group_size":
                raise size.error("group_size", f"expected group_size=S, got {size.text[:60]!r}")
            copies = size.whole(key, amount)
        rows.append(_row(following(), copies))
    return Block(line.number, name, types, rows)


def _types(line: _Line, name: str) -> list[Types]:
    if name != "*" and name not in TYPES and not _DROPPED.fullmatch(name):
        raise line.error("type", unknown("type", name[:40], [*TYPES, "*"]))
    return list(_STAR.values()) if name == "*" else [TYPES[name]] if name in TYPES else []


def _row(line: _Line, copies: int) -> Row:
    words = line.text.split()
    if len(words) != len(_FIELDS):
        field = _FIELDS[min(len(words), len(_FIELDS) - 1)]
        raise line.error(
            field, f"a row has {len(_FIELDS)} fields ({' '.join(_FIELDS)}), and this has {len(words)}"
        )
    for (field, letters), word in zip(_LETTERS.items(), words, strict=False):
        if word not in tuple(letters):
            raise line.error(field, f"expected {' or '.join(letters)}, got {word[:40]!r}")
    m, n, k, *leading = (
        line.whole(field, word) for field, word in zip(_FIELDS[5:-1], words[5:], strict=False)
    )
    flags = words[0] == "c", words[1] == "t", words[2] == "t", words[4] == "r"
    row = Row(copies, *flags, m, n, k, tuple(leading), *_post_ops(line, words[-1]))
    for field, given, (_, length) in zip(_FIELDS[8:], leading, row.stored_shapes(), strict=False):
        if given < length:
            raise line.error(
                field, f"it must be at least {length} for this order and these sizes, got {given}"
            )
    return row


def _post_ops(line: _Line, text: str) -> tuple[tuple[tuple[str, DType | None], ...], dict[str, str]]:
    steps, settings = list[tuple[str, DType | None]](), dict[str, str]()
    for token in filter(None, text.split(",")):
        name, equals, value = token.partition("=")
        valid = ("na", *STORAGE) if name in _WITH_OPERAND else _SETTINGS.get(name, ())
        if name not in (known := ("none", "group_size", *ACTIVATIONS, *_WITH_OPERAND, *_SETTINGS)):
            raise line.error("postops", unknown("token", name[:40], known))
        if name == "group_size":
            line.whole("postops: group_size", value, 1)
        elif (equals or name in _SETTINGS) and value not in valid:
            raise line.error(
                "postops",
                unknown(f"value for {name}", value[:40], valid) if valid else f"{name} takes no value",
            )
        if name in (*ACTIVATIONS, *_WITH_OPERAND):
            steps.append((name, STORAGE.get(value)))
        elif settings.setdefault(name, value) != value:
            raise line.error("postops", f"{name} is given twice, with different values")
    if len(steps) > MAX_POST_OPS:
        raise line.error("postops", f"{len(steps)} post-ops are above the limit of {MAX_POST_OPS}")
    return tuple(steps), settings
