"""Is the model more surprised by the impossible? Scores in; accuracy, intervals and tests out.

    python stats.py runs/L/intphys.jsonl                      # one model
    python stats.py runs/toy/toy*.jsonl                       # several, side by side
    python stats.py seed*/toy.jsonl --vs untrained*.jsonl     # is the first side better?

This is how a violation-of-expectation experiment is judged. Videos come in pairs, one possible and
one impossible, and a model that expects physics to hold is more surprised by the second.

It prints what a paper would report, writes every number to stats.json, and draws stats.png.
docs/reference.md explains each of them.
"""

import gc
import json
import math
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from numpy import ndarray

from common import cli, plots, scores, tables
from common.scores import Files, Line, Pair

Result = dict[str, Any]

# Pairs come in groups, such as IntPhys's blocks and GRASP's scenarios. A row of a table is a list
# of groups, each given as the indices of its pairs. The row "overall" has every group, and a row
# such as "solidity, occluded" has the occluded pairs of each group that tests solidity.
Groups = list[ndarray]


# --------------------------------------------------------------------------------------------------
# Pair accuracy


class Surprises(NamedTuple):
    """A file's videos in numbers. Of the two columns, possible is first and impossible second."""

    avg: ndarray  # (pairs, 2)
    max: ndarray  # (pairs, 2)
    by_context: dict[int, ndarray]  # (pairs, 2) each: Avg, with one fixed length of context
    scenes: ndarray  # (pairs,): a number for the scene that each pair is from


def summarise(pairs: list[Pair]) -> Surprises:
    contexts = pairs[0].possible["contexts"]
    avg = np.empty((len(pairs), 2))
    highest = np.empty_like(avg)
    fixed = np.empty((len(contexts), *avg.shape))
    for i, pair in enumerate(pairs):
        for column, video in enumerate(pair):
            curves = np.array(video["surprise"])  # (contexts, windows)
            # Each window is judged by the context that predicts it best, as in the paper.
            curve = curves.min(axis=0)
            avg[i, column] = curve.mean()  # Eq. S3
            highest[i, column] = curve.max()
            fixed[:, i, column] = curves.mean(axis=1)
    _, scenes = np.unique([pair.scene for pair in pairs], return_inverse=True)
    return Surprises(avg, highest, dict(zip(contexts, fixed)), scenes)


def wins(surprise: ndarray, tie: float = 0.5) -> ndarray:
    """The paper's question, for each pair: is the impossible video the more surprising?"""
    possible, impossible = surprise.T
    # A model that cannot tell the two apart would have to guess, so a tie is worth half.
    return np.where(impossible == possible, tie, impossible > possible)


def percentage(values: ndarray, groups: Groups) -> float:
    """A row's figure, from a value for each pair.

    As in the paper's code, it is the plain mean of its groups' means. So in "overall" a small
    scenario weighs as much as a large one.
    """
    return 100 * float(np.mean([values[group].mean() for group in groups]))


def pair_accuracy(surprise: ndarray, groups: Groups) -> float:
    return percentage(wins(surprise), groups)


def papers_accuracy(surprises: Surprises, groups: Groups) -> float:
    """As in the paper's code: a tie is wrong, and each group takes what suits it best.

    It chooses among the fixed contexts and the minimum over them. That choice is made on the test
    videos themselves, which lifts even untrained networks above 50.
    """
    choices = [*surprises.by_context.values(), surprises.avg]
    best = [max(wins(choice[group], tie=0).mean() for choice in choices) for group in groups]
    return 100 * float(np.mean(best))


# --------------------------------------------------------------------------------------------------
# The paper's tests: Welch's, Hedges' g and AUROC


def welch(a: ndarray, b: ndarray) -> Result:
    """Is the mean of `a` above that of `b`? The paper asks this of trained and untrained networks.

    Unlike Student's test, Welch's does not assume that the two sides vary equally.
    """
    # The squared standard errors of the two means add up to that of their difference.
    error_a = variance(a) / len(a)
    error_b = variance(b) / len(b)
    error = error_a + error_b
    # The Welch-Satterthwaite equation: the noisier side sets the degrees of freedom.
    df = error**2 / (error_a**2 / (len(a) - 1) + error_b**2 / (len(b) - 1))
    return t_test((a.mean() - b.mean()) / math.sqrt(error), df)


def t_test(t: float, df: float) -> Result:
    """One-sided: p is the chance that Student's t is at least this large, were there no effect."""
    return {"t": t, "df": df, "p": scipy.special.stdtr(df, -t)}


