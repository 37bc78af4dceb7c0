"""The toy test, through the commands."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from conftest import read_lines, save_tiny
from PIL import Image

import model
from data import clips, testsets
from extras import animation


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


def test_a_pair_is_shown_with_the_commands_verdict(command, refusal):
    save_tiny("runs/toy/checkpoint.pt", name="toy")
    command("surprise.py", "--scenes", 1, "--out", "s.jsonl")
    possible, impossible = (
        np.min(line["surprise"], 0).mean() for line in read_lines("s.jsonl")[2:]
    )
    printed = command("extras/show.py", "--pair", "permanence/visible/00/B", "--out", ".")
    assert f"The verdict is {'right' if impossible > possible else 'wrong'}" in printed
    assert Image.open("toy-permanence_visible_00_B.gif").n_frames == 16
    assert Image.open("toy-permanence_visible_00_B.png").width > 1000
    assert "has no pair named x; its first is" in refusal("extras/show.py", "--pair", "x")
    assert "conditions.png" in command("extras/show.py", "--sheet")


def test_the_decoder_gives_back_the_frames_where_the_targets_are_the_pixels():
    net = model.VJEPA(replace(model.SIZES["toy"], target="raw-pixels"))
    video = next(testsets.toy_test(1002, noise=1)).film(30)
    patches, _ = model.tokenise(torch.from_numpy(video)[None], net.config)
    decoded = animation.decode(patches[0], animation.fit_decoder(net), net.config)
    assert np.abs(decoded.astype(int) - video).max() <= 2


def accuracies(command, scores):
    command("stats.py", scores, "--out", "stats")
    rows = json.loads(Path("stats/stats.json").read_text())["files"][scores]["rows"]
    return {name: row["avg"]["accuracy"]["value"] for name, row in rows.items()}


def test_copying_the_last_frame_learns_nothing_from_occluded_scenes(command):
    command("surprise.py", "--data", "toy-dev", "--copy", "--noise", 0, "--out", "clean")
    assert 45 <= accuracies(command, "clean")["overall, occluded"] <= 55
    command("surprise.py", "--data", "toy-dev", "--copy", "--out", "noisy")
    assert accuracies(command, "noisy")["overall, occluded"] < 60


def test_a_little_training_brings_surprise_at_the_impossible(command, monkeypatch):
    monkeypatch.setitem(model.SIZES, "toy", replace(model.SIZES["toy-small"], frames=8))
    command("train.py", "--steps", 400, "--dtype", "float32")
    test, found = ["--data", "toy-dev", "--scenes", 150, "--window", 8, "--contexts", 4], {}
    for name, flags in [("trained", []), ("untrained", ["--untrained", 0])]:
        command("surprise.py", *test, "--out", name, *flags)
        rows = accuracies(command, name)
        found[name] = np.mean([rows["continuity, visible"], rows["colour, visible"]])
    assert found["trained"] > 85 and found["untrained"] < 65
