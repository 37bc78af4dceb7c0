"""The paper's figures, drawn from scores: 1A, 2A, 2B, 3, S1, S4 and S6."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import stats
from common import plots, scores, tables
from common.scores import Pair
from stats import Result


class Scored(NamedTuple):
    pairs: list[Pair]
    rows: Result  # from stats.analyse


Models = dict[str, list[Scored]]  # on one data set: each model's seeds
Bar = tuple[float, float, float]  # a value, and its interval
Series = dict[str, dict[str, Bar]]  # by model, and then by category


def from_scores(sets: dict[str, Models]) -> dict[str, Figure]:
    """Each figure that these scores allow, by the name of its file. 2B comes with a table."""
    figures = {"1a": figure_1a(sets)} if sets else {}
    for dataset, models in sets.items():
        name = re.sub(r"\W+", "-", dataset)
        title = title_of(dataset, models)
        if "untrained" in models and len(models) > 1:
            figures[f"2a-{name}"] = figure_2a(title, models)
        figures[f"3-{name}"] = figure_3(title, models)
        figures[f"s1-{name}"] = figure_s1(title, models)
        figures[f"s4-{name}"] = figure_s4(title, models)
        uncut = [f"{row}, uncut" for row in main_rows(models)]
        uncut = [row for row in uncut if row in first(models).rows]
        if uncut:
            figures["s6"] = figure_s6(models, uncut)
    return figures


# ---- What the figures share ----------------------------------------------------------------------


def first(models: Models) -> Scored:
    return next(iter(models.values()))[0]


def title_of(dataset: str, models: Models) -> str:
    return f"{dataset} (a part)" if scores.is_part(first(models).pairs) else dataset


def main_rows(models: Models) -> list[str]:
    """Overall and then each property, undivided by tags."""
    names = [cells["all"] for cells in tables.layout(first(models).pairs).values()]
    return sorted(names, key=lambda name: name != "overall")


def accuracy(seeds: list[Scored], row: str) -> Bar:
    """A lone file's pair accuracy with its confidence interval, or several with their spread."""
    estimates = [seed.rows[row]["avg"]["accuracy"] for seed in seeds]
    if len(seeds) == 1:
        return estimates[0]["value"], estimates[0]["low"], estimates[0]["high"]
    return spread([estimate["value"] for estimate in estimates])


def spread(values: list[float]) -> Bar:
    """The mean of some percentages, and 1.96 SD on either side, as the paper draws its seeds."""
    mean = float(np.mean(values))
    margin = 1.96 * float(np.std(values, ddof=1)) if len(values) > 1 else 0
    return mean, max(mean - margin, 0), min(mean + margin, 100)


def chance(plot: Axes) -> None:
    plot.axhline(50, color="k", linestyle="--", linewidth=1)


def bars(plot: Axes, series: Series, numbers: bool = True) -> None:
    """A cluster of bars for each category, with a bar for each model that has it."""
    categories = list(dict.fromkeys(category for row in series.values() for category in row))
    width = 0.8 / len(series)
    for i, (model, row) in enumerate(series.items()):
        clusters = np.array([categories.index(category) for category in row])
        x = clusters - 0.4 + (i + 0.5) * width
        value, low, high = np.array(list(row.values())).T
        errors = [value - low, high - value]
        drawn = plot.bar(x, value, 0.92 * width, yerr=errors, color=plots.colour(model, i))
        if numbers:
            plot.bar_label(drawn, fmt="%.0f", fontsize=10, padding=1)
    labels = [plots.wrapped(name, 12) for name in categories]
    plot.set_xticks(range(len(categories)), labels, fontsize=11)


def legend(figure: Figure, models: list[str]) -> Figure:
    patches = {model: Patch(color=plots.colour(model, i)) for i, model in enumerate(models)}
    plots.legend(figure, patches)
    return figure


def bar_chart(series: Series, title: str, unit: str) -> Figure:
    count = sum(len(row) for row in series.values())
    figure = plots.canvas(*(plots.SLIDE if count > 8 else (8, 4.5)))
    plot = figure.subplots()
    bars(plot, series, numbers=count <= 40)
    plot.set(title=title, ylabel=unit)
    return legend(figure, list(series))


