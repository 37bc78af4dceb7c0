import json
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from conftest import write_lines
from matplotlib.figure import Figure
from test_stats import lines, right_of, run_of, toy, with_checksums

from common import plots


@pytest.fixture
def drawn(monkeypatch):
    """Each figure that is saved, by the name of its file. Its legend must lie within it."""
    figures, save = {}, Figure.savefig

    def record(figure, path):
        save(figure, path, dpi=figure.dpi)
        figures[Path(path).stem] = figure
        assert figure.get_figwidth() <= 12
        for legend in figure.legends:
            assert all(figure.bbox.contains(*xy) for xy in legend.get_window_extent().corners())

    monkeypatch.setattr(Figure, "savefig", record)
    return figures


def labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def heights(figure):
    return [bar.get_height() for bar in figure.axes[0].patches]


def intphys(model, curves):
    names = dict(
        dataset="intphys", model=model, properties=["object permanence"], tags=["occluded"]
    )
    return lines(curves, group="O1", per_scene=2, **names)


@pytest.mark.slow
def test_every_figure_is_drawn_with_the_leaderboards_errors(command, drawn):
    # Scene 0 loses a pair but wins on its sum. Scene 1 wins a pair but loses on its sum.
    write_lines("ours.jsonl", intphys("$ours^", [(1, 9), (3, 2), (4, 5), (8, 6)]))
    for seed in range(2):
        write_lines(
            f"u{seed}.jsonl", intphys("untrained", np.random.default_rng(seed).random((4, 2)))
        )
    write_lines(
        "inflevel.jsonl", right_of(3, 4, dataset="inflevel", model="$ours^", tags=["uncut"])
    )
    command("extras/figures.py", "ours.jsonl", "u0.jsonl", "u1.jsonl", "inflevel.jsonl")
    expected = {"1a", "2a-intphys", "2b", "s6"} | {
        f"{f}-{d}" for f in ("3", "s1", "s4") for d in ("intphys", "inflevel")
    }
    assert {path.stem for path in Path("figures").glob("*.png")} == expected
    errors = json.loads(Path("figures/2b.json").read_text())
    assert errors["relative"]["$ours^, Avg"] == {"O1 occluded": 50}
    assert errors["absolute"]["$ours^, Max"] == {"O1 occluded": pytest.approx(100 * 5 / 16)}
    assert errors["absolute"]["people (test set)"] == {"O1 occluded": 30}
    assert "people on the test set" in drawn["2b"].get_suptitle()
    assert heights(drawn["2a-intphys"])[0] == pytest.approx(50 - heights(drawn["3-intphys"])[-1])


def test_bars_show_the_accuracies(command, drawn):
    seeds = [write_lines(f"{right}.jsonl", right_of(right, 10)) for right in (4, 5, 6)]
    lone = write_lines("lone.jsonl", right_of(9, 10))
    command("extras/figures.py", lone, "--model", "seeds", *seeds)
    assert heights(drawn["1a"]) == pytest.approx([50, 90])
    [whisker] = drawn["1a"].axes[0].collections[0].get_segments()
    assert whisker[:, 1] == pytest.approx([30.4, 69.6])


@pytest.mark.slow
def test_a_folders_files_go_by_their_lines_and_not_by_their_names(command, drawn):
    paths = [
        run_of("a", 1, "copy"),
        run_of("b-c-d", 4, "L"),
        run_of("e", 1, "untrained"),
        run_of("f", 3, "M", skip=5),
        run_of("g", 2, "untrained"),
        run_of("h", 0, "M"),
        write_lines("own.jsonl", [{"format": 1, "video": "v", "contexts": [2], "surprise": [[1]]}]),
    ]
    printed = command("extras/figures.py", *paths)
    found = list(zip(labels(drawn["1a"]), heights(drawn["1a"])))
    assert found == [("L", 100), ("f.jsonl", 75), ("h.jsonl", 0), ("copy", 25), ("untrained", 37.5)]
    assert "own.jsonl has no labelled pairs" in printed and "skip: 2 and 5" in printed
    command("extras/figures.py", "e.jsonl", run_of("i", 3, "untrained", skip=5))
    assert labels(drawn["1a"]) == ["e.jsonl", "i.jsonl"]


def test_models_are_drawn_under_the_first_ones_labels(command, drawn):
    first = write_lines("a.jsonl", right_of(2, 2, tags=["uncut"]))
    command("extras/figures.py", first, write_lines("b.jsonl", right_of(1, 2)))
    assert heights(drawn["s6"]) == [100, 100, 50, 50]


def test_files_of_different_videos_are_drawn_on_those_they_share(command, refusal, drawn):
    whole = write_lines("whole.jsonl", right_of(3, 4, whole=4))
    part = write_lines("part.jsonl", right_of(1, 2))
    assert "only the 2 pairs in all" in command("extras/figures.py", whole, part)
    assert heights(drawn["1a"]) == pytest.approx([100, 50])
    assert "part" in drawn["1a"].axes[0].get_xticklabels()[0].get_text()
    other = write_lines("other.jsonl", right_of(1, 2, group="other"))
    assert "no pair in common" in refusal("extras/figures.py", whole, other)


