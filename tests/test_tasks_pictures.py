"""A picture must determine its instance."""

import math
from itertools import combinations

import numpy as np
import pytest

from rlreason.tasks import generate_problems
from rlreason.tasks.base import LEVELS
from rlreason.tasks.graph import Graph
from rlreason.tasks.layout import lay_out

GRAPH_TASKS = [
    "hamiltonian-cycle",
    "GCP-D",
    "maximum_clique_problem",
    "maximum-set",
    "minimum-cut",
    "vertex-cover",
    "dominating-set",
    "feedback-vertex-set",
    "maximum-cut",
]


def assert_legible(graph, weighted):
    style, vertices, labels = lay_out(graph, weighted)
    assert set(labels) == (set(graph.edges) if weighted else set())
    discs = [(at, style.radius) for at in vertices] + [(at, style.label) for at in labels.values()]
    assert all(radius < end < style.side - radius for at, radius in discs for end in (at.real, at.imag))
    assert all(abs(a - b) > r + s + 3 for (a, r), (b, s) in combinations(discs, 2))
    for u, v in graph.edges:
        line = np.linspace(vertices[u], vertices[v], 1000)
        assert all(abs(line - at).min() > style.radius + 10 for w, at in enumerate(vertices) if w not in (u, v))
        for pair, at in labels.items():
            assert abs(line - at).min() < 1 if pair == (u, v) else abs(line - at).min() > style.label + 3


@pytest.mark.parametrize("name", GRAPH_TASKS)
def test_nothing_overlaps_at_any_level(name):
    for level in LEVELS:
        for problem in generate_problems(name, split="train", level=level, vision=True, size=3):
            assert 6 <= problem.checker.instance.size <= 20
            assert_legible(problem.checker.instance, name.endswith("-cut"))


@pytest.mark.parametrize("edges", [[], list(combinations(range(6), 2))], ids=["empty", "complete"])
def test_extreme_graphs_are_legible(edges):
    assert_legible(Graph(6, dict.fromkeys(edges, 8)), weighted=True)


@pytest.mark.parametrize("level", ["tiny", "bench"])
def test_the_edges_can_be_read_back_from_the_pixels(level):
    problem = generate_problems("hamiltonian-cycle", split="val", level=level, vision=True)[0]
    style, vertices, _ = lay_out(problem.checker.instance, weighted=False)
    dark = np.asarray(problem.images[0]().convert("L")) < 200

    def drawn(a, b):
        step = (b - a) / abs(b - a) * (style.radius + 2)
        line = np.linspace(a + step, b - step, 50)
        return dark[line.imag.astype(int), line.real.astype(int)].all()

    seen = {str(u): [v for v, b in enumerate(vertices) if v != u and drawn(a, b)] for u, a in enumerate(vertices)}
    assert seen == problem.columns["question"]


def test_the_picture_shows_what_the_prompt_hides():
    first, second = generate_problems("maximum-cut", split="val", level="tiny", vision=True, size=2)
    assert first.prompt == second.prompt
    assert first.prompt[-1]["content"].startswith("<image>")
    picture = first.images[0]()
    assert (picture.size, picture.mode) == ((512, 512), "RGB")
    assert picture == first.images[0]() != second.images[0]()
    task, graph = first.checker.rules, first.checker.instance
    assert task.draw(Graph(graph.size, {pair: weight % 9 + 1 for pair, weight in graph.edges.items()})) != picture


@pytest.mark.parametrize("level", LEVELS)
def test_cities_are_apart_and_distances_follow_from_their_coordinates(level):
    for problem in generate_problems("TSP", split="train", level=level, vision=True, size=20):
        points, checker = problem.columns["question"]["points"], problem.checker
        gap = min(max(abs(a - c), abs(b - d)) for (a, b), (c, d) in combinations(points, 2))
        assert gap >= (22 if len(points) <= 9 else 12)
        length = sum(
            round(math.hypot(a - c, b - d)) for (a, b), (c, d) in zip(points, points[1:] + points[:1], strict=True)
        )
        assert checker.rules.evaluate(checker.instance, [*range(len(points)), 0]) == length


@pytest.mark.parametrize(("count", "gap"), [(9, 22), (20, 12)])
def test_the_closest_cities_and_their_labels_do_not_touch(count, gap):
    task = generate_problems("TSP", split="val", vision=True)[0].checker.rules
    points = [[99 - gap * (index % 4), gap * (index // 4)] for index in range(count)]
    ink = np.asarray(task.draw(task.read({"points": points})).convert("L")) < 250

    def bands(inked):
        return np.count_nonzero(np.diff(inked.astype(int)) == 1)

    assert not (ink[[0, -1]].any() or ink[:, [0, -1]].any())
    assert bands(ink.any(axis=1)) == 2 * math.ceil(count / 4)  # a row of circles, then a row of labels
    assert bands(np.convolve(ink.any(axis=0), np.ones(6)) > 0) == 4
