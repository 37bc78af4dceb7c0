"""Figures for a slide, in the manner of the paper's.

    python -m extras.figures runs/L/*.jsonl --out figures/      # Figures 1A, 2A, 2B, 3, S1, S4, S6
    python -m extras.figures --model V-JEPA seed*/toy.jsonl --model untrained untrained*.jsonl
    python -m extras.figures --emergence runs/toy/toy-scenes75*.jsonl    # along training
    python -m extras.figures --noise --model latent a*.jsonl --model pixels b*.jsonl
    python -m extras.figures --minutes --model a a/toy*.jsonl --model b b/toy*.jsonl
    python -m extras.figures --log runs/L/log.jsonl             # is it learning?
    python -m extras.figures --masks                            # what each kind of mask hides

The files of one --model are seeds: their mean is drawn, with 1.96 SD around it. A lone file gets
its bootstrap interval. 2A needs a model named untrained, and 2B scores of IntPhys.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

import stats
from common import cli, plots, scores, tables
from common.cli import BadInput
from common.plots import Point, bars, chart, lines
from common.scores import File, Files, split


def measure(files: Files, rows: list[str]) -> None:
    """Files that are drawn together are measured under the first one's labels."""
    tables.settings(files, "noise")  # other noise makes other videos, which only --noise joins
    subsets = scores.subsets(files[0].pairs)
    drawn = {name: subsets[name] for name in subsets if name.removesuffix(", uncut") in rows}
    for file in files:
        file.rows = stats.analyse(file.pairs, drawn)


# ---- The paper's figures -------------------------------------------------------------------------


def papers_figures(every: Files, models: list[str], out: Path) -> None:
    overall = []
    for name, files in split(every, dataset).items():
        # Files of one name are seeds if --model says so, or if they are untrained and scored alike.
        for model, namesakes in split(files, lambda file: file.name).items():
            if model in models:
                scores.require_seeds(namesakes)
            elif model != "untrained" or scores.why_not_seeds(namesakes):
                scores.tell_apart(namesakes)
        scores.cut(files, scores.shared(files))
        rows = list(tables.layout(files[0].pairs))
        measure(files, rows)
        title = f"{name} (a part)" if scores.extent(files[0].pairs).startswith("a part") else name
        ending = re.sub(r"\W+", "-", name) + ".png"

        accuracies, by_context, relabelled = [], [], []
        for file in files:
            overall.append(Point(file.name, title, **file.accuracy("overall")))
            for row in rows:
                accuracies.append(Point(file.name, row, **file.accuracy(row)))
                for context, accuracy in file.rows[row]["by_context"].items():
                    by_context.append(Point(file.name, context, accuracy, panel=row))
                if uncut := file.rows.get(f"{row}, uncut"):
                    relabelled.append(Point(file.name, row, uncut["relabelled"]))

        chart(bars, gains(accuracies), out / f"2a-{ending}", title, ylabel="points over untrained")
        chart(bars, accuracies, out / f"3-{ending}", title)
        chart(lines, by_context, out / f"s4-{ending}", title, "frames of context")
        chart(bars, relabelled, out / "s6.png", f"{title}: uncut containers, longest context")
        first = min(files, key=lambda file: file.name in scores.BASELINES)
        figure_s1(first, rows, out / f"s1-{ending}", title)
        if name == "intphys":
            figure_2b(files, out / "2b.png", title)
    chart(bars, overall, out / "1a.png", "Which video of a pair is impossible?")


def dataset(file: File) -> str:
    """The same scenes under other noise are other videos."""
    name = file.pairs[0].possible.get("dataset", "pairs")
    return f"{name}, noise {noise_of(file)}" if noise_of(file) else name


def noise_of(file: File) -> float:
    return file.origin.get("noise") or 0


def gains(accuracies: list[Point]) -> list[Point]:
    """What training adds to each property."""
    untrained = plots.over_seeds(accuracies)[""]["untrained"]
    points = []
    for model, row, *estimate, _ in accuracies:
        if untrained and model != "untrained":
            points.append(Point(model, row, *np.subtract(estimate, untrained[row][0])))
    return points


def figure_s1(file: File, rows: list[str], path: Path, title: str) -> None:
    """Surprise within pairs, and the surprise of single videos."""
    surprises = stats.summarise(file.pairs)
    subsets = scores.subsets(file.pairs)
    title = (
        f"{file.name} on {title}. Within pairs: Avg surprise, impossible minus possible. Single "
        "videos: Max surprise, possible in blue and impossible in orange. The tests are by scene."
    )
    with plots.drawing(path, title) as figure:
        panels = plots.grid(figure, 2 * len(rows), columns=4)
        for row, within, single in zip(rows, panels[::2], panels[1::2]):
            members = np.concatenate(subsets[row])
            within.hist(np.diff(surprises.avg[members]), bins=25, color="0.5")
            within.axvline(0, color="k")
            test = tables.test(file.rows[row]["avg"]["by_scene"]["relative_surprise"])
            within.set_title(f"{row}, within pairs\n{test}")

            single.hist(surprises.max[members], bins=25, histtype="stepfilled", alpha=0.7)
            test = tables.test(file.rows[row]["max"]["by_scene"]["single_videos"])
            single.set_title(f"{row}, single videos\n{test}")
    print(f"Drew {path}")


