"""Figures for a slide, in the manner of the paper's.

    python -m extras.figures runs/L/*.jsonl --out figures/      # Figures 1A, 2A, 2B, 3, S1, S4, S6
    python -m extras.figures --model V-JEPA seed*/toy.jsonl --model untrained untrained*.jsonl
    python -m extras.figures --emergence runs/toy/toy-scenes75*.jsonl    # along training
    python -m extras.figures --emergence --model future a*.jsonl --model block b*.jsonl
    python -m extras.figures --noise --model latent a*.jsonl --model pixels b*.jsonl
    python -m extras.figures --log runs/L/log.jsonl             # is it learning?
    python -m extras.figures --masks                            # what each kind of mask hides

The files of one --model are seeds: their mean is drawn, with 1.96 SD around it. A lone file gets
its bootstrap interval. 2A needs a model named untrained, and 2B scores of IntPhys.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

import stats
from common import cli, plots, scores, tables
from common.cli import BadInput
from common.plots import Point, bars, chart, lines
from common.scores import File, Files


def split(files: Files, key: Callable[[File], Any]) -> dict[Any, Files]:
    sets = defaultdict(list)
    for file in files:
        sets[key(file)].append(file)
    return sets


def measured(files: Files, shared: set[str], *rows: str) -> Files:
    """Files drawn together are measured on the same pairs, under the first one's labels."""
    files = scores.cut(files, shared)
    tables.settings(files, "noise")  # other noise makes other videos, which only --noise joins
    names = rows or tables.layout(files[0].pairs)
    subsets = scores.subsets(files[0].pairs)
    drawn = {name: subsets[name] for name in subsets if name.removesuffix(", uncut") in names}
    for file in files:
        file.rows = stats.analyse(file.pairs, drawn)
    return files


# ---- The paper's figures -------------------------------------------------------------------------


def papers_figures(every: Files, named: list[str], out: Path) -> None:
    overall = []
    for name, files in split(every, dataset).items():
        name_models(files, named)
        files = measured(files, scores.shared(files))
        title = f"{name} (a part)" if scores.extent(files[0].pairs).startswith("a part") else name
        ending = re.sub(r"\W+", "-", name) + ".png"
        rows = list(tables.layout(files[0].pairs))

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
    return file.origin.get("noise") or 0.0


def name_models(files: Files, named: list[str]) -> None:
    """A file outside any --model stands alone, but untrained networks scored alike are seeds."""
    untrained: Files = []
    names = [file.name for file in files]
    for file in files:
        if file.path in named:
            continue
        if file.name == "untrained" and not scores.why_not_seeds([*untrained, file]):
            untrained.append(file)
        elif names.count(file.name) > 1:
            file.name = file.path
    for seeds in split(files, lambda file: file.name).values():
        scores.require_seeds(seeds)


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
    errors = []
    for name, people in PEOPLE.items():
        if groups := subsets.get("group " + name.replace(" ", ", ")):
            for file in files:
                avg, highest, _, scenes = stats.summarise(file.pairs)
                for measure, surprise in [("Avg", avg), ("Max", highest)]:
                    # Relative error compares whole scenes, and is not 100 less the pair accuracy.
                    right = 100 * stats.wins(stats.scene_means(surprise, scenes, *groups)).mean()
                    area = stats.percentage(stats.auroc(surprise, groups), groups)
                    errors.append((f"{file.name}, {measure}", name, 100 - right, 100 - area))
            errors.append(("people (test set)", name, *people))

    points = []
    for series, name, relative, absolute in errors:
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


