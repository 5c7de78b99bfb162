"""The graph as SVG."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...core.timing import duration
from ..counting import counted
from ..implementation import provider_of
from .layout import BOX_HEIGHT, BOX_WIDTH, CAPTION, FRAME_MARGIN, PORT_ROW, TIME_WIDTH, Layout
from .markup import Markup, join, tag
from .profile import Profile
from .providers import Palette
from .wording import shortened

if TYPE_CHECKING:
    from ..explanation import Decision

_LETTER = 7.25  # the width of one, in the 12px monospace font
_PADDING = 12
_LETTERS_IN_BOX = int((BOX_WIDTH - 2 * _PADDING) / _LETTER)
_PORT_HEIGHT, _PORT_INSET, _PORT_GAP, _MOST_PORTS = 19, 44, 6, 4


def drawing(nodes: list[Decision], layout: Layout, profile: Profile, palette: Palette) -> Markup:
    parts = [_arrowhead("arrow"), _arrowhead("traced-arrow"), *_frames(layout)]
    for at, node in enumerate(nodes):
        top, colour = layout.tops[at], palette.css_class(provider_of(node.chosen))
        parts += [_edge(layout.edge(source, at)) for source in node.reads]
        parts += _ports(node.inputs, layout.left, top - PORT_ROW, top - PORT_ROW + _PORT_HEIGHT, top)
        bottom = top + BOX_HEIGHT
        port_top = bottom + PORT_ROW - _PORT_HEIGHT
        parts += _ports(node.outputs, layout.left, port_top, bottom, port_top)
        parts.append(_box(node, layout.left, top, colour))
        step = profile.step_of[at]
        if step.seconds is not None and at == step.members[0]:
            parts.append(_time(step.seconds, profile, layout.right + 2 * FRAME_MARGIN, top, colour))
    # Screen readers get all of this from the buttons and cards that lie over it.
    return tag("svg", *parts, class_="graph", width=layout.width, height=layout.height, aria_hidden="true")


def trace(at: int, node: Decision, layout: Layout) -> Markup:
    """A node's own edges again, to lay over the drawing while it is selected."""
    ends = [*((source, at) for source in node.reads), *((at, reader) for reader in layout.readers[at])]
    return tag(
        "svg", *(tag("path", d=layout.edge(*pair)) for pair in ends), class_="trace", aria_hidden="true"
    )


def _arrowhead(name: str) -> Markup:
    size = {"markerWidth": 7, "markerHeight": 8, "refX": 6, "refY": 4}
    head = tag("path", d="M0 0L7 4L0 8z")
    return tag("marker", head, id=name, orient="auto", markerUnits="userSpaceOnUse", **size)


def _edge(path: str) -> Markup:
    return tag("path", class_="edge", d=path)


def _frames(layout: Layout) -> Iterator[Markup]:
    left, width = layout.left - FRAME_MARGIN, BOX_WIDTH + 2 * FRAME_MARGIN
    for top, bottom, count in layout.frames:
        outline = tag("rect", x=left, y=top, width=width, height=bottom - top, rx=11)
        caption = tag("text", f"{count} nodes, one step", x=layout.right - 4, y=top + CAPTION - 2)
        yield tag("g", outline, caption, class_="step")


def _box(node: Decision, left: int, top: int, colour: str) -> Markup:
    """It is an `svg` of its own, which clips letters that are wider than the font's."""
    implementation = shortened(node.chosen.partition(".")[2], _LETTERS_IN_BOX // 2)
    ops = shortened(" + ".join([node.op, *counted(node.fused)]), _LETTERS_IN_BOX - len(implementation) - 1)
    content = join(
        tag("rect", x=0.5, y=0.5, width=BOX_WIDTH - 1, height=BOX_HEIGHT - 1, rx=7),
        tag("text", shortened(node.name, _LETTERS_IN_BOX), x=_PADDING, y=19, class_="name"),
        tag("text", ops, x=_PADDING, y=36, class_="ops"),
        tag("text", implementation, x=BOX_WIDTH - _PADDING, y=36, class_="provider"),
    )
    return tag("svg", content, x=left, y=top, width=BOX_WIDTH, height=BOX_HEIGHT, class_=f"box {colour}")


def _ports(names: list[str], left: int, top: int, arrow_from: int, arrow_to: int) -> Iterator[Markup]:
    """An input is drawn again at each reader, which spares an edge as long as the graph."""
    if len(names) > _MOST_PORTS:
        names = [*names[: _MOST_PORTS - 1], f"+{len(names) - _MOST_PORTS + 1}"]
    x = left + _PORT_INSET
    for name in names:
        room = (BOX_WIDTH - _PORT_INSET) / len(names) - _PORT_GAP
        text = shortened(name, int((room - 2 * _PADDING) / _LETTER))
        width = round(len(text) * _LETTER) + 2 * _PADDING
        outline = tag("rect", x=0.5, y=0.5, width=width - 1, height=_PORT_HEIGHT - 1, rx=9)
        label = tag("text", text, x="50%", y=13)
        yield tag("svg", outline, label, x=x, y=top, width=width, height=_PORT_HEIGHT, class_="port")
        yield _edge(f"M{x + width // 2} {arrow_from}V{arrow_to}")
        x += width + _PORT_GAP


def _time(seconds: float, profile: Profile, left: int, top: int, colour: str) -> Markup:
    length = max(1, TIME_WIDTH * seconds / profile.longest) if seconds else 0
    figure = tag("text", duration(seconds), x=left, y=top + 19)
    return tag("g", figure, tag("rect", x=left, y=top + 27, width=length, height=8), class_=f"time {colour}")