def accuracy_chart(series: Series, title: str) -> Figure:
    figure = bar_chart(series, title, "pair accuracy, %")
    chance(figure.axes[0])
    figure.axes[0].set_ylim(0, 108)
    return figure


# ---- The figures ---------------------------------------------------------------------------------


def figure_1a(sets: dict[str, Models]) -> Figure:
    """Models by data sets."""
    series: Series = defaultdict(dict)
    for dataset, models in sets.items():
        for model, seeds in models.items():
            series[model][title_of(dataset, models)] = accuracy(seeds, "overall")
    return accuracy_chart(series, "Which video of a pair is impossible?")


def figure_2a(dataset: str, models: Models) -> Figure:
    """What training adds to each property."""
    series: Series = defaultdict(dict)
    for row in main_rows(models):
        baseline, _, _ = accuracy(models["untrained"], row)
        for model, seeds in models.items():
            if model != "untrained":
                value, low, high = accuracy(seeds, row)
                series[model][row] = value - baseline, low - baseline, high - baseline
    title = f"{dataset}: gain over untrained networks"
    figure = bar_chart(series, title, "points of pair accuracy")
    figure.axes[0].axhline(0, color="k", linewidth=1)
    return figure


def figure_3(dataset: str, models: Models) -> Figure:
    """Each model on each property. For an ablation, pass its variants as the models."""
    rows = main_rows(models)
    series = {}
    for model, seeds in models.items():
        series[model] = {row: accuracy(seeds, row) for row in rows}
    return accuracy_chart(series, dataset)


def figure_s1(dataset: str, models: Models) -> Figure:
    """For the first model: surprise within pairs, and the surprise of single videos."""
    pairs, rows = first(models)
    surprises = stats.summarise(pairs)
    subsets = scores.subsets(pairs)
    names = main_rows(models)[1:] or ["overall"]

    # Each property takes two panels side by side, and five properties fill a slide's height.
    columns = math.ceil(len(names) / 5)
    height = math.ceil(len(names) / columns)
    figure = plots.canvas(plots.SLIDE[0], min(2 + 1.6 * height, plots.SLIDE[1]))
    for i, name in enumerate(names):
        members = np.concatenate(subsets[name])
        within = figure.add_subplot(height, 2 * columns, 2 * i + 1)
        possible, impossible = surprises.avg[members].T
        within.hist(impossible - possible, bins=25, color="0.5")
        within.axvline(0, color="k", linestyle="--", linewidth=1)
        test = tables.test(rows[name]["avg"]["by_scene"]["relative_surprise"])
        within.set_title(f"{name}, within pairs\n{test}", fontsize=9)

        single = figure.add_subplot(height, 2 * columns, 2 * i + 2)
        edges = np.histogram_bin_edges(surprises.max[members], 25)
        for videos in surprises.max[members].T:
            single.hist(videos, edges, alpha=0.7)
        test = tables.test(rows[name]["max"]["by_scene"]["single_videos"])
        single.set_title(f"{name}, single videos\n{test}", fontsize=9)
    for plot in figure.axes:
        plot.tick_params(labelsize=8)
        plot.locator_params(nbins=4)
    figure.suptitle(
        f"{plots.wrapped(next(iter(models)), 80)} on {dataset}\nWithin pairs: Avg surprise, "
        "impossible minus possible. Single videos: Max surprise. The tests are by scene.",
        fontsize=12,
    )
    return legend(figure, ["possible", "impossible"])


def figure_s4(dataset: str, models: Models) -> Figure:
    """Accuracy with one fixed length of context. The first panel is Figure S3."""
    names = main_rows(models)
    columns = min(len(names), 5)
    height = math.ceil(len(names) / columns)
    figure = plots.canvas(*(plots.SLIDE if height > 1 else (min(5 + 2 * columns, 12), 4.5)))
    for number, name in enumerate(names, 1):
        plot = figure.add_subplot(height, columns, number)
        ticks = set()
        for i, (model, seeds) in enumerate(models.items()):
            by_context = [seed.rows[name]["by_context"] for seed in seeds]
            contexts = list(by_context[0])
            means = np.mean([list(each.values()) for each in by_context], axis=0)
            plot.plot(contexts, means, "o-", color=plots.colour(model, i), clip_on=False)
            ticks.update(contexts)
        chance(plot)
        plot.set(title=name, ylim=(0, 100), xticks=sorted(ticks), xlabel="frames of context")
    figure.supylabel(f"pair accuracy on {dataset}, %", fontsize=12)
    return legend(figure, list(models))


