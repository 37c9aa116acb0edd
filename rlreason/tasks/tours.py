"""Tasks whose answer is a closed walk that repeats no vertex."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import combinations, pairwise
from random import Random
from typing import TYPE_CHECKING, Any

from rlreason.tasks.base import Span, by_level
from rlreason.tasks.fields import wholes
from rlreason.tasks.graph import MAX_DRAWN, SMALL_PICTURE, Graph, edge
from rlreason.tasks.graphs import VISION_VERTICES, GraphTask, neighbour_lists, random_edges, weight_table
from rlreason.tasks.solver import cp_model, search

if TYPE_CHECKING:
    from PIL.Image import Image


class TourTask(GraphTask):
    category = "planning"

    def canonical(self, answer: list[int]) -> Hashable:
        start = answer.index(min(answer))
        rotated = answer[start:-1] + answer[: start + 1]
        return tuple(min(rotated, rotated[::-1]))


def _is_cycle(graph: Graph, walk: list[int]) -> bool:
    closed = len(walk) > 3 and walk[0] == walk[-1] and len(set(walk)) == len(walk) - 1
    return closed and all(edge(u, v) in graph.edges for u, v in pairwise(walk))


def _circuit(model: Any, graph: Graph, skipped: list[Any]) -> dict[tuple[int, int], Any]:
    """Boolean arcs that form one cycle through all vertices, except those whose `skipped` variable is true."""
    arcs = {(u, v): model.new_bool_var("") for u in graph.vertices for v in graph.neighbours[u]}
    model.add_circuit([(u, v, used) for (u, v), used in arcs.items()] + [(u, u, out) for u, out in enumerate(skipped)])
    return arcs


def _walk(solver: Any, arcs: dict[tuple[int, int], Any]) -> list[int]:
    following = {u: v for (u, v), used in arcs.items() if solver.value(used)}
    walk = [min(following)]
    for _ in following:
        walk.append(following[walk[-1]])
    return walk


def _scatter(rng: Random, count: int) -> list[list[int]]:
    """Points far enough apart for their labels. With these gaps there is always room for the next."""
    if count > MAX_DRAWN:
        raise ValueError(f"a picture holds at most {MAX_DRAWN} points")
    gap = 22 if count <= SMALL_PICTURE else 12
    points: list[list[int]] = []
    while len(points) < count:
        x, y = rng.randrange(100), rng.randrange(100)
        if all(max(abs(x - a), abs(y - b)) >= gap for a, b in points):
            points.append([x, y])
    return points


@dataclass(frozen=True)
class Cities(Graph):
    points: list[list[int]]


class TravellingSalesman(TourTask):
    name = "TSP"
    statement = "List the shortest tour that visits every city once and ends with its first city again."
    example = weight_table(3, {(0, 1): 2, (0, 2): 4, (1, 2): 3}), "[0, 2, 1, 0]"
    legend = (
        "Circles are cities, with their (x, y) below. A distance is the straight line's, rounded to a whole number."
    )
    maximize = False
    weighted = True
    levels = by_level(cities=[(4, 4), (10, 20), (20, 30), (35, 45), (45, 55)])
    vision_levels = by_level(points=VISION_VERTICES)

    def generate(self, rng: Random, cities: Span = (0, 0), points: Span | None = None) -> Any:
        """Cities with independent distances, or points on a 100 x 100 grid."""
        if points:
            return {"points": _scatter(rng, rng.randint(*points))}
        size = rng.randint(*cities)
        return weight_table(size, {pair: rng.randint(10, 100) for pair in combinations(range(size), 2)})

    def read(self, question: Any) -> Graph:
        if "points" in question:
            points = [wholes(point) for point in question["points"]]
            lines = ((u, v, round(math.dist(a, b))) for (u, a), (v, b) in combinations(enumerate(points), 2))
            graph: Graph = Cities(len(points), Graph.of(len(points), lines).edges, points)
        else:
            graph = super().read(question)
        if graph.size < 3 or len(graph.edges) < math.comb(graph.size, 2):
            raise ValueError("a tour needs at least 3 cities, and a distance between every two")
        return graph

    def describe(self, graph: Graph) -> str:
        rows = (" ".join(str(row.get(v, 0)) for v in graph.vertices) for row in graph.neighbours)
        return "\n".join([f"Distance matrix of cities 0 to {graph.size - 1}:", *rows])

    def draw(self, graph: Graph) -> Image:
        from rlreason.tasks.drawing import draw_points  # it needs numpy

        assert isinstance(graph, Cities), "vision levels generate points"
        return draw_points(graph.points)

    def evaluate(self, graph: Graph, answer: list[int]) -> int | None:
        if len(answer) != graph.size + 1 or not _is_cycle(graph, answer):
            return None
        return sum(graph.edges[edge(u, v)] for u, v in pairwise(answer))

    def solve(self, graph: Graph) -> tuple[list[int], bool]:
        model = cp_model().CpModel()
        arcs = _circuit(model, graph, skipped=[])
        model.minimize(sum(graph.edges[edge(u, v)] * used for (u, v), used in arcs.items()))
        solver, proved = search(model, linearization_level=2, cp_model_presolve=False, cp_model_probing_level=0)
        return _walk(solver, arcs), proved


class LongestCycle(TourTask):
    name = "hamiltonian-cycle"
    statement = "List the longest cycle along edges: at least 3 different vertices, then the first again."
    example = neighbour_lists(4, [(0, 1), (0, 2), (1, 2), (2, 3)]), "[0, 2, 1, 0]"
    levels = by_level(vertices=[(5, 6), (15, 20), (20, 30), (30, 40), (40, 50)], density=[0.3, 0.2, 0.3, 0.4, 0.5])
    vision_levels = by_level(vertices=VISION_VERTICES, density=[0.25, 0.2, 0.13, 0.09, 0.06])

    def generate(self, rng: Random, vertices: Span, density: float) -> Any:
        size = rng.randint(*vertices)
        hidden = rng.sample(range(size), size)
        return neighbour_lists(size, [*pairwise(hidden + hidden[:1]), *random_edges(rng, size, density)])

    def evaluate(self, graph: Graph, answer: list[int]) -> int | None:
        return len(answer) if _is_cycle(graph, answer) else None

    def solve(self, graph: Graph) -> tuple[list[int], bool]:
        model = cp_model().CpModel()
        skipped = [model.new_bool_var("") for _ in graph.vertices]
        arcs = _circuit(model, graph, skipped)
        model.add(sum(skipped) <= graph.size - 3)
        model.minimize(sum(skipped))
        solver, proved = search(model, linearization_level=0, cp_model_presolve=False, cp_model_probing_level=0)
        return _walk(solver, arcs), proved