def test_emergence_is_each_propertys_accuracy_in_the_order_of_the_steps(command, refusal, drawn):
    def file(name, step, *right, model="run", **more):
        made = [line | {"step": step, "whole": 100} | more for line in toy(model, *right)]
        return write_lines(f"{name}.jsonl", made)

    paths = [file("a", 1000, 8, 10, 10), file("b", 0, 5, 4, 6), file("c", 200, 6, 9, 7)]
    command("extras/figures.py", "--emergence", *paths)
    [plot] = drawn["emergence"].axes
    assert labels(drawn["emergence"]) == ["gravity", "shape", "overall"]
    assert list(plot.lines[0].get_xdata()) == [0, 200, 1000]
    curves = [line.get_ydata() for line in plot.lines[:3]]
    np.testing.assert_allclose(curves, [[50, 60, 80], [50, 80, 100], [50, 70, 90]])
    assert "30 of its 100 pairs" in drawn["emergence"].get_suptitle()
    for other, cause in [
        (file("d", 5, 1, 1, 1, model="another"), "model: run and another"),
        (file("e", None, 1, 1, 1), "got [1000, 0, 200, None]"),
        (file("f", 200, 1, 1, 1), 'a "step" of its own'),
        (file("g", 5, 1, 1, 1, run="an earlier one"), "run: None and an earlier one"),
    ]:
        assert cause in refusal("extras/figures.py", "--emergence", *paths, other)
    assert "two files or more" in refusal("extras/figures.py", "--emergence", paths[0])


def test_minutes_are_those_of_each_runs_own_log(command, refusal, drawn):
    def run(name, seconds, *rights):
        log = [{"step": step, "seconds": seconds} for step in (10, 20, 30, 40)]
        write_lines(f"{name}/log.jsonl", log)
        files = [right_of(right, 10, model=name, step=20 * i) for i, right in enumerate(rights, 1)]
        paths = [write_lines(f"{name}/{i}.jsonl", made) for i, made in enumerate(files)]
        return ["--model", name, *paths]

    copy = write_lines("copy.jsonl", right_of(4, 10, model="copy"))
    words = ["extras/figures.py", "--minutes", copy, *run("a", 30, 6, 9), *run("b", 90, 5, 7)]
    command(*words)
    curves = [line.get_xydata() for line in drawn["minutes"].axes[0].lines[:3]]
    expected = [[[1, 60], [2, 90]], [[3, 50], [6, 70]], [[0, 40], [6, 40]]]
    np.testing.assert_allclose(curves, expected)
    assert labels(drawn["minutes"]) == ["a", "b", "copy"]

    assert "a curve is one run" in refusal(*words[:6], "b/1.jsonl")
    write_lines("a/log.jsonl", [{"step": 10}])  # as version 0.2 wrote it
    assert 'a/log.jsonl: not a training log with "seconds"' in refusal(*words)


@pytest.mark.slow
def test_noise_is_each_models_mean_over_seeds_at_each_level(command, refusal, drawn):
    def file(weights, noise, right, videos=""):
        made = right_of(right, 10, dataset="toy", settings={"weights": weights, "noise": noise})
        name = f"{weights}-{noise}-{right}.jsonl"
        return write_lines(name, with_checksums(made, videos or noise))

    latent = [file("a", 0.5, 6), file("a", 0.0, 10), file("b", 0.5, 7), file("b", 0.0, 9)]
    pixels = [file("c", 0.0, 9), file("c", 0.5, 4)]
    models = ["--model", "latent", *latent, "--model", "pixels", *pixels]
    assert "settings" not in command("extras/figures.py", "--noise", *models)
    [plot] = drawn["noise"].axes
    curves = [line.get_xydata() for line in plot.lines[:2]]
    np.testing.assert_allclose(curves, [[[0, 95], [0.5, 65]], [[0, 90], [0.5, 40]]])
    lowest = plot.collections[0].get_paths()[0].vertices[:, 1].min()
    assert lowest == pytest.approx(65 - 1.96 * np.std([60, 70], ddof=1))

    assert "same weights" in refusal("extras/figures.py", "--noise", *models, file("c", 0.5, 5))
    elsewhere = file("d", 0.5, 5, videos="toy-dev")
    assert "no pair in common" in refusal("extras/figures.py", "--noise", *models, elsewhere)
    assert "two levels" in refusal("extras/figures.py", "--noise", pixels[0])
    command("extras/figures.py", *models)  # without --noise, each level is a data set
    assert sorted(heights(drawn["1a"])) == pytest.approx([40, 65, 90, 95])


def test_the_figure_of_stats_tells_visible_from_occluded(command, drawn):
    videos = intphys("ours", [(1, 2), (1, 2), (1, 2), (2, 1)])
    for video in videos[:4]:
        video["tags"] = ["visible"]
    command("stats.py", write_lines("s.jsonl", videos))
    panels = {plot.get_title(): plot.patches[0].get_height() for plot in drawn["stats"].axes}
    assert panels == {"all": 75, "visible": 100, "occluded": 50}