def variance(values: ndarray) -> float:
    """The sample variance. It is 0 for a lone value, and for those that differ only by rounding."""
    return values.var(ddof=1) if np.ptp(values) > 1e-12 * np.abs(values).max() else 0.0


def hedges_g(a: ndarray, b: ndarray) -> Result:
    """How large the difference is, in standard deviations, with its 95% confidence interval."""
    n = len(a) + len(b)
    pooled_variance = ((len(a) - 1) * variance(a) + (len(b) - 1) * variance(b)) / (n - 2)
    cohens_d = (a.mean() - b.mean()) / math.sqrt(pooled_variance)
    # Cohen's d comes out too large in small samples, and Hedges' factor corrects that.
    g = cohens_d * (1 - 3 / (4 * n - 9))
    margin = 1.96 * math.sqrt(n / (len(a) * len(b)) + g**2 / (2 * n))
    return {"value": g, "low": g - margin, "high": g + margin}


def compare_means(a: ndarray, b: ndarray) -> Result:
    """Welch's test and Hedges' g, wherever they are defined."""
    n = len(a) + len(b)
    sds = [math.sqrt(variance(side)) for side in (a, b)]
    result: Result = {"means": [a.mean(), b.mean()], "sds": sds}
    if not any(sds):
        return result | {"note": "no variance on either side"}
    if n >= 4:  # with fewer, Hedges' correction makes every effect 0
        result["g"] = hedges_g(a, b)
    if len(a) > 1 and len(b) > 1:
        return result | welch(a, b)

    # A lone run shows no variance, yet another seed would give another number. To take it as exact
    # would find effects everywhere, so let it vary as the other side does: that is Student's test.
    t = (a.mean() - b.mean()) / (max(sds) * math.sqrt(n / (n - 1)))
    return result | t_test(t, df=n - 2) | {"note": "lone run: Student's"}


def paired_t_test(differences: ndarray) -> Result:
    """Given the differences within pairs: is their mean above 0?"""
    mean = differences.mean()
    sd = math.sqrt(variance(differences))
    if not sd:
        return {"mean": mean, "note": "no variance"}
    n = len(differences)
    return {"mean": mean, "sd": sd} | t_test(mean / sd * math.sqrt(n), df=n - 1)


def auroc(surprise: ndarray, groups: Groups) -> ndarray:
    """The area under the ROC curve: can a video be judged without its partner?

    It is the chance that a random impossible video is more surprising than a random possible one
    of its group. This gives each pair's part in it, as DeLong does: their mean is the area, and
    their spread is its uncertainty. So `percentage` and the bootstrap treat them like `wins`.
    """
    parts = np.zeros(len(surprise))
    for group in groups:
        possible, impossible = surprise[group].T
        beats = share_below(impossible, possible)
        area = beats.mean()
        is_beaten = 1 - share_below(possible, impossible)
        parts[group] = beats + is_beaten - area
    return parts


def share_below(values: ndarray, others: ndarray) -> ndarray:
    """For each value, the share of the others that lie below it. A tie is worth half."""
    ranked = np.sort(others)
    below = ranked.searchsorted(values, side="left")
    below_or_tied = ranked.searchsorted(values, side="right")
    return (below + below_or_tied) / 2 / len(others)


# --------------------------------------------------------------------------------------------------
# How sure is that? The bootstrap

RESAMPLES = 2000


def bootstrap(values: ndarray, shares: ndarray) -> ndarray:
    """Other scenes would have given another mean. To see by how much, resample those at hand.

    Each scene has a value, and a share in the mean. A resample counts each some number of times.
    """
    weights = resampling_weights(len(values))  # (resamples, scenes)
    means = (weights @ (shares * values)) / (weights @ shares)
    return np.percentile(means, [2.5, 97.5])


@lru_cache(maxsize=8)  # every statistic of every file asks for the same weights
def resampling_weights(scenes: int) -> ndarray:
    """The classic bootstrap draws scenes with replacement, so each counts 0, 1, 2 or more times.

    The Bayesian bootstrap is its smooth twin, whose exponential weights lose no scene altogether.
    """
    return np.random.default_rng(0).standard_exponential((RESAMPLES, scenes))


def by_scene(values: ndarray, scenes: ndarray, groups: Groups) -> tuple[ndarray, ...]:
    """From a value for each pair, to each scene's mean and its share in the row's figure.

    Intervals and tests need independent samples. The paper gives them pairs, but those of one scene
    are cut from the same frames, or show one event from several cameras. Scenes are independent.
    """
    members = np.concatenate(groups)
    # Every group weighs the same, and so does every pair within its group.
    within_group = [np.ones(len(group)) / len(group) for group in groups]
    weights = np.concatenate(within_group) / len(groups)
    _, scene = np.unique(scenes[members], return_inverse=True)
    shares = np.bincount(scene, weights)  # the sum of the weights in each scene
    means = np.bincount(scene, weights * values[members]) / shares
    return means, shares


