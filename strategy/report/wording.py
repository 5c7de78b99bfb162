"""Names and counts, as the page spells them."""

from ...graph.ir import display


def shortened(name: str, most: int) -> str:
    """Cut in the middle, since both ends of a path like `/encoder/layer.3/.../MatMul` tell nodes apart."""
    text, head = display(name), (most - 1) // 2
    return text if len(text) <= most else f"{text[:head]}…{text[head + 1 - most :]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
