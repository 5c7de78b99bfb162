"""Puts the page together."""

from __future__ import annotations

import base64
import hashlib
from html import escape
from typing import TYPE_CHECKING

from .cards import button, card
from .drawing import drawing, trace
from .layout import Layout
from .markup import Markup, join, start_tag, tag
from .profile import Profile
from .providers import Palette
from .style import stylesheet
from .summary import summary

if TYPE_CHECKING:
    from ..explanation import Decision, Explanation

_HINT = "Nodes run from top to bottom. Click one, or use the arrow keys, to see its candidates."
_FRAME_STYLE = "width:100%;height:720px;box-sizing:border-box;border:1px solid #8886;resize:vertical"


def page(explanation: Explanation) -> str:
    """A whole HTML document, which has no script and fetches nothing."""
    nodes = explanation.nodes
    profile, palette = Profile(nodes), Palette(node.chosen for node in nodes)
    layout = Layout(nodes, profile)
    body = tag(
        "body",
        summary(explanation, profile, palette),
        tag("p", _HINT if nodes else "This graph has nothing to compute.", id="hint"),
        _graph(nodes, layout, profile, palette),
    )
    head = _head(f"stratagemm: plan for {explanation.target}", stylesheet(layout))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def embedded(explanation: Explanation) -> str:
    """For a notebook's cell. The frame keeps the page's styles, ids and selection to itself."""
    source = escape(page(explanation))
    return f'<iframe title="stratagemm report" sandbox="" style="{_FRAME_STYLE}" srcdoc="{source}"></iframe>'


def _head(title: str, css: str) -> Markup:
    digest = base64.b64encode(hashlib.sha256(css.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return tag(
        "head",
        start_tag("meta", charset="utf-8"),
        start_tag("meta", http_equiv="Content-Security-Policy", content=policy),
        start_tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(css)),
    )


def _graph(nodes: list[Decision], layout: Layout, profile: Profile, palette: Palette) -> Markup:
    first_contest = next((at for at, node in enumerate(nodes) if len(node.candidates) > 1), 0)
    selections = [
        join(
            button(at, node, selected=at == first_contest),
            trace(at, node, layout),
            card(at, nodes, layout.readers[at], profile, palette),
        )
        for at, node in enumerate(nodes)
    ]
    return tag("main", drawing(nodes, layout, profile, palette), *selections, aria_describedby="hint")
