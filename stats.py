"""Is the model more surprised by the impossible? Scores in; accuracy, intervals and tests out.

    python stats.py runs/L/intphys.jsonl                      # one model, in full
    python stats.py runs/toy/toy*.jsonl                       # several, side by side
    python stats.py seed*/toy.jsonl --vs untrained*.jsonl     # is the first side better?

It writes every number to stats.json, and draws stats.png. docs/statistics.md explains them.
"""

import argparse
import functools
import json
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special

from common import cli, plots, scores, tables
from common.cli import BadInput
from common.scores import AVG, IMPOSSIBLE, LOWEST, MAX, POSSIBLE, Line, Pairs

DRAWS = 2000
Groups = list[np.ndarray]  # a row of a table: the indices of each group's pairs
Result = dict[str, Any]
Accuracy = Callable[[Pairs, Groups], float]


def resample(pairs: Pairs) -> np.ndarray:
    """A weight for each pair in each bootstrap draw: (pairs, 1 + DRAWS). Draw 0 is the data as it is.

    Pairs of one scene share frames, so they are one piece of evidence and get one weight. Weights are
    exponential (the Bayesian bootstrap) rather than counts, so no draw ever loses a whole group.
    """
    scenes, scene_of = np.unique(pairs.column("scene"), return_inverse=True)
    return scene_weights(len(scenes))[scene_of]


@functools.lru_cache(maxsize=1)  # files of one set all get the same
def scene_weights(count: int) -> np.ndarray:
    return np.column_stack(
        [np.ones(count), np.random.default_rng(0).standard_exponential((count, DRAWS))]
    )


