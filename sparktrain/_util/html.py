"""Pieces of HTML for notebooks. They escape all text, and need no script or style sheet."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

Curve = Sequence[tuple[float, float]]

_MOST_ROWS = 40
_MOST_POINTS = 300
_COLOURS = "#2b7bba", "#e8710a"
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 312, 24, 150  # of a chart's plotting area


def paragraph(text: str) -> str:
    return f'<p style="margin:4px 0;white-space:pre-wrap">{escape(text)}</p>'


def table(header: Sequence[object], rows: Iterable[Sequence[object]], *, texts: int = 0) -> str:
    """The first `texts` columns are aligned left. A long table shows only its ends."""

    def line(tag: str, values: Sequence[object]) -> str:
        styles = ["left;white-space:pre-wrap"] * texts + ["right"] * len(values)
        cells = (
            f'<{tag} style="text-align:{style}">{escape(_format(value))}</{tag}>'
            for style, value in zip(styles, values, strict=False)
        )
        return f"<tr>{''.join(cells)}</tr>"

    if len(kept := list(rows)) > _MOST_ROWS:
        kept[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [["…"] * len(header)]
    body = "".join(line("td", row) for row in kept)
    head = line("th", header)
    return f'<table style="margin-left:0"><thead>{head}</thead><tbody>{body}</tbody></table>'


def bar(done: int, total: int | None, text: str) -> str:
    """Without a total, it only shows that something is going on."""
    filled = "" if total is None else f' value="{done:d}" max="{total:d}"'
    return f'<div><progress{filled} style="width:300px"></progress> {escape(text)}</div>'


def chart(curves: Mapping[str, Curve]) -> str:
    """One or two curves over the steps, as SVG."""
    finite = {name: [xy for xy in curve if math.isfinite(xy[1])] for name, curve in curves.items()}
    if not (points := [xy for curve in finite.values() for xy in curve]):
        return ""
    (first, last), (least, most) = ((min(axis), max(axis)) for axis in zip(*points, strict=True))

    def place(x: float, y: float) -> str:
        across, up = (x - first) / (last - first or 1), (y - least) / (most - least or 1)
        return f"{_LEFT + across * (_RIGHT - _LEFT):.1f},{_BOTTOM - up * (_BOTTOM - _TOP):.1f}"

    parts = [
        f'<path d="M{_LEFT},{_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#999"/>',
        _label(_LEFT - 6, _TOP + 4, _format(most), "end"),
        _label(_LEFT - 6, _BOTTOM + 4, _format(least), "end"),
        _label(_LEFT, _BOTTOM + 16, f"step {first:,.0f}", "start"),
        _label(_RIGHT, _BOTTOM + 16, f"{last:,.0f}", "end"),
    ]
    legends = (_LEFT, "start"), (_RIGHT, "end")
    for (name, curve), colour, (x, anchor) in zip(finite.items(), _COLOURS, legends, strict=False):
        if curve:
            # The last point comes twice, so that a single one shows as a dot.
            thinned = [*curve[:: len(curve) // _MOST_POINTS + 1], curve[-1]]
            parts += [
                f'<polyline points="{" ".join(place(*xy) for xy in thinned)}" fill="none" '
                f'stroke="{colour}" stroke-width="2" stroke-linecap="round"/>',
                _label(x, _TOP - 10, f"{name} {_format(curve[-1][1])}", anchor, colour),
            ]
    size = f'width="{_RIGHT + 16}" height="{_BOTTOM + 22}"'
    return f'<svg {size} role="img" font-size="11" style="display:inline">{"".join(parts)}</svg>'


def _format(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def _label(x: int, y: int, text: str, anchor: str, colour: str = "currentColor") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'
