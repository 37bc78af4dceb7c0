"""Finished numbers in, pictures out: the figure that each stage draws."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import matching, tables
from common.matching import Files
from common.scores import Line
from common.tables import Layout, Result

Frames = Sequence[np.ndarray] | np.ndarray  # each (H, W, 3), as uint8

SLIDE = (12, 6.75)  # inches, at 16:9
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 12,
    "legend.frameon": False,
    "savefig.dpi": 120,
    "text.parse_math": False,  # a $ in a name is a $
}
BASELINES = {"untrained": "0.65", "copy": "0.3", "people (test set)": "0.4"}
PERTURBATIONS = {"untouched": "0.45", "visual": "C0", "physical": "C3"}


def canvas(width: float, height: float) -> Any:
    import matplotlib.figure  # slow to import, so only when all else has gone well

    matplotlib.rcParams.update(STYLE)
    return matplotlib.figure.Figure(figsize=(width, height), layout="constrained")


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


def colour(model: str, index: int) -> str:
    return BASELINES.get(model, f"C{index}")


def legend(figure: Any, marks: dict[str, Any]) -> None:
    """Put a legend under the figure, in as many columns as fit its width."""
    labels = [wrapped(label, 50) for label in marks]
    for columns in range(min(len(labels), 7), 0, -1):
        drawn = figure.legend(marks.values(), labels, loc="outside lower center", ncols=columns)
        if columns == 1 or drawn.get_window_extent().width < 0.98 * figure.bbox.width:
            return
        drawn.remove()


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


def curve(line: Line, pictures: Frames, unit: str, path: Path) -> None:
    surprise([line], [pictures], unit, line["video"], path)


pair = surprise

# ---- stats.py ------------------------------------------------------------------------------------


def stats(files: Files, results: dict[str, Result], sides: list[list[str]], path: Path) -> None:
    """The curves of perturbation tests, or else accuracies with a colour for each side's files."""
    names = matching.names(files)
    if all("perturbations" in result for result in results.values()):
        perturbations({names[file]: results[file]["perturbations"] for file in files}, path)
        return
    rows: Layout = {}
    for pairs in files.values():
        rows |= tables.layout(pairs)
    series = {}
    for side in sides:
        label = tables.side_name([names[file] for file in side])
        series[label] = [results[file] for file in side]
    accuracies(series, rows, path)


def accuracies(sides: dict[str, list[Result]], rows: Layout, path: Path) -> None:
    """Pair accuracy by property: a lone file with its interval, or a dot for each of several."""
    columns = [*tables.conditions(rows), "all"]
    figure = canvas(SLIDE[0], min(2.5 + 0.5 * len(rows), SLIDE[1]))
    plots = figure.subplots(1, len(columns), squeeze=False)[0]
    figure.get_layout_engine().set(wspace=0.06)

    marks = {}
    for column, plot in zip(columns, plots):
        names = [cells.get(column) for cells in rows.values()]
        for i, (model, results) in enumerate(sides.items()):
            offset = 0.7 * ((i + 0.5) / len(sides) - 0.5)
            for result in results:
                heights, value, low, high = estimates(result, names).T
                ink = colour(model, i)
                [marks[model]] = plot.plot(value, heights + offset, "o", color=ink, clip_on=False)
                if len(results) == 1:
                    plot.hlines(heights + offset, low, high, color=ink)
        plot.axvline(50, color="grey", linestyle="--", linewidth=1)
        for row in range(0, len(rows), 2):  # stripes keep each row's dots together
            plot.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
        plot.set(xlim=(0, 100), xticks=[0, 50, 100], xlabel="pair accuracy, % (chance is 50)")
        plot.set(ylim=(len(rows) - 0.5, -0.5), yticks=[])
        if len(columns) > 1:
            plot.set_title(column)
    plots[0].set_yticks(range(len(rows)), [wrapped(label, 30) for label in rows])
    legend(figure, marks)
    figure.savefig(path)


def estimates(result: Result, names: list[str | None]) -> np.ndarray:
    """For each of these rows that a file has: its place among them, its accuracy and its bounds."""
    found = []
    for place, name in enumerate(names):
        if name in result["rows"]:
            accuracy = result["rows"][name]["avg"]["accuracy"]
            found.append([place, accuracy["value"], accuracy["low"], accuracy["high"]])
    return np.array(found).reshape(-1, 4)


def perturbations(tests: dict[str, Result], path: Path) -> None:
    """For each model, the mean surprise at each step, with two standard errors on either side."""
    columns = min(len(tests), 4)
    rows = math.ceil(len(tests) / columns)
    figure = canvas(min(3 + 4 * columns, SLIDE[0]), min(1 + 3.2 * rows, SLIDE[1]))
    marks = {}
    for number, (model, test) in enumerate(tests.items(), 1):
        plot = figure.add_subplot(rows, columns, number)
        for kind, values in test["curves"].items():
            mean = np.array(values["mean"])
            margin = 2 * np.array(values["se"])
            ink = PERTURBATIONS[kind]
            [marks[kind]] = plot.plot(test["steps"], mean, ".-", color=ink)
            plot.fill_between(test["steps"], mean - margin, mean + margin, fc=ink, alpha=0.2)
        plot.set(title=wrapped(model, 30), xlabel="step", ylabel="surprise")
    legend(figure, marks)
    figure.savefig(path)


# ---- probe.py ------------------------------------------------------------------------------------


def probes(results: dict[str, Result], shown: dict[str, dict[str, Any]], path: Path) -> None:
    """Predicted against true: a column for each of the first six quantities, a row a probe."""
    drawable = [name for name in shown if shown[name]]
    names = drawable[:6]
    figure = canvas(min(2 + 3 * len(names), SLIDE[0]), SLIDE[1])
    grid = figure.subplots(2, len(names), squeeze=False)

    marks = {}
    for name, column in zip(names, grid.T):
        # The baseline is drawn first, so that it lies behind.
        encoders = [("trained", "C0", shown[name], results[name])]
        if "untrained" in shown[name]:
            baseline = shown[name]["untrained"], results[name]["untrained"]
            encoders.insert(0, ("untrained", BASELINES["untrained"], *baseline))
        for kind, title, plot in zip(("linear", "mlp"), ("linear", "MLP"), column):
            heading = [wrapped(name, 22), f"{title} probe"]
            for label, ink, predictions, result in encoders:
                points = some(shown[name]["true"]), some(predictions[kind])
                [marks[label]] = plot.plot(*points, ".", color=ink, markersize=2.5)
                heading.append(f"{label}: r = {result[kind]['r']:.2f}")
            plot.axline((0, 0), slope=1, color="k", linewidth=0.6)
            plot.set_title("\n".join(heading), fontsize=10)
        column[1].set_xlabel("true, z-score")
    for plot in grid[:, 0]:
        plot.set_ylabel("predicted")
    if len(drawable) > len(names):
        figure.suptitle(f"The first {len(names)} of {len(drawable)} quantities")
    legend(figure, marks)
    for mark in figure.legends[0].legend_handles:
        mark.set_markersize(12)
    figure.savefig(path)


def some(values: Any) -> np.ndarray:
    """No more of a quantity's values than a panel can show, with all its dimensions together."""
    flat = np.asarray(values)[:, :10]
    return flat[:: 1 + flat.size // 3000].ravel()
