import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from conftest import ROOT, write_lines
from hypothesis import given
from hypothesis import strategies as st

import stats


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
def results(command):
    def run(*args):
        printed = command("stats.py", *args, "--out", "out")
        assert "nan" not in printed.lower()
        assert Path("out/stats.png").read_bytes().startswith(b"\x89PNG")
        return json.loads(Path("out/stats.json").read_text()) | {"printed": printed}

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
    """Its inputs are rounded to 0.1, so each printed result must lie among those that they allow."""
    corners = np.array(np.meshgrid(*[[-0.05, 0.05]] * 4)).reshape(4, -1).T + [*trained, *untrained]
    allowed = [stats.welch(sample(*corner[:2], 5), sample(*corner[2:], 20)) for corner in corners]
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


@given(
    st.lists(
        st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(1, 3)), min_size=1, max_size=12
    )
)
def test_weighted_auroc_with_ties_is_that_of_repeated_pairs(pairs):
    good, bad, weights = np.array(pairs, dtype=float).T
    repeats = weights.astype(int)
    u = scipy.stats.mannwhitneyu(
        bad.repeat(repeats), good.repeat(repeats), method="asymptotic"
    ).statistic
    assert stats.auroc(good, bad, weights[:, None])[0] == pytest.approx(u / weights.sum() ** 2)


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
    lone = results(a[0], "--vs", *b)["comparison"]["headline"]["gravity"]
    assert lone["p"] == pytest.approx(
        scipy.stats.ttest_1samp(sides[1], 18, alternative="less").pvalue
    )
    assert lone["note"] == "no variance on the first side"


def test_one_file_a_side_gets_a_paired_bootstrap(results):
    a, b = (
        write_lines("a.jsonl", right_of(60, 100)),
        write_lines("b.jsonl", right_of(50, 100)[::-1]),
    )
    found = results(a, "--vs", b)["comparison"]["paired"]["overall"]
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
    few = write_lines("few.jsonl", right_of(1, 5, dataset="grasp", whole=2048))
    three = results(few, a, "--vs", b)
    assert (
        "g" not in three["comparison"]["headline"]["overall"]
        and "a part of grasp" in three["printed"]
    )
    assert (
        "only 3 of their 5 pairs"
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
        ({"possible": True}, "it needs one possible video and one impossible"),
        ({"pair": "alone"}, "it needs one possible video and one impossible"),
        ({"surprise": [[float("nan")]]}, "line 2 has a surprise that is not a finite"),
        ({"surprise": [[1], [1, 2]]}, "equally long row"),
        ({"contexts": [8]}, "other contexts"),
        ({"tags": "occluded"}, "list of names"),
        ({"format": 2}, "format 1"),
    ],
)
def test_a_bad_line_is_named(refusal, change, cause):
    made = right_of(2, 2)
    made[1] |= change
    line = refusal("stats.py", write_lines("s.jsonl", made))
    assert "s.jsonl" in line and cause in line


def test_users_text_is_not_taken_for_markup(results):
    made = right_of(1, 2, properties=[r"$\nosuchsymbol$"])
    assert (
        "nosuchsymbol"
        in results(write_lines("_$a^$.jsonl", made), write_lines("b.jsonl", made))["printed"]
    )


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
