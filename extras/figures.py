"""Figures for a slide, in the manner of the paper's.

    python -m extras.figures runs/L/*.jsonl --out figures/      # from scores: 1A, 2A, 2B, 3, S1, S4, S6
    python -m extras.figures --model V-JEPA seed*/toy.jsonl --model untrained untrained*.jsonl
    python -m extras.figures --log runs/L/log.jsonl             # is it learning?
    python -m extras.figures --animate runs/toy/checkpoint.pt   # the toy model, being surprised
    python -m extras.figures --masks                            # what each kind of mask hides

The files of one --model are seeds: their mean is drawn, with 1.96 SD around it. A lone file gets its
bootstrap interval. 2A needs a model named untrained, and 2B scores of IntPhys.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib

import stats
from common import cli, scores
from common.cli import BadInput
from common.scores import Pairs
from extras.paper_figures import GREYS, Models, Scored, from_scores
from extras.training_figures import four_masks, training_curves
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
        if (
            not label
        ):  # only untrained networks, scored alike, can be taken for seeds of one another
            label = str(pairs.labels[0].get("model", Path(path).stem))
            alike = protocols.setdefault((dataset, label), protocol) == protocol
            label = path if label in models and not (label == "untrained" and alike) else label
        if models[label] and pairs.contexts != models[label][0].contexts:
            raise BadInput(
                f"{path}: has other contexts than the rest of {label}; give it its own --model"
            )
        models[label].append(pairs)
    return {dataset: on_shared_pairs(dataset, models) for dataset, models in sets.items()}


def on_shared_pairs(dataset: str, models: dict[str, list[Pairs]]) -> Models:
    """Bars that stand side by side must come from the same videos."""
    files = [pairs for seeds in models.values() for pairs in seeds]
    if not (shared := set.intersection(*(pairs.videos for pairs in files))):
        raise BadInput(f"the files of {dataset} have no pair in common; draw them apart")
    if any(pairs.videos != shared for pairs in files):
        print(
            f"The files of {dataset} differ: only the {len(shared):,} pairs in all of them are drawn."
        )

    def scored(pairs: Pairs) -> Scored:
        pairs = pairs.only(shared).labelled_like(files[0].only(shared))
        return Scored(pairs, stats.analyse(pairs)["rows"])

    return {label: list(map(scored, seeds)) for label, seeds in models.items()}


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("scores", nargs="*", help="scores files")
    add(
        "--model",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "SCORES"),
        help="its files",
    )
    add("--log", type=Path, help="a run's log.jsonl, to draw as training.png")
    add("--animate", type=Path, metavar="CHECKPOINT", help="a toy model, to draw as surprise.gif")
    add("--masks", action="store_true", help="draw the four kinds of mask, as masks.png")
    add("--out", type=Path, help="a folder (default: figures/ beside the first input)")
    args = parser.parse_args()
    loose = [
        path for path in args.scores if Path(path).name != "log.jsonl"
    ]  # so that *.jsonl works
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
    cli.run(main)
