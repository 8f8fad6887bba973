"""A drawing of named points and the lines between them, whose tooltips name what is under the pointer."""

from dataclasses import dataclass, field

import numpy as np
import plotly.graph_objects as go

from traincast.report.theme import INK, MUTED, figure, plain

MAX_LINES = 4_000  # of one kind
MAX_LABELS = 16  # points of one kind; more are named by their tooltips alone
MAX_HOVER_SPOTS = 8_000
_WIDTH_PX, _SPOT_PX = 900, 7  # the usual width of a drawing, and the distance between a line's hover spots on it

Point = tuple[float, float]


@dataclass(frozen=True)
class Look:
    colour: str = MUTED
    symbol: str = "circle"
    label_at: str = "top center"


@dataclass
class Drawing:
    points: dict[str, Point] = field(default_factory=dict)
    kinds: dict[str, list[str]] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)
    lines: dict[str, list[tuple[list[Point], str]]] = field(default_factory=dict)

    def point(self, kind: str, name: str, x: float, y: float, label: str | None = None, detail: str = "") -> None:
        """`label` is written beside it in place of its name, and `detail` follows the name in its tooltip."""
        self.points[name], self.labels[name], self.details[name] = (x, y), name if label is None else label, detail
        self.kinds.setdefault(kind, []).append(name)

    def line(self, kind: str, one: str, other: str, speed: str = "", bow: Point = (0.0, 0.0)) -> None:
        """`bow` moves the line's middle, so that it clears the points between its ends."""
        (x0, y0), (x1, y1) = self.points[one], self.points[other]
        steps = [at / 12 for at in range(13)] if any(bow) else [0.0, 1.0]
        swell = [(t, 4 * t * (1 - t)) for t in steps]
        path = [(x0 + (x1 - x0) * t + bow[0] * by, y0 + (y1 - y0) * t + bow[1] * by) for t, by in swell]
        self.lines.setdefault(kind, []).append((path, f"{one} to {other}" + (f": {speed}" if speed else "")))

    def drawn(self, height: int, colours: dict[str, str], looks: dict[str, Look]) -> go.Figure:
        """`colours` are those of the kinds of line, and `looks` those of the kinds of point."""
        chart = figure("", "", height, xaxis_visible=False, yaxis_visible=False, hovermode="closest", hoverdistance=6)
        crowded = sum(map(len, self.lines.values())) >= 80
        for kind, lines in sorted(self.lines.items()):
            x, y = zip(*(stop for path, _ in lines[:MAX_LINES] for stop in (*path, (None, None))), strict=True)
            line = {"color": colours.get(kind, MUTED), "width": 0.8 if crowded else 1.8}
            chart.add_scatter(x=x, y=y, mode="lines", name=kind, line=line, hoverinfo="skip")
        if spots := self._hover_spots(height):
            x, y, text = zip(*spots, strict=True)
            unseen = {"size": 1, "opacity": 0, "color": MUTED}
            chart.add_scatter(
                x=x, y=y, mode="markers", marker=unseen, showlegend=False, hovertext=text, hoverinfo="text"
            )
        for kind, names in self.kinds.items():
            look, few = looks.get(kind, Look()), len(names) <= MAX_LABELS
            x, y = zip(*(self.points[name] for name in names), strict=True)
            chart.add_scatter(
                x=x,
                y=y,
                name=kind,
                mode="markers+text" if few else "markers",
                marker={"color": look.colour, "symbol": look.symbol, "size": self._size(kind)},
                text=[plain(self.labels[name]).replace("\n", "<br>") for name in names],
                textposition=look.label_at,
                textfont={"color": INK, "size": 10, "shadow": "auto"},
                cliponaxis=False,
                hovertext=[plain(": ".join(filter(None, (name, self.details[name])))) for name in names],
                hoverinfo="text",
            )
        return chart

    def _size(self, kind: str) -> int:
        return 16 if len(self.kinds[kind]) <= MAX_LABELS else 8

    def _hover_spots(self, height: int) -> list[tuple[float, float, str]]:
        """Return spots along each line, clear of the points. Plotly finds a line only by its corners."""
        lines = [(np.array(path), text) for each in self.lines.values() for path, text in each[:MAX_LINES]]
        if not lines:
            return []
        places = np.array([self.points[name] for names in self.kinds.values() for name in names])
        radii = np.array([self._size(kind) / 2 for kind, names in self.kinds.items() for _ in names])
        pixels = np.array([_WIDTH_PX, 0.75 * height]) / np.maximum(np.ptp(places, axis=0), 1.0)
        lengths = [np.concatenate([[0], np.hypot(*(np.diff(path, axis=0) * pixels).T).cumsum()]) for path, _ in lines]
        spacing = max(_SPOT_PX, sum(along[-1] for along in lengths) / MAX_HOVER_SPOTS)
        spots = []
        for (path, text), along in zip(lines, lengths, strict=True):
            count = max(1, round(along[-1] / spacing))
            stops = (np.arange(count) + 0.5) * along[-1] / count
            x, y = (np.interp(stops, along, axis).round(4).tolist() for axis in path.T)
            spots += [(*spot, plain(text)) for spot in zip(x, y, strict=True)]
        on_screen, clear = np.array([spot[:2] for spot in spots]) * pixels, np.ones(len(spots), dtype=bool)
        for place, radius in zip(places * pixels, radii, strict=True):
            clear &= np.hypot(*(on_screen - place).T) > 1.5 * radius + 4
        return [spot for spot, keep in zip(spots, clear, strict=True) if keep]
