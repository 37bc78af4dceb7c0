import json
from pathlib import Path

import numpy as np
import pytest
from conftest import save_tiny, write_lines
from PIL import Image
from test_stats import lines, right_of

from extras import figures, paper_figures, training_figures


def intphys(model, curves):
    labels = dict(
        dataset="intphys", model=model, properties=["object permanence"], tags=["occluded"]
    )
    return lines(curves, group="O1", per_scene=2, **labels)


def test_every_figure_is_drawn_with_the_leaderboards_errors(command):
    # Scene 0 loses a pair but wins on its sum. Scene 1 wins a pair but loses on its sum.
    write_lines("ours.jsonl", intphys("$ours^", [(1, 9), (3, 2), (4, 5), (8, 6)]))
    for seed in range(2):
        write_lines(
            f"u{seed}.jsonl", intphys("untrained", np.random.default_rng(seed).random((4, 2)))
        )
    write_lines(
        "inflevel.jsonl", right_of(3, 4, dataset="inflevel", model="$ours^", tags=["uncut"])
    )
    printed = command("extras/figures.py", "ours.jsonl", "u0.jsonl", "u1.jsonl", "inflevel.jsonl")
    expected = {"1a", "2a-intphys", "2b", "s6"} | {
        f"{f}-{d}" for f in ("3", "s1", "s4") for d in ("intphys", "inflevel")
    }
    assert {path.stem for path in Path("figures").glob("*.png")} == expected
    errors = json.loads(Path("figures/2b.json").read_text())
    assert errors["relative"]["$ours^, Avg"] == {"O1 occluded": 50}
    assert errors["absolute"]["$ours^, Max"] == {"O1 occluded": pytest.approx(100 * 5 / 16)}
    assert errors["absolute"]["people (test set)"] == {"O1 occluded": 30} and "test set" in printed


def test_bars_show_the_accuracies():
    seeds = [write_lines(f"{right}.jsonl", right_of(right, 10)) for right in (4, 5, 6)]
    sets = figures.gather([write_lines("lone.jsonl", right_of(9, 10))], [["seeds", *seeds]])
    assert [
        bar.get_height() for bar in paper_figures.figure_1a(sets).axes[0].patches
    ] == pytest.approx([50, 90])
    assert paper_figures.headline(sets["pairs"]["seeds"], "overall") == pytest.approx(
        (50, 30.4, 69.6)
    )


def test_a_folders_files_sort_themselves():
    def file(name, model, skip=2, **labels):
        made = right_of(1, 2, model=model, settings={"skip": skip, "weights": name}, **labels)
        return write_lines(f"{name}.jsonl", made)

    paths = [file("d-copy", "copy"), file("d-skip5", "L", 5), file("d-skip5-u0", "untrained", 5)]
    paths += [
        file("d-u0", "untrained"),
        file("d-u1", "untrained"),
        file("d", "L", tags=["visible"]),
    ]
    paths.append(
        write_lines("own.jsonl", [{"format": 1, "video": "v", "contexts": [2], "surprise": [[1]]}])
    )
    models = figures.gather(paths, [])["pairs"]
    expected = [
        ("L", 1),
        ("d-skip5.jsonl", 1),
        ("copy", 1),
        ("untrained", 2),
        ("d-skip5-u0.jsonl", 1),
    ]
    assert [(name, len(seeds)) for name, seeds in models.items()] == expected
    assert "overall, visible" in models["copy"][0].rows


def test_files_of_different_videos_are_drawn_on_those_they_share(refusal, capsys):
    whole, part = (
        write_lines("whole.jsonl", right_of(3, 4, whole=4)),
        write_lines("part.jsonl", right_of(1, 2)),
    )
    plot = paper_figures.figure_1a(figures.gather([whole, part], [])).axes[0]
    assert [bar.get_height() for bar in plot.patches] == pytest.approx([100, 50])
    assert (
        "only the 2 pairs" in capsys.readouterr().out
        and "part" in plot.get_xticklabels()[0].get_text()
    )
    other = write_lines("other.jsonl", right_of(1, 2, group="other"))
    assert "no pair in common" in refusal("extras/figures.py", whole, other)


def test_a_training_log_is_drawn(command, refusal):
    command("train.py", "--steps", 3, "--batch", 2)
    command("extras/figures.py", "--log", "runs/toy/log.jsonl")
    assert Path("runs/toy/figures/training.png").exists()
    for plot in training_figures.training_curves(Path("runs/toy/log.jsonl")).axes:
        assert np.isfinite(plot.lines[0].get_ydata()).sum() == 3
    assert "not a training log" in refusal("extras/figures.py", "--log", "runs/toy/checkpoint.pt")


def test_the_picture_of_masks_shows_a_future_that_begins_between_two_time_steps(command):
    assert "masks.png" in command("extras/figures.py", "--masks")
    steps = [plot.images[0].get_array() for plot in training_figures.four_masks().axes[-8:]]
    assert all((step == step[0, 0]).all() for step in steps) and (steps[0] != steps[-1]).any()


def test_the_animation_has_every_frame_of_its_scenes(command):
    command("extras/figures.py", "--animate", save_tiny("checkpoint.pt"), "--out", "out")
    assert Image.open("out/surprise.gif").n_frames == 3 * 16