def emergence(runs: dict[str, Files], path: Path) -> None:
    """Each property's accuracy along one run, or the overall accuracy of several, and baselines."""
    steps = set()
    for name, run in runs.items():
        if name in scores.BASELINES:
            scores.require_seeds(run)
        else:
            steps |= steps_of(run)
    if len(steps) < 2:
        raise BadInput("--emergence needs two steps or more of a run; see train.py --keep-every")

    files = list(chain(*runs.values()))
    files = measured(files, scores.shared(files))
    points = []
    for file in files:
        if len(runs) == 1:
            for row in tables.layout(files[0].pairs):
                points.append(Point(row, file.origin["step"], file.accuracy(row)["value"]))
        else:  # a baseline does not learn, so its line is level
            for step in steps if file.name in scores.BASELINES else [file.origin["step"]]:
                points.append(Point(file.name, step, **file.accuracy("overall")))
    chart(lines, points, path, f"On {scores.extent(files[0].pairs)}", "training step")


def steps_of(run: Files) -> set[int]:
    """One curve must come from one run, scored in one way."""
    if found := scores.unlike(run, "step", "weights", "dtype"):
        raise BadInput(f"{found}; a curve of --emergence is of one run, scored in one way")
    steps: set[int] = set()
    for file in run:
        if file.origin["step"] in {None, *steps}:
            raise BadInput(f'{file.path}: has no "step" of its own; leave it out of --emergence')
        steps.add(file.origin["step"])
    return steps


def noise(files: Files, path: Path) -> None:
    """Each model's overall accuracy against the level of noise."""
    levels = split(files, noise_of).values()
    if len(levels) < 2:
        raise BadInput("--noise needs the scores of two levels of noise or more")
    for seeds in split(files, lambda file: (file.name, noise_of(file))).values():
        scores.require_seeds(seeds)
    # Noise changes a video's checksum, so from one level to another only the names can agree.
    files = measured(files, set.intersection(*map(scores.shared, levels)), "overall")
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


def training_curves(log: str, path: Path) -> None:
    try:
        *text, _ = Path(log).read_bytes().split(b"\n")  # the run may be writing its last line
        rows = [json.loads(row) for row in text]
        steps = [row["step"] for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{log}: not a training log; pass a run's log.jsonl") from error
    if not rows:
        raise BadInput(f"{log}: has no steps yet; wait for the run")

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
        for context, target in masks.draw(kind, grid, np.random.default_rng(1)):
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
    add("--emergence", nargs="*", help="one run at several steps; or none, for each --model's run")
    add("--noise", action="store_true", help="draw the scores against their noise, as noise.png")
    add("--log", help="a run's log.jsonl, to draw as training.png")
    add("--masks", action="store_true", help="draw every kind of mask, as masks.png")
    add("--out", type=Path, help="a folder (default: figures/ beside the first input)")
    args = parser.parse_args()

    # A run's *.jsonl takes in its training log as well, and perhaps videos that have no partner.
    logs = [path for path in args.scores if Path(path).name == "log.jsonl"]
    loose = [path for path in args.scores if path not in logs]
    log = args.log or next(iter(logs), None)
    if any(len(words) < 2 for words in args.model):
        parser.error("--model takes a name, and then that model's scores files")
    named = [path for _, *paths in args.model for path in paths]
    inputs = [*loose, *named, *(args.emergence or []), *filter(None, [log])]
    if not inputs and not args.masks:
        parser.error("nothing to draw")
    out = args.out or Path(next(iter(inputs), ".")).parent / "figures"

    files = scores.load(named + loose, may_lack_pairs=loose)
    for file, name in zip(files, [name for name, *paths in args.model for _ in paths]):
        file.name = name
    run = scores.load(args.emergence or [])
    for file in files + run:
        if "overall" not in scores.subsets(file.pairs):
            raise BadInput(f"{file.path}: is a perturbation test; stats.py draws that")

    if log:
        training_curves(log, out / "training.png")
    if args.masks:
        every_mask(out / "masks.png")
    if run:
        emergence({"": run}, out / "emergence.png")
    if args.noise:
        noise(files, out / "noise.png")
    elif files and args.emergence == []:
        emergence(split(files, lambda file: file.name), out / "emergence.png")
    else:
        papers_figures(files, named, out)


if __name__ == "__main__":
    cli.run(main)