def accuracy(wins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """In each draw, the share of pairs whose impossible video is the more surprising."""
    return wins @ weights / weights.sum(axis=0)


def auroc(possible: np.ndarray, impossible: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """In each draw, the chance that a random impossible video is more surprising than a possible one."""
    order = possible.argsort()
    below = np.zeros((len(order) + 1, weights.shape[1]))
    np.cumsum(weights[order], axis=0, out=below[1:])
    under = below[np.searchsorted(possible[order], impossible, "left")]
    up_to = below[np.searchsorted(possible[order], impossible, "right")]
    return (weights * (under + up_to)).sum(axis=0) / 2 / below[-1] ** 2  # a tie counts half


def estimate(by_group: list[np.ndarray], scenes: list[int], worst: float = 0) -> Result:
    """The mean over groups in percent, and its 95% interval. `scenes` counts each group's.

    A plain bootstrap of a perfect score gives [100, 100]. So the lower bound allows for one more scene
    that is all wrong, and the upper for one all right. For coin flips, that is Clopper and Pearson's.
    """
    value, *draws = 100 * np.mean(by_group, axis=0)
    evidence = len(scenes) ** 2 / sum(1 / count for count in scenes)  # their sum, or less if uneven
    unseen = np.random.default_rng(1).beta(1, evidence, DRAWS)  # that scene's share of each draw
    seen = (1 - unseen) * draws
    low, high = np.quantile(seen + worst * unseen, 0.025), np.quantile(seen + 100 * unseen, 0.975)
    return {"value": value, "low": min(low, value), "high": max(high, value)}


def papers_accuracy(pairs: Pairs, groups: Groups) -> float:
    """The paper's protocol: ties are wrong, and each group gets its best context, or their minimum."""
    options = [pairs.wins(AVG, context, tie=0) for context in range(pairs.values.shape[-1])]
    return 100 * float(np.mean([max(wins[group].mean() for wins in options) for group in groups]))


def analyse(pairs: Pairs) -> Result:
    """Everything about one file, for each row of its tables."""
    weights, scenes, known = resample(pairs), pairs.column("scene"), {}

    def draws(group: np.ndarray, how: int) -> tuple[np.ndarray, np.ndarray]:
        if (key := (group.tobytes(), how)) not in known:  # a group stands in several rows
            possible, impossible = pairs.values[group, :, how, LOWEST].T
            mine = weights[group]
            known[key] = accuracy(pairs.wins(how)[group], mine), auroc(possible, impossible, mine)
        return known[key]

    rows = {}
    for name, groups in pairs.subsets().items():
        members, sizes = np.concatenate(groups), [len(set(scenes[group])) for group in groups]
        row: Result = {"pairs": len(members), "scenes": len(set(scenes[members]))}
        for how, word in [(AVG, "avg"), (MAX, "max")]:
            accuracies, aurocs = zip(*(draws(group, how) for group in groups))
            surprise = pairs.values[members, :, how, LOWEST]
            row[word] = {
                "accuracy": estimate(list(accuracies), sizes),
                "auroc": estimate(list(aurocs), sizes),
                "relative_surprise": above_zero(surprise[:, IMPOSSIBLE] - surprise[:, POSSIBLE]),
                "single_videos": welch(surprise[:, IMPOSSIBLE], surprise[:, POSSIBLE]),
            }
        row["paper"] = papers_accuracy(pairs, groups)
        row["by_context"] = {c: pairs.accuracy(groups, i) for i, c in enumerate(pairs.contexts)}
        if name.endswith(", uncut"):  # InfLevel, relabelled (the paper's section 5)
            row["relabelled"] = row["by_context"][max(pairs.contexts)]
        rows[name] = row
    return {"extent": pairs.extent(), "rows": rows}


def varies(values: np.ndarray) -> bool:
    return bool(np.ptp(values) > 1e-12 * np.abs(values).max())  # by more than rounding


def p_value(t: float, df: float) -> float:
    """The chance that Student's t is at least this large."""
    return scipy.special.stdtr(df, -t)


def above_zero(values: np.ndarray) -> Result:
    """The one-sided, one-sample t-test."""
    mean, df = values.mean(), len(values) - 1
    if not varies(values):
        return {"mean": mean, "note": "no variance"}
    sd = values.std(ddof=1)
    t = mean / sd * math.sqrt(len(values))
    return {"mean": mean, "sd": sd, "t": t, "df": df, "p": p_value(t, df)}


def welch(a: np.ndarray, b: np.ndarray) -> Result:
    """Is the mean of `a` above that of `b`? Welch's one-sided test, and Hedges' g for the size.

    A side that does not vary, such as a lone file, stands as a fixed value to test the other against.
    """
    sizes, means = np.array([len(a), len(b)]), [a.mean(), b.mean()]
    variances = np.array([side.var(ddof=1) if varies(side) else 0.0 for side in (a, b)])
    result: Result = {"means": means, "sds": np.sqrt(variances).tolist()}
    if not variances.any():
        return result | {"note": "no variance on either side"}
    if not variances.all():
        result["note"] = f"no variance on the {'second' if variances[0] else 'first'} side"
    errors, n = variances / sizes, sizes.sum()
    t = (means[0] - means[1]) / math.sqrt(errors.sum())
    df = errors.sum() ** 2 / (errors**2 / np.maximum(sizes - 1, 1)).sum()
    result |= {"t": t, "df": df, "p": p_value(t, df)}
    if n < 4:  # Hedges' correction would make every effect 0
        return result
    pooled = math.sqrt(variances @ (sizes - 1) / (n - 2))
    g = (means[0] - means[1]) / pooled * (1 - 3 / (4 * n - 9))
    margin = 1.96 * math.sqrt(n / sizes.prod() + g**2 / (2 * n))
    return result | {"g": {"value": g, "low": g - margin, "high": g + margin}}


def paired(a: Pairs, b: Pairs, groups: Groups, weights: np.ndarray) -> Result:
    """The difference between two files' accuracies, with the same scenes drawn for both.

    Its p is how often it is as large when a coin decides, scene by scene, which file is which.
    """
    gains, scenes = a.wins() - b.wins(), a.column("scene")
    sizes = [len(set(scenes[group])) for group in groups]
    difference = estimate(
        [accuracy(gains[group], weights[group]) for group in groups], sizes, worst=-100
    )
    coins = (
        np.where(weights[group] > math.log(2), 1, -1) for group in groups
    )  # ln 2 is their median
    swapped = np.mean(
        [gains[group] @ signs / len(group) for group, signs in zip(groups, coins)], axis=0
    )
    p = np.mean(swapped >= swapped[0] - 1e-12)
    return {"means": [a.accuracy(groups), b.accuracy(groups)], "difference": difference, "p": p}


def perturbations(lines: list[Line]) -> Result | None:
    """LeWorldModel's test: at each step, a paired t-test of perturbed against untouched trajectories."""
    curves = scores.trajectories(lines)  # for each kind: (trajectories, steps)
    if curves is None:
        return None
    steps = [span[1] for span in lines[0].get("spans", [])] or lines[0].get("starts")
    result: Result = {
        "steps": steps or list(range(curves["untouched"].shape[1])),
        "curves": {},
        "tests": {},
    }
    for name, values in curves.items():
        error = values.std(axis=0, ddof=len(values) > 1) / math.sqrt(len(values))
        result["curves"][name] = {"mean": values.mean(axis=0).tolist(), "se": error.tolist()}
    for high, low in [("visual", "untouched"), ("physical", "untouched"), ("physical", "visual")]:
        if high in curves and low in curves:
            gaps = np.where(
                np.isclose(curves[high], curves[low], atol=0), 0, curves[high] - curves[low]
            )
            by_step = [above_zero(gap) for gap in gaps.T]
            change = gaps.any(axis=0).argmax()  # the first step at which they differ
            result["tests"][f"{high} - {low}"] = {
                "change": result["steps"][change],
                **by_step[change],
                "by_step": by_step,
            }
    return result


def compare(first: list[Pairs], second: list[Pairs]) -> Result:
    """Is the first side more accurate than the second, on the pairs that every file has?"""
    covered = [pairs.videos for pairs in first + second]
    common, every = set.intersection(*covered), set.union(*covered)
    if not common:
        raise BadInput(
            "the files cover different videos, with no pair in common; --vs needs one set"
        )
    first, second = ([pairs.only(common) for pairs in side] for side in (first, second))
    result: Result = {
        "files": [len(first), len(second)],
        "pairs": len(common),
        "extent": first[0].extent(),
    }
    if common != every:
        result["note"] = (
            f"The files cover different videos: only {len(common):,} of their {len(every):,} pairs "
            "are in all of them, and only those are compared."
        )
    rows = first[0].subsets()
    if len(first) == len(second) == 1:
        weights = resample(first[0])
        return result | {"paired": {n: paired(first[0], second[0], rows[n], weights) for n in rows}}
    protocols: dict[str, Accuracy] = {"headline": Pairs.accuracy, "paper": papers_accuracy}
    for protocol, measure in protocols.items():
        result[protocol] = {
            name: welch(*(np.array([measure(p, groups) for p in side]) for side in (first, second)))
            for name, groups in rows.items()
        }
    return result


def main() -> None:
    args = parse()
    pairs, files = {}, {}
    for path in args.scores + args.vs:
        pairs[path] = scores.pair_up(lines := scores.read(Path(path)), path)
        files[path] = analyse(pairs[path])
        if test := perturbations(lines):
            files[path]["perturbations"] = test
    results: Result = {"files": files}
    if args.vs:
        results["comparison"] = compare(
            *([pairs[p] for p in side] for side in (args.scores, args.vs))
        )
        sides = {tables.side_name(side): side for side in (args.scores, args.vs)}
        tables.comparison(results["comparison"], *sides)
    else:
        sides = {name: [path] for path, name in tables.short_names(list(files)).items()}
        tables.files(files, {path: one.videos for path, one in pairs.items()})

    first, command = Path(args.scores[0]), repr([args.scores, args.vs]).encode()
    suffix = f"-{zlib.crc32(command):08x}" if len(files) > 1 else ""
    out = args.out or first.with_name(f"{first.stem}-stats{suffix}")
    out.mkdir(parents=True, exist_ok=True)
    (out / "stats.json").write_text(json.dumps(results, indent=1, allow_nan=False))
    if all("perturbations" in result for result in files.values()):
        plots.perturbations(files, out / "stats.png")
    else:
        plots.accuracies(files, sides, out / "stats.png")
    print(f"Wrote {out / 'stats.json'} and {out / 'stats.png'}")


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("scores", nargs="+", help="scores files, from surprise.py or from any other model")
    add("--vs", nargs="+", default=[], help="scores files to test the first ones against")
    add(
        "--out",
        type=Path,
        help="a folder for stats.json and stats.png (default: beside the scores)",
    )
    args = parser.parse_args()
    real = [Path(path).resolve() for path in args.scores + args.vs]
    if twice := [path for path in real if real.count(path) > 1]:
        raise BadInput(f"{twice[0]}: is named twice, and would count twice; name it once")
    return args


if __name__ == "__main__":
    cli.run(main)
