"""Shortens lists of names for explanations and reports."""

from collections import Counter


def counted(ops: list[str]) -> list[str]:
    return [op if count == 1 else f"{op} x{count}" for op, count in Counter(ops).items()]
