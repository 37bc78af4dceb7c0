"""Is the model more surprised by the impossible? Scores in; accuracy, intervals and tests out.

    python stats.py runs/L/intphys.jsonl                      # one model
    python stats.py runs/toy/toy*.jsonl                       # several, side by side
    python stats.py seed*/toy.jsonl --vs untrained*.jsonl     # is the first side better?

This is how a violation-of-expectation experiment is judged. Videos come in pairs, one possible and
one impossible, and a model that expects physics to hold is more surprised by the second.

It prints what a paper would report, writes every number to stats.json, and draws stats.png.
docs/statistics.md explains each of them.
"""

import argparse
import gc
import json
import math
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from common import cli, matching, plots, scores, tables
from common.cli import BadInput
from common.scores import Pair

Result = dict[str, Any]

# Pairs come in groups, such as IntPhys's blocks and GRASP's scenarios. A row of a table, such as
# "overall" or "solidity, occluded", is a list of groups, each given as the indices of its pairs.
# `scores.subsets` makes the rows: all pairs, each group and each property, whole and by each tag.
Groups = list[np.ndarray]


# --------------------------------------------------------------------------------------------------
# From surprise to accuracy


def avg_and_max(curves: np.ndarray) -> tuple[float, float]:
    """A video's surprise in one number, from its curves of shape (contexts, windows)."""
    # Each window is judged by the context that predicts it best, as the paper does on IntPhys.
    curve = curves.min(axis=0)
    return curve.mean(), curve.max()  # Eq. S3


class Surprises(NamedTuple):
    """A file's videos in numbers. Of the two columns, possible is first and impossible second."""

    avg: np.ndarray  # (pairs, 2)
    max: np.ndarray  # (pairs, 2)
    by_context: dict[int, np.ndarray]  # (pairs, 2) each: Avg, with one fixed length of context
    scenes: np.ndarray  # (pairs,): a number for the scene that each pair is from


def summarise(pairs: list[Pair]) -> Surprises:
    contexts = pairs[0].possible["contexts"]
    avg = np.empty((len(pairs), 2))
    highest = np.empty((len(pairs), 2))
    fixed = np.empty((len(contexts), len(pairs), 2))
    for i, pair in enumerate(pairs):
        for column, video in enumerate([pair.possible, pair.impossible]):
            curves = np.array(video["surprise"], dtype=float)
            avg[i, column], highest[i, column] = avg_and_max(curves)
            fixed[:, i, column] = curves.mean(axis=1)
    _, scenes = np.unique([pair.scene for pair in pairs], return_inverse=True)
    return Surprises(avg, highest, dict(zip(contexts, fixed)), scenes)


def wins(surprise: np.ndarray, tie: float = 0.5) -> np.ndarray:
    """The paper's question, for each pair: is the impossible video the more surprising?"""
    possible, impossible = surprise.T
    # A model that cannot tell the two apart would have to guess, so a tie is worth half.
    return np.where(impossible == possible, tie, impossible > possible)


def pair_accuracy(surprise: np.ndarray, groups: Groups) -> float:
    """The percentage of pairs won. As in the paper's code, every group weighs the same."""
    return 100 * float(np.mean([wins(surprise[group]).mean() for group in groups]))


def papers_accuracy(surprises: Surprises, groups: Groups) -> float:
    """As in the paper's code: a tie is wrong, and each group takes what suits it best.

    It chooses among the fixed contexts and the minimum over them. That choice is made on the test
    videos themselves, which lifts even untrained networks above 50.
    """
    choices = [*surprises.by_context.values(), surprises.avg]
    best = []
    for group in groups:
        accuracies = [wins(surprise[group], tie=0).mean() for surprise in choices]
        best.append(max(accuracies))
    return 100 * float(np.mean(best))


# --------------------------------------------------------------------------------------------------
# The paper's tests


def varies(values: np.ndarray) -> bool:
    """Do the values differ by more than rounding? A t-test divides by their spread."""
    return bool(np.ptp(values) > 1e-12 * np.abs(values).max())


def t_test(t: float, df: float) -> Result:
    """One-sided: p is the chance that Student's t is at least this large, were there no effect."""
    return {"t": t, "df": df, "p": scipy.special.stdtr(df, -t)}


