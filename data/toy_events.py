"""The toy's test: scenes that keep a law of physics, and the same scenes spliced so as to break it.

As in IntPhys, a scene is four videos. A and B are possible, and differ in one thing. In AB the
objects begin as in A and end as in B, which is impossible, and BA is the reverse. The pairs are
(A, AB) and (B, BA), so the possible and the impossible side hold the same looks and the same moves.

    scenes = quadruplets(seed=1002, count=50, name="shape", occluded=True)    # (50, 4, 20, 9)
    video = Film(scenes[0, 1], noise=1.0, seed=1002, name="shape/occluded/00/AB").pixels(30)

To add a property, give it a `case` in `two_worlds` and a place in `PROPERTIES`, or in
`HIDEABLE` if it can also happen behind the screen.
"""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from torch import Tensor

from data import toy
from data.toy import AWAY, FLOOR, GRAVITY, LEVELS, LONG, OBJECTS, SCREEN, SHELVES, WALL

# Every property is tested in plain view, and behind the screen too if the whole event fits there.
HIDEABLE = ["permanence", "continuity", "shape", "colour", "inertia", "solidity"]
PROPERTIES = [*HIDEABLE, "gravity", "support", "collision"]
CONDITIONS = [(name, occluded) for name in HIDEABLE for occluded in (False, True)]
CONDITIONS += [(name, False) for name in PROPERTIES if name not in HIDEABLE]

VIDEOS = ("A", "AB", "B", "BA")
FRAMES = 20  # in each video
CUT = 10  # the first frame after the splice
HERO = 3  # the object to which it all happens


def named_rng(seed: int, name: str) -> Generator:
    """Random numbers that depend on a name, and not on what else the test holds."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def quadruplets(seed: int, count: int, name: str, occluded: bool) -> np.ndarray:
    """The scenes of one condition, as (count, 4, FRAMES, 9) bodies: videos A, AB, B and BA."""
    rng = named_rng(seed, f"{name}/{'occluded' if occluded else 'visible'}")
    world_a, world_b = two_worlds(rng, count, name, occluded)
    a = toy.simulate(world_a, FRAMES)
    b = toy.simulate(world_b, FRAMES)
    return np.stack([a, splice(a, b), b, splice(b, a)], axis=1)


def splice(beginning: np.ndarray, end: np.ndarray) -> np.ndarray:
    """At the cut the objects change to the other history. The scenery stays as it was."""
    spliced = beginning.copy()
    spliced[:, CUT:, OBJECTS] = end[:, CUT:, OBJECTS]
    return spliced


class Film(NamedTuple):
    """One video of the test. Its name gives it noise of its own."""

    bodies: np.ndarray  # (FRAMES, 9)
    noise: float
    seed: int
    name: str

    def pixels(self, resolution: int) -> Tensor:
        video = toy.render(self.bodies[None], resolution)[0]
        return toy.add_noise(video, self.noise, named_rng(self.seed, self.name))


def two_worlds(
    rng: Generator, count: int, name: str, occluded: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Worlds A and B, each (count, 9). In both, the hero reaches `spot` at the splice."""
    scenes = np.arange(count)
    time = CUT - 0.5  # the splice lies between two frames
    spot = rng.uniform(14, 18, count)
    way = rng.choice([-1, 1], count)  # to the left, or to the right
    levels = 2 if name == "support" else 3  # nothing can fall off the floor
    level = rng.integers(levels, size=count)

    # The hero slides along one level, in place of that level's bystander.
    a = stage(rng, count)
    a["x"][:, SCREEN] = spot if occluded else AWAY
    a["x"][scenes, level] = AWAY  # object i is the one on level i

    radius = a["w"][:, HERO]
    speed = way * rng.uniform(toy.SLOWEST, toy.FASTEST, count)
    a["x"][:, HERO] = spot - speed * time
    a["y"][:, HERO] = LEVELS[level] - radius
    a["vx"][:, HERO] = speed

    b = a.copy()
    hero_a, hero_b = a[:, HERO], b[:, HERO]  # views: to change these is to change the worlds
    match name:
        case "permanence":  # it is there, or it is not
            hero_b["x"] = AWAY

        case "continuity":  # it is on one level, or on another
            other = (level + rng.integers(1, 3, count)) % 3
            hero_b["y"] = LEVELS[other] - radius
            a["x"][scenes, other] = b["x"][scenes, other] = AWAY

        case "shape":
            hero_a["shape"] = toy.SQUARE
            hero_b["shape"] = toy.DIAMOND

        case "colour":
            hero_b["hue"] += 0.5

        case "inertia":  # it comes slowly from one side, or fast from the other
            hero_a["vx"] = way * toy.SLOWEST
            hero_b["vx"] = -way * toy.FASTEST  # mirror images would help the copy baseline
            for hero in (hero_a, hero_b):
                hero["x"] = spot - hero["vx"] * time

        case "solidity":  # a wall is in its way, or none is
            wall = a[:, WALL]
            wall["x"] = spot + way * (radius + wall["w"])
            wall["y"] = LEVELS[level] - wall["h"]

        case "gravity":  # it falls through a point, or it is tossed just as high as that point
            # Spliced, a falling thing stops dead in empty air and hangs there for a moment, or a
            # tossed one plunges from the top of its arc. No shelf is there to fall through.
            for world in (a, b):
                world["x"][:, :HERO] = AWAY
                world[:, SHELVES]["x"][:, :FLOOR] = AWAY
            hero_b["y"] = LEVELS[FLOOR] - radius
            hero_b["vy"] = -GRAVITY * CUT  # gravity has used this up by the cut
            hero_a["y"] = hero_b["y"] + hero_b["vy"] * time  # so that they meet at the splice

        case "support":  # its shelf goes on, or ends
            b[:, SHELVES]["x"][scenes, level] = spot - way * (radius + LONG)
            a["x"][scenes, level + 1] = b["x"][scenes, level + 1] = AWAY  # room to land

        case "collision":  # it knocks a resting object away, or the two rest side by side
            for world in (a, b):
                world["x"][scenes, level] = spot + way * (radius + world["w"][scenes, level])
                world["y"][scenes, level] = LEVELS[level] - world["h"][scenes, level]
                world["vx"][scenes, level] = 0
            hero_b["x"] = spot
            hero_b["vx"] = 0

        case _:  # A and B would be the same, and every model would score 50
            raise ValueError(f"the property {name!r} has no scene; give it a case in two_worlds")
    return a, b


def stage(rng: Generator, count: int) -> np.ndarray:
    """Whole shelves, and a bystander on each that slides or rests. The hero is yet to be placed.

    This does not use `toy.draw`, so a change to the training worlds leaves the test as it was.
    """
    world = toy.bare(rng, count)
    bystanders = world[:, :HERO]
    each = bystanders.shape
    way = rng.choice([-1, 0, 1], each, p=[0.425, 0.15, 0.425])
    bystanders["vx"] = way * rng.uniform(toy.SLOWEST, toy.FASTEST, each)
    start = rng.uniform(6, 26, each) - 7 * bystanders["vx"]
    bystanders["x"] = np.where(rng.random(each) < 0.9, start, AWAY)
    bystanders["y"] = LEVELS - bystanders["h"]

    # Half of those on the top shelf begin by dropping onto it.
    bystanders["y"][:, 0] -= rng.integers(2, size=count) * rng.uniform(0, 10, count)
    return world