def estimate(values: ndarray, scenes: ndarray, groups: Groups, worst: int = 0) -> Result:
    """A row's percentage, and its 95% confidence interval."""
    value = percentage(values, groups)
    # All the row's scenes are resampled together. Within each group apart, a group of one scene
    # would come out the same every time, and so look certain.
    means, shares = by_scene(values, scenes, groups)

    # Every resample of a perfect score is perfect, and [100, 100] would claim too much. So the
    # lower bound allows for one more scene of a typical share that is all wrong, and the upper for
    # one that is all right. For coin flips, that gives the exact interval of Clopper and Pearson.
    shares = np.append(shares, shares @ shares)
    low, _ = bootstrap(np.append(100 * means, worst), shares)
    _, high = bootstrap(np.append(100 * means, 100), shares)
    return {"value": value, "low": np.clip(low, worst, value), "high": np.clip(high, value, 100)}


# --------------------------------------------------------------------------------------------------
# All of it, for one model


def analyse(pairs: list[Pair], rows: dict[str, Groups]) -> Result:
    surprises = summarise(pairs)
    results = {name: analyse_row(surprises, groups) for name, groups in rows.items()}
    # In InfLevel, the bottom of some containers has been cut out, which a model is never shown.
    # Figure S6 relabels the videos as if every container were whole. That leaves the pairs
    # tagged "uncut" as they are. The paper's code drops the rest, and uses the longest context.
    for name, row in results.items():
        if name.endswith(", uncut"):
            row["relabelled"] = row["by_context"][max(surprises.by_context)]
    return results


def analyse_row(surprises: Surprises, groups: Groups) -> Result:
    members = np.concatenate(groups)
    scenes = surprises.scenes
    fixed = surprises.by_context
    row: Result = {
        "pairs": len(members),
        "scenes": len(np.unique(scenes[members])),
        "paper": papers_accuracy(surprises, groups),
        "by_context": {context: pair_accuracy(fixed[context], groups) for context in fixed},
    }
    for name, surprise in [("avg", surprises.avg), ("max", surprises.max)]:
        row[name] = {
            "accuracy": estimate(wins(surprise), scenes, groups),
            "auroc": estimate(auroc(surprise, groups), scenes, groups),
            "by_scene": surprise_tests(scene_means(surprise, scenes, members)),
            **surprise_tests(surprise[members]),  # the paper's, which take pairs to be independent
        }
    return row


def scene_means(surprise: ndarray, scenes: ndarray, members: ndarray) -> ndarray:
    """The surprise of some pairs, as (scenes, 2)."""
    return np.transpose([by_scene(videos, scenes, [members])[0] for videos in surprise.T])


def surprise_tests(surprise: ndarray) -> Result:
    """Figure S1: are impossible videos the more surprising within pairs, and ignoring the pairs?"""
    possible, impossible = surprise.T
    return {
        "relative_surprise": paired_t_test(impossible - possible),
        "single_videos": compare_means(impossible, possible),
    }


def perturbation_tests(curves: dict[str, ndarray], line: Line) -> Result:
    """LeWorldModel's experiment: a teleported object should surprise, and a recoloured one less.

    Each scene is played three times with the same actions: "untouched", recoloured ("visual") and
    teleported ("physical"), with the change at the same step in all scenes. `curves` has each
    kind's surprise, the minimum over contexts, as (scenes, steps).
    """
    # A step is named after the frame that it predicts, where a line of the scores says.
    steps = [end for _, end in line.get("spans", [])] or line.get("starts")
    steps = steps or list(range(len(line["surprise"][0])))
    result: Result = {"steps": steps, "curves": {}, "tests": {}}
    for kind, values in curves.items():
        errors = [math.sqrt(variance(step) / len(step)) for step in values.T]
        result["curves"][kind] = {"mean": values.mean(axis=0).tolist(), "se": errors}

    for high, low in [("visual", "untouched"), ("physical", "untouched"), ("physical", "visual")]:
        if high in curves and low in curves:
            # Until the perturbation the two trajectories are the same, and differ only by rounding.
            differ = ~np.isclose(curves[high], curves[low], atol=0)
            gaps = (curves[high] - curves[low]) * differ  # (scenes, steps)
            by_step = [paired_t_test(gap) for gap in gaps.T]
            # So the change is where they begin to differ. A stray scene that is early is ignored.
            count = differ.sum(axis=0)
            change = np.argmax(count >= count.max() / 2)
            test = {"change": steps[change], **by_step[change], "by_step": by_step}
            result["tests"][f"{high} - {low}"] = test
    return result


