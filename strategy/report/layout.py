"""Where things go in the drawing, in pixels.

Boxes stand in one column, in the order in which they run. An edge to the next box goes straight down, and
any other takes a lane to the left of the column. So no edge can meet a box, and one pass places everything.
"""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..explanation import Decision
    from .profile import Profile

BOX_WIDTH, BOX_HEIGHT = 400, 46
PORT_ROW = 32  # for the graph's inputs above a box, or its outputs below
CAPTION, FRAME_MARGIN = 18, 7  # of the frame round a step with several members
TIME_WIDTH = 84
_GAP, _MARGIN = 18, 10
_ARROW_ROOM, _LANE_WIDTH, _WIDEST_GUTTER, _BEND = 14, 11, 132, 7
_STRAIGHT_INSET = 22


class Layout:
    def __init__(self, nodes: list[Decision], profile: Profile) -> None:
        self.readers: list[list[int]] = [[] for _ in nodes]
        for at, node in enumerate(nodes):
            for source in node.reads:
                self.readers[source].append(at)
        self._lanes = _lanes(self.readers)
        lane_count = max(self._lanes.values(), default=-1) + 1
        self._lane_width = min(_LANE_WIDTH, _WIDEST_GUTTER / max(lane_count, 1))
        self.left = _MARGIN + (round(lane_count * self._lane_width) + _ARROW_ROOM if lane_count else 0)
        self.right = self.left + BOX_WIDTH
        self.width = self.right + _MARGIN + (TIME_WIDTH + _MARGIN) * profile.timed

        self.tops: list[int] = []
        self.frames: list[tuple[int, int, int]] = []  # top, bottom and number of members
        y = _MARGIN
        for step in profile.steps:
            start, framed = y, len(step.members) > 1
            y += (CAPTION + FRAME_MARGIN) * framed
            for at in step.members:
                y += PORT_ROW * bool(nodes[at].inputs)
                self.tops.append(y)
                y += BOX_HEIGHT + PORT_ROW * bool(nodes[at].outputs) + _GAP
            if framed:
                y += FRAME_MARGIN
                self.frames.append((start, y - _GAP, len(step.members)))
        self.height = y

    def edge(self, source: int, reader: int) -> str:
        """As SVG path data."""
        if reader == source + 1:
            return f"M{self.left + _STRAIGHT_INSET} {self.tops[source] + BOX_HEIGHT}V{self.tops[reader]}"
        x = round(_MARGIN + self._lanes[source] * self._lane_width)
        leaves, arrives = self.tops[source] + BOX_HEIGHT * 3 // 4, self.tops[reader] + BOX_HEIGHT // 4
        return (
            f"M{self.left} {leaves}H{x + _BEND}q-{_BEND} 0 -{_BEND} {_BEND}"
            f"V{arrives - _BEND}q0 {_BEND} {_BEND} {_BEND}H{self.left}"
        )


def _lanes(readers: list[list[int]]) -> dict[int, int]:
    """A result holds a lane until its last reader. The outermost free one, so that later ones nest inside."""
    lanes, free, held = dict[int, int](), list[int](), list[tuple[int, int]]()
    for at, its_readers in enumerate(readers):
        while held and held[0][0] <= at:
            heapq.heappush(free, heapq.heappop(held)[1])
        if its_readers and its_readers[-1] > at + 1:
            lanes[at] = heapq.heappop(free) if free else len(held)
            heapq.heappush(held, (its_readers[-1], lanes[at]))
    return lanes
