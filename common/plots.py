"""Finished numbers in, pictures out: bars and lines, and the figure that each stage draws."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import tables
from common.scores import BASELINES, Files, Line, extent
from common.tables import Result

Frames = Sequence[np.ndarray] | np.ndarray  # each (H, W, 3), as uint8
Marks = dict[str, Any]  # what a legend shows for each label

SLIDE = (12, 6.75)  # inches, at 16:9
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "font.size": 12,
    "legend.frameon": False,
    "legend.markerscale": 1.8,
    "savefig.dpi": 120,
    "text.parse_math": False,  # a $ in a name is a $
}
COLOURS = {  # whatever is there for comparison is grey
    "overall": "k",
    "untrained": "0.75",
    "copy": "0.3",
    "copy-latents": "0.52",
    "people (test set)": "0.4",
    "untouched": "0.45",
    "visual": "C0",
    "physical": "C3",
}
ACCURACY = "pair accuracy, % (chance is 50)"


@contextmanager
def drawing(path: Path, title: str = "", height: float = SLIDE[1]) -> Iterator[Any]:
    """A figure to draw on, which is then saved. It leaves matplotlib's settings alone."""
    import matplotlib.figure  # slow to import, so only when all else has gone well

    with matplotlib.rc_context(STYLE):
        figure = matplotlib.figure.Figure((SLIDE[0], height), layout="constrained")
        figure.suptitle(wrapped(title, 100))
        yield figure
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)


def wrapped(text: str, width: int) -> str:
    """A user's text in lines that fit, less any bytes of a file's name that no font can draw."""
    return textwrap.fill(text.encode(errors="replace").decode(), width)


def grid(figure: Any, count: int, columns: int) -> list[Any]:
    rows = math.ceil(count / columns)
    return [figure.add_subplot(rows, min(columns, count), i + 1) for i in range(count)]


