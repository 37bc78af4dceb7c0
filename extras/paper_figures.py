"""The paper's figures, drawn from scores: 1A, 2A, 2B, 3, S1, S4 and S6."""

import json
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from common import tables
from common.scores import AVG, IMPOSSIBLE, LOWEST, MAX, POSSIBLE, Pairs
from stats import Result

GREYS = {"untrained": "0.7", "copy": "0.4", "people (test set)": "0.4"}


class Scored(NamedTuple):
    pairs: Pairs
    rows: Result  # from stats.analyse


Models = dict[str, list[Scored]]  # on one data set: each model's seeds
Bar = tuple[float, float, float]  # a value, and its interval


def headline(seeds: list[Scored], row: str) -> Bar:
    estimates = [seed.rows[row]["avg"]["accuracy"] for seed in seeds]
    if len(seeds) == 1:
        return estimates[0]["value"], estimates[0]["low"], estimates[0]["high"]
    return spread([estimate["value"] for estimate in estimates])


def spread(values: list[float]) -> Bar:
    mean, margin = float(np.mean(values)), 1.96 * float(np.std(values, ddof=len(values) > 1))
    return mean, max(mean - margin, 0), min(mean + margin, 100)


def main_rows(models: Models) -> list[str]:
    """Overall and each property, undivided by tags."""
    first = next(iter(models.values()))[0]
    tags = tuple({f", {tag}" for label in first.pairs.labels for tag in label.get("tags", [])})
    return [name for name in tables.main_rows([first.rows]) if not name.endswith(tags)]


def colour(label: str, index: int) -> str:
    return GREYS.get(label, f"C{index}")


def bars(plot: Axes, series: dict[str, dict[str, Bar]], numbers: bool = True) -> None:
    """A cluster of bars for each category, with a bar for each series that has it."""
    categories = list(dict.fromkeys(category for row in series.values() for category in row))
    width = 0.8 / len(series)
    for i, (label, row) in enumerate(series.items()):
        x = np.array([categories.index(category) for category in row]) - 0.4 + (i + 0.5) * width
        value, low, high = np.array(list(row.values())).reshape(-1, 3).T
        drawn = plot.bar(
            x, value, width * 0.92, yerr=[value - low, high - value], color=colour(label, i)
        )
        if numbers:
            plot.bar_label(drawn, fmt="%.0f", fontsize=10, padding=1)
    plot.set_xticks(range(len(categories)), [textwrap.fill(name, 12) for name in categories])


def legend(figure: Figure, labels: list[str]) -> Figure:
    patches = [Patch(color=colour(label, i)) for i, label in enumerate(labels)]
    figure.legend(patches, labels, loc="outside lower center", ncols=min(len(labels), 5))
    return figure


def accuracy_bars(series: dict[str, dict[str, Bar]], title: str) -> Figure:
    count = sum(map(len, series.values()))
    figure = Figure(
        figsize=(min(max(7, 2 + 0.4 * count, 1.25 * max(map(len, series.values()))), 14), 4.5)
    )
    plot = figure.subplots()
    bars(plot, series, numbers=count <= 40)
    plot.axhline(50, color="k", linestyle="--", linewidth=1)
    plot.set(title=title, ylabel="pair accuracy, %", ylim=(0, 108))
    return legend(figure, list(series))


def panels(count: int, **sharing: bool) -> tuple[Figure, list[Axes]]:
    columns = min(count, 5)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(2.7 * columns, 7), 2.6 * rows + 1))
    plots = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)  # type: ignore[call-overload]
    for spare in plots[count:]:
        spare.remove()
    return figure, plots[:count]


def title_of(dataset: str, models: Models) -> str:
    return f"{dataset} (a part)" if next(iter(models.values()))[0].pairs.is_part else dataset


def figure_1a(sets: dict[str, Models]) -> Figure:
    """Models by data sets."""
    series: dict[str, dict[str, Bar]] = defaultdict(dict)
    for dataset, models in sets.items():
        for label, seeds in models.items():
            series[label][title_of(dataset, models)] = headline(seeds, "overall")
    return accuracy_bars(series, "Which video of a pair is impossible?")


def figure_2a(dataset: str, models: Models) -> Figure:
    """What training adds to each property."""
    chance = {row: headline(models["untrained"], row)[0] for row in main_rows(models)}
    series: dict[str, dict[str, Bar]] = defaultdict(dict)
    for label in (label for label in models if label != "untrained"):
        for row, base in chance.items():
            value, low, high = headline(models[label], row)
            series[label][row] = value - base, low - base, high - base
    figure = Figure(figsize=(max(7, 1.25 * len(chance)), 4.5))
    bars(plot := figure.subplots(), series)
    plot.axhline(0, color="k", linewidth=1)
    plot.set(title=f"{dataset}: gain over untrained networks", ylabel="points of pair accuracy")
    return legend(figure, list(series))


def figure_3(dataset: str, models: Models) -> Figure:
    """Each model on each property: for an ablation, pass its variants as the models."""
    rows = main_rows(models)
    return accuracy_bars(
        {m: {row: headline(models[m], row) for row in rows} for m in models}, dataset
    )


