import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import scipy.stats
from conftest import ROOT, write_lines
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import stats
from common import scores, tables


def lines(curves, group="g", per_scene=1, **labels):
    """`curves` is [pair][possible, impossible], each a number or [context][window]."""
    made = []
    for i, pair in enumerate(curves):
        for possible, curve in zip((True, False), pair):
            curve = np.atleast_2d(curve)
            names = dict(
                video=f"{group}/{i}/{possible}",
                scene=f"{group}/{i // per_scene}",
                pair=f"{group}/{i}",
            )
            numbers = dict(
                contexts=list(range(2, 2 * len(curve) + 1, 2)), starts=list(range(curve.shape[1]))
            )
            line = dict(format=1, **names, possible=possible, group=group, properties=[], **numbers)
            made.append(line | labels | {"surprise": curve.tolist()})
    return made


def right_of(right, count, **labels):
    return lines([(0, 1)] * right + [(1, 0)] * (count - right), **labels)


@pytest.fixture
def results(command, monkeypatch):
    """What stats.py writes and prints. Its figure is built, but to save time it is not rendered."""
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: None)

    def run(*args):
        printed = command("stats.py", *args, "--out", "out")
        assert "nan" not in printed.lower().split()
        return json.loads(Path("out/stats.json").read_text()) | {
            "printed": " ".join(printed.split())
        }

    return run


@pytest.fixture
def rows(results):
    return lambda made: results(write_lines("s.jsonl", made))["files"]["s.jsonl"]["rows"]


def sample(mean, sd, count):
    values = np.arange(count) - (count - 1) / 2
    return mean + sd * values / values.std()  # the paper prints population SDs


@pytest.mark.parametrize(
    "trained, untrained, df, t, p, g, low, high",
    [
        ((85.7, 7.6), (51.4, 1.0), 4.0, 8.9, 4.19e-4, 9.0, 6.3, 11.7),
        ((86.3, 6.2), (51.2, 1.2), 4.1, 11.3, 1.61e-4, 11.0, 7.8, 14.2),
        ((83.7, 7.8), (51.7, 1.2), 4.0, 8.1, 5.96e-4, 8.1, 5.7, 10.6),
        ((70.7, 7.8), (54.1, 5.9), 5.0, 4.0, 5.10e-3, 2.4, 1.2, 3.6),
        ((65.0, 6.1), (55.0, 5.0), 5.2, 3.0, 1.36e-2, 1.8, 0.7, 2.9),
        ((98.1, 3.0), (58.4, 10.5), 21.4, 14.0, 1.48e-12, 3.9, 2.4, 5.3),
        ((74.9, 2.4), (55.3, 4.3), 10.3, 12.6, 6.83e-8, 4.5, 2.9, 6.1),
        ((62.0, 2.4), (54.3, 4.2), 10.1, 5.1, 2.36e-4, 1.8, 0.7, 2.9),
        ((72.1, 2.9), (52.5, 3.5), 6.8, 11.9, 4.46e-6, 5.4, 3.6, 7.1),
    ],
)
def test_the_papers_nine_welch_tests(trained, untrained, df, t, p, g, low, high):
    """Its inputs are rounded to 0.1, so each result must lie among those that they allow."""
    corners = np.array(np.meshgrid(*[[-0.05, 0.05]] * 4)).reshape(4, -1).T + [*trained, *untrained]
    allowed = [
        stats.compare_means(sample(*corner[:2], 5), sample(*corner[2:], 20)) for corner in corners
    ]
    found = np.array([[r["df"], r["t"], r["p"], *r["g"].values()] for r in allowed])
    printed, rounding = (
        np.array([df, t, p, g, low, high]),
        np.array([0.05, 0.05, p / 200, 0.05, 0.05, 0.05]),
    )
    assert (found.min(0) - rounding <= printed).all() and (printed <= found.max(0) + rounding).all()