def one_sample_t_test(values: np.ndarray) -> Result:
    """Is the mean above 0? Given the differences within pairs, this is the paired t-test."""
    mean = values.mean()
    if not varies(values):
        return {"mean": mean, "note": "no variance"}
    sd = values.std(ddof=1)
    standard_error = sd / math.sqrt(len(values))
    return {"mean": mean, "sd": sd} | t_test(mean / standard_error, df=len(values) - 1)


def welch(a: np.ndarray, b: np.ndarray) -> Result:
    """Is the mean of `a` above that of `b`? The paper asks this of trained and untrained networks.

    Unlike Student's test, Welch's does not assume that the two sides vary equally. We give sample
    SDs, where the paper prints population SDs, which for five seeds are a tenth smaller.
    """
    n_a, n_b = len(a), len(b)
    var_a = a.var(ddof=1) if varies(a) else 0.0
    var_b = b.var(ddof=1) if varies(b) else 0.0
    difference = a.mean() - b.mean()
    result: Result = {"means": [a.mean(), b.mean()], "sds": [math.sqrt(var_a), math.sqrt(var_b)]}

    if var_a and var_b:
        # The squared standard errors of the two means add up to that of their difference.
        error_a = var_a / n_a
        error_b = var_b / n_b
        error = error_a + error_b
        # The Welch-Satterthwaite equation: the noisier side sets the degrees of freedom.
        df = error**2 / (error_a**2 / (n_a - 1) + error_b**2 / (n_b - 1))
    elif var_a or var_b:
        # One side shows no variance: it is a lone run, or all its runs are equal. Yet another seed
        # could give another number. To take it as exact would find effects everywhere, so let it
        # vary as much as the other side does.
        df = n_a - 1 if var_a else n_b - 1
        side = "second" if var_a else "first"
        var_a = var_b = var_a or var_b
        error = var_a / n_a + var_b / n_b
        result["note"] = f"no variance on the {side} side, which is taken to vary as the other does"
    else:
        return result | {"note": "no variance on either side"}

    result |= t_test(difference / math.sqrt(error), df)
    if n_a + n_b >= 4:  # with fewer, Hedges' correction makes every effect 0
        result["g"] = hedges_g(difference, var_a, var_b, n_a, n_b)
    return result


def hedges_g(difference: float, var_a: float, var_b: float, n_a: int, n_b: int) -> Result:
    """How large the difference is, in standard deviations, with its 95% confidence interval."""
    n = n_a + n_b
    pooled_variance = ((n_a - 1) * var_a + (n_b - 1) * var_b) / (n - 2)
    cohens_d = difference / math.sqrt(pooled_variance)
    # Cohen's d comes out too large in small samples, and Hedges' factor corrects that.
    g = cohens_d * (1 - 3 / (4 * n - 9))
    standard_error = math.sqrt(n / (n_a * n_b) + g**2 / (2 * n))
    return {"value": g, "low": g - 1.96 * standard_error, "high": g + 1.96 * standard_error}


def surprise_tests(surprise: np.ndarray) -> Result:
    """Figure S1: are impossible videos the more surprising within pairs, and ignoring the pairs?"""
    possible, impossible = surprise.T
    return {
        "relative_surprise": one_sample_t_test(impossible - possible),
        "single_videos": welch(impossible, possible),
    }


def scene_means(surprise: np.ndarray, scenes: np.ndarray) -> np.ndarray:
    """From (pairs, 2) to (scenes, 2).

    A t-test needs independent samples. The paper gives it pairs, but those of one scene are cut
    from the same frames, or show one event from several cameras. Scenes are independent.
    """
    _, scene, counts = np.unique(scenes, return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), 2))
    np.add.at(sums, scene, surprise)
    return sums / counts[:, None]


def auroc(surprise: np.ndarray, groups: Groups) -> float:
    """The area under the ROC curve, in percent: can a video be judged without its partner?

    It is the chance that a random impossible video is more surprising than a random possible one.
    """
    areas = []
    for group in groups:
        possible, impossible = surprise[group].T
        # For each impossible video, count the possible ones that it beats. A tie is worth half.
        ranked = np.sort(possible)
        below = np.searchsorted(ranked, impossible, side="left")
        below_or_tied = np.searchsorted(ranked, impossible, side="right")
        beaten = (below + below_or_tied) / 2
        areas.append(beaten.mean() / len(possible))
    return 100 * float(np.mean(areas))


