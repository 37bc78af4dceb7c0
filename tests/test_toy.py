import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng

import model
from data import clips, testsets, toy
from data.toy import CUT, OBJECTS


def stage(*objects, wall=toy.AWAY):
    """A floor, perhaps a wall on it, and squares of side 8, each given as (x, y, vx)."""
    world = toy.draw(default_rng(0), 1)
    world["x"] = toy.AWAY + 300 * np.arange(9)
    world["x"][0, 6], world["x"][0, toy.WALL], world["y"][0, toy.WALL] = 16, wall, 26.25
    for i, (x, y, vx) in enumerate(objects):
        world[0, i] = (x, y, vx, 0, 4, 4, toy.SQUARE, 0)
    return toy.simulate(world, 12)[0]


def test_things_fall_and_land():
    fall = stage((5, 10, 1))[:, 0]
    assert fall["y"] == pytest.approx(
        [min(10 + 0.2 * t * (t + 1), 27) for t in range(12)], abs=1e-4
    )
    assert fall["x"] == pytest.approx(5 + np.arange(12))


def test_things_bounce_off_walls_and_hand_on_their_speed():
    assert stage((10, 27, 2), wall=20)["x"][:6, 0] == pytest.approx([10, 12, 14, 14, 12, 10])
    assert stage((4, 27, 2), (15, 27, 0))["x"][:4, :2].T.tolist() == [
        [4, 6, 7, 7],
        [15, 15, 16, 18],
    ]


@given(st.integers(0, 9999))
def test_training_clips_are_possible(seed):
    history = toy.simulate(toy.draw(default_rng(seed), 24), 16)
    objects = history[:, :, OBJECTS]
    for name in ("w", "shape", "hue"):
        assert (objects[name] == objects[name][:, :1]).all()
    assert (
        np.abs(np.diff(objects["x"], axis=1)).max() < 1.91
        and (np.diff(objects["y"], axis=1) >= 0).all()
    )
    solids = history[:, :, toy.SOLIDS].reshape(-1, 8)
    depth = -np.maximum(toy.gaps(solids, "x", "w"), toy.gaps(solids, "y", "h"))
    others = ~np.eye(4, 8, dtype=bool) & (np.abs(solids["x"][:, OBJECTS, None] - 16) < 20)
    assert depth[others].max() < 0.05


@pytest.mark.parametrize("resolution", [30, 64, 224])
def test_a_ball_has_its_area_and_place_at_any_resolution(resolution):
    history = stage((11.3, 12.6, 0))[None, :1]
    history["shape"][..., 0] = toy.BALL
    cover = (
        toy.render(history, resolution)[0, 0, : resolution * 3 // 4, :, 0].numpy() - 16.0
    ) / 230
    pixel = 32 / resolution
    assert cover.sum() * pixel**2 == pytest.approx(np.pi * 16, rel=0.02)
    assert (cover.sum(0) @ (np.arange(resolution) + 0.5)) / cover.sum() * pixel == pytest.approx(
        11.3, abs=0.05
    )


@pytest.mark.parametrize("law, occluded", toy.CONDITIONS)
def test_quadruplets_are_matched(law, occluded):
    scenes = toy.quadruplets(default_rng(5), 20, law, occluded)
    a, ab, b, ba = toy.render(scenes.reshape(80, toy.FRAMES, 9), 30).unflatten(0, (20, 4)).unbind(1)
    for possible, impossible in [(a, ab), (b, ba)]:
        differs = (possible.int() - impossible).abs().flatten(2).amax(2)
        assert not differs[:, :CUT].any() and (differs[:, CUT:16].amax(1) > 100).all()
        if occluded:  # the splice itself is out of sight
            assert not differs[:, CUT].any()
    if law not in ("gravity", "support", "solidity"):  # where A and B have the same scenery
        assert torch.equal(ab[:, CUT:], b[:, CUT:]) and torch.equal(ba[:, CUT:], a[:, CUT:])
    assert (scenes[:, 1, CUT:, OBJECTS] == scenes[:, 2, CUT:, OBJECTS]).all()
    if law in ("gravity", "support", "solidity", "inertia"):  # no jump: only the motion goes wrong
        hero = scenes[:, :, :, 3]
        assert np.abs(np.diff(hero["x"])).max() < 1.91 and np.diff(hero["y"]).min() > -0.01
        assert np.diff(hero["y"])[:, :, CUT - 1].max() < (4.1 if law == "gravity" else 0.5)


def test_the_test_has_100_pairs_a_condition_from_seeds_of_its_own():
    tests = {name: list(testsets.toy_test(seed)) for name, seed in testsets.TOYS.items()}
    assert len(tests["toy"]) == 15 * 100 * 2
    assert not {one.checksum for one in tests["toy"]} & {one.checksum for one in tests["toy-dev"]}
    assert not set(testsets.TOYS.values()) & {clips.WORLDS, clips.SUBSET}


def accuracies(command, scores):
    command("stats.py", scores, "--out", "stats")
    rows = json.loads(Path("stats/stats.json").read_text())["files"][scores]["rows"]
    return {name: row["avg"]["accuracy"]["value"] for name, row in rows.items()}


def test_copying_the_last_frame_learns_nothing_from_occluded_scenes(command):
    command("surprise.py", "--data", "toy-dev", "--copy", "--out", "copy")
    assert 45 <= accuracies(command, "copy")["overall, occluded"] <= 55


def test_a_little_training_brings_surprise_at_the_impossible(command, monkeypatch):
    monkeypatch.setitem(model.SIZES, "toy", replace(model.SIZES["toy-small"], frames=8))
    command("train.py", "--steps", 400, "--dtype", "float32")
    test, found = ["--data", "toy-dev", "--scenes", 150, "--window", 8, "--contexts", 4], {}
    for name, flags in [("trained", []), ("untrained", ["--untrained", 0])]:
        command("surprise.py", *test, "--out", name, *flags)
        rows = accuracies(command, name)
        found[name] = np.mean([rows["continuity, visible"], rows["colour, visible"]])
    assert found["trained"] > 85 and found["untrained"] < 65
