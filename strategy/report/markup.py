"""Builds HTML and SVG in which every plain string stays text."""

import functools
from html import escape

from ...graph.ir import display


class Markup(str):
    """Already escaped."""


def join(*children: str) -> Markup:
    return Markup("".join(map(_escaped, children)))


def start_tag(name: str, /, **attributes: str | float) -> Markup:
    """For an element that has no content and no end tag."""
    return Markup(f"<{name}{_attributes(attributes)}>")


def tag(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """Among the attributes, `class_` gives `class`, and `aria_label` gives `aria-label`."""
    return Markup(f"<{name}{_attributes(attributes)}>{''.join(map(_escaped, children))}</{name}>")


def table(headings: list[str], rows: list[Markup], kind: str) -> Markup:
    head = tag("tr", *(tag("th", heading, scope="col") for heading in headings))
    return tag("table", tag("thead", head), tag("tbody", *rows), class_=kind)


def bar(share: float) -> Markup:
    return tag("svg", tag("rect", width=f"{share:.1%}", height="100%"), class_="bar", aria_hidden="true")


def _escaped(text: str) -> str:
    return text if isinstance(text, Markup) else escape(display(text))


def _attributes(attributes: dict[str, str | float]) -> str:
    return "".join(map(_attribute, attributes, attributes.values(), strict=True)) if attributes else ""


@functools.lru_cache(256)  # most repeat from node to node
def _attribute(key: str, value: str | float) -> str:
    text = escape(display(value)) if isinstance(value, str) else round(value, 2)
    return f' {key.rstrip("_").replace("_", "-")}="{text}"'
