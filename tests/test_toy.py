"""The toy's world and its test's scenes, against things worked out by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.random import default_rng

from data import toy, toy_events
from data.toy import AWAY, OBJECTS
from data.toy_events import CONDITIONS, CUT, FRAMES, HERO

A, AB, B, BA = range(4)


def on_the_floor(*objects, wall=AWAY):
    """12 frames of a floor, perhaps a wall on it, and squares of side 8 given as (x, y, vx, vy)."""
    world = toy.bare(default_rng(0), 1)
    world["x"] = AWAY + 300 * np.arange(9)
    world["x"][0, 6] = 16
    world["x"][0, toy.WALL], world["y"][0, toy.WALL] = wall, 26.25
    for i, motion in enumerate(objects):
        world[0, i] = (*motion, 4, 4, toy.SQUARE, 0)
    return toy.simulate(world, 12)[0]


def test_things_fall_and_land():
    fall = on_the_floor((5, 10, 1, 0))[:, 0]
    expected = [min(10 + 0.2 * t * (t + 1), 27) for t in range(12)]
    assert fall["y"] == pytest.approx(expected, abs=1e-4)
    assert fall["x"] == pytest.approx(5 + np.arange(12))


def test_a_tossed_thing_rises_and_comes_back():
    heights = 27 - on_the_floor((5, 27, 0, -2))["y"][:, 0]
    assert heights == pytest.approx([0, 1.6, 2.8, 3.6, 4, 4, 3.6, 2.8, 1.6, 0, 0, 0], abs=1e-4)


def test_things_bounce_off_walls_and_hand_on_their_speed():
    bounce = on_the_floor((10, 27, 2, 0), wall=20)
    assert bounce["x"][:6, 0] == pytest.approx([10, 12, 14, 14, 12, 10])
    knock = on_the_floor((4, 27, 2, 0), (15, 27, 0, 0))
    assert knock["x"][:4, :2].T.tolist() == [[4, 6, 7, 7], [15, 15, 16, 18]]


@settings(deadline=None)
@given(st.integers(0, 9999))
def test_training_clips_are_possible(seed):
    history = toy.simulate(toy.draw(default_rng(seed), 24), 16)
    objects = history[:, :, OBJECTS]
    for name in ("w", "shape", "hue"):
        assert (objects[name] == objects[name][:, :1]).all()
    assert np.abs(np.diff(objects["x"], axis=1)).max() < 1.91

    # Nothing gathers speed faster than gravity gives it, and nothing turns round to rise.
    vy = objects["vy"]
    rising = vy[:, 1:] < 0
    assert np.diff(vy, axis=1).max() < 0.41
    assert np.diff(vy, axis=1)[rising] == pytest.approx(0.4, abs=1e-4)

    solids = history[:, :, toy.SOLIDS].reshape(-1, 8)
    depth = -np.maximum(toy.gaps(solids, "x", "w"), toy.gaps(solids, "y", "h"))
    in_view = np.abs(solids["x"][:, OBJECTS, None] - 16) < 20
    assert depth[in_view & ~toy.ITSELF].max() < 0.05


def test_training_shows_each_kind_of_event_in_view_after_the_shortest_context():
    objects = toy.simulate(toy.draw(default_rng(0), 1000), 16)[:, 5:, OBJECTS]
    before, after = objects[:, :-1], objects[:, 1:]
    events = {
        "leaves an edge": (before["vy"] == 0) & (after["vy"] > 0),
        "falls fast": after["vy"] > 3,
        "rises": after["vy"] < 0,
        "bounces": before["vx"] * after["vx"] < 0,
        "is knocked away": (before["vx"] == 0) & (after["vx"] != 0),
    }
    in_view = np.abs(after["x"] - 16) < 16
    for name, happens in events.items():
        assert (happens & in_view).any(axis=(1, 2)).mean() > 0.05, name


@pytest.mark.parametrize("resolution", [30, 64, 224])
def test_a_ball_has_its_area_and_place_at_any_resolution(resolution):
    history = on_the_floor((11.3, 12.6, 0, 0))[None, :1]
    history["shape"][..., 0] = toy.BALL
    red = toy.render(history, resolution)[0, 0, : resolution * 3 // 4, :, 0].numpy()
    cover = (red - 16.0) / 230
    pixel = 32 / resolution
    centres = (np.arange(resolution) + 0.5) * pixel
    assert cover.sum() * pixel**2 == pytest.approx(np.pi * 16, rel=0.02)
    assert cover.sum(axis=0) @ centres / cover.sum() == pytest.approx(11.3, abs=0.05)


def test_no_noise_changes_nothing():
    video = torch.randint(256, (4, 30, 30, 3), dtype=torch.uint8)
    assert torch.equal(toy.add_noise(video, 0, default_rng(0)), video)


@pytest.mark.parametrize("strength", [0.5, 1.0])
def test_noise_has_its_size_and_is_new_in_every_frame(strength):
    video = torch.full((4000, 9, 9, 3), 100, dtype=torch.uint8)
    corner = toy.add_noise(video, strength, default_rng(0))[:, 0, 0, 0].double().numpy()
    assert (video == 100).all()

    # A corner lies on a point of the haze's grid. Grain of 32 even values has an SD of 9.2.
    faded = 100 - 30 * strength
    assert corner.mean() == pytest.approx(faded + 55 * strength, abs=2.5)
    assert corner.std() == pytest.approx(
        strength * np.linalg.norm([0.1 * faded, 40, 9.2]), rel=0.05
    )
    assert abs(np.corrcoef(corner[:-1], corner[1:])[0, 1]) < 0.05


def test_a_test_videos_noise_depends_on_its_seed_and_name_alone():
    history = toy_events.quadruplets(5, 1, "shape", False)[0, A]
    video = toy_events.Film(history, 1.0, 5, "one").pixels(30)
    assert torch.equal(video, toy_events.Film(history, 1.0, 5, "one").pixels(30))
    for seed, name in [(6, "one"), (5, "another")]:
        assert (video != toy_events.Film(history, 1.0, seed, name).pixels(30)).float().mean() > 0.9


@pytest.mark.parametrize("name, occluded", CONDITIONS)
def test_quadruplets_are_matched(name, occluded):
    scenes = toy_events.quadruplets(5, 20, name, occluded)
    videos = toy.render(scenes.reshape(80, FRAMES, 9), 30)
    a, ab, b, ba = videos.unflatten(0, (20, 4)).unbind(1)
    for possible, impossible in [(a, ab), (b, ba)]:
        difference = (possible.int() - impossible).abs().flatten(2).amax(2)  # (scenes, frames)
        assert not difference[:, :CUT].any()
        assert (difference[:, CUT:16].amax(1) > 100).all()
        if occluded:  # the splice itself is out of sight
            assert not difference[:, CUT].any()

    assert (scenes[:, AB, CUT:, OBJECTS] == scenes[:, B, CUT:, OBJECTS]).all()
    assert (scenes[:, BA, CUT:, OBJECTS] == scenes[:, A, CUT:, OBJECTS]).all()
    if name not in ("support", "solidity"):  # only in those do A and B differ in their scenery
        assert torch.equal(ab[:, CUT:], b[:, CUT:])
        assert torch.equal(ba[:, CUT:], a[:, CUT:])
    if name in ("gravity", "support", "solidity", "inertia"):  # no jump: only the motion is wrong
        hero = scenes[..., HERO]
        assert np.abs(np.diff(hero["x"])).max() < 1.91
        step = np.abs(hero["y"][..., CUT] - hero["y"][..., CUT - 1])
        assert step.max() < (4.01 if name == "gravity" else 0.5)


def test_gravity_is_broken_in_empty_air():
    scenes = toy_events.quadruplets(5, 20, "gravity", False)
    assert (scenes["x"][..., [0, 1, 2, 4, 5, toy.WALL]] > 500).all()  # only the hero and the floor
    descent = np.diff(scenes["y"][..., HERO])[:, :, CUT - 2 : CUT + 2]  # in each of four frames
    assert np.allclose(descent[:, A], [3.6, 4.0, 4.4, 4.8], atol=1e-4)
    assert np.allclose(descent[:, AB], [3.6, 2.0, 0.4, 0.8], atol=1e-4)
    assert np.allclose(descent[:, B], [-0.4, 0.0, 0.4, 0.8], atol=1e-4)
    assert np.allclose(descent[:, BA], [-0.4, 2.0, 4.4, 4.8], atol=1e-4)


def test_there_are_nine_properties_and_six_can_be_hidden():
    assert len({name for name, _ in CONDITIONS}) == 9
    assert len(set(CONDITIONS)) == len(CONDITIONS) == 15


def test_a_property_with_no_scene_is_an_error():
    with pytest.raises(ValueError, match="'magnetism' has no scene"):
        toy_events.quadruplets(5, 1, "magnetism", False)


def test_scenes_depend_on_the_seed_and_not_on_other_properties_or_on_training(monkeypatch):
    before = toy_events.quadruplets(5, 3, "colour", True)
    monkeypatch.setattr(toy_events, "PROPERTIES", ["size", *toy_events.PROPERTIES])
    monkeypatch.setattr(toy_events, "CONDITIONS", [("size", False), *CONDITIONS])
    monkeypatch.delattr(toy, "draw")
    assert (toy_events.quadruplets(5, 3, "colour", True) == before).all()
    assert (toy_events.quadruplets(6, 3, "colour", True) != before).any()


def test_a_lone_object_is_where_its_label_says():
    videos, truth = toy.lone_objects(range(20), frames=8, resolution=32)
    assert videos.shape == (20, 8, 32, 32, 3)
    assert truth["episode"].tolist() == [clip for clip in range(20) for _ in range(8)]
    known = ~np.isnan(truth["position"][:, 0])
    x, y = truth["position"][known].astype(int).T
    pixels = videos.flatten(0, 1).numpy()[known, y, x]
    assert known.mean() > 0.5
    assert (pixels.max(axis=1) > 90).all()  # the object or the screen, and never the background
