"""Figures for a slide, in the manner of the paper's.

    python -m extras.figures runs/L/*.jsonl --out figures/      # from scores: 1A, 2A, 2B, 3, S1, S4, S6
    python -m extras.figures --model V-JEPA seed*/toy.jsonl --model untrained untrained*.jsonl
    python -m extras.figures --log runs/L/log.jsonl             # is it learning?
    python -m extras.figures --animate runs/toy/checkpoint.pt   # the toy model, being surprised
    python -m extras.figures --masks                            # what each kind of mask hides

The files of one --model are seeds: their mean is drawn, with 1.96 SD around it. A lone file gets its
bootstrap interval. 2A needs a model named untrained, and 2B scores of IntPhys.
"""

import json
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import data
import stats
from data import BadInput, printout, scores
from data.scores import AVG, IMPOSSIBLE, LOWEST, MAX, POSSIBLE, Pairs
from stats import Result

STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "font.size": 12,
    "legend.frameon": False,
    "savefig.dpi": 130,
    "text.parse_math": False,  # a $ in a name is a $
}
GREYS = {"untrained": "0.7", "copy": "0.4", "people (test set)": "0.4", "cut, to fit the batch": "0.7"}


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
    return [name for name in printout.main_rows([first.rows]) if not name.endswith(tags)]


def colour(label: str, index: int) -> str:
    return GREYS.get(label, f"C{index}")


def bars(plot: Axes, series: dict[str, dict[str, Bar]], numbers: bool = True) -> None:
    """A cluster of bars for each category, with a bar for each series that has it."""
    categories = list(dict.fromkeys(category for row in series.values() for category in row))
    width = 0.8 / len(series)
    for i, (label, row) in enumerate(series.items()):
        x = np.array([categories.index(category) for category in row]) - 0.4 + (i + 0.5) * width
        value, low, high = np.array(list(row.values())).reshape(-1, 3).T
        drawn = plot.bar(x, value, width * 0.92, yerr=[value - low, high - value], color=colour(label, i))
        if numbers:
            plot.bar_label(drawn, fmt="%.0f", fontsize=10, padding=1)
    plot.set_xticks(range(len(categories)), [textwrap.fill(name, 12) for name in categories])


def legend(figure: Figure, labels: list[str]) -> Figure:
    patches = [Patch(color=colour(label, i)) for i, label in enumerate(labels)]
    figure.legend(patches, labels, loc="outside lower center", ncols=min(len(labels), 5))
    return figure


def accuracy_bars(series: dict[str, dict[str, Bar]], title: str) -> Figure:
    count = sum(map(len, series.values()))
    figure = Figure(figsize=(min(max(7, 2 + 0.4 * count, 1.25 * max(map(len, series.values()))), 14), 4.5))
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
    return accuracy_bars({m: {row: headline(models[m], row) for row in rows} for m in models}, dataset)


def figure_s1(dataset: str, models: Models) -> Figure:
    """For the first model: surprise within pairs, and surprise of single videos."""
    label, [(pairs, rows), *_] = next(iter(models.items()))
    names, subsets = main_rows(models)[1:] or ["overall"], pairs.subsets()
    figure = Figure(figsize=(11, 1 + 1.7 * len(names)))
    for name, (left, right) in zip(names, figure.subplots(len(names), 2, squeeze=False)):
        values = pairs.values[np.concatenate(subsets[name]), :, :, LOWEST]
        left.hist(values[:, IMPOSSIBLE, AVG] - values[:, POSSIBLE, AVG], bins=25, color="0.5")
        left.axvline(0, color="k", linestyle="--", linewidth=1)
        left.set_title(f"{name}: {printout.test(rows[name]['avg']['relative_surprise'])}", fontsize=11)
        for side in (POSSIBLE, IMPOSSIBLE):
            right.hist(values[:, side, MAX], np.histogram_bin_edges(values[..., MAX], 25), alpha=0.7)
        right.set_title(printout.test(rows[name]["max"]["single_videos"]), fontsize=11)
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
            means = [np.mean([seed.rows[name]["by_context"][c] for seed in seeds]) for c in contexts]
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
    return {"relative": 100 * float(np.mean((margin < 0) + 0.5 * (margin == 0))), "absolute": 100 - auroc}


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
        body = [[label, *(f"{value:.1f}" for value in row.values())] for label, row in series.items()]
        print(printout.table([f"{kind} error, %", *series["people (test set)"]], body))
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


def gather(loose: list[str], named: list[list[str]]) -> dict[str, Models]:
    """Sort files by data set and model. A file outside any --model goes by the name in its lines."""
    if any(len(words) < 2 for words in named):
        raise BadInput("--model takes a name, and then that model's scores files")
    files = [(label, path, scores.read(Path(path))) for label, *paths in named for path in paths]
    unnamed = [("", path, scores.read(Path(path))) for path in loose]
    if len(loose) > 1:  # a folder's *.jsonl may hold own videos too, and has its controls first
        unnamed = [file for file in unnamed if any("pair" in line for line in file[2])]
        unnamed.sort(key=lambda file: (file[2][0].get("model") in GREYS, file[1].count("-")))
    sets: dict[str, dict[str, list[Pairs]]] = defaultdict(lambda: defaultdict(list))
    protocols: dict[tuple[str, str], Result] = {}
    for label, path, lines in files + unnamed:
        pairs = scores.pair_up(lines, path)
        dataset = str(pairs.labels[0].get("dataset", "pairs"))
        models, protocol = sets[dataset], {**lines[0].get("settings", {}), "weights": None}
        if "overall" not in pairs.subsets():
            raise BadInput(f"{path}: is a perturbation test, which stats.py draws; leave it out")
        if not label:  # only untrained networks, scored alike, can be taken for seeds of one another
            label = str(pairs.labels[0].get("model", Path(path).stem))
            alike = protocols.setdefault((dataset, label), protocol) == protocol
            label = path if label in models and not (label == "untrained" and alike) else label
        if models[label] and pairs.contexts != models[label][0].contexts:
            raise BadInput(f"{path}: has other contexts than the rest of {label}; give it its own --model")
        models[label].append(pairs)
    return {dataset: on_shared_pairs(dataset, models) for dataset, models in sets.items()}