def perturbation_tests(curves: dict[str, np.ndarray], steps: list[float]) -> Result:
    """LeWorldModel's experiment: a teleported object should surprise, and a recoloured one less.

    Each scene is played three times with the same actions: "untouched", recoloured ("visual") and
    teleported ("physical"), with the change at the same step in all scenes. `curves` has each
    kind's surprise, the minimum over contexts, as (scenes, steps). `steps` are the windows' ends.
    """
    result: Result = {"steps": steps, "curves": {}, "tests": {}}
    for kind, values in curves.items():
        sd = values.std(axis=0, ddof=1) if len(values) > 1 else np.zeros(len(steps))
        standard_error = sd / math.sqrt(len(values))
        result["curves"][kind] = {
            "mean": values.mean(axis=0).tolist(),
            "se": standard_error.tolist(),
        }

    for high, low in [("visual", "untouched"), ("physical", "untouched"), ("physical", "visual")]:
        if high not in curves or low not in curves:
            continue
        # Until the perturbation the two trajectories are the same, and differ only by rounding.
        gaps = curves[high] - curves[low]
        gaps[np.isclose(curves[high], curves[low], atol=0)] = 0
        # So the change is where they begin to differ. A stray scene that differs early is ignored.
        differing = (gaps != 0).sum(axis=0)
        change = np.argmax(differing >= differing.max() / 2)
        by_step = [one_sample_t_test(gap) for gap in gaps.T]
        test = {"change": steps[change], **by_step[change], "by_step": by_step}
        result["tests"][f"{high} - {low}"] = test
    return result


# --------------------------------------------------------------------------------------------------
# How sure is that? The bootstrap
#
# Other scenes would have given another accuracy. To see by how much, resample the scenes at hand
# many times, and measure again each time.

RESAMPLES = 2000

# From a group's values, and weights of shape (pairs, resamples), to a percentage for each resample.
Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]


