"""Where a graph's vertices and weights go, so that its picture can be read in only one way.

Force-directed layouts let edges pass through vertices, so this is a local search on the clearances themselves.
Points are complex numbers, in pixels.
"""

from typing import NamedTuple

import numpy as np

from rlreason.errors import RLReasonError
from rlreason.tasks.graph import MAX_DRAWN, SMALL_PICTURE, Edge, Graph

ATTEMPTS, SWEEPS, CANDIDATES = 40, 8, 128
MAX_EDGES = 80
_FAULT = 100  # the cost of a broken clearance, against 1 for a crossing


class Style(NamedTuple):
    side: int  # of the square picture
    radius: int  # of a vertex
    label: int  # the radius of the space that a weight takes


class Layout(NamedTuple):
    style: Style
    vertices: np.ndarray
    labels: dict[Edge, complex]


def style_for(size: int) -> Style:
    return Style(512, 22, 14) if size <= SMALL_PICTURE else Style(768, 19, 11)


def lay_out(graph: Graph, weighted: bool) -> Layout:
    """The same layout for the same graph. No edge comes near a third vertex, and a weight touches only its own edge."""
    edges = np.array(list(graph.edges), dtype=int).reshape(-1, 2)
    rng = np.random.default_rng(0)
    for attempt in range(ATTEMPTS if graph.size <= MAX_DRAWN and len(edges) <= MAX_EDGES else 0):
        style = style_for(graph.size)
        style = style._replace(side=style.side + 256 * (attempt // 10))  # the rare dense graph gets more room
        points = _anywhere(rng, graph.size, style)
        for sweep in range(SWEEPS):
            worst = max(_improve(points, u, edges, style, rng) for u in graph.vertices)
            # A vertex never moves into a fault from a place without one, so a clean sweep leaves none.
            if sweep >= 3 and worst < _FAULT:
                labels = _place_labels(points, edges, style) if weighted else {}
                if labels is not None:
                    return Layout(style, points, labels)
    raise RLReasonError(
        f"A graph of {graph.size} vertices and {len(edges)} edges cannot be drawn legibly. Lower vertices or density."
    )


def _anywhere(rng: np.random.Generator, count: int, style: Style) -> np.ndarray:
    x, y = rng.integers(style.radius + 8, style.side - style.radius - 8, size=(2, count))
    return x + 1j * y


def _distance(point: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """From points to line segments, with broadcasting."""
    line = end - start
    along = ((point - start) * line.conj()).real / np.maximum(abs(line) ** 2, 1)
    return abs(start + along.clip(0, 1) * line - point)


def _straddles(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> np.ndarray:
    """Whether c and d lie on opposite sides of the line through a and b."""
    return ((c - a) * (b - a).conj()).imag * ((d - a) * (b - a).conj()).imag < 0


def _improve(points: np.ndarray, u: int, edges: np.ndarray, style: Style, rng: np.random.Generator) -> float:
    """Move vertex u to the best of its place and some random ones, and return the cost there."""
    places = np.append(points[u], _anywhere(rng, CANDIDATES, style))
    place, touches = places[:, None, None], (edges == u).any(axis=1)  # axes: place, own edge, other thing
    neighbours = edges[touches].sum(axis=1) - u
    others = np.delete(np.arange(len(points)), u)
    ends, (starts, stops) = points[neighbours, None], points[edges[~touches]].T
    clearance = 1.7 * style.radius

    def total(terms: np.ndarray) -> np.ndarray:
        return terms.sum(axis=(1, 2))

    gaps = abs(place - points[others])
    faults = total(gaps < 4.2 * style.radius) + total(_distance(place, starts, stops) < clearance)
    faults += total((_distance(points[others], place, ends) < clearance) & (others != neighbours[:, None]))
    crosses = _straddles(place, ends, starts, stops) & _straddles(starts, stops, place, ends)
    shallow = abs(np.sin(np.angle((ends - place) * (stops - starts).conj()))) < 0.25  # the eye would change lines
    faults += total(crosses & shallow)
    spread = total((style.side / 6 / np.maximum(gaps, style.radius)) ** 2) + total(abs(ends - place)) / style.side * 2
    costs = _FAULT * faults + np.minimum(total(crosses) + spread, _FAULT - 1)
    points[u] = places[costs.argmin()]
    return costs.min()


def _place_labels(points: np.ndarray, edges: np.ndarray, style: Style) -> dict[Edge, complex] | None:
    """Each weight as near the middle of its edge as leaves it clear of all else; None if one has no such place."""
    steps = 0.5 + np.array(sorted(range(-12, 13), key=abs)) / 30
    labels: dict[Edge, complex] = {}
    for index, (u, v) in enumerate(edges.tolist()):
        places = (points[u] + steps * (points[v] - points[u]))[:, None]
        clear = (abs(places - points) > style.radius + style.label + 6).all(axis=1)
        clear &= (_distance(places, *points[np.delete(edges, index, axis=0)].T) > style.label + 4).all(axis=1)
        clear &= (abs(places - np.array(list(labels.values()))) > 2 * style.label + 4).all(axis=1)
        if not clear.any():
            return None
        labels[u, v] = places[clear.argmax(), 0]
    return labels