def test_each_statistic_agrees_with_scipy(rows):
    curves = np.random.default_rng(0).normal(size=(60, 2, 3, 7)) + np.array([0, 0.3])[:, None, None]
    row = rows(lines(curves))["overall"]
    for how, reduce in [("avg", np.mean), ("max", np.max)]:
        good, bad = reduce(curves.min(axis=2), axis=-1).T
        assert row[how]["accuracy"]["value"] == pytest.approx(100 * np.mean(bad > good))
        assert row[how]["auroc"]["value"] == pytest.approx(
            scipy.stats.mannwhitneyu(bad, good).statistic / 36
        )
        for name, theirs in [
            ("relative_surprise", scipy.stats.ttest_rel(bad, good, alternative="greater")),
            (
                "single_videos",
                scipy.stats.ttest_ind(bad, good, equal_var=False, alternative="greater"),
            ),
        ]:
            ours = row[how][name]
            assert (ours["t"], ours["df"], ours["p"]) == pytest.approx(
                (theirs.statistic, theirs.df, theirs.pvalue)
            )
        area = lambda bad, good: 100 * np.mean(bad[:, None] > good)  # noqa: E731
        plain = scipy.stats.bootstrap((bad, good), area, paired=True, method="percentile", rng=0)
        assert (row[how]["auroc"]["low"], row[how]["auroc"]["high"]) == pytest.approx(
            plain.confidence_interval, abs=2.5
        )
    means = curves.mean(axis=-1)
    assert list(row["by_context"].values()) == pytest.approx(
        100 * (means[:, 1] > means[:, 0]).mean(axis=0)
    )


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=12))
def test_auroc_with_ties_is_mann_and_whitneys_u(pairs):
    surprise, groups = np.array(pairs, dtype=float), [np.arange(len(pairs))]
    good, bad = surprise.T
    u = scipy.stats.mannwhitneyu(bad, good, method="asymptotic").statistic
    area = stats.estimate(stats.auroc(surprise, groups), groups[0], groups)
    assert area["value"] == pytest.approx(100 * u / len(pairs) ** 2)
    assert -1e-9 <= area["low"] <= area["value"] + 1e-9 <= area["high"] + 2e-9 <= 100 + 1e-8


@pytest.mark.parametrize("right", [0, 21, 29, 30])
def test_intervals_are_exact_for_coin_flips_and_count_scenes(rows, right):
    exact = scipy.stats.binomtest(right, 30).proportion_ci()
    for made in [right_of(right, 30), right_of(4 * right, 120, per_scene=4)]:
        found = rows(made)["overall"]["avg"]["accuracy"]
        assert (found["low"], found["high"]) == pytest.approx(100 * np.array(exact), abs=1.5)


def test_a_constant_scorer_gets_half(rows):
    row = rows(lines([(0.3, 0.3)] * 20))["overall"]
    assert [
        row[how][what]["value"] for how in ("avg", "max") for what in ("accuracy", "auroc")
    ] == [50] * 4
    assert row["paper"] == 0 and row["avg"]["relative_surprise"]["note"] == "no variance"


def test_the_paper_picks_each_groups_best_context_and_the_headline_does_not(rows):
    first_knows, second_knows = ([[3], [2]], [[4], [1]]), ([[2], [3]], [[1], [4]])
    table = rows(lines([first_knows] * 2, "a", tags=["uncut"]) + lines([second_knows] * 2, "b"))
    assert (table["overall"]["avg"]["accuracy"]["value"], table["overall"]["paper"]) == (0, 100)
    assert (
        table["overall"]["by_context"] == {"2": 50, "4": 50}
        and table["group a, uncut"]["relabelled"] == 0
    )


def test_properties_and_the_whole_are_plain_means_over_groups(rows):
    big = right_of(10, 10, group="big", properties=["gravity", "support"], tags=["visible"])
    table = rows(big + right_of(1, 2, group="small", properties=["gravity"], tags=["occluded"]))
    expected = {
        "overall": 75,
        "gravity": 75,
        "support": 100,
        "overall, occluded": 50,
        "group small": 50,
    }
    assert {name: table[name]["avg"]["accuracy"]["value"] for name in expected} == expected


