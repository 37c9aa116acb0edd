"""Graph colouring."""

from collections.abc import Hashable
from itertools import islice
from random import Random
from typing import Any

from rlreason.tasks.base import Span, by_level
from rlreason.tasks.graph import Graph, networkx
from rlreason.tasks.graphs import COLOURING_VERTICES, VISION_VERTICES, GraphTask, neighbour_lists, random_edges
from rlreason.tasks.solver import cp_model, search


class Colouring(GraphTask):
    name = "GCP-D"
    statement = (
        "List a colour (1, 2, ...) for each vertex in order. Joined vertices must differ. Use the fewest colours."
    )
    example = neighbour_lists(3, [(0, 1), (1, 2)]), "[1, 2, 1]"
    maximize = False
    levels = by_level(
        vertices=COLOURING_VERTICES,
        colours=[(2, 3), (3, 4), (4, 6), (6, 8), (6, 8)],
        density=[0.4, 0.2, 0.35, 0.5, 0.5],
    )
    vision_levels = by_level(
        vertices=VISION_VERTICES, colours=[(2, 3), (3, 3), (3, 4), (3, 4), (3, 4)], density=[0.5, 0.5, 0.38, 0.28, 0.21]
    )

    def generate(self, rng: Random, vertices: Span, colours: Span, density: float) -> Any:
        size, count = rng.randint(*vertices), rng.randint(*colours)
        planted = rng.sample([vertex % count for vertex in range(size)], size)
        return neighbour_lists(size, ((u, v) for u, v in random_edges(rng, size, density) if planted[u] != planted[v]))

    def evaluate(self, graph: Graph, answer: list[int]) -> int | None:
        if len(answer) != graph.size or min(answer) < 1 or any(answer[u] == answer[v] for u, v in graph.edges):
            return None
        return len(set(answer))

    def canonical(self, answer: list[int]) -> Hashable:
        renamed: dict[int, int] = {}
        return tuple(renamed.setdefault(colour, len(renamed) + 1) for colour in answer)

    def solve(self, graph: Graph) -> tuple[list[int], bool]:
        network = graph.to_networkx()
        greedy = networkx().greedy_color(network, "DSATUR")
        colours = range(max(greedy.values()) + 1)
        model = cp_model().CpModel()
        has = [[model.new_bool_var("") for _ in colours] for _ in graph.vertices]
        used = [model.new_bool_var("") for _ in colours]
        for u in graph.vertices:
            model.add_exactly_one(has[u])
        for colour in colours:
            for u, v in graph.edges:
                model.add_at_most_one(has[u][colour], has[v][colour])
            for u in graph.vertices:
                model.add_implication(has[u][colour], used[colour])
            if colour:
                model.add_implication(used[colour], used[colour - 1])
        # Fixing a large clique's colours spares the search their permutations.
        clique = max(islice(networkx().find_cliques(network), 10_000), key=len)
        for colour, u in enumerate(clique):
            model.add(has[u][colour] == 1)
        model.minimize(sum(used))
        solver, proved = search(model, linearization_level=0)
        return [1 + [solver.value(chosen) for chosen in row].index(1) for row in has], proved
