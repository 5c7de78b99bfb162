"""The page's CSS."""

from .cards import button_id
from .layout import BOX_HEIGHT, BOX_WIDTH, Layout
from .providers import HUES

_NARROWEST_CARD = 400  # with the margins round it

_FIXED = """
:root {
  color-scheme: light dark;
  --page: #fff; --panel: #f6f7f9; --text: #1b1f27; --muted: #5a6372; --rule: #dde1e7; --edge: #8790a0;
  --tint: 96.5% .022; --solid: 63% .14; --ink: 44% .12;
  --mono: ui-monospace, Menlo, "DejaVu Sans Mono", Consolas, monospace;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #14171c; --panel: #1c2027; --text: #e5e8ee; --muted: #a0a9b8; --rule: #323844; --edge: #717b8c;
    --tint: 27% .04; --solid: 66% .13; --ink: 83% .1;
  }
}
* { box-sizing: border-box; margin: 0; }
body {
  max-width: 1240px; margin: auto; padding: 20px 24px;
  background: var(--page); color: var(--text); font: 14px/1.45 system-ui, sans-serif;
}
code, label, h2, dd, .badge { font: 12px/1.6 var(--mono); }
h1, h2, li, dd, td:first-child { overflow-wrap: anywhere; white-space: pre-wrap; }
h1 { font-size: 20px; }
h1 code { font: 600 18px var(--mono); }
p, small, th, dt { color: var(--muted); }
ul { padding-left: 18px; }
label { cursor: pointer; text-decoration: underline var(--edge); text-underline-offset: 3px; }
label:hover { text-decoration-color: currentColor; }
#hint { margin: 14px 0 6px; padding-top: 12px; border-top: 1px solid var(--rule); font-size: 13px; }

table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th { font-size: 12px; font-weight: 500; }
th, td { padding: 3px 0 3px 14px; text-align: right; white-space: nowrap; }
th:first-child, td:first-child { width: 100%; padding-left: 0; text-align: left; }
td { border-top: 1px solid var(--rule); }
.tables { display: flex; flex-wrap: wrap; align-items: start; gap: 12px 40px; margin: 12px 0; }
.shares { flex: 1 1 380px; }
.shares small { margin-left: 8px; font-size: 12px; }
.bar { display: block; width: 64px; height: 8px; background: var(--rule); }
.bar rect, .time rect { fill: oklch(var(--solid) var(--hue)); }
.badge {
  padding: 1px 7px; border: 1px solid oklch(var(--solid) var(--hue)); border-radius: 5px;
  background: oklch(var(--tint) var(--hue)); color: oklch(var(--ink) var(--hue)); font-weight: 600;
}

main { position: relative; display: grid; grid-template-columns: auto minmax(0, 1fr); column-gap: 16px; }
.graph { grid-area: 1 / 1; }
.graph text { font: 12px var(--mono); fill: var(--text); white-space: pre; }
.box rect { fill: oklch(var(--tint) var(--hue)); stroke: oklch(var(--solid) var(--hue)); }
.box .name { font-weight: 600; }
.box .ops { fill: var(--muted); }
.box .provider { fill: oklch(var(--ink) var(--hue)); font-weight: 600; text-anchor: end; }
.port rect { fill: var(--page); stroke: var(--edge); }
.port text { text-anchor: middle; }
.step rect { fill: var(--panel); stroke: var(--edge); stroke-dasharray: 4 3; }
.step text { fill: var(--muted); font-family: inherit; text-anchor: end; }
.edge { fill: none; stroke: var(--edge); stroke-width: 1.25; marker-end: url(#arrow); }
#arrow { fill: var(--edge); }
#traced-arrow { fill: var(--text); }
.trace { position: absolute; top: 0; left: 0; overflow: visible; pointer-events: none; }
.trace path { fill: none; stroke: var(--text); stroke-width: 1.75; marker-end: url(#traced-arrow); }

input { position: absolute; appearance: none; background: none; border-radius: 7px; cursor: pointer; }
input { scroll-margin: 25vh 0 50vh; }
input:hover { border: 2px solid var(--edge); }
input:checked { border: 2px solid var(--text); }
input:focus-visible { outline: 2px solid var(--text); outline-offset: 2px; }
.trace, article { display: none; }
input:checked + .trace, input:checked + .trace + article { display: block; }

article {
  grid-area: 1 / 2; align-self: start; position: sticky; top: 10px; z-index: 1;
  max-height: calc(100vh - 20px); overflow: auto; margin-top: 10px; padding: 12px 16px;
  background: var(--panel); border: 1px solid var(--rule); border-radius: 9px;
}
article header { display: flex; align-items: start; justify-content: space-between; gap: 12px; }
article .badge { max-width: 50%; overflow: auto; flex: none; }
h2, dd { max-height: 9.6em; overflow: auto; }
h2 { font-size: 14px; font-weight: 600; }
dl { display: grid; grid-template-columns: auto 1fr; gap: 2px 14px; margin: 8px 0 10px; }
dt { font-size: 12px; line-height: 1.6; }
dd { display: flex; flex-wrap: wrap; column-gap: 16px; }
.candidates { width: 100%; }
.candidates td { vertical-align: baseline; }
.candidates p { font-size: 12px; }
.candidates tr:not(.chosen) rect { fill: var(--edge); }
.chosen td, .chosen code { color: oklch(var(--ink) var(--hue)); font-weight: 600; }
.chosen p { color: var(--text); font-weight: 400; }
.rejected { color: var(--muted); }
"""

# With no room beside the drawing, the card keeps to the bottom of the window. The one that is open at first
# waits below the drawing until it is asked for, or it would hide a small graph.
_NARROW = """
body { padding: 12px; }
main, .graph { display: block; }
article { top: auto; bottom: 0; max-height: 45vh; box-shadow: 0 -3px 14px #0003; }
input[checked]:not(:focus) + .trace + article:not(:hover) { position: static; }
"""


def stylesheet(layout: Layout) -> str:
    """It holds the buttons' places too, since the page's policy forbids `style` attributes."""
    return "".join(
        [
            _FIXED,
            f"@media (max-width: {layout.width + _NARROWEST_CARD}px) {{{_NARROW}}}\n",
            *(f".hue{hue} {{ --hue: {hue}; }}\n" for hue in HUES),
            f"input {{ left: {layout.left}px; width: {BOX_WIDTH}px; height: {BOX_HEIGHT}px; }}\n",
            *(f"#{button_id(at)} {{ top: {top}px; }}\n" for at, top in enumerate(layout.tops)),
        ]
    )