# People's relative and absolute error on IntPhys (Riochet et al., by way of Tables S4 and S5).
PEOPLE = {
    "O1 visible": (10, 18),
    "O1 occluded": (15, 30),
    "O2 visible": (13, 22),
    "O2 occluded": (16, 30),
    "O3 visible": (20, 28),
    "O3 occluded": (40, 47),
}


def figure_2b(files: Files, path: Path, title: str) -> None:
    """The two errors of IntPhys's leaderboard, by Avg and by Max, beside people's."""
    subsets = scores.subsets(files[0].pairs)
    points = []
    for name, people in PEOPLE.items():
        if groups := subsets.get("group " + name.replace(" ", ", ")):
            errors: stats.Result = {"people (test set)": people}
            for file in files:
                avg, highest, _, scenes = stats.summarise(file.pairs)
                for label, surprise in [("Avg", avg), ("Max", highest)]:
                    # Relative error compares whole scenes, and is not 100 less the pair accuracy.
                    right = 100 * stats.wins(stats.scene_means(surprise, scenes, *groups)).mean()
                    area = stats.percentage(stats.auroc(surprise, groups), groups)
                    errors[f"{file.name}, {label}"] = 100 - right, 100 - area
            for series, (relative, absolute) in errors.items():
                points.append(Point(series, name, relative, panel="relative"))
                points.append(Point(series, name, absolute, panel="absolute"))
    title += ": models were scored on the dev set, and people on the test set"
    chart(bars, points, path, title, ylabel="error, %", columns=1)

    means: stats.Result = defaultdict(dict, note=title)
    for kind, panel in plots.over_seeds(points).items():
        for series, row in panel.items():
            means[kind][series] = {name: row[name][0] for name in row}
    path.with_suffix(".json").write_text(json.dumps(means, indent=1), "utf-8")


# ---- Accuracy as one thing changes ---------------------------------------------------------------


def steps_of(run: Files) -> list[int]:
    """The training step of each file. They must be of one run, and scored in one way."""
    if found := scores.unlike(run, "step", "weights", "dtype"):
        raise BadInput(f"{found}; a curve is one run, scored in one way")
    steps = [file.origin["step"] for file in run]
    if len(set(steps) - {None}) < max(2, len(run)):
        raise BadInput(
            f'a curve needs two files or more, each with a "step" of its own, and got {steps}; '
            "see train.py --keep-every"
        )
    return steps


def emergence(run: Files, path: Path) -> None:
    """Each property's accuracy along one run."""
    steps = steps_of(run)
    scores.cut(run, scores.shared(run))
    pairs = run[0].pairs
    subsets = scores.subsets(pairs)
    rows = tables.layout(pairs)
    points = []
    for step, file in zip(steps, run):
        surprise = stats.summarise(file.pairs).avg
        points += [Point(row, step, stats.pair_accuracy(surprise, subsets[row])) for row in rows]
    chart(lines, points, path, f"On {scores.extent(pairs)}", "training step")


def minutes(files: Files, path: Path) -> None:
    """Each run's overall accuracy against its training time. A baseline is a level line."""
    scores.cut(files, scores.shared(files))
    measure(files, ["overall"])
    baselines = [file for file in files if file.name in scores.BASELINES]
    trained = [file for file in files if file.name not in scores.BASELINES]
    points = []
    for run in split(trained, lambda file: file.name).values():
        log = read_log(Path(run[0].path).with_name("log.jsonl"), "seconds")
        for step, file in zip(steps_of(run), run):
            seconds = sum(row["seconds"] for row in log if row["step"] <= step)
            points.append(Point(file.name, seconds / 60, **file.accuracy("overall")))
    end = max((point.x for point in points), default=1)
    for file in baselines:
        points += [Point(file.name, time, **file.accuracy("overall")) for time in (0, end)]
    chart(
        lines, points, path, f"Overall, on {scores.extent(files[0].pairs)}", "minutes of training"
    )


