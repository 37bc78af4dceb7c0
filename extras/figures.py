"""Figures for a slide, in the manner of the paper's.

    python -m extras.figures runs/L/*.jsonl --out figures/      # Figures 1A, 2A, 2B, 3, S1, S4, S6
    python -m extras.figures --model V-JEPA seed*/toy.jsonl --model untrained untrained*.jsonl
    python -m extras.figures --emergence runs/toy/toy-scenes75*.jsonl    # along training
    python -m extras.figures --noise --model latent a*.jsonl --model pixels b*.jsonl
    python -m extras.figures --log runs/L/log.jsonl             # is it learning?
    python -m extras.figures --animate runs/toy/checkpoint.pt   # the toy model, being surprised
    python -m extras.figures --masks                            # what each kind of mask hides

The files of one --model are seeds: their mean is drawn, with 1.96 SD around it. A lone file gets
its bootstrap interval. 2A needs a model named untrained, and 2B scores of IntPhys.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import stats
from common import cli, matching, scores
from common.cli import BadInput
from common.matching import Files
from common.scores import Pair
from extras import paper_figures, sweep_figures, training_figures
from extras.paper_figures import Models, Scored

LABELS = ("scene", "group", "properties", "tags", "whole")


def load(loose: list[str], named: list[list[str]]) -> list[tuple[str | None, str, list[Pair]]]:
    """Each file's --model if it has one, its path, and its pairs."""
    files: list[tuple[str | None, str, list[Pair]]] = []
    for model, *paths in named:
        if not paths:
            raise BadInput("--model takes a name, and then that model's scores files")
        for path in paths:
            files.append((model, path, scores.pair_up(scores.read(path), path)))
    for path in loose:
        lines = scores.read(path)
        if len(loose) > 1 and not any("pair" in line for line in lines):
            print(f"{path} has no labelled pairs, and is left out.")  # as a folder's *.jsonl may
            continue
        files.append((None, path, scores.pair_up(lines, path)))
    for _, path, pairs in files:
        if "overall" not in scores.subsets(pairs):
            raise BadInput(f"{path}: is a perturbation test, which stats.py draws; leave it out")
    return files


def gather(loose: list[str], named: list[list[str]]) -> dict[str, Models]:
    """The files by data set and then by model, in the order given, with the baselines last."""
    seeds: dict[str, dict[str, Files]] = defaultdict(dict)
    others: dict[str, Files] = defaultdict(dict)
    for model, path, pairs in load(loose, named):
        dataset = pairs[0].impossible.get("dataset") or "pairs"
        noise = matching.protocol(pairs).get("noise")
        if noise:  # the same scenes under other noise are other videos
            dataset = f"{dataset}, noise {noise}"
        models = seeds[dataset]
        if model is None:
            others[dataset][path] = pairs
        elif path in models.setdefault(model, {}):
            raise BadInput(f"{path}: is named twice, and would count twice; name it once")
        else:
            models[model][path] = pairs

    for dataset, files in others.items():
        models = seeds[dataset]
        untrained = {} if "untrained" in models else untrained_seeds(files)
        for path, name in matching.names(files).items():
            if path in untrained:
                models["untrained"] = untrained
            else:
                models[path if name in models else name] = {path: files[path]}
    return {dataset: side_by_side(models) for dataset, models in seeds.items()}


def untrained_seeds(files: Files) -> Files:
    """Untrained networks that were scored alike are seeds of one baseline, with no --model."""
    seeds: Files = {}
    for path, pairs in files.items():
        if pairs[0].impossible.get("model") != "untrained":
            continue
        if not any(matching.why_not_seeds(seed, pairs) for seed in seeds.values()):
            seeds[path] = pairs
    return seeds


def side_by_side(models: dict[str, Files]) -> Models:
    """Bars that stand together must come from the same videos, under the same labels."""
    every: Files = {}
    for files in models.values():
        matching.check_seeds(files)
        every |= files
    every, on_videos = matching.on_shared_pairs(every)
    for note in (on_videos, matching.settings_note(every)):
        if note:
            print(note)

    first = next(iter(every.values()))
    scored: Models = {}
    for model in sorted(models, key=lambda model: model in scores.BASELINES):
        scored[model] = []
        for path in models[model]:
            pairs = [labelled_like(pair, other) for pair, other in zip(every[path], first)]
            scored[model].append(Scored(pairs, stats.analyse(pairs)["rows"]))
    return scored


def labelled_like(pair: Pair, other: Pair) -> Pair:
    numbers = {key: value for key, value in pair.impossible.items() if key not in LABELS}
    labels = {key: value for key, value in other.impossible.items() if key in LABELS}
    return Pair(pair.possible, numbers | labels)


def by_model(loose: list[str], named: list[list[str]]) -> dict[str, Files]:
    """For --noise, where a model has many files. One outside any --model goes by its lines."""
    models: dict[str, Files] = defaultdict(dict)
    for model, path, pairs in load(loose, named):
        models[model or pairs[0].impossible.get("model") or path][path] = pairs
    return models


def main() -> None:
    args = parse()
    figures = {}
    errors = None
    if args.log:
        figures["training"] = training_figures.training_curves(args.log)
    if args.masks:
        figures["masks"] = training_figures.four_masks()
    if args.emergence:
        files = {path: pairs for _, path, pairs in load(args.emergence, [])}
        figures["emergence"] = sweep_figures.emergence(files)
    if args.noise:
        figures["noise"] = sweep_figures.noise(by_model(args.scores, args.model))
    else:
        sets = gather(args.scores, args.model)
        figures |= paper_figures.from_scores(sets)
        errors = paper_figures.leaderboard_errors(sets.get("intphys", {}))

    args.out.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(args.out / f"{name}.png")
    if errors:
        paper_figures.figure_2b(errors).savefig(args.out / "2b.png")
        paper_figures.report_errors(errors, args.out / "2b.json")
        print(f"Wrote {args.out / '2b.png'}")
    for name in figures:
        print(f"Wrote {args.out / name}.png")
    if args.animate:
        from extras import animation  # here, because it needs torch

        animation.write(args.animate, args.out / "surprise.gif")


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("scores", nargs="*", help="scores files, each a model of its own")
    add(
        "--model",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "SCORES"),
        help="a model's name, and a scores file for each of its seeds",
    )
    add("--emergence", nargs="+", default=[], metavar="SCORES", help="one run, at several steps")
    add("--noise", action="store_true", help="draw the scores against their noise, as noise.png")
    add("--log", type=Path, help="a run's log.jsonl, to draw as training.png")
    add("--animate", type=Path, metavar="CHECKPOINT", help="a toy model, to draw as surprise.gif")
    add("--masks", action="store_true", help="draw the four kinds of mask, as masks.png")
    add("--out", type=Path, help="a folder (default: figures/ beside the first input)")
    args = parser.parse_args()

    # A run's *.jsonl takes in its training log as well.
    logs = [path for path in args.scores if Path(path).name == "log.jsonl"]
    args.scores = [path for path in args.scores if path not in logs]
    if logs and not args.log:
        args.log = Path(logs[0])

    seeds = [path for _, *paths in args.model for path in paths]
    given = [*args.scores, *seeds, *args.emergence, args.log, args.animate]
    inputs = [Path(path) for path in given if path]
    if not (inputs or args.masks or args.model):
        parser.error("nothing to draw")
    if args.out is None:
        args.out = inputs[0].parent / "figures" if inputs else Path("figures")
    return args


if __name__ == "__main__":
    cli.run(main)