def on_shared_pairs(dataset: str, models: dict[str, list[Pairs]]) -> Models:
    """Bars that stand side by side must come from the same videos."""
    files = [pairs for seeds in models.values() for pairs in seeds]
    if not (shared := set.intersection(*(pairs.videos for pairs in files))):
        raise BadInput(f"the files of {dataset} have no pair in common; draw them apart")
    if any(pairs.videos != shared for pairs in files):
        print(
            f"The files of {dataset} cover different videos: only the {len(shared):,} pairs in all are drawn."
        )

    def scored(pairs: Pairs) -> Scored:
        pairs = pairs.only(shared).labelled_like(files[0].only(shared))
        return Scored(pairs, stats.analyse(pairs)["rows"])

    return {label: list(map(scored, seeds)) for label, seeds in models.items()}


CURVES = {
    "loss": "loss (may rise: no cause for alarm)",
    "spread": "spread of targets across clips",
    "rank": "effective rank of targets",
    "lr": "learning rate",
    "weight_decay": "weight decay",
    "momentum": "EMA momentum",
    "clips_per_second": "clips a second",
}


def training_curves(path: Path) -> Figure:
    try:
        log = [json.loads(row) for row in path.read_bytes().split(b"\n")[:-1]]  # whole lines only
        steps = [row["step"] for row in log]
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path}: not a training log; pass a run's log.jsonl") from error
    if not log:
        raise BadInput(f"{path}: has no steps yet; wait for the run")
    figure = Figure(figsize=(14, 6))
    for i, (key, title) in enumerate(CURVES.items(), 1):
        plot = figure.add_subplot(2, 4, i)
        plot.plot(steps, [row.get(key, math.nan) for row in log], ".-" if len(log) < 50 else "-")
        plot.set_title(title, fontsize=12)
        plot.set_xlabel("step")
        if key in ("spread", "rank", "clips_per_second"):
            plot.set_ylim(bottom=0)
    if collapsed := [row["step"] for row in log if row.get("collapsed")]:
        figure.suptitle(f"The targets had collapsed, first at step {collapsed[0]}", color="red")
    return figure


def four_masks() -> Figure:
    """One clip's masks, as train.py draws them. Block and causal masks come in twos."""
    import masks  # here, because it needs torch

    grid, labels = masks.Grid(8, 14, 14), ["seen", "predicted", "cut, to fit the batch"]
    colours = to_rgba_array([colour(label, i) for i, label in enumerate(labels)])
    rows = [(kind, mask) for kind in masks.KINDS for mask in masks.draw(kind, grid, np.random.default_rng(1))]
    figure = Figure(figsize=(8.5, 6.5))
    for plots, (kind, mask) in zip(figure.subplots(len(rows), grid.time), rows):
        roles = np.full(grid.size, 2)
        roles[mask.seen[0]], roles[mask.hidden[0]] = 0, 1
        for plot, step in zip(plots, roles.reshape(grid)):
            plot.imshow(colours[step])
            plot.set(xticks=[], yticks=[], frame_on=False)
        plots[0].set_ylabel(kind)
    figure.suptitle("16 frames: 8 time steps of 14 x 14 tokens, from left to right", fontsize=12)
    return legend(figure, labels)


def main() -> None:
    parser = data.Parser(__doc__)
    add = parser.add_argument
    add("scores", nargs="*", help="scores files")
    add("--model", nargs="+", action="append", default=[], metavar=("NAME", "SCORES"), help="its files")
    add("--log", type=Path, help="a run's log.jsonl, to draw as training.png")
    add("--animate", type=Path, metavar="CHECKPOINT", help="a toy model, to draw as surprise.gif")
    add("--masks", action="store_true", help="draw the four kinds of mask, as masks.png")
    add("--out", type=Path, help="a folder (default: figures/ beside the first input)")
    args = parser.parse_args()
    loose = [path for path in args.scores if Path(path).name != "log.jsonl"]  # so that *.jsonl works
    args.log = args.log or next((Path(path) for path in args.scores if path not in loose), None)
    sets = gather(loose, args.model)
    inputs = [*loose, *(words[1] for words in args.model), *filter(None, [args.log, args.animate])]
    if not inputs and not args.masks:
        parser.error("nothing to draw")
    out = args.out or Path(*inputs[:1]).parent / "figures"
    with matplotlib.rc_context(STYLE):
        figures = [("training", training_curves(args.log))] if args.log else []
        figures += [("masks", four_masks())] if args.masks else []
        out.mkdir(parents=True, exist_ok=True)
        for name, figure in [*figures, *(from_scores(sets, out) if sets else [])]:
            figure.savefig(out / f"{name}.png")
            print(f"Wrote {out / name}.png")
        if args.animate:
            from extras import animation  # here, because it needs torch

            animation.write(args.animate, out / "surprise.gif")


if __name__ == "__main__":
    data.run(main)