def test_several_files_a_side_get_welchs_test(results):
    sides = [[18, 19, 16], [10, 12, 9, 11]]
    a, b = (
        [write_lines(f"{n}.jsonl", right_of(n, 20, properties=["gravity"])) for n in side]
        for side in sides
    )
    found = results(*a, "--vs", *b)["comparison"]["headline"]["gravity"]
    theirs = scipy.stats.ttest_ind(*sides, equal_var=False, alternative="greater")
    assert (found["t"], found["df"], found["p"]) == pytest.approx(
        (theirs.statistic, theirs.df, theirs.pvalue)
    )
    lone = results(a[0], "--vs", *b)
    assert lone["printed"].count("(lone run: Student's)") == 4
    lone = lone["comparison"]["headline"]["gravity"]
    # A lone run is one more draw, which is Student's test with a side of one.
    student = scipy.stats.ttest_ind([18], sides[1], alternative="greater")
    assert (lone["df"], lone["p"]) == pytest.approx((student.df, student.pvalue))
    assert "Student's" in lone["note"] and "note" not in found
    turned = results(*b, "--vs", a[0])["comparison"]["headline"]["gravity"]
    assert turned["p"] == pytest.approx(1 - student.pvalue)


def test_one_file_a_side_gets_a_paired_bootstrap(results):
    a, b = (
        write_lines("a.jsonl", right_of(60, 100)),
        write_lines("b.jsonl", right_of(50, 100)[::-1]),
    )
    found = results(a, "--vs", b)
    assert "compares two networks, not two recipes" in found["printed"]
    found = found["comparison"]["paired"]["overall"]
    shares = np.random.default_rng(0).dirichlet(
        [10, 90, 1], 99_999
    )  # gains, ties and the unseen scene
    expected = [
        10,
        np.quantile(shares @ [100, 0, -100], 0.025),
        np.quantile(shares @ [100, 0, 100], 0.975),
    ]
    assert (
        list(found["difference"].values()) == pytest.approx(expected, abs=0.6)
        and found["p"] < 0.004
    )


@pytest.mark.parametrize("gains, losses", [(1, 0), (3, 0), (8, 3), (2, 5)])
def test_the_paired_p_is_the_sign_tests(results, gains, losses):
    ties = [(0, 1)] * 30
    a = write_lines("a.jsonl", lines([(0, 1)] * gains + [(1, 0)] * losses + ties))
    b = write_lines("b.jsonl", lines([(1, 0)] * gains + [(0, 1)] * losses + ties))
    exact = scipy.stats.binomtest(gains, gains + losses, alternative="greater").pvalue
    assert results(a, "--vs", b)["comparison"]["paired"]["overall"]["p"] == pytest.approx(
        exact, abs=0.03
    )


def test_a_tiny_group_widens_the_interval_of_the_mean_over_groups(rows):
    table = rows(right_of(200, 200, group="big") + right_of(2, 2, group="small"))
    assert table["overall"]["avg"]["accuracy"]["low"] < 70


def test_awkward_comparisons_get_plain_statements(results, refusal):
    a, b, c, d = (write_lines(f"{name}.jsonl", right_of(5, 5)) for name in "abcd")
    assert "no variance on either side" in results(a, b, "--vs", c, d)["printed"]
    assert results(a, "--vs", b)["comparison"]["paired"]["overall"]["p"] == 1
    few = write_lines("few.jsonl", right_of(1, 5, dataset="grasp", whole=2048.0))
    three = results(few, a, "--vs", b)
    assert (
        "g" not in three["comparison"]["headline"]["overall"]
        and "a part of grasp: 5 of its 2,048 pairs" in three["printed"]
    )
    assert (
        "only the 3 pairs in all"
        in results(a, "--vs", write_lines("part.jsonl", right_of(1, 3)))["printed"]
    )
    other = write_lines("other.jsonl", right_of(1, 1, group="other"))
    assert "cover different videos" in results(a, other)["printed"]
    assert "no pair in common" in refusal("stats.py", a, "--vs", other)
    assert "named twice" in refusal("stats.py", a, "--vs", a)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"possible": "false"}, 'line 2 needs a "possible" of type bool'),
        ({"possible": True}, "needs one possible video and one impossible"),
        ({"pair": "alone"}, "needs one possible video and one impossible"),
        (
            {"surprise": [[float("nan")]]},
            'line 2 needs a "surprise" with an equally long row of finite',
        ),
        ({"surprise": [[1], [1, 2]]}, "equally long row"),
        ({"contexts": [8]}, "differ in contexts"),
        ({"tags": "occluded"}, '"tags" of type list'),
        ({"format": 2}, "format 1"),
        ({"surprise": [["0,5"]]}, "row of finite numbers"),
        ({"contexts": ["2"]}, "each number in"),
        ({"contexts": 2}, "each number in"),
        ({"settings": "skip 2"}, '"settings" of type dict'),
        ({"step": "10"}, '"step" of type Number'),
        ({"model": "another"}, "mixes two models"),
    ],
)
def test_a_bad_line_is_named(refusal, change, cause):
    made = right_of(2, 2)
    made[1] |= change
    line = refusal("stats.py", write_lines("s.jsonl", made))
    assert "s.jsonl" in line and cause in line