def legend(figure: Any, marks: Marks) -> None:
    """Put a legend under the figure, in as many columns as fit its width."""
    labels = [wrapped(label, 50) for label in marks]
    columns = max(1, 110 // (max(map(len, labels)) + 8))
    figure.legend(marks.values(), labels, loc="outside lower center", ncols=columns)


# ---- Bars and lines ------------------------------------------------------------------------------


class Point(NamedTuple):
    """A number to draw, with its interval if it has one. Several in the same place are seeds."""

    series: str
    x: Any
    value: float
    low: float = math.nan
    high: float = math.nan
    panel: str = ""


Panel = dict[str, dict[Any, Sequence[float]]]  # by series and then by x: value, low and high


def over_seeds(points: list[Point]) -> dict[str, Panel]:
    """Seeds become their mean with 1.96 SD on either side, as the paper draws them."""
    places = defaultdict(list)
    for point in points:
        places[point.panel, point.series, point.x].append(point)

    panels: dict[str, Panel] = defaultdict(lambda: defaultdict(dict))
    for seeds in places.values():
        series, x, value, low, high, panel = seeds[0]
        if len(seeds) > 1:
            values = np.array([seed.value for seed in seeds])
            value = values.mean()
            low, high = value + 1.96 * values.std(ddof=1) * np.array([-1, 1])
        panels[panel][series][x] = value, low, high
    return panels


def chart(
    draw: Callable[..., Marks],
    points: list[Point],
    path: Path,
    title: str,
    xlabel: str = "",
    ylabel: str = ACCURACY,
    columns: int = 5,
) -> None:
    """Draw the points as `bars` or as `lines`, with a colour for each series."""
    if not points:  # these scores do not allow this figure
        return
    points = sorted(points, key=lambda point: point.series in BASELINES)
    series = dict.fromkeys(point.series for point in points)
    colours = {name: COLOURS.get(name, f"C{i}") for i, name in enumerate(series)}
    panels = over_seeds(points)
    with drawing(path, title) as figure:
        marks: Marks = {}
        for plot, name in zip(grid(figure, len(panels), columns), panels):
            marks |= draw(plot, panels[name], colours)
            plot.set(title=wrapped(name, 30), xlabel=xlabel)
            if ylabel == ACCURACY:
                plot.axhline(50, color="k", linestyle="--", linewidth=1)
                plot.set_ylim(0 if len(panels) > 1 else None, 108)
        figure.supylabel(ylabel, fontsize=12)
        legend(figure, marks)
    print(f"Drew {path}")


def bars(plot: Any, panel: Panel, colours: dict[str, str]) -> Marks:
    """A cluster of bars for each x, with a bar for each series that has it."""
    clusters = list(dict.fromkeys(x for row in panel.values() for x in row))
    width = 0.8 / len(panel)
    marks = {}
    for i, (name, row) in enumerate(panel.items()):
        places = [clusters.index(x) - 0.4 + (i + 0.5) * width for x in row]
        value, low, high = np.transpose(list(row.values()))
        errors = np.nan_to_num([value - low, high - value])
        marks[name] = plot.bar(places, value, width, yerr=errors, color=colours[name])
        if len(panel) * len(clusters) <= 40:
            plot.bar_label(marks[name], fmt="%.0f", fontsize=10)
    labels = [wrapped(x, 12) for x in clusters]
    plot.set_xticks(range(len(labels)), labels, fontsize=11, rotation=90 if len(labels) > 11 else 0)
    return marks


def lines(plot: Any, panel: Panel, colours: dict[str, str]) -> Marks:
    """A line for each series, with its interval as a band."""
    marks = {}
    for name, row in panel.items():
        places = sorted(row)
        value, low, high = np.transpose([row[x] for x in places])
        width = 4 if name == "overall" else 1.5
        [marks[name]] = plot.plot(places, value, ".-", color=colours[name], linewidth=width)
        plot.fill_between(places, low, high, facecolor=colours[name], alpha=0.2)
    plot.locator_params(steps=[1, 2, 5, 10])  # no tick at 2.5 frames
    return marks


# ---- surprise.py ---------------------------------------------------------------------------------


class Heat(NamedTuple):
    """When and where a pair's two videos differ in surprise, within one window."""

    gaps: np.ndarray  # (time steps, rows, columns): each token's error, impossible minus possible
    frames: Frames  # the impossible video at those steps, cropped as the model saw it
    times: Sequence[float]


def surprise(
    lines: Sequence[Line],
    strips: Sequence[Frames],
    unit: str,
    title: str,
    path: Path,
    heat: Heat | None = None,
) -> None:
    """One video, or a pair with the possible one first: a strip of frames each, above the curves.

    A strip's frames are evenly spread over its video, so each stands above its own time.
    """
    heights = [1, 1, 2, 1.2, 1] if heat else [1] * len(lines) + [2]
    with drawing(path, title, height=9.5 if heat else SLIDE[1]) as figure:
        plots = figure.subplots(len(heights), height_ratios=heights)
        plot = plots[len(lines)]
        # A ring and a cross both stay in view where the two curves coincide.
        styles = {"possible": "C0o-", "impossible": "C3x-"}
        marks = {}
        if len(lines) == 1:
            styles = {"their minimum": "k.-"}
            for context, curve in zip(lines[0]["contexts"], lines[0]["surprise"]):
                middles = np.mean(lines[0]["spans"], axis=1)
                [marks[f"{context} frames of context"]] = plot.plot(middles, curve, ".-", alpha=0.5)

        for name, line, frames, above in zip(styles, lines, strips, plots):
            strip(above, frames, name if len(lines) == 2 else "")
            spans = np.array(line["spans"])
            curve = np.min(line["surprise"], axis=0)
            [marks[name]] = plot.plot(spans.mean(axis=1), curve, styles[name], fillstyle="none")
        marks["peak window"] = plot.axvspan(*spans[curve.argmax()], color="gold", alpha=0.2)
        plot.set(xlim=(0, spans.max()), xlabel=f"{unit}, at the window's middle", ylabel="surprise")
        legend(figure, marks)
        if heat:
            heat_map(heat, unit, *plots[3:])


def strip(plot: Any, frames: Frames, label: str) -> list[Any]:
    """Frames from left to right, over the plot's whole width. Gives the axes of each."""
    plot.set(xticks=[], yticks=[], frame_on=False, ylabel=label)
    screens = []
    for i, frame in enumerate(frames):
        screen = plot.inset_axes([i / len(frames), 0, 0.97 / len(frames), 1])
        screen.imshow(frame)
        screen.set_axis_off()
        screens.append(screen)
    return screens


def heat_map(heat: Heat, unit: str, where: Any, when: Any) -> None:
    """Each token's gap as a colour on its frame, and each time step's mean gap as a bar below."""
    where.set_title("Impossible minus possible: red is more surprising, and blue less")
    scaled = heat.gaps / (np.abs(heat.gaps).max() or 1)
    for screen, gap in zip(strip(where, heat.frames, "where"), scaled):
        whole = screen.images[0].get_extent()
        screen.imshow(gap, cmap="bwr", clim=(-1, 1), alpha=0.8 * np.abs(gap), extent=whole)

    times = [f"{time:.4g}" for time in heat.times]
    when.bar(range(len(times)), heat.gaps.mean(axis=(1, 2)), color="C3", tick_label=times)
    when.set(xlim=(-0.5, len(times) - 0.5), xlabel=unit, ylabel="when")


# ---- stats.py ------------------------------------------------------------------------------------


def accuracies(files: Files, path: Path) -> None:
    """By property, with a panel for each condition."""
    points = []
    for file in files:
        for name, cells in tables.layout(file.pairs).items():
            for condition, row in cells.items():
                points.append(Point(file.name, name, **file.accuracy(row), panel=condition))
    points.sort(key=lambda point: point.panel, reverse=True)  # visible, occluded, all
    extents = sorted({extent(file.pairs) for file in files})
    chart(bars, points, path, "On " + ", and ".join(extents), columns=1)


def perturbations(results: Result, path: Path) -> None:
    points = []
    for file, result in results.items():
        for kind, curve in result["curves"].items():
            for step, mean, se in zip(result["steps"], curve["mean"], curve["se"]):
                points.append(Point(kind, step, mean, mean - 2 * se, mean + 2 * se, file))
    chart(lines, points, path, "The mean, and two standard errors", "step", "surprise")


# ---- probe.py ------------------------------------------------------------------------------------


def probes(results: Result, shown: Result, path: Path) -> None:
    """Predicted against true: a column for each of the first six quantities, a row a probe."""
    drawable = [name for name in shown if shown[name]]
    names = drawable[:6]
    with drawing(
        path, f"Predicted against true, for {len(names)} of {len(drawable)} quantities"
    ) as figure:
        marks = {}
        for name, column in zip(names, figure.subplots(2, len(names), squeeze=False).T):
            # The baseline is drawn first, so that it lies behind.
            encoders = [
                ("untrained", shown[name].get("untrained"), results[name].get("untrained", {})),
                ("trained", shown[name], results[name]),
            ]
            for kind, title, plot in zip(("linear", "mlp"), ("linear", "MLP"), column):
                heading = f"{wrapped(name, 22)}\n{title} probe"
                for label, predictions, result in encoders:
                    if predictions:
                        points = some(shown[name]["true"]), some(predictions[kind])
                        marks[label] = plot.scatter(*points, s=5, color=COLOURS.get(label, "C0"))
                        heading += f"\n{label}: r = {result[kind]['r']:.2f}"
                        heading += " (linear)" if result[kind].get("linear_only") else ""
                plot.axline((0, 0), slope=1, color="k", linewidth=0.6)
                plot.set_title(heading, fontsize=9)
            plot.set_xlabel("true, z-score")
        legend(figure, marks)


def some(values: Any) -> np.ndarray:
    """No more of a quantity's values than a panel can show, with all its dimensions together."""
    flat = np.asarray(values)[:, :10]
    return flat[:: 1 + flat.size // 3000].ravel()
