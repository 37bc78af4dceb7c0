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
from common.scores import BASELINES, Files, Line, extent, split
from common.tables import Result

Frames = Sequence[np.ndarray] | np.ndarray  # each (H, W, 3), as uint8
Marks = dict[str, Any]  # what a legend shows for each label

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
DOTS = 3000  # as many as a panel can show
ACCURACY = "pair accuracy, % (chance is 50)"


@contextmanager
def drawing(path: Path, title: str = "", height: float = 6.75) -> Iterator[Any]:
    """A slide to draw on, which is then saved. It leaves matplotlib's settings alone."""
    import matplotlib.figure  # slow to import, so only when all else has gone well

    with matplotlib.rc_context(STYLE):
        figure = matplotlib.figure.Figure((12, height), layout="constrained")  # inches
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
    panels: dict[str, Panel] = defaultdict(lambda: defaultdict(dict))
    for seeds in split(points, lambda point: (point.panel, point.series, point.x)).values():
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
        figure.supylabel(ylabel)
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
    plot.set_xticks(range(len(labels)), labels, rotation=90 if len(labels) > 11 else 0)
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
    names = ["possible", "impossible"] if len(lines) == 2 else ["video"]
    has_curves = not heat or len(lines[0]["spans"]) > 1  # of a lone window, the map tells more
    heights = [1] * len(lines)  # the strips
    if has_curves:
        heights.append(2)
    if heat:
        heights += [2, 1]  # where, and when
    with drawing(path, title, height=1.6 * sum(heights)) as figure:
        plots = figure.subplots(len(heights), height_ratios=heights)
        for plot, frames, name in zip(plots, strips, names):
            strip(plot, frames, name)
        if has_curves:
            legend(figure, curves(plots[len(lines)], dict(zip(names, lines)), unit))
        if heat:
            heat_map(heat, unit, *plots[-2:])


def curves(plot: Any, lines: dict[str, Line], unit: str) -> Marks:
    marks = {}
    # A ring and a cross both stay in view where two curves coincide.
    for name, style in zip(lines, ["C0o-", "C3x-"]):
        spans = np.array(lines[name]["spans"])
        middles = spans.mean(axis=1)
        by_context = np.transpose(lines[name]["surprise"])  # (windows, contexts)
        if len(lines) == 1:
            marks["each context"], *_ = plot.plot(middles, by_context, color="0.8")
        curve = by_context.min(axis=1)
        [marks[name]] = plot.plot(middles, curve, style, fillstyle="none")
    marks["peak window"] = plot.axvspan(*spans[curve.argmax()], color="gold", alpha=0.2)
    plot.set(xlim=(0, spans.max()), xlabel=f"{unit}, at the window's middle", ylabel="surprise")
    return marks


def strip(plot: Any, frames: Frames, label: str) -> None:
    """Frames from left to right, over the plot's whole width, each in axes of its own."""
    plot.set(xticks=[], yticks=[], frame_on=False, ylabel=label)
    for i, frame in enumerate(frames):
        screen = plot.inset_axes([i / len(frames), 0, 0.97 / len(frames), 1])
        screen.imshow(frame)
        screen.set_axis_off()


def tints(gaps: np.ndarray) -> np.ndarray:
    """RGBA colours to lay over frames: red above 0 and blue below, and the stronger the further."""
    opacity = 0.65 * abs(gaps) / (abs(gaps).max() or 1)
    return np.stack([gaps > 0, 0 * gaps, gaps < 0, opacity], axis=-1)


def heat_map(heat: Heat, unit: str, where: Any, when: Any) -> None:
    """Each token's gap as a colour on its frame, and each time step's mean gap as a bar below."""
    where.set_title("Impossible minus possible: red is more surprising, and blue less")
    strip(where, heat.frames, "where")
    for screen, colours in zip(where.child_axes, tints(heat.gaps)):
        screen.imshow(colours, extent=screen.images[0].get_extent())

    times = [f"{time:.4g}" for time in heat.times]
    when.bar(range(len(times)), heat.gaps.mean(axis=(1, 2)), color="C3", tick_label=times)
    when.set(xlim=(-0.5, len(times) - 0.5), xlabel=unit, ylabel="when")


# ---- stats.py ------------------------------------------------------------------------------------


def accuracies(files: Files, path: Path) -> None:
    """Each file's accuracy by property and overall, with a panel for each condition."""
    points = []
    for file in files:
        for row, cells in tables.layout(file.pairs).items():
            for condition, subset in reversed(cells.items()):  # "all" comes first
                points.append(Point(file.name, row, **file.accuracy(subset), panel=condition))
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


def caption(result: Result, kind: str) -> str:
    """The r of one kind of probe, and in brackets the untrained encoder's."""
    text = f"{kind}: r = {result[kind]['r']:.2f}"
    if "untrained" in result:
        text += f" ({result['untrained'][kind]['r']:.2f})"
    if result[kind].get("linear_only"):
        text += "\nnever beat linear"
    return text


def probes(results: Result, shown: Result, path: Path) -> None:
    """Predicted against true: a column for each of the first six quantities, a row a probe."""
    names = [name for name in shown if shown[name]][:6]
    title = (
        "Predicted against true z-scores, of up to six quantities. The untrained r is in brackets."
    )
    with drawing(path, title) as figure:
        marks = {}
        for name, column in zip(names, figure.subplots(2, len(names), squeeze=False).T):
            true = np.ravel(shown[name]["true"])  # all its dimensions together
            some = np.random.default_rng(0).permutation(len(true))[:DOTS]
            # The baseline is drawn first, so that it lies behind.
            encoders = {"untrained": shown[name].get("untrained"), "trained": shown[name]}
            for kind, plot in zip(("linear", "mlp"), column):
                for label, predictions in encoders.items():
                    if predictions:
                        points = true[some], np.ravel(predictions[kind])[some]
                        marks[label] = plot.scatter(*points, s=5, color=COLOURS.get(label, "C0"))
                plot.axline((0, 0), slope=1, color="k", linewidth=0.6)
                plot.set_title(f"{wrapped(name, 20)}\n{caption(results[name], kind)}")
        legend(figure, marks)
