"""The toy test, through the commands."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import read_lines

import model
from data import clips, testsets


def test_the_test_has_100_pairs_a_condition_from_seeds_of_its_own():
    tests = {name: list(testsets.toy_test(seed, 0)) for name, seed in testsets.TOYS.items()}
    assert len(tests["toy"]) == 15 * 100 * 2
    toy, dev = ({video.source.bodies.tobytes() for video in videos} for videos in tests.values())
    assert not toy & dev
    assert not set(testsets.TOYS.values()) & {clips.WORLDS, clips.SUBSET, clips.NOISE}


def test_the_noise_is_the_flags_and_is_recorded(command, refusal):
    usual = ["surprise.py", "--copy", "--scenes", 1, "--contexts", 2, "--window", 4]
    for level in (0, 0.5, 1):
        command(*usual, "--noise", level, "--out", level)
    command(*usual, "--out", "default")
    clean, usual_level, noisy = (read_lines(str(level)) for level in (0, 0.5, 1))
    assert read_lines("default") == usual_level and noisy[0]["settings"]["noise"] == 1
    # The two videos of a pair begin alike, but for their noise, which is most of what changes.
    (a, ab), (noisy_a, noisy_ab) = (
        [line["surprise"][0][0] for line in f[:2]] for f in (clean, noisy)
    )
    assert a == ab < 0.05 < min(noisy_a, noisy_ab) and abs(noisy_a - noisy_ab) > 1e-4
    assert "from 0 to 3" in refusal(*usual, "--noise", -1)
    assert "for the toy test alone" in refusal("surprise.py", "--data", "intphys", "--noise", 1)


def accuracies(command, scores):
    command("stats.py", scores, "--out", "stats")
    rows = json.loads(Path("stats/stats.json").read_text())["files"][scores]["rows"]
    return {name: row["avg"]["accuracy"]["value"] for name, row in rows.items()}


@pytest.mark.slow
def test_copying_the_last_frame_learns_nothing_from_occluded_scenes(command):
    command("surprise.py", "--data", "toy-dev", "--copy", "--noise", 0, "--out", "clean")
    assert 45 <= accuracies(command, "clean")["overall, occluded"] <= 55
    command("surprise.py", "--data", "toy-dev", "--copy", "--out", "noisy")
    assert accuracies(command, "noisy")["overall, occluded"] < 60


@pytest.mark.slow
def test_a_little_training_brings_surprise_at_the_impossible(command, monkeypatch):
    monkeypatch.setitem(model.SIZES, "toy", replace(model.SIZES["toy-small"], frames=8))
    command("train.py", "--steps", 400, "--dtype", "float32")
    test, found = ["--data", "toy-dev", "--scenes", 150, "--window", 8, "--contexts", 4], {}
    for name, flags in [("trained", []), ("untrained", ["--untrained", 0])]:
        command("surprise.py", *test, "--out", name, *flags)
        rows = accuracies(command, name)
        found[name] = np.mean([rows["continuity, visible"], rows["colour, visible"]])
    assert found["trained"] > 85 and found["untrained"] < 65
