"""Files that a released version wrote must open in every later one, and give the same values."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, read_lines
from matplotlib.figure import Figure

import model
from extras import figures

FROZEN = ROOT / "tests/frozen"
VALUES = json.loads((FROZEN / "values.json").read_text())


@pytest.fixture(autouse=True)
def copies(in_scratch_folder):
    shutil.copytree(FROZEN, ".", dirs_exist_ok=True)


@pytest.fixture
def scored(command):
    def run(checkpoint):
        flags = ["--data", "videos/0.mkv", "--skip", 1, "--out", "s.jsonl"]
        command("surprise.py", "--checkpoint", checkpoint, *flags)
        [line] = read_lines("s.jsonl")
        return line

    return run


@pytest.mark.parametrize("name", ["finished", "unfinished", "muon", "pixels", "converted"])
def test_checkpoints_give_their_surprise_under_their_fingerprint(scored, name):
    line, then = scored(name), VALUES["surprise"][name]
    np.testing.assert_allclose(line["surprise"], then["curves"], atol=1e-5)
    assert line["settings"]["weights"] == then["weights"]


RUN = ["--data", "videos", "--batch", 2, "--steps", 4, "--workers", 0, "--dtype", "float32"]


def test_a_stopped_run_ends_as_it_would_have(command, scored, monkeypatch):
    monkeypatch.setitem(model.SIZES, "B", model.load("unfinished").config)
    command("train.py", "--size", "B", *RUN, "--out", "unfinished")
    log = read_lines("unfinished/log.jsonl")
    assert log[:2] == read_lines(FROZEN / "unfinished/log.jsonl")
    losses = [row["loss"] for row in read_lines("finished/log.jsonl")]
    assert [row["loss"] for row in log] == pytest.approx(losses, abs=1e-4)
    expected = VALUES["surprise"]["finished"]["curves"]
    np.testing.assert_allclose(scored("unfinished")["surprise"], expected, atol=1e-4)


def test_a_run_of_an_earlier_toy_recipe_is_left_alone_and_can_be_trained_further(command, refusal):
    assert "holds another run" in refusal("train.py", *RUN, "--out", "muon")
    command("train.py", "--init", "muon", *RUN, "--lr", 1e-9, "--out", "further")
    torch.testing.assert_close(
        *(model.load(run).encoder.state_dict() for run in ("further", "muon"))
    )


@pytest.mark.parametrize("name", ["pairs", "grasp", "toy"])
def test_scores_give_their_statistics(command, name):
    command("stats.py", f"{name}.jsonl", "--out", "out")
    rows = json.loads(Path("out/stats.json").read_text())["files"][f"{name}.jsonl"]["rows"]
    for title, expected in VALUES["stats"][name].items():
        row = rows[title]
        estimates = [row["avg"]["accuracy"], row["max"]["accuracy"], row["avg"]["auroc"]]
        found = [row["pairs"], *(estimate["value"] for estimate in estimates), row["paper"]]
        assert found == pytest.approx(expected)


def test_a_benchmarks_unfinished_scores_are_completed(command):
    rows = Path("grasp.jsonl").read_text().splitlines(keepends=True)
    Path("cut.jsonl").write_text("".join(rows[:2]))
    flags = ["--data", "grasp", "--root", "level2", "--skip", 1, "--out", "cut.jsonl"]
    command("surprise.py", "--checkpoint", "finished", *flags)
    assert Path("cut.jsonl").read_text().startswith("".join(rows[:2]))
    for now, then in zip(read_lines("cut.jsonl"), read_lines("grasp.jsonl"), strict=True):
        np.testing.assert_allclose(now.pop("surprise"), then.pop("surprise"), atol=1e-5)
        assert then.pop("settings").items() <= now.pop("settings").items()
        assert then.items() <= now.items()


def test_a_leworldmodel_gives_its_surprise_and_its_latents(command):
    flags = ["--data", ROOT / "tests/episodes/tworoom_swm011.h5", "--checkpoint", "lewm"]
    command("extras/lewm.py", "surprise", *flags, "--out", "s.jsonl")
    for line, expected in zip(read_lines("s.jsonl"), VALUES["lewm"], strict=True):
        np.testing.assert_allclose(line["surprise"], expected, atol=1e-5)
    command("extras/lewm.py", "latents", *flags, "--out", "again.npz")
    with np.load("again.npz") as now, np.load("latents.npz") as then:
        for name in ("z", "episode", "agent position"):
            np.testing.assert_allclose(now[name], then[name], atol=1e-5)


def test_latents_give_their_linear_probe(command):
    command("probe.py", "--latents", "latents.npz", "--out", "out")
    now = json.loads(Path("out/probe.json").read_text())["agent position"]
    then = VALUES["probe"]["agent position"]
    assert (now["episodes"], now["rows"]) == (then["episodes"], then["rows"])
    assert now["linear"] == pytest.approx(then["linear"], rel=1e-3)
    assert now["untrained"]["linear"] == pytest.approx(then["untrained"]["linear"], rel=1e-3)


def test_a_log_is_drawn_with_its_losses(monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: drawn.append(figure))
    figures.training_curves("finished/log.jsonl", Path("training.png"))
    [figure] = drawn
    assert figure.axes[0].lines[0].get_ydata()[:2] == pytest.approx([1.1430547, 0.9553962])


# ---- Version 0.2 ---------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "run, data, whole",
    [("unfinished", "toy", "finished/log"), ("on-videos", "videos", "on-videos/whole-log")],
)
def test_a_stopped_toy_run_ends_as_it_would_have(command, monkeypatch, run, data, whole):
    monkeypatch.setitem(model.SIZES, "toy", model.load("0.2/finished").config)
    command("train.py", *RUN, "--data", data, "--out", f"0.2/{run}")
    now, then = (read_lines(f"0.2/{log}.jsonl") for log in (f"{run}/log", whole))
    assert [row["loss"] for row in now] == pytest.approx([row["loss"] for row in then], abs=1e-4)


@pytest.mark.parametrize(
    "name, flags, kept",
    [
        ("toy", ["--scenes", 2], 4),
        ("pairs", ["--data", "../pairs", "--skip", 1], 2),
        ("alone", ["--data", "../videos/0.mkv", "--skip", 1], 1),
    ],
)
def test_scores_are_completed_with_the_same_keys_and_values(
    command, monkeypatch, name, flags, kept
):
    monkeypatch.chdir("0.2")
    rows = Path(f"{name}.jsonl").read_text().splitlines(keepends=True)
    Path("cut.jsonl").write_text("".join(rows[:kept]))
    command("surprise.py", "--checkpoint", "finished", *flags, "--out", "cut.jsonl")
    for now, then in zip(read_lines("cut.jsonl"), read_lines(f"{name}.jsonl"), strict=True):
        np.testing.assert_allclose(now.pop("surprise"), then.pop("surprise"), atol=1e-5)
        assert then.items() <= now.items()


def test_kept_weights_are_those_of_the_stopped_run():
    kept, stopped = model.load("0.2/finished/step2.pt"), model.load("0.2/unfinished")
    torch.testing.assert_close(kept.state_dict(), stopped.state_dict(), atol=0, rtol=0)


def test_a_small_leworldmodel_gives_its_surprise_and_its_latents(command):
    flags = ["--data", ROOT / "tests/episodes/tworoom_swm011.h5", "--checkpoint", "0.2/lewm"]
    command("extras/lewm.py", "surprise", *flags, "--out", "s.jsonl")
    for now, then in zip(read_lines("s.jsonl"), read_lines("0.2/lewm.jsonl"), strict=True):
        np.testing.assert_allclose(now["surprise"], then["surprise"], atol=1e-5)
        assert now["settings"] == then["settings"]
    command("extras/lewm.py", "latents", *flags, "--out", "again.npz")
    with np.load("again.npz") as now, np.load("0.2/latents.npz") as then:
        assert set(now) == set(then)
        np.testing.assert_allclose(now["z"], then["z"], atol=1e-5)


def test_names_are_stored_with_forward_slashes_so_that_files_of_any_system_pair_up(command):
    flags = ["--data", "pairs", "--skip", 1, "--checkpoint", Path("0.2/finished"), "--untrained", 0]
    command("surprise.py", *flags, "--out", "here.jsonl")
    assert "\\" not in Path("here.jsonl").read_text()
    assert "On 2 pairs" in command("stats.py", "0.2/pairs.jsonl", "--vs", "here.jsonl")
