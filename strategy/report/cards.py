"""Each node's details, and the button over its box that shows them.

The buttons are radio buttons, which keep a selection and follow the arrow keys with no script. Links to
fragments would not do: in a `srcdoc` frame they resolve against the notebook's address and load that.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ...core.timing import duration
from ..counting import counted
from ..implementation import provider_of
from .markup import Markup, bar, join, start_tag, table, tag
from .profile import Profile
from .providers import Palette
from .wording import plural, shortened

if TYPE_CHECKING:
    from ..explanation import Candidate, Decision

_LONGEST_MENTION = 60  # a name is given in full only once, so that the page's size stays linear


def button_id(at: int) -> str:
    return f"node{at}"


def link(at: int, text: str) -> Markup:
    return tag("label", text, for_=button_id(at))


def button(at: int, node: Decision, selected: bool) -> Markup:
    label = f"{shortened(node.name, _LONGEST_MENTION)}, {node.chosen}"
    state = {"checked": ""} if selected else {}
    return start_tag("input", type="radio", name="node", id=button_id(at), aria_label=label, **state)


def card(at: int, nodes: list[Decision], readers: list[int], profile: Profile, palette: Palette) -> Markup:
    def links(positions: list[int]) -> list[Markup]:
        return [link(other, shortened(nodes[other].name, _LONGEST_MENTION)) for other in positions]

    node = nodes[at]
    facts: dict[str, list[str]] = {
        "Op": [node.op, node.signature],
        "Fused": counted(node.fused),
        "Reads": [*node.inputs, *links(node.reads)],
        "Feeds": [*node.outputs, *links(readers)],
        "Step": _step(at, profile),
    }
    rows = [
        join(tag("dt", term), tag("dd", *(tag("span", value) for value in values)))
        for term, values in facts.items()
        if values
    ]
    provider = provider_of(node.chosen)
    return tag(
        "article",
        tag("header", tag("h2", node.name), palette.badge(provider)),
        tag("dl", *rows),
        _candidates(tuple(node.candidates)),
        class_=palette.css_class(provider),
    )


def _step(at: int, profile: Profile) -> list[str]:
    members, seconds = profile.step_of[at]
    timing = [] if seconds is None else [f"{duration(seconds)}, {profile.share(seconds):.1%} of the time"]
    return timing + [f"shared with {plural(len(members) - 1, 'other node')}"] * (len(members) > 1)


@functools.lru_cache(256)  # a model's layers repeat a few selections
def _candidates(candidates: tuple[Candidate, ...]) -> Markup:
    times = [candidate.seconds for candidate in candidates if candidate.seconds is not None]
    rows = []
    for candidate in candidates:
        cells = [
            tag("td", tag("code", candidate.name), tag("p", candidate.reason)),
            tag("td", candidate.status),
            tag("td", str(candidate.priority)),
        ]
        if candidate.seconds is not None:
            cells.append(tag("td", duration(candidate.seconds), bar(candidate.seconds / (max(times) or 1))))
        elif times:
            cells.append(tag("td"))
        rows.append(tag("tr", *cells, class_=candidate.status))
    return table(["Candidate", "Status", "Priority", *["Tuned"] * bool(times)], rows, "candidates")