def figure_s6(models: Models, rows: list[str]) -> Figure:
    series: Series = defaultdict(dict)
    for model, seeds in models.items():
        for row in rows:
            series[model][row] = spread([seed.rows[row]["relabelled"] for seed in seeds])
    return accuracy_chart(series, "InfLevel relabelled: uncut containers, longest context")


# ---- Figure 2B: IntPhys's leaderboard ------------------------------------------------------------

# People's error on IntPhys's test set (Riochet et al., by way of Tables S4 and S5).
PEOPLE = {
    ("O1", "visible"): {"relative": 10, "absolute": 18},
    ("O1", "occluded"): {"relative": 15, "absolute": 30},
    ("O2", "visible"): {"relative": 13, "absolute": 22},
    ("O2", "occluded"): {"relative": 16, "absolute": 30},
    ("O3", "visible"): {"relative": 20, "absolute": 28},
    ("O3", "occluded"): {"relative": 40, "absolute": 47},
}
SETS = "Models were scored on IntPhys's dev set. The figures for people come from its test set."


def two_errors(pairs: list[Pair]) -> dict[str, dict[str, float]]:
    """The leaderboard's errors on some pairs of one block, by Avg and by Max."""
    surprises = stats.summarise(pairs)
    errors = {}
    for measure, surprise in [("Avg", surprises.avg), ("Max", surprises.max)]:
        # Relative error compares whole scenes, so it is not 100 less the pair accuracy.
        by_scene = stats.scene_means(surprise, surprises.scenes)
        errors[measure] = {
            "relative": 100 - 100 * stats.wins(by_scene).mean(),
            "absolute": 100 - stats.auroc(surprise, [np.arange(len(pairs))]),
        }
    return errors


def leaderboard_errors(models: Models) -> Result:
    """By kind of error, then model, then block and condition. Empty if the scores have no such."""
    subsets = scores.subsets(first(models).pairs) if models else {}
    errors: Result = defaultdict(lambda: defaultdict(dict))
    for (block, tag), people in PEOPLE.items():
        if f"group {block}, {tag}" not in subsets:
            continue
        [members] = subsets[f"group {block}, {tag}"]
        for model, seeds in models.items():
            by_seed = [two_errors([seed.pairs[i] for i in members]) for seed in seeds]
            for measure in ("Avg", "Max"):
                for kind in people:
                    mean = np.mean([seed[measure][kind] for seed in by_seed])
                    errors[kind][f"{model}, {measure}"][f"{block} {tag}"] = mean
        for kind, error in people.items():
            errors[kind]["people (test set)"][f"{block} {tag}"] = error
    return errors


def figure_2b(errors: Result) -> Figure:
    """The leaderboard's two errors, beside people's."""
    figure = plots.canvas(*plots.SLIDE)
    for plot, (kind, by_model) in zip(figure.subplots(1, 2, sharey=True), errors.items()):
        series = {}
        for model, row in by_model.items():
            series[model] = {name: (error, error, error) for name, error in row.items()}
        bars(plot, series, numbers=len(series) < 4)
        plot.set_xticklabels([name.replace(" ", "\n") for name in row])
        plot.set_ylabel(f"{kind} error, %")
    figure.suptitle(SETS, fontsize=12)
    return legend(figure, list(errors["relative"]))


def report_errors(errors: Result, path: Path) -> None:
    path.write_text(json.dumps(errors | {"note": SETS}, indent=1))
    for kind, by_model in errors.items():
        body = []
        for model, row in by_model.items():
            body.append([model, *(f"{error:.1f}" for error in row.values())])
        print(tables.table([f"{kind} error, %", *by_model["people (test set)"]], body))
    print(SETS)