def batches(length: int) -> Iterator[int]:
    """How many resamples of this length to make at a time, so that memory stays small."""
    size = max(1, 500_000 // length)
    for done in range(0, RESAMPLES, size):
        yield min(size, RESAMPLES - done)


@lru_cache(maxsize=16)  # every statistic of every file asks for the same weights
def scene_weights(scenes: int, resamples: int, seed: int) -> np.ndarray:
    """How much each scene counts in each resample.

    The classic bootstrap counts how often a scene is drawn, and can lose a small group altogether.
    The Bayesian bootstrap draws weights from the exponential distribution, and they are never 0.
    """
    weights = np.random.default_rng([0, seed]).standard_exponential((resamples, scenes))
    return weights.T.copy()  # a row for each scene, which is faster to gather


def bootstrap(
    statistic: Statistic, values: np.ndarray, scenes: np.ndarray, rows: dict[str, Groups]
) -> dict[str, np.ndarray]:
    """For each row of a table, its statistic in every resample."""
    # A group stands in several rows, and is measured once for all of them.
    distinct = {group.tobytes(): group for groups in rows.values() for group in groups}
    measured: dict[bytes, list[np.ndarray]] = {key: [] for key in distinct}
    for batch, size in enumerate(batches(len(scenes))):
        weights = scene_weights(scenes.max() + 1, size, seed=batch)
        for key, group in distinct.items():
            measured[key].append(statistic(values[group], weights[scenes[group]]))

    resamples = {}
    for name, groups in rows.items():
        by_group = [np.concatenate(measured[group.tobytes()]) for group in groups]
        resamples[name] = np.mean(by_group, axis=0)
    return resamples


def weighted_percentage(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return 100 * (values @ weights) / weights.sum(axis=0)


def weighted_auroc(surprise: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`auroc` for one group, with each video counted by its bootstrap weight."""
    possible, impossible = surprise.T
    order = possible.argsort()
    # Row k is the weight of the k least surprising possible videos.
    lowest = np.zeros((len(order) + 1, weights.shape[1]))
    np.cumsum(weights[order], axis=0, out=lowest[1:])
    below = lowest[np.searchsorted(possible[order], impossible, side="left")]
    below_or_tied = lowest[np.searchsorted(possible[order], impossible, side="right")]
    beaten = np.einsum("pr,pr->r", weights, below + below_or_tied) / 2  # a sum over the pairs
    total = lowest[-1]
    return 100 * beaten / total**2


def confidence_interval(
    value: float, resamples: np.ndarray, scenes: np.ndarray, groups: Groups, worst: float = 0
) -> Result:
    """A percentage and its 95% percentile interval, widened by one imaginary scene.

    Every resample of a perfect score is perfect, and [100, 100] would claim too much. So the lower
    bound allows for one more scene that is all wrong, and the upper for one that is all right. For
    coin flips, that gives the exact interval of Clopper and Pearson.
    """
    # Every group weighs the same, so groups of uneven size are worth fewer scenes than they hold.
    # By Kish's effective sample size, two groups of 10 and 90 scenes are worth 36.
    counts = np.array([len(np.unique(scenes[group])) for group in groups])
    effective_scenes = len(groups) ** 2 / (1 / counts).sum()
    # The imaginary scene's share of a resample: one exponential weight among n + 1 is Beta(1, n).
    share = np.random.default_rng(1).beta(1, effective_scenes, RESAMPLES)
    low = np.quantile((1 - share) * resamples + share * worst, 0.025)
    high = np.quantile((1 - share) * resamples + share * 100, 0.975)
    return {"value": value, "low": min(low, value), "high": max(high, value)}


def analyse(pairs: list[Pair]) -> Result:
    """Everything about one file, for each row: overall, each group and each property."""
    surprises = summarise(pairs)
    scenes = surprises.scenes
    rows = scores.subsets(pairs)

    results: dict[str, Result] = {}
    for name, groups in rows.items():
        members = np.concatenate(groups)
        by_context = {}
        for context, surprise in surprises.by_context.items():
            by_context[context] = pair_accuracy(surprise, groups)
        results[name] = {
            "pairs": len(members),
            "scenes": len(np.unique(scenes[members])),
            "paper": papers_accuracy(surprises, groups),
            "by_context": by_context,
        }
        # In InfLevel, the bottom of some containers has been cut out, which a model is never shown.
        # Figure S6 relabels the videos as if every container were whole. That leaves the pairs
        # tagged "uncut" as they are. The paper's code drops the rest, and uses the longest context.
        if name.endswith(", uncut"):
            results[name]["relabelled"] = by_context[max(by_context)]

    for measure, surprise in [("avg", surprises.avg), ("max", surprises.max)]:
        accuracies = bootstrap(weighted_percentage, wins(surprise), scenes, rows)
        aurocs = bootstrap(weighted_auroc, surprise, scenes, rows)
        for name, groups in rows.items():
            members = np.concatenate(groups)
            interval = partial(confidence_interval, scenes=scenes, groups=groups)
            results[name][measure] = {
                "accuracy": interval(pair_accuracy(surprise, groups), accuracies[name]),
                "auroc": interval(auroc(surprise, groups), aurocs[name]),
                **surprise_tests(surprise[members]),
                "note": "these two tests are the paper's, which take pairs to be independent",
                "by_scene": surprise_tests(scene_means(surprise[members], scenes[members])),
            }

    result: Result = {"extent": scores.extent(pairs), "rows": results}
    curves = scores.trajectories(pairs)
    if curves:
        result["perturbations"] = perturbation_tests(curves, scores.steps(pairs, curves))
    return result


# --------------------------------------------------------------------------------------------------
# Is one model better than another?


def permutation_test(gains: np.ndarray, scenes: np.ndarray, groups: Groups) -> float:
    """The one-sided p of one network's gains over another, which are given pair by pair.

    Were the two equally good, it would not matter which of them had which result on a scene. So
    swap them at random, scene by scene, and see how often chance gives a gain as large.
    """
    # Each scene's part in the row's gain. Where the two networks agree, a swap changes nothing.
    parts = np.zeros(scenes.max() + 1)
    for group in groups:
        np.add.at(parts, scenes[group], gains[group] / len(group) / len(groups))
    parts = parts[parts != 0]
    observed = parts.sum()

    rng = np.random.default_rng(0)
    as_large = 0
    for size in batches(len(scenes)):
        signs = rng.choice([-1, 1], (size, len(parts)))
        as_large += np.sum(signs @ parts >= observed - 1e-12)  # equal, to within rounding, counts
    # The data as they are count as one more permutation, so p is never 0.
    return (as_large + 1) / (RESAMPLES + 1)


def compare_networks(a: Surprises, b: Surprises, rows: dict[str, Groups]) -> Result:
    """One file against one. Both saw the same scenes, so the scenes are the samples."""
    gains = wins(a.avg) - wins(b.avg)
    resamples = bootstrap(weighted_percentage, gains, a.scenes, rows)
    results = {}
    for name, groups in rows.items():
        means = [pair_accuracy(a.avg, groups), pair_accuracy(b.avg, groups)]
        gain = means[0] - means[1]
        results[name] = {
            "means": means,
            "difference": confidence_interval(gain, resamples[name], a.scenes, groups, worst=-100),
            "p": permutation_test(gains, a.scenes, groups),
        }
    return {"paired": results}


def compare_recipes(a: list[Surprises], b: list[Surprises], rows: dict[str, Groups]) -> Result:
    """Several seeds on a side, as in the paper. Each network's accuracy is one sample."""
    results: Result = {"headline": {}, "paper": {}}  # by `pair_accuracy`, and by `papers_accuracy`
    for name, groups in rows.items():
        results["headline"][name] = welch(
            np.array([pair_accuracy(seed.avg, groups) for seed in a]),
            np.array([pair_accuracy(seed.avg, groups) for seed in b]),
        )
        results["paper"][name] = welch(
            np.array([papers_accuracy(seed, groups) for seed in a]),
            np.array([papers_accuracy(seed, groups) for seed in b]),
        )
    return results


def compare(files: dict[str, list[Pair]], first: list[str], second: list[str]) -> Result:
    """Are the first files more accurate than the second, on the pairs that every file has?"""
    for side in (first, second):
        matching.check_seeds({path: files[path] for path in side})
    files, on_videos = matching.on_shared_pairs(files)
    notes = [on_videos, matching.settings_note(files)]

    pairs = files[first[0]]
    rows = scores.subsets(pairs)
    a = [summarise(files[path]) for path in first]
    b = [summarise(files[path]) for path in second]
    if len(a) == len(b) == 1:
        result = compare_networks(a[0], b[0], rows)
        notes.append(
            "One file against one compares two networks, not two recipes: another seed of either "
            "may do better or worse. To compare recipes, give several seeds on each side."
        )
    else:
        result = compare_recipes(a, b, rows)

    result |= {"files": [len(a), len(b)], "pairs": len(pairs), "extent": scores.extent(pairs)}
    if any(notes):
        result["note"] = " ".join(note for note in notes if note)
    return result


# --------------------------------------------------------------------------------------------------
# The command


def main() -> None:
    args = parse()
    files = {path: scores.pair_up(scores.read(path), path) for path in args.scores + args.vs}
    gc.freeze()  # the lines live to the end, so spare the garbage collector from searching them

    results: Result = {}
    if args.vs:
        results["comparison"] = compare(files, args.scores, args.vs)
    results["files"] = {path: analyse(pairs) for path, pairs in files.items()}

    # Write first and print after, so that the files exist even if no one reads to the end.
    out = args.out or default_folder(args.scores, args.vs)
    out.mkdir(parents=True, exist_ok=True)
    (out / "stats.json").write_text(json.dumps(results, indent=1, allow_nan=False))
    sides = [args.scores, args.vs] if args.vs else [[path] for path in files]
    plots.stats(files, results["files"], sides, out / "stats.png")

    if args.vs:
        tables.comparison(results["comparison"], files, args.scores, args.vs)
    else:
        tables.files(files, results["files"])
    print(f"Wrote every number to {out / 'stats.json'}, and drew {out / 'stats.png'}")


def default_folder(first: list[str], second: list[str]) -> Path:
    """Beside the first file. Several files get a suffix, so that no command overwrites another."""
    path = Path(first[0])
    if len(first + second) == 1:
        return path.with_name(f"{path.stem}-stats")
    suffix = zlib.crc32(repr([first, second]).encode())
    return path.with_name(f"{path.stem}-stats-{suffix:08x}")


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("scores", nargs="+", help="scores files, from surprise.py or from any other model")
    add("--vs", nargs="+", default=[], help="scores files to test the first ones against")
    add("--out", type=Path, help="a folder for stats.json and stats.png (default: by the scores)")
    args = parser.parse_args()

    paths = [Path(path).resolve() for path in args.scores + args.vs]
    for path in paths:
        if paths.count(path) > 1:
            raise BadInput(f"{path}: is named twice, and would count twice; name it once")
    return args


if __name__ == "__main__":
    cli.run(main)