def figure_s1(dataset: str, models: Models) -> Figure:
    """For the first model: surprise within pairs, and surprise of single videos."""
    label, [(pairs, rows), *_] = next(iter(models.items()))
    names, subsets = main_rows(models)[1:] or ["overall"], pairs.subsets()
    figure = Figure(figsize=(11, 1 + 1.7 * len(names)))
    for name, (left, right) in zip(names, figure.subplots(len(names), 2, squeeze=False)):
        values = pairs.values[np.concatenate(subsets[name]), :, :, LOWEST]
        left.hist(values[:, IMPOSSIBLE, AVG] - values[:, POSSIBLE, AVG], bins=25, color="0.5")
        left.axvline(0, color="k", linestyle="--", linewidth=1)
        left.set_title(
            f"{name}: {tables.test(rows[name]['avg']['relative_surprise'])}", fontsize=11
        )
        for side in (POSSIBLE, IMPOSSIBLE):
            right.hist(
                values[:, side, MAX], np.histogram_bin_edges(values[..., MAX], 25), alpha=0.7
            )
        right.set_title(tables.test(rows[name]["max"]["single_videos"]), fontsize=11)
    left.set_xlabel("Avg surprise, impossible minus possible")
    right.set_xlabel("Max surprise of single videos")
    figure.suptitle(f"{label} on {dataset}")
    return legend(figure, ["possible", "impossible"])


def figure_s4(dataset: str, models: Models) -> Figure:
    """Accuracy with one fixed context. The first panel is the paper's S3."""
    names = main_rows(models)
    figure, plots = panels(len(names), sharey=True)
    for name, plot in zip(names, plots):
        for i, (label, seeds) in enumerate(models.items()):
            contexts = seeds[0].pairs.contexts
            means = [
                np.mean([seed.rows[name]["by_context"][c] for seed in seeds]) for c in contexts
            ]
            plot.plot(contexts, means, "o-", color=colour(label, i), clip_on=False)
            plot.set_xticks(sorted({*contexts, *(plot.get_xticks() if i else [])}))
        plot.axhline(50, color="k", linestyle="--", linewidth=1)
        plot.set(title=name, ylim=(0, 100), xlabel="frames of context")
    figure.supylabel(f"pair accuracy on {dataset}, %", fontsize=12)
    return legend(figure, list(models))


def figure_s6(models: Models, rows: list[str]) -> Figure:
    series = {
        label: {row: spread([seed.rows[row]["relabelled"] for seed in seeds]) for row in rows}
        for label, seeds in models.items()
    }
    return accuracy_bars(series, "InfLevel relabelled: uncut containers, longest context")


# People's error on IntPhys's test set, visible and occluded (Riochet et al., by way of Tables S4 and S5).
PEOPLE = {
    "relative": {"O1": (10, 15), "O2": (13, 16), "O3": (20, 40)},
    "absolute": {"O1": (18, 30), "O2": (22, 30), "O3": (28, 47)},
}


def leaderboard_errors(scored: Scored, row: str, how: int) -> dict[str, float]:
    """Relative error compares a scene's summed surprises, so it is not 100 less the pair accuracy."""
    [members] = scored.pairs.subsets()[row]
    possible, impossible = scored.pairs.values[members, :, how, LOWEST].T
    _, scene = np.unique(scored.pairs.column("scene")[members], return_inverse=True)
    margin = np.bincount(scene, impossible) - np.bincount(scene, possible)
    auroc = scored.rows[row][["avg", "max"][how]]["auroc"]["value"]
    return {
        "relative": 100 * float(np.mean((margin < 0) + 0.5 * (margin == 0))),
        "absolute": 100 - auroc,
    }


def figure_2b(models: Models, out: Path) -> Figure:
    """The leaderboard's two errors beside people's. They are printed and written as JSON too."""
    errors: Result = {kind: defaultdict(dict) for kind in PEOPLE}
    for block in PEOPLE["relative"]:
        for i, tag in enumerate(["visible", "occluded"]):
            if (row := f"group {block}, {tag}") not in next(iter(models.values()))[0].rows:
                continue
            for kind in PEOPLE:
                for label, seeds in models.items():
                    for how, word in [(AVG, "Avg"), (MAX, "Max")]:
                        each = [leaderboard_errors(seed, row, how)[kind] for seed in seeds]
                        errors[kind][f"{label}, {word}"][f"{block} {tag}"] = np.mean(each)
                errors[kind]["people (test set)"][f"{block} {tag}"] = PEOPLE[kind][block][i]
    note = "Models were scored on IntPhys's dev set. The figures for people come from its test set."
    (out / "2b.json").write_text(json.dumps(errors | {"note": note}, indent=1))
    figure = Figure(figsize=(13, 4.8))
    for plot, (kind, series) in zip(figure.subplots(1, 2, sharey=True), errors.items()):
        body = [
            [label, *(f"{value:.1f}" for value in row.values())] for label, row in series.items()
        ]
        print(tables.table([f"{kind} error, %", *series["people (test set)"]], body))
        bars(
            plot,
            {m: {name: (v, v, v) for name, v in row.items()} for m, row in series.items()},
            len(series) < 4,
        )
        plot.set(ylabel=f"{kind} error, %")
    print(note)
    figure.suptitle(note, fontsize=12)
    return legend(figure, list(series))


def from_scores(sets: dict[str, Models], out: Path) -> Iterator[tuple[str, Figure]]:
    yield "1a", figure_1a(sets)
    for dataset, models in sets.items():
        name, first = re.sub(r"\W+", "-", dataset), next(iter(models.values()))[0]
        title = title_of(dataset, models)
        if "untrained" in models and len(models) > 1:
            yield f"2a-{name}", figure_2a(title, models)
        if dataset == "intphys" and {"overall, visible", "overall, occluded"} & first.rows.keys():
            yield "2b", figure_2b(models, out)
        yield f"3-{name}", figure_3(title, models)
        yield f"s1-{name}", figure_s1(title, models)
        yield f"s4-{name}", figure_s4(title, models)
        if uncut := [row for row in first.rows if "relabelled" in first.rows[row]]:
            yield "s6", figure_s6(models, uncut)
