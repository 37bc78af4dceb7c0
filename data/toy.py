"""The toy world: coloured things slide along shelves, fall off them, bounce and collide.

A world is an array of bodies: four objects, three shelves, a wall and a screen. The screen hides
objects and does not touch them. Lengths are in 32nds of the frame, with y down, and time in frames.

    video = render(simulate(draw(rng, 8), frames=16), resolution=64)    # (8, 16, 64, 64, 3)
"""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

# A centre, a velocity, half a width and height, and for objects a shape and a hue.
BODY = np.dtype([(name, "f4") for name in ("x", "y", "vx", "vy", "w", "h", "shape", "hue")])
OBJECTS, SHELVES, WALL, SCREEN = slice(0, 4), slice(4, 7), 7, 8
SOLIDS, SCENERY = slice(0, 8), slice(4, 8)
SIDE = 32.0
LEVELS = np.array([10.0, 20.5, 31.0])  # the top of each shelf; the last is the floor
GRAVITY = 0.4
DIAMOND, BALL, SQUARE = 1.0, 2.0, 8.0  # the p of |x|^p + |y|^p <= 1
LONG, AWAY = 100.0, 1000.0  # half a shelf's length, and the x of a body that takes no part


def draw(rng: Generator, count: int) -> np.ndarray:
    """The first moment of `count` random worlds, as (count, 9) bodies."""
    world = np.zeros((count, 9), BODY)
    objects, shelves, wall, screen = (world[:, part] for part in (OBJECTS, SHELVES, WALL, SCREEN))
    each = objects.shape

    def sometimes(chance: float, x: np.ndarray) -> np.ndarray:
        return np.where(rng.random(x.shape) < chance, x, AWAY)

    shelves["x"], shelves["y"], shelves["w"], shelves["h"] = SIDE / 2, LEVELS + 0.5, LONG, 0.5
    ending = rng.uniform(8, 24, (count, 2)) + rng.choice([-LONG, LONG], (count, 2))
    shelves["x"][:, :2] = np.where(rng.random((count, 2)) < 0.4, SIDE / 2, sometimes(0.6, ending))
    wall["x"], wall["w"], wall["h"] = sometimes(0.7, rng.uniform(6, 26, count)), 1, 4.75
    wall["y"] = rng.choice(LEVELS, count) - wall["h"]
    screen["x"], screen["w"], screen["h"] = sometimes(0.5, rng.uniform(12, 20, count)), 6, LONG

    objects["w"] = objects["h"] = rng.uniform(3.5, 4, each)
    objects["shape"], objects["hue"] = rng.choice([DIAMOND, BALL, SQUARE], each), rng.random(each)
    speed = rng.choice([-1, 0, 1], each, p=[0.425, 0.15, 0.425]) * rng.uniform(1.3, 1.9, each)
    objects["vx"], objects["x"] = speed, sometimes(0.9, rng.uniform(6, 26, each) - 7 * speed)
    level = np.column_stack([np.tile([0, 1, 2], (count, 1)), rng.integers(3, size=count)])
    objects["y"] = LEVELS[level] - objects["h"]
    objects["y"][:, 0] -= (rng.random(count) < 0.5) * rng.uniform(0, 10, count)  # dropped

    crowded = overlap(world[:, SOLIDS], "x", "w") & overlap(world[:, SOLIDS], "y", "h")
    crowded[:, :, OBJECTS] &= np.tri(4, dtype=bool)  # of two objects in one place, the first stays
    objects["x"][crowded.any(-1)] = AWAY
    return world


def simulate(world: np.ndarray, frames: int) -> np.ndarray:
    """The laws of physics. Gives the true state of every body in every frame: (count, frames, 9)."""
    world = world.copy()
    history = np.empty((len(world), frames, 9), BODY)
    for frame in range(frames):
        history[:, frame] = world
        slide(world[:, SOLIDS])
        fall(world[:, SOLIDS])
    return history