def test_the_figure_of_stats_holds_many_long_names(command, drawn):
    name = "runs/a-long-name-for-a-run-with-many-flags/seed"
    paths = [write_lines(f"{i}.jsonl", toy(f"{name}{i}", i, 10, 8)) for i in range(8)]
    command("stats.py", *paths)
    assert len(labels(drawn["stats"])) == 8
    assert heights(drawn["stats"])[9:12] == pytest.approx([30, 90, 60])


@pytest.mark.parametrize("windows", [1, 3, 80])
def test_a_video_and_a_pair_are_drawn_with_their_minimum_over_contexts(drawn, windows):
    curves = np.random.default_rng(0).random((2, 6, windows))
    spans = [[2 * i, 2 * i + 15] for i in range(windows)]
    shared = {"video": "v", "contexts": [4, 6, 8, 10, 12, 14], "spans": spans}
    videos = [shared | {"surprise": each.tolist()} for each in curves]
    pictures = [np.zeros((9, 16, 3), np.uint8)] * 8
    plots.surprise(videos, [pictures, pictures], "frame", "Right", Path("pair.png"))
    found = [line.get_ydata() for line in drawn["pair"].axes[-1].lines]
    np.testing.assert_allclose(found, curves.min(axis=1))
    assert drawn["pair"].get_suptitle() == "Right"
    plots.surprise(videos[:1], [pictures], "frame", "v", Path("curve.png"))
    found = [line.get_ydata() for line in drawn["curve"].axes[-1].lines]
    np.testing.assert_allclose(found, [*curves[0], curves[0].min(axis=0)])


@pytest.mark.parametrize("size", [0, 2])
def test_a_pairs_gap_is_drawn_where_and_when_it_is(drawn, size):
    line = {"contexts": [2], "spans": [[0, 15]], "surprise": [[1]]}
    frames = np.zeros((4, 20, 30, 3), np.uint8)
    gaps = np.zeros((4, 2, 3))
    gaps[2, 0, 1] = size
    heat = plots.Heat(gaps, frames, [0.5, 1, 1.5, 2])
    plots.surprise([line, line], [frames, frames], "seconds", "", Path("pair.png"), heat)
    _, _, where, when = drawn["pair"].axes  # one window makes no curve
    assert [bar.get_height() for bar in when.patches] == pytest.approx([0, 0, size / 6, 0])
    assert [text.get_text() for text in when.get_xticklabels()] == ["0.5", "1", "1.5", "2"]
    for screen, gap in zip(where.child_axes, gaps, strict=True):
        frame, overlay = screen.images
        assert overlay.get_extent() == frame.get_extent()
        np.testing.assert_array_equal(overlay.get_array()[..., 3] > 0, gap > 0)


def test_drawing_leaves_matplotlibs_settings_and_backend_alone(command):
    with matplotlib.rc_context({"text.parse_math": True, "font.size": 7}):
        before = dict(dict.items(matplotlib.rcParams))  # without making it choose a backend
        command("stats.py", write_lines("s.jsonl", right_of(1, 2)))
        with pytest.raises(ZeroDivisionError), plots.drawing(Path("never.png")):
            raise ZeroDivisionError
        assert dict(dict.items(matplotlib.rcParams)) == before


def test_probes_are_drawn_with_the_untrained_baseline(drawn):
    true = np.arange(6.0).reshape(3, 2)
    untrained = {"linear": -true, "mlp": 0 * true}
    shown = {"x": {"true": true, "linear": true, "mlp": true, "untrained": untrained}, "y": {}}
    fit = {"linear": {"r": 1}, "mlp": {"r": 1, "linear_only": True}}
    results = {
        "x": fit | {"untrained": {"linear": {"r": -1}, "mlp": {"r": 0, "linear_only": True}}},
        "y": {},
    }
    plots.probes(results, shown, Path("probe.png"))
    linear, mlp = drawn["probe"].axes
    assert labels(drawn["probe"]) == ["untrained", "trained"]
    assert sorted(linear.collections[0].get_offsets().tolist()) == [[i, -i] for i in range(6)]
    assert linear.get_title().endswith("linear: r = 1.00 (-1.00)")
    assert mlp.get_title().endswith("mlp: r = 1.00 (0.00)\nnever beat linear")


@pytest.mark.slow
def test_a_training_log_is_drawn(command, refusal, drawn):
    command("train.py", "--steps", 3, "--batch", 2)
    command("extras/figures.py", "--log", "runs/toy/log.jsonl")
    assert Path("runs/toy/figures/training.png").exists()
    for plot in drawn["training"].axes:
        assert np.isfinite(plot.lines[0].get_ydata()).sum() == 3
    assert "not a training log" in refusal("extras/figures.py", "--log", "runs/toy/checkpoint.pt")


def test_the_picture_of_masks_shows_a_future_that_begins_between_two_time_steps(command, drawn):
    command("extras/figures.py", "--masks")
    [row] = [plot for plot in drawn["masks"].axes if plot.get_ylabel() == "future"]
    steps = [screen.images[0].get_array() for screen in row.child_axes]
    assert all((step == step[0, 0]).all() for step in steps) and (steps[0] != steps[-1]).any()
