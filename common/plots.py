"""The one figure that each stage draws. extras/figures.py has those for a slide."""

from pathlib import Path
from typing import Any

import numpy as np

from common import tables
from common.tables import Result

COLOURS = {"untouched": "0.45", "visual": "C0", "physical": "C3"}


def canvas(width: float, height: float) -> Any:
    import matplotlib.figure  # slow to import, so only when all else has gone well

    plain: Any = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
    matplotlib.rcParams.update(plain | {"savefig.dpi": 120, "text.parse_math": False})  # a $ is a $
    return matplotlib.figure.Figure(figsize=(width, height), layout="constrained")


def curve(line: Result, pictures: list[np.ndarray], unit: str, path: Path) -> None:
    """The surprise of each window, at its middle, under a strip of frames from all along the video."""
    spans, curves = np.array(line["spans"]), np.array(line["surprise"])
    middles, lowest, share = spans.mean(axis=1), curves.min(axis=0), spans[-1, 1] / len(pictures)
    height, width, _ = pictures[0].shape
    tall = 11 / len(pictures) * min(height / width, 2)
    figure = canvas(12, 3.8 + tall)
    strip, plot = figure.subplots(2, sharex=True, height_ratios=[tall, 3])
    for i, picture in enumerate(pictures):
        strip.imshow(picture, extent=((i + 0.01) * share, (i + 0.99) * share, 0, 1), aspect="auto")
    strip.set_axis_off()
    strip.set_title(line["video"].encode(errors="replace").decode(), loc="left")
    for context, values in zip(line["contexts"], curves):
        plot.plot(middles, values, linewidth=1, alpha=0.5, label=f"{context} frames of context")
    plot.plot(middles, lowest, "k.-" if len(middles) < 60 else "k", label="their minimum")
    plot.axvspan(*spans[lowest.argmax()], color="gold", alpha=0.2, label="peak window")
    plot.set(xlim=(0, spans[-1, 1]), xlabel=f"{unit}, at the window's middle", ylabel="surprise")
    figure.legend(loc="outside lower center", ncols=7)
    figure.savefig(path)


def accuracies(files: dict[str, Result], sides: dict[str, list[str]], path: Path) -> None:
    """The headline accuracy of each property: a file's with its interval, or a side's file by file."""
    names = tables.main_rows([result["rows"] for result in files.values()])
    figure = canvas(9, 1.2 + len(names) * (0.2 + 0.06 * len(sides)))
    plot, marks = figure.subplots(), {}
    for i, (label, side) in enumerate(sides.items()):
        for rows in (files[file]["rows"] for file in side):
            shown = [
                (y, rows[name]["avg"]["accuracy"]) for y, name in enumerate(names) if name in rows
            ]
            y, value, low, high = (
                np.array([(y, e["value"], e["low"], e["high"]) for y, e in shown]).reshape(-1, 4).T
            )
            y += 0.7 * ((i + 0.5) / len(sides) - 0.5)
            [marks[label]] = plot.plot(value, y, "o", color=f"C{i}", markersize=5, clip_on=False)
            if len(side) == 1:
                plot.hlines(y, low, high, color=f"C{i}")
    plot.axvline(50, color="grey", linestyle="--", linewidth=1)
    plot.set_yticks(range(len(names)), names)
    plot.set(xlim=(0, 100), ylim=(len(names) - 0.5, -0.5), xlabel="pair accuracy, % (chance is 50)")
    figure.legend(marks.values(), marks, loc="outside upper center", ncols=3)
    figure.savefig(path)


def perturbations(files: dict[str, Result], path: Path) -> None:
    """For each file, the mean surprise at each step, with two standard errors on either side."""
    columns, names = min(len(files), 4), tables.short_names(list(files))
    rows = -(-len(files) // columns)
    figure = canvas(max(4.2 * columns, 6), 0.4 + 3.2 * rows)
    for i, (file, result) in enumerate(files.items(), 1):
        plot, test = figure.add_subplot(rows, columns, i), result["perturbations"]
        for name, values in test["curves"].items():
            mean, margin = np.array(values["mean"]), 2 * np.array(values["se"])
            plot.plot(test["steps"], mean, ".-", color=COLOURS[name], label=name)
            plot.fill_between(
                test["steps"], mean - margin, mean + margin, color=COLOURS[name], alpha=0.2, lw=0
            )
        plot.set(title=names[file], xlabel="step", ylabel="surprise")
    figure.legend(*plot.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path)


def probes(results: dict[str, Result], shown: dict[str, dict[str, Any]], path: Path) -> None:
    """Guessed against true, in z-scores: a column for each of the first 12 quantities, a row a probe."""
    names = [name for name in shown if shown[name]][:12]
    figure = canvas(0.5 + 2.9 * len(names), 5.8)
    for name, column in zip(names, figure.subplots(2, len(names), squeeze=False).T):
        every = 1 + len(shown[name]["true"]) // 1500
        for kind, plot in zip(("linear", "mlp"), column):
            plot.plot(
                shown[name]["true"][::every, :10],
                shown[name][kind][::every, :10],
                ".",
                markersize=2,
            )
            plot.axline((0, 0), slope=1, color="k", linewidth=0.6)
            plot.set_title(f"{name}\n{kind} probe, r = {results[name][kind]['r']:.3f}", fontsize=10)
    figure.supxlabel("true (a colour for each dimension)", fontsize=10)
    figure.supylabel("predicted", fontsize=10)
    figure.savefig(path)