def slide(solids: np.ndarray) -> None:
    """Objects keep their speed until they meet. Two objects swap velocities; a wall sends one back."""
    all_x, all_vx, objects = solids["x"], solids["vx"], solids[:, OBJECTS]
    x, vx = objects["x"].copy(), objects["vx"].copy()
    level = overlap(solids, "y", "h")
    closing = (vx[..., None] - all_vx[:, None]) * np.sign(all_x[:, None] - x[..., None])
    when = np.where(
        level & (closing > 0), gaps(solids, "x", "w") / np.maximum(closing, 1e-6), np.inf
    )
    other, before = (
        when.argmin(-1),
        when.min(-1).clip(0, 1),
    )  # the share of this frame before they touch
    bounced = np.where(other < 4, np.take_along_axis(all_vx, other, 1), -vx)
    objects["vx"] = np.where(before < 1, bounced, vx)
    objects["x"] += before * vx + (1 - before) * objects["vx"]
    for _ in range(3):  # where three things meet at once, those that would overlap wait a frame
        objects["x"] = np.where((level & overlap(solids, "x", "w")).any(-1), x, objects["x"])


def fall(solids: np.ndarray) -> None:
    """Objects gather speed until they rest on something."""
    objects = solids[:, OBJECTS]
    below = (solids["y"][:, None] > objects["y"][..., None]) & overlap(solids, "x", "w")
    room = np.where(below, gaps(solids, "y", "h"), np.inf).min(-1).clip(0)
    objects["vy"] = np.minimum(objects["vy"] + GRAVITY, room)
    objects["y"] += objects["vy"]


def gaps(solids: np.ndarray, centre: str, half: str) -> np.ndarray:
    """The room between each object's box and each solid's, along one axis: (count, 4, 8)."""
    c, h = solids[centre], solids[half]
    return np.abs(c[:, None] - c[:, OBJECTS, None]) - h[:, None] - h[:, OBJECTS, None]


def overlap(solids: np.ndarray, centre: str, half: str) -> np.ndarray:
    return (gaps(solids, centre, half) < -0.01) & ~np.eye(4, 8, dtype=bool)


def render(history: np.ndarray, resolution: int) -> Tensor:
    """Draw (count, frames, 9) bodies as uint8 video, with edges as soft as one pixel."""
    pixel = SIDE / resolution
    centres = (torch.arange(resolution) + 0.5) * pixel

    def fields(bodies: np.ndarray, *names: str) -> list[Tensor]:
        return [torch.from_numpy(bodies[name].copy())[..., None] for name in names]

    # An object covers each pixel by a share that falls from 1 to 0 across its outline.
    x, y, radius, p, hue = fields(history[:, :, OBJECTS], "x", "y", "w", "shape", "hue")
    slope = radius / (p * pixel)
    across, down = (
        slope * ((centres - c).abs() / radius) ** p for c in (x, y)
    )  # (count, frames, 4, side)
    cover = ((slope + 0.5 - down)[..., None] - across[..., None, :]).clamp_(0, 1).flatten(-2)
    colour = 120 + 110 * torch.cos(2 * torch.pi * (hue - torch.arange(3) / 3))
    video = colour.mT @ cover  # (count, frames, 3, pixels)

    # The rest are boxes that stand still. The screen is before the objects, and behind the scenery.
    x, y, w, h = fields(history[:, :1], "x", "y", "w", "h")
    across, down = (
        ((half - (centres - c).abs()) / pixel + 0.5).clamp(0, 1) for c, half in [(x, w), (y, h)]
    )
    boxes = (down[..., None] * across[..., None, :]).flatten(-2)
    screen, scenery = boxes[:, :, [SCREEN]], boxes[:, :, SCENERY].amax(2, keepdim=True)
    dark, grey, light = torch.tensor([[16.0, 18, 25], [72, 78, 96], [190, 190, 200]])[..., None]
    video.mul_((1 - screen) * (1 - scenery)).add_(
        dark.lerp(grey, screen).lerp(light, scenery) + 0.5
    )
    return torch.stack(video.clamp_(max=255).byte().unbind(2), dim=-1).unflatten(
        2, (resolution, resolution)
    )


def lone_objects(
    clips: range, frames: int, resolution: int
) -> tuple[Tensor, dict[str, np.ndarray]]:
    """Clips for a probe, with one object each, and its state in every frame: NaN when out of the picture."""
    world = draw(np.random.default_rng([1003, clips.start]), len(clips))
    world["x"][:, 1:4] = AWAY
    history = simulate(world, frames)
    hero = history[:, :, 0].ravel()
    inside = np.where((np.abs(hero["x"] - SIDE / 2) < SIDE / 2) & (hero["y"] > 0), 1, np.nan)[
        :, None
    ]
    truth = {
        "position": np.c_[hero["x"], hero["y"]] * inside,
        "velocity": np.c_[hero["vx"], hero["vy"]] * inside,
    }
    return render(history, resolution), truth | {"episode": np.repeat(clips, frames)}


