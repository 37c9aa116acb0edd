"""Tasks that split a weighted graph in two."""

from collections.abc import Hashable
from itertools import combinations
from random import Random
from typing import Any

from rlreason.tasks.answers import parse_rows
from rlreason.tasks.base import Span, by_level
from rlreason.tasks.fields import whole, wholes
from rlreason.tasks.graph import Graph
from rlreason.tasks.graphs import COLOURING_VERTICES, VISION_VERTICES, GraphTask, random_edges, weight_table
from rlreason.tasks.solver import cp_model, search

Sides = list[list[int]]
WEIGHTS = (1, 9)


class CutTask(GraphTask):
    category = "partition"
    legend = f"{GraphTask.legend} The red number on a line is its weight."
    weighted = True
    balanced: bool

    def parse(self, text: str) -> Sides | None:
        sides = parse_rows(text)
        return sides if sides and len(sides) == 2 else None

    def evaluate(self, graph: Graph, answer: Sides) -> int | None:
        left, right = answer
        if sorted(left + right) != list(graph.vertices) or (self.balanced and abs(len(left) - len(right)) > 1):
            return None
        side = set(left)
        return sum(weight for (u, v), weight in graph.edges.items() if (u in side) != (v in side))

    def canonical(self, answer: Sides) -> Hashable:
        return tuple(sorted(tuple(sorted(side)) for side in answer))

    def solve(self, graph: Graph) -> tuple[Sides, bool]:
        model = cp_model().CpModel()
        side = [model.new_bool_var("") for _ in graph.vertices]
        model.add(side[0] == 0)  # the sides can be swapped
        if self.balanced:
            model.add_linear_constraint(sum(side), graph.size // 2, (graph.size + 1) // 2)
        cut = {pair: model.new_bool_var("") for pair in graph.edges}
        for (u, v), crosses in cut.items():
            model.add(side[u] != side[v]).only_enforce_if(crosses)
            model.add(side[u] == side[v]).only_enforce_if(~crosses)
        optimise = model.maximize if self.maximize else model.minimize
        optimise(sum(weight * cut[pair] for pair, weight in graph.edges.items()))
        solver, proved = search(model, linearization_level=2)
        return [[u for u in graph.vertices if solver.value(side[u]) == which] for which in (0, 1)], proved


class Bisection(CutTask):
    name = "minimum-cut"
    statement = "Split the vertices into two lists whose sizes differ by at most 1, with the least weight between them."
    example = weight_table(4, {(0, 1): 1, (0, 3): 5, (1, 2): 4}), "[[0, 3], [1, 2]]"
    maximize = False
    balanced = True
    levels = by_level(
        vertices=[(4, 5), (42, 42), (45, 45), (45, 45), (50, 50)],
        density=[0.8, 0.3, 0.3, 0.3, 0.3],
        noise=[0.4, 0.1, 0.1, 0.02, 0.02],
    )
    vision_levels = by_level(
        vertices=VISION_VERTICES, density=[0.8, 0.7, 0.5, 0.38, 0.28], noise=[0.25, 0.2, 0.2, 0.15, 0.15]
    )

    def generate(self, rng: Random, vertices: Span, density: float, noise: float) -> Any:
        """Two planted halves with the given density. The share `noise` of all edges runs between them."""
        size = rng.randint(*vertices)
        half = set(rng.sample(range(size), size // 2))
        across = [(u, v) for u, v in combinations(range(size), 2) if (u in half) != (v in half)]
        inside = sorted(random_edges(rng, size, density).difference(across))
        crossing = rng.sample(across, min(len(across), max(1, round(len(inside) * noise / (1 - noise)))))
        return weight_table(size, {pair: rng.randint(*WEIGHTS) for pair in inside + crossing})


class MaximumCut(CutTask):
    name = "maximum-cut"
    statement = "Split the vertices into two lists with the most weight between them."
    example = {"num_vertices": 3, "edges": {"0-1": 4, "0-2": 1, "1-2": 5}}, "[[0, 2], [1]]"
    balanced = False
    levels = by_level(vertices=[(4, 5), *COLOURING_VERTICES[1:]], density=[0.5, 0.3, 0.2, 0.15, 0.12])

    def generate(self, rng: Random, vertices: Span, density: float) -> Any:
        size = rng.randint(*vertices)
        edges = sorted(random_edges(rng, size, density)) or [(0, 1)]
        return {"num_vertices": size, "edges": {f"{u}-{v}": rng.randint(*WEIGHTS) for u, v in edges}}

    def read(self, question: Any) -> Graph:
        edges = ((wholes(pair.split("-")), weight) for pair, weight in question["edges"].items() if weight is not None)
        return Graph.of(whole(question["num_vertices"]), ((u, v, whole(weight)) for (u, v), weight in edges))
