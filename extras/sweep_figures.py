"""Accuracy as one thing changes: the training step, or the noise in the toy world."""

from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure

import stats
from common import matching, plots, scores, tables
from common.cli import BadInput
from common.matching import Files
from common.scores import Pair
from extras.paper_figures import chance, spread


def accuracies(pairs: list[Pair]) -> dict[str, float]:
    avg = stats.summarise(pairs).avg
    rows = scores.subsets(pairs)
    return {name: stats.pair_accuracy(avg, groups) for name, groups in rows.items()}


def emergence(files: Files) -> Figure:
    """Each property's accuracy along one run."""
    by_step = steps_of_one_run(files)
    files, note = matching.on_shared_pairs(files)
    if note:
        print(note)
    steps = sorted(by_step)
    measured = [accuracies(files[by_step[step]]) for step in steps]
    pairs = files[by_step[steps[0]]]

    figure = plots.canvas(*plots.SLIDE)
    plot = figure.subplots()
    marks = {}
    for i, (label, cells) in enumerate(tables.layout(pairs).items()):
        curve = [accuracy.get(cells["all"], np.nan) for accuracy in measured]
        overall = cells["all"] == "overall"
        style = {"color": "k", "linewidth": 3.5} if overall else {"color": f"C{i}", "alpha": 0.8}
        [marks[label]] = plot.plot(steps, curve, "o-", markersize=4, clip_on=False, **style)
    chance(plot)
    plot.set(xlabel="training step", ylabel="pair accuracy, % (chance is 50)")
    plot.set_ylim(top=100)
    title = f"{pairs[0].impossible.get('model') or 'A run'} as it learns, on {scores.extent(pairs)}"
    plot.set_title(plots.wrapped(title, 90), pad=12)
    plots.legend(figure, marks)
    return figure


def steps_of_one_run(files: Files) -> dict[int, str]:
    """Each step's file. One curve must come from one run, scored in one way."""
    by_step: dict[int, str] = {}
    first = next(iter(files), "")
    for path, pairs in files.items():
        line = pairs[0].impossible
        step = line.get("step")
        if step is None:
            raise BadInput(f'{path}: its lines have no "step"; leave it out of --emergence')
        changes = scores.differences(run_of(files[first]), run_of(pairs))
        if changes:
            raise BadInput(
                f"{first} and {path}: differ in {', '.join(changes)}; "
                "--emergence takes one run, scored in one way"
            )
        if step in by_step:
            raise BadInput(f"{by_step[step]} and {path}: are both of step {step}; leave one out")
        by_step[step] = path
    if len(by_step) < 2:
        raise BadInput(
            "--emergence needs the scores of two steps or more; see train.py --keep-every"
        )
    return by_step


def run_of(pairs: list[Pair]) -> dict[str, object]:
    return {"model": pairs[0].impossible.get("model")} | matching.protocol(pairs, "dtype")


def noise(models: dict[str, Files]) -> Figure:
    """Each model's overall accuracy against the level of noise, with the spread of its seeds."""
    every = {path: pairs for files in models.values() for path, pairs in files.items()}
    levels = by_level(every)
    if len(levels) < 2:
        raise BadInput("--noise needs the scores of two levels of noise or more")

    # Noise changes a video's checksum, so from one level to another only the names can agree.
    names = set.intersection(*(matching.shared(files) for files in levels.values()))
    if not names:
        raise BadInput(f"{', '.join(every)}: have no pair in common; score the same scenes in each")
    kept = {}
    for path, pairs in every.items():
        kept[path] = [pair for pair in pairs if pair.impossible["pair"] in names]
    if any(len(pairs) > len(names) for pairs in every.values()):
        print(f"The files cover different videos: only the {len(names):,} pairs in all are used.")
    note = matching.settings_note(every, "noise")
    if note:
        print(note)

    figure = plots.canvas(*plots.SLIDE)
    plot = figure.subplots()
    marks = {}
    for i, (model, files) in enumerate(models.items()):
        own_levels = by_level(files)
        points = []
        for seeds in own_levels.values():
            matching.check_seeds(seeds)
            points.append(spread([accuracies(kept[path])["overall"] for path in seeds]))
        mean, low, high = np.array(points).T
        ink = plots.colour(model, i)
        [marks[model]] = plot.plot(list(own_levels), mean, "o-", color=ink, clip_on=False)
        plot.fill_between(list(own_levels), low, high, facecolor=ink, alpha=0.2)
    chance(plot)
    plot.set(xlabel="noise", ylabel="pair accuracy, % (chance is 50)")
    plot.set_ylim(top=100)
    extent = scores.extent(next(iter(kept.values())))
    plot.set_title(f"Overall, on {extent}. A band is 1.96 SD over a model's seeds.", pad=12)
    plots.legend(figure, marks)
    return figure


def by_level(files: Files) -> dict[float, Files]:
    """The files at each level of noise, from the lowest. Settings that name none mean none."""
    levels: dict[float, Files] = defaultdict(dict)
    for path, pairs in files.items():
        level = matching.protocol(pairs).get("noise") or 0.0
        if not isinstance(level, int | float):
            raise BadInput(f'{path}: needs a number as the "noise" in its "settings"')
        levels[level][path] = pairs
    return dict(sorted(levels.items()))