def test_users_text_is_not_taken_for_markup(command):
    made = right_of(1, 2, properties=[r"$\nosuchsymbol$"])
    paths = write_lines("_$a^$.jsonl", made), write_lines("b.jsonl", made)
    assert "nosuchsymbol" in command("stats.py", *paths, "--out", "out")
    assert Path("out/stats.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_as_a_process_bad_input_is_one_line_and_a_failure():
    Path("s.jsonl").write_text('{"format": 1, "vid')
    done = subprocess.run(
        [sys.executable, ROOT / "stats.py", "s.jsonl"], capture_output=True, text=True
    )
    assert (
        done.returncode == 1
        and done.stderr.count("\n") == 1
        and "s.jsonl: line 1 is not JSON" in done.stderr
    )


# ---- What the tests claim ------------------------------------------------------------------------


def test_surprise_is_tested_by_scene_and_the_papers_way_is_labelled(results):
    curves = np.random.default_rng(0).normal(size=(40, 2)) + [0, 0.3]
    found = results(write_lines("s.jsonl", lines(curves, per_scene=2)))
    ours = found["files"]["s.jsonl"]["rows"]["overall"]["avg"]["by_scene"]
    good, bad = curves.reshape(20, 2, 2).mean(axis=1).T
    paired = scipy.stats.ttest_rel(bad, good, alternative="greater")
    single = scipy.stats.ttest_ind(bad, good, equal_var=False, alternative="greater")
    assert ours["relative_surprise"]["p"] == pytest.approx(paired.pvalue)
    assert ours["single_videos"]["p"] == pytest.approx(single.pvalue)
    assert f"by scene: t(19) = {paired.statistic:.1f}" in found["printed"]
    assert "by pair, as in the paper: t(39)" in found["printed"]


@pytest.mark.parametrize("dataset, scenes", [("inflevel", 10), ("another", 30)])
def test_inflevels_three_cameras_are_one_scene(rows, dataset, scenes):
    made = right_of(21, 30, dataset=dataset)
    for number, line in enumerate(made):
        event, camera = divmod(number // 2, 3)
        name = f"{['center', 'left', 'right'][camera]}__gravity__cup__ball{event}__ui.mp4"
        line["scene"] = f"gravity/{name}"
    row = rows(made)["overall"]
    exact = scipy.stats.binomtest(7 * scenes // 10, scenes).proportion_ci()
    assert row["scenes"] == scenes
    assert row["avg"]["accuracy"]["low"] == pytest.approx(100 * exact.low, abs=2)


def rate(trial, count):
    """How often a test finds an effect at the 5% level, in seeded trials that have none."""
    rng = np.random.default_rng(0)
    return np.mean([trial(rng).get("p", 1) < 0.05 for _ in range(count)])


@pytest.mark.parametrize("sizes", [(1, 20), (20, 1), (1, 3), (5, 5), (5, 20)])
def test_seeds_of_one_recipe_differ_one_time_in_twenty(sizes):
    def trial(rng):
        return stats.compare_means(*(rng.binomial(200, 0.7, size) / 2 for size in sizes))

    assert 0.035 < rate(trial, 3000) < 0.065


@pytest.mark.parametrize("test", ["relative_surprise", "single_videos"])
def test_pairs_that_share_a_scene_fool_the_papers_test_and_not_ours(test):
    scenes = np.arange(30).repeat(3)

    def surprise(rng):
        return rng.normal(size=(30, 2))[scenes] + 0.5 * rng.normal(size=(90, 2))

    def by_scene(rng):
        return stats.surprise_tests(stats.scene_means(surprise(rng), scenes, np.arange(90)))[test]

    assert 0.035 < rate(by_scene, 2000) < 0.065
    assert rate(lambda rng: stats.surprise_tests(surprise(rng))[test], 500) > 0.1


def test_equal_networks_and_true_accuracies_are_rejected_no_more_than_claimed():
    scenes = np.arange(60).repeat(2)
    groups = [np.arange(40), np.arange(40, 120)]

    def network(rng):
        surprise = rng.normal(size=(60, 2))[scenes] + 0.3 * rng.normal(size=(120, 2))
        return stats.Surprises(surprise, surprise, {}, scenes)

    rng = np.random.default_rng(0)
    found, missed = [], []
    for _ in range(400):
        a, b = network(rng), network(rng)
        found.append(stats.compare_networks(a, b, groups))
        area = stats.estimate(stats.auroc(a.avg, groups), scenes, groups)
        missed.append(not area["low"] <= 50 <= area["high"])
    assert 0.02 < np.mean([row["p"] < 0.05 for row in found]) < 0.075
    differences = [row["difference"] for row in found]
    assert 0.005 < np.mean([not one["low"] <= 0 <= one["high"] for one in differences]) < 0.07
    assert 0.005 < np.mean(missed) < 0.07


def coverage(sizes, accuracy, trials, per_scene=1):
    """How often the interval of one network, and that of two equal ones' gap, holds the truth."""
    scenes = np.arange(sum(sizes)).repeat(per_scene)
    groups = np.split(np.arange(len(scenes)), per_scene * np.cumsum(sizes)[:-1])
    rng = np.random.default_rng(0)
    held = []
    for _ in range(trials):
        a, b = (rng.random((2, sum(sizes))) < accuracy / 100)[:, scenes].astype(float)
        one = stats.estimate(a, scenes, groups)
        gap = stats.estimate(a - b, scenes, groups, worst=-100)
        held.append([one["low"] <= accuracy <= one["high"], gap["low"] <= 0 <= gap["high"]])
    return 100 * np.mean(held, axis=0)


@pytest.mark.parametrize("groups, accuracy", [(100, 50), (33, 90)])
def test_intervals_hold_the_truth_when_groups_are_small(groups, accuracy):
    assert all(93 <= held <= 99 for held in coverage([100 // groups] * groups, accuracy, 400))


@pytest.mark.slow
@pytest.mark.parametrize("accuracy", [50, 90])
@pytest.mark.parametrize(
    "sizes, per_scene",
    [([100 // groups] * groups, 1) for groups in (100, 50, 33, 20, 10, 5, 2, 1)] + [([10] * 10, 2)],
)
def test_intervals_hold_the_truth_for_every_shape(sizes, per_scene, accuracy):
    assert all(93 <= held <= 99 for held in coverage(sizes, accuracy, 1500, per_scene))


def test_the_same_pairs_have_the_same_intervals_in_one_group_and_in_twenty():
    surprise = np.random.default_rng(0).random((20, 2))
    scenes = np.arange(20)
    together, apart = [scenes], np.split(scenes, 20)
    expected = stats.estimate(stats.wins(surprise), scenes, together)
    assert stats.estimate(stats.wins(surprise), scenes, apart) == pytest.approx(expected)
    # In a group of one pair, AUROC asks what pair accuracy does.
    assert stats.estimate(stats.auroc(surprise, apart), scenes, apart) == pytest.approx(expected)


@pytest.mark.parametrize("scenes", [1, 2, 4])
def test_a_few_scenes_claim_little_however_many_pairs_they_have(scenes):
    numbers = np.arange(scenes).repeat(50)
    for won in (np.ones(len(numbers)), np.arange(len(numbers)) % 2):
        found = stats.estimate(won, numbers, [np.arange(len(numbers))])
        assert found["low"] < 50 and found["high"] - found["low"] > 50


def test_a_perturbation_that_does_nothing_is_found_one_time_in_twenty():
    def trial(rng):
        untouched, physical = rng.normal(size=(20, 3)) + rng.normal(size=(2, 20, 3))
        physical[:, 0] = untouched[:, 0]
        curves = {"untouched": untouched, "physical": physical}
        return stats.perturbation_tests(curves, {"starts": [0, 1, 2]})["tests"][
            "physical - untouched"
        ]

    assert 0.035 < rate(trial, 2000) < 0.065


# ---- A name is not the thing ---------------------------------------------------------------------


def with_checksums(made, of):
    return [line | {"checksum": f"{of} {line['video']}"} for line in made]


def test_videos_whose_checksums_disagree_are_different_videos(results, refusal):
    toy = write_lines("toy.jsonl", with_checksums(right_of(4, 4), "toy"))
    dev = write_lines("dev.jsonl", with_checksums(right_of(2, 4), "dev"))
    bare = write_lines("bare.jsonl", right_of(2, 4))
    assert "no pair in common" in refusal("stats.py", toy, "--vs", dev)
    assert "no pair in common" in refusal("stats.py", bare, "--vs", toy, dev)
    assert "cover different videos" in results(bare, toy, dev)["printed"]
    assert "cover different videos" not in results(bare, toy)["printed"]
    assert results(toy, "--vs", bare)["comparison"]["extent"] == "4 pairs"

    edited = with_checksums(right_of(2, 4), "toy")
    edited[0]["checksum"] = "a possible video, edited"
    found = results(toy, "--vs", write_lines("edited.jsonl", edited))
    assert found["comparison"]["paired"]["overall"]["means"] == pytest.approx([100, 100 / 3])
    assert "only the 3 pairs in all" in found["printed"]
    assert found["files"][toy]["extent"] == "3 pairs"  # so that the figure shows what was compared


def test_a_file_is_one_model_by_its_weights_and_not_by_its_name(rows, refusal):
    def halves(**second):
        first = {"model": "runs/a", "settings": {"weights": "a", "skip": 2}}
        return right_of(2, 2, **first) + right_of(0, 2, group="h", **first | second)

    assert rows(halves(model="runs/renamed"))["overall"]["pairs"] == 4
    for settings, cause in [
        ({"weights": "b", "skip": 2}, "weights: a and b"),
        ({"weights": "a", "skip": 5}, "skip: 2 and 5"),
        ({}, "weights: a and None"),
    ]:
        line = refusal("stats.py", write_lines("s.jsonl", halves(settings=settings)))
        assert "s.jsonl: mixes two models" in line and cause in line


def run_of(name, right=3, model=None, step=None, **settings):
    labels = {"model": model or name, "step": step}
    made = right_of(right, 4, **labels, settings={"weights": name, "skip": 2} | settings)
    return write_lines(f"{name}.jsonl", made)


@pytest.mark.parametrize(
    "intruder, cause",
    [
        ({"model": "untrained"}, "baseline: None and untrained"),
        ({"model": "copy"}, "baseline: None and copy"),
        ({"model": "copy-latents"}, "baseline: None and copy-latents"),
        ({"skip": 5}, "skip: 2 and 5"),
        ({"weights": "seed0"}, "the same weights"),
        ({"model": "seed0", "step": 50}, "two steps of one run"),
    ],
)
def test_what_is_globbed_in_among_seeds_is_refused(refusal, intruder, cause):
    seeds = [run_of("seed0", step=100), run_of("seed1", step=100), run_of("other", **intruder)]
    line = refusal("stats.py", *seeds, "--vs", run_of("b"))
    assert "seed0.jsonl and other.jsonl" in line and cause in line
    assert cause in refusal("stats.py", run_of("b"), "--vs", *seeds)
    assert cause in refusal("extras/figures.py", "--model", "ours", *seeds)


def test_different_settings_on_two_sides_are_said(results):
    untrained = [run_of(f"u{seed}", seed, "untrained", skip=5) for seed in range(3)]
    said = "scored with different settings: a.jsonl and u0.jsonl differ in skip: 2 and 5."
    assert said in results(run_of("a"), "--vs", *untrained)["printed"]
    assert said in results(run_of("a"), *untrained)["printed"]
    assert "settings" not in results(run_of("a"), "--vs", run_of("b"))["printed"]


@pytest.mark.parametrize("other", ["visual", "gravity"])
def test_a_users_group_named_physical_counts_in_overall(results, other):
    made = lines([(0, 1)] * 2, "physical") + lines([(5, 4), (3, 4)], other)
    write_lines("s.jsonl", [line | {"scene": line["scene"][-1]} for line in made])
    found = results("s.jsonl")["files"]["s.jsonl"]
    assert found["rows"]["overall"]["avg"]["accuracy"]["value"] == 75
    assert "perturbations" not in found


def test_two_perturbations_of_the_same_trajectories_are_never_pooled(results):
    untouched = [[1, 1]]
    made = lines([(untouched, [[1, 2]]), (untouched, [[1, 4]])], "visual")
    made += lines([(untouched, [[1, 6]]), (untouched, [[1, 10]])], "physical")
    found = results(write_lines("s.jsonl", [line | {"scene": line["scene"][-1]} for line in made]))
    test = found["files"]["s.jsonl"]["perturbations"]["tests"]["physical - visual"]
    assert (test["change"], test["mean"]) == (1, 5) and "overall" not in found["printed"]


def test_a_lone_group_named_physical_is_a_perturbation_test_unless_of_own_videos(results):
    made = lines([([[1, 1]], [[1, 3]]), ([[1, 1]], [[1, 5]])], "physical")
    found = results(write_lines("s.jsonl", made))["files"]["s.jsonl"]
    assert found["perturbations"]["tests"]["physical - untouched"]["mean"] == 3
    own = results(write_lines("s.jsonl", with_checksums(made, "own")))["files"]["s.jsonl"]
    assert "perturbations" not in own and own["rows"]["overall"]["pairs"] == 2


def test_a_number_among_the_tags_is_a_name(rows):
    assert rows(right_of(2, 2, properties=["gravity"], tags=[1]))["gravity, 1"]["pairs"] == 2


def test_a_property_named_overall_does_not_displace_that_row(rows):
    table = rows(right_of(2, 2, properties=["overall"]) + right_of(0, 2, group="h"))
    assert table["overall"]["avg"]["accuracy"]["value"] == 50


def test_a_file_that_windows_saved_is_read_right_or_refused(refusal):
    made = right_of(3, 4, properties=["solidité"])
    text = "".join(json.dumps(line, ensure_ascii=False) + "\r\n" for line in made) + "\r\n"
    for encoding in ("utf-8-sig", "utf-16"):
        Path("s.jsonl").write_bytes(text.encode(encoding))
        assert scores.read("s.jsonl") == made
    Path("s.jsonl").write_bytes(text.encode("cp1252"))
    assert "s.jsonl: is not text in UTF-8" in refusal("stats.py", "s.jsonl")


@pytest.mark.parametrize("unlabelled", [0, 1])
def test_a_file_that_pandas_saved_is_the_same_file(unlabelled):
    made = right_of(3, 4, model="7", step=20, whole=9, settings={"weights": "a", "fps": 16 / 3})
    for number, line in enumerate(made):
        line |= {"video": str(number), "pair": str(number // 2), "scene": "1", "group": "2"}
    made[1]["tags"] = ["occluded"]
    shared = {key: made[0][key] for key in ("format", "contexts", "starts", "surprise")}
    made += [shared | {"video": "99"}] * unlabelled
    frame = pandas.read_json(write_lines("s.jsonl", made), lines=True)
    frame.to_json("saved.jsonl", orient="records", lines=True)
    assert '"pair":0' in Path("saved.jsonl").read_text()

    ours, saved = files = scores.load(["s.jsonl", "saved.jsonl"])
    assert not scores.unlike(files) and scores.shared(files) == set("0123")
    for before, after in zip(ours.pairs, saved.pairs):
        assert [line | {"settings": 0} for line in before] == [
            line | {"settings": 0} for line in after
        ]


def test_a_stopped_file_is_called_a_part_above_every_table(results, capsys):
    made = right_of(1, 2, whole=2) + right_of(2, 2, group="added later", whole=9)
    part = "a part of the set: 4 of its 9 pairs"
    a, b = write_lines("a.jsonl", made), write_lines("b.jsonl", made)
    tables.accuracies(scores.pair_up(made, a), {"overall": 75})
    printed = [capsys.readouterr().out]
    printed += [results(*words)["printed"] for words in ([a], [a, b], [a, "--vs", b])]
    assert all(part in text.partition("overall")[0] for text in printed)


@pytest.mark.slow
def test_the_files_are_written_even_if_no_one_reads_the_output():
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-u", ROOT / "stats.py", write_lines("s.jsonl", right_of(1, 2))]
    subprocess.run(words, stdout=writer, stderr=subprocess.DEVNULL)
    os.close(writer)
    assert {path.name for path in Path("s-stats").iterdir()} == {"stats.json", "stats.png"}


# ---- What is printed -----------------------------------------------------------------------------


def toy(model, gravity, visible, occluded):
    """Gravity is only ever visible. The arguments are how many of 10 pairs are right."""
    made = []
    for name, tag, right in [
        ("gravity", "visible", gravity),
        ("shape", "visible", visible),
        ("shape", "occluded", occluded),
    ]:
        some = right_of(right, 10, group=f"{name}/{tag}", model=model)
        made += [line | {"group": name, "properties": [name], "tags": [tag]} for line in some]
    return made


def printed_rows(printed):
    return [row.split() for row in printed.splitlines()]


def test_the_demos_table_has_a_row_a_property_and_the_baselines_by_name(command):
    models = {"runs/toy": (6, 10, 8), "untrained": (5, 4, 6), "copy": (3, 7, 2)}
    paths = [write_lines(f"{i}.jsonl", toy(m, *models[m])) for i, m in enumerate(models)]
    printed = command("stats.py", *paths)
    table = printed_rows(printed)
    assert list(models) in table and ["visible", "occluded"] * 3 in table
    assert [row for row in table if row[:1] in (["gravity"], ["shape"], ["overall,"])] == [
        ["gravity", "60.0", "50.0", "30.0"],
        ["shape", "100.0", "80.0", "40.0", "60.0", "70.0", "20.0"],
    ]
    assert ["runs/toy", "30", "75.0"] in [row[:3] for row in table]
    assert "chance is 50" in printed and max(map(len, printed.splitlines())) <= 100


def test_overall_is_split_by_condition_only_where_both_average_the_same_groups(capsys):
    def body(made):
        pairs = scores.pair_up(made, "s.jsonl")
        surprise, subsets = stats.summarise(pairs).avg, scores.subsets(pairs)
        tables.accuracies(pairs, {n: stats.pair_accuracy(surprise, subsets[n]) for n in subsets})
        return printed_rows(capsys.readouterr().out.split("Pair accuracy")[1].strip())

    made = toy("m", 6, 10, 8)
    assert body(made)[-1] == ["overall", "75.0"]
    assert body(made[20:])[-1] == ["overall", "100.0", "80.0", "90.0"]


def test_one_file_gets_what_a_paper_would_print(command):
    made = lines(np.random.default_rng(0).random((9, 2)), tags=["uncut"], properties=["gravity"])
    printed = command("stats.py", write_lines("s.jsonl", made + toy(None, 6, 10, 8)))
    assert printed.count("p = ") + printed.count("p < ") == 2
    assert ["shape", "100.0", "80.0", "90.0"] in printed_rows(printed)
    assert ["shape", "20", "90.0"] in [row[:3] for row in printed_rows(printed)]
    assert ["overall,", "uncut", "9"] in [row[:3] for row in printed_rows(printed)]


@pytest.mark.filterwarnings("ignore:Precision loss")
def test_seeds_that_all_score_the_same_still_get_welchs_own_test():
    a, b = np.full(5, 100.0), np.random.default_rng(0).normal(50, 4, 20)
    ours = stats.compare_means(a, b)
    theirs = scipy.stats.ttest_ind(a, b, equal_var=False, alternative="greater")
    assert (ours["t"], ours["df"]) == pytest.approx((theirs.statistic, theirs.df))
    # Cohen's d is Student's t, without the sizes of the samples.
    d = scipy.stats.ttest_ind(a, b).statistic * (1 / 5 + 1 / 20) ** 0.5
    assert ours["g"]["value"] == pytest.approx(d * (1 - 3 / (4 * 25 - 9))) and "note" not in ours


def test_an_mlp_that_is_only_the_linear_probe_is_marked(capsys):
    fit = {"mse": 0.25, "r": 0.5}
    helped = {"linear": fit, "mlp": {"mse": 0.125, "r": 0.75, "linear_only": False}}
    tables.probes({"x": helped})
    assert "never beat" not in capsys.readouterr().out
    tables.probes(
        {"x": helped | {"untrained": {"linear": fit, "mlp": fit | {"linear_only": True}}}}
    )
    printed = capsys.readouterr().out
    assert "untrained 0.250 0.500 0.250 0.500 (the MLP never beat" in " ".join(printed.split())


def test_one_stray_scene_does_not_move_the_test_to_before_the_perturbation():
    untouched = np.random.default_rng(0).random((9, 4))
    physical = untouched + [0, 0, 1, 1]
    physical[0, 0] += 0.01
    result = stats.perturbation_tests(
        {"untouched": untouched, "physical": physical}, {"starts": [0, 5, 10, 15]}
    )
    assert result["tests"]["physical - untouched"]["change"] == 10
