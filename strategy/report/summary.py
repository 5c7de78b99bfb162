"""The top of the page: the target, who serves how much of the graph, and the notes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ...core.timing import duration
from ..implementation import provider_of
from .cards import link
from .markup import Markup, bar, table, tag
from .profile import Profile
from .providers import Palette, description
from .wording import plural

if TYPE_CHECKING:
    from ..explanation import Explanation


def summary(explanation: Explanation, profile: Profile, palette: Palette) -> Markup:
    totals = f"{plural(len(explanation.nodes), 'node')} in {plural(len(profile.steps), 'step')}"
    return tag(
        "header",
        tag("h1", "Plan for ", tag("code", explanation.target)),
        tag("p", totals + f", {duration(profile.total)} in all" * profile.timed),
        tag("div", *_tables([node.chosen for node in explanation.nodes], profile, palette), class_="tables"),
        tag("ul", *(tag("li", note) for note in explanation.notes)),
    )


def _tables(chosen: list[str], profile: Profile, palette: Palette) -> list[Markup]:
    def row(provider: str, members: list[int], *label: str) -> Markup:
        seconds = sum(map(profile.seconds_of, members))
        share = profile.share(seconds) if profile.timed else len(members) / len(chosen)
        figures = [f"{len(members):,}", *[duration(seconds)] * profile.timed, f"{share:.0%}", bar(share)]
        cells = [tag("td", *label), *(tag("td", figure) for figure in figures)]
        return tag("tr", *cells, class_=palette.css_class(provider))

    by_provider = [
        row(provider, members, palette.badge(provider), tag("small", description(provider)))
        for provider, members in _largest_first(map(provider_of, chosen), profile)
    ]
    by_implementation = [
        row(provider_of(name), members, link(max(members, key=profile.seconds_of), name))
        for name, members in _largest_first(chosen, profile)
    ]
    headings = ["Nodes", "Time", "Of time", ""] if profile.timed else ["Nodes", "Of nodes", ""]
    return [
        table([title, *headings], rows, "shares")
        for title, rows in (("Provider", by_provider), ("Implementation", by_implementation))
        if rows
    ]


def _largest_first(keys: Iterable[str], profile: Profile) -> list[tuple[str, list[int]]]:
    """The positions of each key, by their time and then their number."""
    groups: dict[str, list[int]] = {}
    for at, key in enumerate(keys):
        groups.setdefault(key, []).append(at)
    return sorted(groups.items(), key=lambda item: (-sum(map(profile.seconds_of, item[1])), -len(item[1])))
