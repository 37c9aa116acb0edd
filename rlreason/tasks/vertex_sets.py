"""Graph tasks whose answer is a set of vertices."""

from itertools import combinations
from random import Random
from typing import Any, ClassVar

from rlreason.tasks.base import Span, by_level
from rlreason.tasks.graph import Graph, networkx
from rlreason.tasks.graphs import (
    VISION_DENSITY,
    VISION_VERTICES,
    GraphTask,
    RandomGraphTask,
    neighbour_lists,
    random_edges,
    weight_table,
)
from rlreason.tasks.subsets import SubsetTask

_PATH = neighbour_lists(3, [(0, 1), (1, 2)])
_TRIANGLE_WITH_TAIL = neighbour_lists(4, [(0, 1), (0, 2), (1, 2), (2, 3)])


class VertexSetTask(GraphTask, SubsetTask):
    def ids(self, graph: Graph) -> range:
        return graph.vertices


def _planted_pairs(rng: Random, size: int, planted: Span) -> set[tuple[int, int]]:
    return set(combinations(sorted(rng.sample(range(size), min(size, rng.randint(*planted)))), 2))


class Clique(VertexSetTask):
    name = "maximum_clique_problem"
    statement = "List as many vertices as possible such that every two are joined by an edge."
    example = _TRIANGLE_WITH_TAIL, "[0, 1, 2]"
    levels = by_level(
        vertices=[(5, 5), (4, 8), (8, 12), (12, 16), (16, 20)],
        planted=[(2, 3), (2, 4), (2, 4), (2, 6), (4, 8)],
        density=[0.4, 0.3, 0.3, 0.3, 0.3],
    )
    vision_levels = by_level(
        vertices=VISION_VERTICES, planted=[(3, 3), (3, 4), (3, 4), (4, 5), (4, 5)], density=[0.3, 0.25, 0.2, 0.14, 0.11]
    )

    def generate(self, rng: Random, vertices: Span, planted: Span, density: float) -> Any:
        size = rng.randint(*vertices)
        return neighbour_lists(size, random_edges(rng, size, density) | _planted_pairs(rng, size, planted))

    def allows(self, graph: Graph, chosen: set[int]) -> bool:
        return bool(chosen) and all(pair in graph.edges for pair in combinations(sorted(chosen), 2))

    def constrain(self, model: Any, graph: Graph, take: dict[int, Any]) -> None:
        for u, v in combinations(graph.vertices, 2):
            if (u, v) not in graph.edges:
                model.add_at_most_one(take[u], take[v])


class IndependentSet(VertexSetTask):
    name = "maximum-set"
    statement = "List as many vertices as possible such that no two are joined by an edge."
    example = _PATH, "[0, 2]"
    levels = by_level(
        vertices=[(6, 7), (12, 20), (20, 30), (30, 40), (40, 50)],
        planted=[(3, 4), (4, 8), (8, 12), (12, 16), (16, 20)],
        density=[0.3, 0.3, 0.25, 0.2, 0.2],
    )
    vision_levels = by_level(
        vertices=VISION_VERTICES, planted=[(2, 3), (3, 4), (4, 5), (5, 7), (7, 9)], density=VISION_DENSITY
    )

    def generate(self, rng: Random, vertices: Span, planted: Span, density: float) -> Any:
        size = rng.randint(*vertices)
        edges = random_edges(rng, size, density) - _planted_pairs(rng, size, planted)
        return weight_table(size, dict.fromkeys(edges, 1))

    def allows(self, graph: Graph, chosen: set[int]) -> bool:
        return not any(u in chosen and v in chosen for u, v in graph.edges)

    def constrain(self, model: Any, graph: Graph, take: dict[int, Any]) -> None:
        for u, v in graph.edges:
            model.add_at_most_one(take[u], take[v])


class VertexCover(RandomGraphTask, VertexSetTask):
    name = "vertex-cover"
    statement = "List as few vertices as possible such that every edge has an end among them."
    example = neighbour_lists(4, [(0, 1), (0, 2), (2, 3)]), "[0, 2]"
    maximize = False

    def allows(self, graph: Graph, chosen: set[int]) -> bool:
        return all(u in chosen or v in chosen for u, v in graph.edges)

    def constrain(self, model: Any, graph: Graph, take: dict[int, Any]) -> None:
        for u, v in graph.edges:
            model.add_bool_or(take[u], take[v])


class DominatingSet(RandomGraphTask, VertexSetTask):
    name = "dominating-set"
    statement = "List as few vertices as possible such that every other vertex has an edge to one of them."
    example = neighbour_lists(4, [(0, 1), (1, 2)]), "[1, 3]"
    maximize = False
    solver_parameters: ClassVar = {"linearization_level": 2}

    def allows(self, graph: Graph, chosen: set[int]) -> bool:
        return all(u in chosen or not chosen.isdisjoint(graph.neighbours[u]) for u in graph.vertices)

    def constrain(self, model: Any, graph: Graph, take: dict[int, Any]) -> None:
        for u in graph.vertices:
            model.add_bool_or(take[v] for v in (u, *graph.neighbours[u]))


class FeedbackVertexSet(RandomGraphTask, VertexSetTask):
    name = "feedback-vertex-set"
    statement = "List as few vertices as possible such that removing them leaves no cycle."
    example = _TRIANGLE_WITH_TAIL, "[2]"
    maximize = False
    solver_parameters: ClassVar = {"linearization_level": 2}

    def generate(self, rng: Random, vertices: Span, density: float) -> Any:
        size = rng.randint(*vertices)
        # Without a cycle the empty list would be the only answer that scores.
        return neighbour_lists(size, random_edges(rng, size, density) | _planted_pairs(rng, size, (3, 3)))

    def allows(self, graph: Graph, chosen: set[int]) -> bool:
        return not networkx().cycle_basis(graph.to_networkx().subgraph(set(graph.vertices) - chosen))

    def constrain(self, model: Any, graph: Graph, take: dict[int, Any]) -> None:
        # What remains is a forest if each edge leads from a vertex to its only parent, which is less deep.
        depth = [model.new_int_var(0, graph.size, "") for _ in graph.vertices]
        parent = {(u, v): model.new_bool_var("") for u in graph.vertices for v in graph.neighbours[u]}
        for (u, v), is_parent in parent.items():
            model.add(depth[u] > depth[v]).only_enforce_if(is_parent)
        for u, v in graph.edges:
            model.add_bool_or(take[u], take[v], parent[u, v], parent[v, u])
        for u in graph.vertices:
            model.add_at_most_one(take[u], *(parent[u, v] for v in graph.neighbours[u]))
        # Implied, but it gives the bound: a forest has fewer edges than vertices.
        removed_edges = sum((len(graph.neighbours[u]) - 1) * take[u] for u in graph.vertices)
        model.add(removed_edges >= len(graph.edges) - graph.size + 1)