# --------------------------------------------------------------------------------------------------
# Is one model better than another?


def permutation_test(gains: ndarray, scenes: ndarray, groups: Groups) -> float:
    """The one-sided p of one network's gains over another, which are given pair by pair.

    Were the two equally good, it would not matter which of them had which result on a scene. So
    swap them at random, scene by scene, and see how often chance gives a gain as large.
    """
    means, shares = by_scene(gains, scenes, groups)
    parts = (means * shares)[means != 0]  # where the two agree, a swap changes nothing
    signs = np.random.default_rng(0).choice([-1, 1], (RESAMPLES, len(parts)))
    as_large = np.sum(signs @ parts >= parts.sum() - 1e-12)  # equal, to within rounding, counts
    # The data as they are count as one more permutation, so p is never 0.
    return (as_large + 1) / (RESAMPLES + 1)


def compare_networks(a: Surprises, b: Surprises, groups: Groups) -> Result:
    """One file against one. Both saw the same scenes, so the scenes are the samples."""
    gains = wins(a.avg) - wins(b.avg)
    return {
        "means": [pair_accuracy(a.avg, groups), pair_accuracy(b.avg, groups)],
        "difference": estimate(gains, a.scenes, groups, worst=-100),
        "p": permutation_test(gains, a.scenes, groups),
    }


def compare(first: Files, second: Files) -> Result:
    """Are the first files more accurate than the second? They all have the same pairs."""
    rows = scores.subsets(first[0].pairs)
    seeds = [summarise(file.pairs) for file in first + second]

    result: Result = {"extent": scores.extent(first[0].pairs)}
    if len(seeds) == 2:
        a, b = seeds
        return result | {"paired": {name: compare_networks(a, b, rows[name]) for name in rows}}

    # Several seeds on a side, as in the paper. Each network's accuracy is one sample.
    result |= {"headline": {}, "paper": {}}
    n = len(first)
    for name, groups in rows.items():
        ours = np.array([pair_accuracy(seed.avg, groups) for seed in seeds])
        papers = np.array([papers_accuracy(seed, groups) for seed in seeds])
        result["headline"][name] = compare_means(ours[:n], ours[n:])
        result["paper"][name] = compare_means(papers[:n], papers[n:])
    return result


# --------------------------------------------------------------------------------------------------
# The command


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("scores", nargs="+", help="scores files, from surprise.py or from any other model")
    add("--vs", nargs="+", default=[], help="scores files to test the first ones against")
    add("--out", type=Path, help="a folder for stats.json and stats.png (default: by the scores)")
    args = parser.parse_args()

    files = scores.load(args.scores + args.vs)
    gc.freeze()  # the lines live to the end, so spare the garbage collector from searching them
    scores.tell_apart(files)
    results: Result = {"files": {}}
    if args.vs:
        sides = files[: len(args.scores)], files[len(args.scores) :]
        for side in sides:
            scores.require_seeds(side)
            name = side[0].path
            if len(side) > 1:
                name += f" and {len(side) - 1} more"
            for file in side:  # files of one name are drawn as seeds
                file.name = name
        scores.cut(files, scores.shared(files))
        results["comparison"] = compare(*sides)

    perturbations = {}
    for file in files:
        file.rows = analyse(file.pairs, scores.subsets(file.pairs))
        result = {"extent": scores.extent(file.pairs), "rows": file.rows}
        if curves := scores.trajectories(file.pairs):
            tests = perturbation_tests(curves, file.pairs[0].possible)
            result["perturbations"] = tests
            perturbations[file.path] = tests
        results["files"][file.path] = result

    # Several files get a suffix, so that no command overwrites another's results.
    suffix = f"-{zlib.crc32(repr([args.scores, args.vs]).encode()):08x}" if len(files) > 1 else ""
    out = args.out or Path(f"{args.scores[0].removesuffix('.jsonl')}-stats{suffix}")

    # Write first and print after, so that the files exist even if no one reads to the end.
    out.mkdir(parents=True, exist_ok=True)
    (out / "stats.json").write_text(json.dumps(results, indent=1, allow_nan=False), "utf-8")
    if len(perturbations) == len(files):
        plots.perturbations(perturbations, out / "stats.png")
    else:
        plots.accuracies(files, out / "stats.png")
    print(f"Wrote every number to {out / 'stats.json'}\n")
    if args.vs:
        tables.comparison(results["comparison"], files)
    else:
        tables.stats(files)
        tables.perturbations(perturbations)


if __name__ == "__main__":
    cli.run(main)
