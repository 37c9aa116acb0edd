"""What the graph tasks share: the layouts of a graph in JSON, its description and its picture."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import combinations
from random import Random
from typing import TYPE_CHECKING, Any

from rlreason.tasks.base import Span, Task, by_level
from rlreason.tasks.fields import by_id, listed, numbered, whole, wholes
from rlreason.tasks.graph import Edge, Graph

if TYPE_CHECKING:
    from PIL.Image import Image

COLOURING_VERTICES = [(5, 6), (8, 12), (15, 22), (25, 32), (32, 40)]
VISION_VERTICES = [(6, 6), (7, 9), (10, 12), (13, 16), (17, 20)]
VISION_DENSITY = [0.45, 0.4, 0.3, 0.23, 0.18]  # about three edges at a vertex


def random_edges(rng: Random, size: int, density: float) -> set[Edge]:
    return {pair for pair in combinations(range(size), 2) if rng.random() < density}


def neighbour_lists(size: int, edges: Iterable[Edge]) -> dict[str, list[int]]:
    """The question `{u: [neighbours]}`."""
    return numbered(list(row) for row in Graph.of(size, ((u, v, 1) for u, v in edges)).neighbours)


def weight_table(size: int, weights: Mapping[Edge, int]) -> dict[str, dict[str, int]]:
    """The question `{u: {v: weight}}`."""
    graph = Graph.of(size, ((u, v, weight) for (u, v), weight in weights.items()))
    return numbered({str(v): weight for v, weight in row.items()} for row in graph.neighbours)


class GraphTask(Task):
    category = "graph"
    legend = "Circles are vertices and lines are edges."
    vision_levels = by_level(vertices=VISION_VERTICES, density=VISION_DENSITY)
    weighted = False

    def read(self, question: Any) -> Graph:
        rows = by_id(question)
        if list(rows) != list(range(len(rows))):
            raise ValueError("the vertex ids must count from 0 without gaps")
        edges = []
        for u, row in rows.items():
            weights = by_id(row) if self.weighted or isinstance(row, Mapping) else dict.fromkeys(wholes(row), 1)
            # In a full matrix, 0 stands on the diagonal and, without weights, wherever there is no edge.
            edges += [(u, v, whole(w)) for v, w in weights.items() if whole(w) or (self.weighted and u != v)]
        return Graph.of(len(rows), edges)

    def describe(self, graph: Graph) -> str:
        edges = (f"{u}-{v}: {weight}" if self.weighted else f"{u}-{v}" for (u, v), weight in graph.edges.items())
        return f"Vertices 0 to {graph.size - 1}. Edges{' with weights' if self.weighted else ''}: {listed(edges)}"

    def draw(self, graph: Graph) -> Image:
        from rlreason.tasks.drawing import draw_graph  # it needs numpy

        return draw_graph(graph, self.weighted)


class RandomGraphTask(GraphTask):
    """A task with nothing planted in its graphs."""

    levels = by_level(vertices=COLOURING_VERTICES, density=[0.3, 0.3, 0.2, 0.15, 0.12])

    def generate(self, rng: Random, vertices: Span, density: float) -> Any:
        size = rng.randint(*vertices)
        return neighbour_lists(size, random_edges(rng, size, density))