def noise(files: Files, path: Path) -> None:
    """Each model's overall accuracy against the level of noise."""
    levels = split(files, noise_of).values()
    if len(levels) < 2:
        raise BadInput("--noise needs the scores of two levels of noise or more")
    for seeds in split(files, lambda file: (file.name, noise_of(file))).values():
        scores.require_seeds(seeds)
    # Noise changes a video's checksum, so from one level to another only the names can agree.
    scores.cut(files, set.intersection(*map(scores.shared, levels)))
    measure(files, ["overall"])
    points = [Point(file.name, noise_of(file), **file.accuracy("overall")) for file in files]
    chart(lines, points, path, f"Overall, on {scores.extent(files[0].pairs)}", "noise")


# ---- Training ------------------------------------------------------------------------------------

CURVES = {
    "loss": "loss (it may rise)",
    "spread": "spread of targets",
    "rank": "effective rank of targets",
    "lr": "learning rate",
    "weight_decay": "weight decay",
    "momentum": "EMA momentum",
    "clips_per_second": "clips a second",
}


def read_log(path: Path, key: str = "step") -> list[scores.Line]:
    """The lines of a training log, which must all have that key."""
    with suppress(ValueError, TypeError):
        *text, _ = path.read_bytes().split(b"\n")  # the run may be writing its last line
        rows = [json.loads(row) for row in text]
        if rows and all(key in row for row in rows):
            return rows
    raise BadInput(f'{path}: not a training log with "{key}" in each line; use a run\'s log.jsonl')


def training_curves(log: str, path: Path) -> None:
    rows = read_log(Path(log))
    steps = [row["step"] for row in rows]
    collapsed = [row["step"] for row in rows if row.get("collapsed")]
    title = f"The targets had collapsed, first at step {collapsed[0]}" if collapsed else ""
    with plots.drawing(path, title) as figure:
        for plot, key in zip(plots.grid(figure, len(CURVES), columns=4), CURVES):
            plot.plot(steps, [row.get(key, np.nan) for row in rows], ".-", markersize=2)
            plot.set(title=CURVES[key], xlabel="step")
            if key in ("spread", "rank", "clips_per_second"):
                plot.set_ylim(bottom=0)
    print(f"Drew {path}")


def every_mask(path: Path) -> None:
    """One clip's masks, as train.py draws them. Some kinds come in twos."""
    import masks  # here, because it needs torch

    grid = masks.Grid(8, 14, 14)
    rows = []
    for kind in masks.KINDS:
        for context, target in masks.draw(kind, grid, np.random.default_rng(0)):
            colours = np.full((grid.size, 3), 0.7)
            colours[context[0]] = 0.12, 0.47, 0.71
            colours[target[0]] = 1, 0.5, 0.05
            rows.append((colours.reshape(*grid, 3), kind))

    title = "8 time steps of 14 x 14 tokens. Blue is context, orange is target, and grey is cut."
    with plots.drawing(path, title, height=1.4 * len(rows)) as figure:
        for plot, (frames, kind) in zip(figure.subplots(len(rows)), rows):
            plots.strip(plot, frames, kind)
    print(f"Drew {path}")


# ---- The command ---------------------------------------------------------------------------------


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("scores", nargs="*", help="scores files, each a model of its own")
    add("--model", nargs="+", action="append", default=[], help="a name, and then its scores files")
    add("--emergence", nargs="+", default=[], help="the scores of one run at several steps")
    add("--noise", action="store_true", help="draw the scores against their noise, as noise.png")
    add("--minutes", action="store_true", help="draw runs against training time, as minutes.png")
    add("--log", help="a run's log.jsonl, to draw as training.png")
    add("--masks", action="store_true", help="draw every kind of mask, as masks.png")
    add("--out", type=Path, help="a folder (default: figures/ beside the first input)")
    args = parser.parse_args()

    if any(len(words) < 2 for words in args.model):
        parser.error("--model takes a name, and then that model's scores files")
    named = [path for _, *paths in args.model for path in paths]
    first = next(iter(args.scores + named + args.emergence), args.log)
    if not first and not args.masks:
        parser.error("nothing to draw")
    out = args.out or Path(first or ".").parent / "figures"

    # A run's *.jsonl takes in its training log as well, and perhaps videos that have no partner.
    loose = [path for path in args.scores if Path(path).name != "log.jsonl"]
    files = scores.load(named + loose, may_lack_pairs=loose)
    models = [name for name, *paths in args.model for _ in paths]
    for file, name in zip(files, models):
        file.name = name
    for file in files:
        if "overall" not in scores.subsets(file.pairs):
            raise BadInput(f"{file.path}: is a perturbation test; stats.py draws that")

    if log := args.log or next((path for path in args.scores if path not in loose), None):
        training_curves(log, out / "training.png")
    if args.masks:
        every_mask(out / "masks.png")
    if args.emergence:
        emergence(scores.load(args.emergence), out / "emergence.png")
    if args.noise:
        noise(files, out / "noise.png")
    elif args.minutes:
        minutes(files, out / "minutes.png")
    else:
        papers_figures(files, models, out)


if __name__ == "__main__":
    cli.run(main)
