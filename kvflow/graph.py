"""The life cycle's table as a picture: Mermaid, DOT or SVG."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from kvflow.lifecycle import INITIAL, TABLE, Edge, State
from kvflow.stats import Stats

_INK, _MUTED, _FAILURE = "#1f2933", "#616e7c", "#c0392b"
FILLS = {
    State.SUSPENDED: "#fde9b8",
    State.PREFILL: "#cfe3fb",
    State.DECODE: "#c9ecd7",
    State.DRAINING: "#e6d9f5",
    State.RELEASED: "#e4e7eb",
}

# The SVG is laid out by hand, so that it needs no Graphviz.
_WIDTH, _HEIGHT, _BOX_WIDTH, _BOX_HEIGHT = 860, 490, 132, 56
_CENTRES = {
    State.PREFILL: (86, 140),
    State.SUSPENDED: (430, 140),
    State.DECODE: (774, 140),
    State.DRAINING: (430, 320),
    State.RELEASED: (430, 446),
}
# By source, destination and failure: the arrow's path, and its label's x, y and anchor.
_ROUTES = {
    ("suspended", "prefill", False): ("M364 130H154", 258, 106, "middle"),
    ("suspended", "decode", False): ("M496 130H706", 602, 106, "middle"),
    ("prefill", "suspended", False): ("M152 150H362", 258, 168, "middle"),
    ("decode", "suspended", False): ("M708 150H498", 602, 168, "middle"),
    ("prefill", "decode", False): ("M86 112V68q0-18 18-18H756q18 0 18 18V110", 430, 26, "middle"),
    ("suspended", "draining", False): ("M418 168V290", 408, 228, "end"),
    ("suspended", "draining", True): ("M442 168V290", 452, 228, "start"),
    ("prefill", "draining", False): ("M98 168V292q0 18 18 18H362", 236, 286, "middle"),
    ("prefill", "draining", True): ("M74 168V300q0 30 30 30H362", 236, 348, "middle"),
    ("decode", "draining", False): ("M762 168V292q0 18-18 18H498", 624, 286, "middle"),
    ("decode", "draining", True): ("M786 168V300q0 30-30 30H498", 624, 348, "middle"),
    ("draining", "released", False): ("M430 348V416", 440, 380, "start"),
}


@attrs.frozen
class _Arrow:
    """The edges that differ only in their event."""

    source: State
    edge: Edge
    events: str
    idle: bool

    @property
    def action(self) -> str:
        call = f"{self.edge.handler}()"
        return f"if {self.edge.condition}: {call}" if self.edge.condition else call


@attrs.frozen(repr=False)
class StateGraph:
    """With `stats`, it shows the requests in each state and the traffic on each edge.

    Failure edges are dashed and red. A notebook shows the SVG, and `print` gives the Mermaid.
    """

    stats: Stats | None = None

    def _arrows(self) -> Iterator[_Arrow]:
        merged: dict[tuple[State, Edge], list[str]] = {}
        for edge in TABLE:
            for source in edge.sources:
                merged.setdefault((source, attrs.evolve(edge, event="")), []).append(edge.event)
        for (source, edge), events in merged.items():
            if self.stats is None:
                yield _Arrow(source, edge, ", ".join(events), idle=False)
                continue
            counts = [self.stats.transitions.get((source, e, edge.destination), 0) for e in events]
            label = ", ".join(f"{e} ({n:,})" for e, n in zip(events, counts, strict=True))
            yield _Arrow(source, edge, label, idle=not any(counts))

    def _lines(self, state: State) -> list[str]:
        if self.stats is None:
            return [state]
        return [state, f"{self.stats.states[state]:,} {'so far' if state == 'released' else 'now'}"]

    def mermaid(self) -> str:
        lines = ["flowchart TD"]
        lines += [f'    {state}(["{"<br>".join(self._lines(state))}"])' for state in State]
        arrows = list(self._arrows())
        for arrow in arrows:
            line, label = (
                "-.->" if arrow.edge.failure else "-->",
                f"{arrow.events}<br>{arrow.action}",
            )
            lines.append(f'    {arrow.source} {line}|"{label}"| {arrow.edge.destination}')
        failures = ",".join(str(n) for n, arrow in enumerate(arrows) if arrow.edge.failure)
        lines += [f"    new((new)) --> {INITIAL}", f"    linkStyle {failures} stroke:{_FAILURE}"]
        return "\n".join(lines) + "\n"

    def dot(self) -> str:
        lines = [
            "digraph kvflow {",
            '    node [shape=box, style="rounded,filled", fontname=Helvetica]',
            "    edge [fontname=Helvetica, fontsize=10]",
            "    new [shape=point]",
            f"    new -> {INITIAL}",
        ]
        for state in State:
            label = r"\n".join(self._lines(state))
            lines.append(f'    {state} [label="{label}", fillcolor="{FILLS[state]}"]')
        for arrow in self._arrows():
            style = f'label="{arrow.events}\\n{arrow.action}"'
            if arrow.edge.failure:
                style += f', style=dashed, color="{_FAILURE}", fontcolor="{_FAILURE}"'
            lines.append(f"    {arrow.source} -> {arrow.edge.destination} [{style}]")
        return "\n".join([*lines, "}"]) + "\n"

    def svg(self) -> str:
        x, y = _CENTRES[INITIAL]
        top = y - _BOX_HEIGHT // 2
        lines = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
            f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" text-anchor="middle" font-size="13" '
            f'font-family="Helvetica, Arial, sans-serif" fill="{_INK}">',
            "<title>The life cycle of a request's cache</title>",
            f"<defs>{_arrowhead(_INK)}{_arrowhead(_FAILURE)}</defs>",
            f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="8" fill="#fff"/>',
            f'<circle cx="{x}" cy="{top - 32}" r="6"/>{_line(f"M{x} {top - 32}V{top - 2}", False)}',
            *map(_svg_arrow, self._arrows()),
            *(_svg_state(state, *self._lines(state)) for state in State),
        ]
        return "\n".join([*lines, "</svg>"]) + "\n"

    def _repr_svg_(self) -> str:
        return self.svg()

    def __repr__(self) -> str:
        return self.mermaid()


def _arrowhead(colour: str) -> str:
    return (
        f'<marker id="kvflow-{colour[1:]}" viewBox="0 0 10 10" refX="9" refY="5" markerWidth="7" '
        f'markerHeight="7" orient="auto"><path d="M0 1L10 5L0 9z" fill="{colour}"/></marker>'
    )


def _line(path: str, failure: bool) -> str:
    colour, dashes = (_FAILURE, "6 4") if failure else (_INK, "none")
    return (
        f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="1.4" '
        f'stroke-dasharray="{dashes}" marker-end="url(#kvflow-{colour[1:]})"/>'
    )


def _svg_arrow(arrow: _Arrow) -> str:
    edge = arrow.edge
    path, x, y, anchor = _ROUTES[arrow.source, edge.destination, edge.failure]
    return (
        f'<g text-anchor="{anchor}" opacity="{0.45 if arrow.idle else 1}">'
        f"{_line(path, edge.failure)}"
        f'<text x="{x}" y="{y}" fill="{_FAILURE if edge.failure else _INK}">{arrow.events}</text>'
        f'<text x="{x}" y="{y + 15}" fill="{_MUTED}" font-size="11" font-family="monospace">'
        f"{arrow.action}</text></g>"
    )


def _svg_state(state: State, name: str, count: str = "") -> str:
    x, y = _CENTRES[state]
    return (
        f'<g><rect x="{x - _BOX_WIDTH // 2}" y="{y - _BOX_HEIGHT // 2}" width="{_BOX_WIDTH}" '
        f'height="{_BOX_HEIGHT}" rx="12" fill="{FILLS[state]}" stroke="{_MUTED}"/>'
        f'<text x="{x}" y="{y + (-3 if count else 5)}" font-size="16" font-weight="bold">{name}'
        f'</text><text x="{x}" y="{y + 16}">{count}</text></g>'
    )
