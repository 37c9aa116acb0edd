"""The graph that a task asks about, and that a picture shows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlreason.errors import import_extra

Edge = tuple[int, int]
MAX_VERTICES = 1000
MAX_DRAWN, SMALL_PICTURE = 24, 9  # the most vertices in any picture, and in one of 512 pixels


@dataclass(frozen=True)
class Graph:
    """An undirected graph on the vertices 0 to size - 1."""

    size: int
    edges: dict[Edge, int]  # the weight of each (u, v), with u < v

    @classmethod
    def of(cls, size: int, weighted_edges: Iterable[tuple[int, int, int]]) -> Graph:
        """A graph from (u, v, weight), where an edge may be given in one direction or in both."""
        if not 1 <= size <= MAX_VERTICES:
            raise ValueError(f"a graph has 1 to {MAX_VERTICES} vertices, not {size}")
        edges: dict[Edge, int] = {}
        for u, v, weight in weighted_edges:
            if u == v or max(u, v) >= size:
                raise ValueError(f"the edge {u}-{v} does not join two of the vertices 0 to {size - 1}")
            if edges.setdefault(edge(u, v), weight) != weight:
                raise ValueError(f"the edge {u}-{v} has two different weights")
        return cls(size, dict(sorted(edges.items())))

    @property
    def vertices(self) -> range:
        return range(self.size)

    @cached_property
    def neighbours(self) -> list[dict[int, int]]:
        """For each vertex, the weight of the edge to each neighbour."""
        table: list[dict[int, int]] = [{} for _ in self.vertices]
        for (u, v), weight in self.edges.items():
            table[u][v] = table[v][u] = weight
        return table

    def to_networkx(self) -> Any:
        graph = networkx().empty_graph(self.size)
        graph.add_weighted_edges_from((u, v, weight) for (u, v), weight in self.edges.items())
        return graph


def networkx() -> Any:
    return import_extra("networkx", "tasks")


def edge(u: int, v: int) -> Edge:
    return (u, v) if u < v else (v, u)
