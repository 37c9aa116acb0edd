"""Pictures of graphs and of points."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlreason.errors import import_extra
from rlreason.tasks.graph import Graph
from rlreason.tasks.layout import Style, lay_out, style_for

if TYPE_CHECKING:
    from PIL.Image import Image

_ZOOM = 2  # Pillow does not smooth lines, so draw large and shrink
_MARGIN = 54  # around points, for their coordinates


class _Canvas:
    def __init__(self, style: Style) -> None:
        self.style = style
        self.image = import_extra("PIL.Image", "vision").new("RGB", (style.side * _ZOOM,) * 2, "white")
        self.pen = import_extra("PIL.ImageDraw", "vision").Draw(self.image)

    def line(self, start: complex, end: complex) -> None:
        self.pen.line([_xy(start), _xy(end)], fill="black", width=2 * _ZOOM)

    def text(self, centre: complex, text: object, size: float, colour: str = "black") -> None:
        self.pen.text(_xy(centre), str(text), fill=colour, anchor="mm", font_size=size * _ZOOM, stroke_width=0.6)

    def weight(self, centre: complex, weight: int) -> None:
        self.pen.circle(_xy(centre), self.style.label * _ZOOM, fill="white")
        self.text(centre, weight, 2 * self.style.label, "#c00000")

    def vertex(self, centre: complex, name: int) -> None:
        self.pen.circle(_xy(centre), self.style.radius * _ZOOM, fill="#cfe5ff", outline="black", width=2 * _ZOOM)
        self.text(centre, name, 1.25 * self.style.radius)

    def picture(self) -> Image:
        return self.image.reduce(_ZOOM)


def _xy(point: complex) -> tuple[float, float]:
    return point.real * _ZOOM, point.imag * _ZOOM


def draw_graph(graph: Graph, weighted: bool) -> Image:
    style, vertices, labels = lay_out(graph, weighted)
    canvas = _Canvas(style)
    for u, v in graph.edges:
        canvas.line(vertices[u], vertices[v])
    for pair, centre in labels.items():
        canvas.weight(centre, graph.edges[pair])
    for name, centre in enumerate(vertices):
        canvas.vertex(centre, name)
    return canvas.picture()


def draw_points(points: list[list[int]]) -> Image:
    """Points of the 100 x 100 grid, with y upwards."""
    style = style_for(len(points))
    canvas, scale = _Canvas(style), (style.side - 2 * _MARGIN) / 99
    for name, (x, y) in enumerate(points):
        centre = complex(_MARGIN + x * scale, _MARGIN - 12 + (99 - y) * scale)
        canvas.vertex(centre, name)
        canvas.text(centre + 1j * (style.radius + 14), f"({x}, {y})", 0.95 * style.radius)
    return canvas.picture()