# The test: each property in plain view, and behind the screen too if the whole event can happen there.
HIDEABLE = ["permanence", "continuity", "shape", "colour", "inertia", "solidity"]
CONDITIONS = [(law, occluded) for law in HIDEABLE for occluded in (False, True)]
CONDITIONS += [("gravity", False), ("support", False), ("collision", False)]
FRAMES, CUT = 20, 10  # a test video's length, and its first frame after the splice


def quadruplets(rng: Generator, count: int, law: str, occluded: bool) -> np.ndarray:
    """Scenes in IntPhys's manner, as (count, 4, FRAMES, 9) bodies: videos A, AB, B and BA.

    A and B are possible, and differ in one thing. In AB the objects begin as in A and end as in B,
    which is impossible, and BA is the reverse. So both sides hold the same looks and the same moves.
    """
    a, b = (simulate(world, FRAMES) for world in two_worlds(rng, count, law, occluded))
    ab, ba = a.copy(), b.copy()
    ab[:, CUT:, OBJECTS], ba[:, CUT:, OBJECTS] = b[:, CUT:, OBJECTS], a[:, CUT:, OBJECTS]
    return np.stack([a, ab, b, ba], axis=1)


def two_worlds(rng: Generator, count: int, law: str, occluded: bool) -> np.ndarray:
    """Worlds A and B, as (2, count, 9). Object 3 is the hero, and reaches `spot` at the splice."""
    worlds = np.stack([draw(rng, count)] * 2)
    A, B, scenes, time = 0, 1, np.arange(count), CUT - 0.5
    hero, wall, shelves = worlds[..., 3], worlds[..., WALL], worlds[..., SHELVES]
    spot, way = rng.uniform(14, 18, count), rng.choice([-1, 1], count)
    level = rng.integers(*{"gravity": (1, 2), "support": (0, 2)}.get(law, (0, 3)), count)
    radius = hero["w"][A]

    # Set the stage: whole shelves, no wall, and a bystander on each level but the hero's.
    shelves["x"], wall["x"] = SIDE / 2, AWAY
    worlds["x"][..., SCREEN] = spot if occluded else AWAY
    worlds["x"][:, scenes, level] = AWAY
    hero["vx"], hero["y"] = way * rng.uniform(1.3, 1.9, count), LEVELS[level] - radius
    hero["x"] = spot - hero["vx"] * time

    match law:
        case "permanence":  # there, or not
            hero["x"][B] = AWAY
        case "continuity":  # on one level, or another
            other = (level + rng.integers(1, 3, count)) % 3
            hero["y"][B], worlds["x"][:, scenes, other] = LEVELS[other] - radius, AWAY
        case "shape":
            hero["shape"][A], hero["shape"][B] = SQUARE, DIAMOND
        case "colour":
            hero["hue"][B] += 0.5
        case (
            "inertia"
        ):  # slowly from one side, or fast from the other: mirror images would help --copy
            hero["vx"] = way * np.array([[1.3], [-1.9]])
            hero["x"] = spot - hero["vx"] * time
        case "gravity":  # dropped onto a shelf, or where there is none
            hero["y"] -= GRAVITY * time * (time + 1) / 2
            shelves["x"][..., 0] = shelves["x"][B, :, 1] = worlds["x"][..., :3] = AWAY
        case "support":  # the shelf goes on, or it ends
            shelves["x"][B, scenes, level] = spot - way * (radius + LONG)
            worlds["x"][:, scenes, level + 1] = AWAY
        case "solidity":  # a wall in the way, or none
            wall["x"][A], wall["y"] = spot + way * (radius + 1), LEVELS[level] - wall["h"]
        case "collision":  # it knocks a resting object away, or the two rest side by side
            worlds["x"][:, scenes, level] = spot + way * (radius + worlds["w"][A, scenes, level])
            worlds["y"][:, scenes, level] = LEVELS[level] - worlds["h"][A, scenes, level]
            worlds["vx"][:, scenes, level] = 0
            hero["x"][B], hero["vx"][B] = spot, 0
    return worlds
