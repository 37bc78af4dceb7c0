"""The toy world: coloured things slide along shelves, fall off them, bounce and collide.

A world is an array of bodies: four objects, three shelves, a wall and a screen. The screen hides
objects and does not touch them. Lengths are in 32nds of the frame, with y down, and time in frames.

    worlds = draw(rng, 8)                         # (8, 9) bodies
    history = simulate(worlds, frames=16)         # (8, 16, 9) bodies
    videos = render(history, resolution=64)       # (8, 16, 64, 64, 3) pixels
    filmed = add_noise(videos[0], 1.0, rng)       # (16, 64, 64, 3), as a poor camera sees it
"""

import functools

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

# A centre, a velocity, half a width and height, and for objects a shape and a hue.
BODY = np.dtype([(name, "f4") for name in ("x", "y", "vx", "vy", "w", "h", "shape", "hue")])

# Where each body is in a world.
OBJECTS = slice(0, 4)
SHELVES = slice(4, 7)
WALL = 7
SCREEN = 8
SCENERY = slice(4, 8)  # the shelves and the wall
SOLIDS = slice(0, 8)  # all but the screen
ITSELF = np.eye(4, 8, dtype=bool)  # in a table of objects against solids

SIDE = 32.0
LEVELS = np.array([10.0, 20.5, 31.0])  # the top of each shelf
FLOOR = 2  # the lowest level
GRAVITY = 0.4
SLOWEST, FASTEST = 1.3, 1.9  # of an object that slides
DIAMOND, BALL, SQUARE = 1.0, 2.0, 8.0  # the p of |x|^p + |y|^p <= 1
LONG = 100.0  # half a shelf's length
AWAY = 1000.0  # the x of a body that takes no part

MAX_NOISE = 1.2  # each training clip has a strength of noise from 0 to this, by default


# --------------------------------------------------------------------------------------------------
# How a world begins


def draw(rng: Generator, count: int) -> np.ndarray:
    """The first moment of `count` random worlds to train on, as (count, 9) bodies."""
    outdoors = rng.random((count, 1)) < 0.3
    world = np.where(outdoors, open_sky(rng, count), shelved(rng, count))

    # An object that starts inside something is taken out. Of two objects, the first stays.
    solids = world[:, SOLIDS]
    inside = overlap(solids, "x", "w") & overlap(solids, "y", "h")  # (count, 4, 8)
    inside[:, :, OBJECTS] &= np.tri(4, dtype=bool)
    world["x"][:, OBJECTS][inside.any(axis=-1)] = AWAY
    return world


def bare(rng: Generator, count: int) -> np.ndarray:
    """Worlds with whole shelves. The wall, the screen and four random objects are still away."""
    world = np.zeros((count, 9), BODY)
    world["x"] = AWAY

    objects = world[:, OBJECTS]  # a view: to change it is to change the world
    objects["w"] = objects["h"] = rng.uniform(3.5, 4, objects.shape)
    objects["shape"] = rng.choice([DIAMOND, BALL, SQUARE], objects.shape)
    objects["hue"] = rng.random(objects.shape)

    shelves, wall, screen = world[:, SHELVES], world[:, WALL], world[:, SCREEN]
    shelves["x"], shelves["y"] = SIDE / 2, LEVELS + 0.5
    shelves["w"], shelves["h"] = LONG, 0.5
    wall["w"], wall["h"] = 1, 4.75
    screen["w"], screen["h"] = 6, LONG
    return world


def shelved(rng: Generator, count: int) -> np.ndarray:
    """An object on each level, most of them heading for an edge, a wall or another object.

    Placed at random, things would seldom meet in view and late enough in a clip to be predicted.
    So each object reaches a `spot` at a `time`, and what it meets is put there.
    """
    world = bare(rng, count)
    objects, fourth, shelves = world[:, :3], world[:, 3], world[:, SHELVES]
    wall, screen = world[:, WALL], world[:, SCREEN]
    each, rows = objects.shape, np.arange(count)

    spot = rng.uniform(10, 22, each)
    time = rng.uniform(3, 12, each)
    way = rng.choice([-1, 1], each)  # to the left, or to the right
    objects["vx"] = way * speeds(rng, each, resting=0.1)
    objects["x"] = sometimes(rng, 0.92, spot - time * objects["vx"])
    objects["y"] = LEVELS - objects["h"]
    dropped = rng.random(count) < 0.1
    objects["y"][:, 0] -= dropped * rng.uniform(0, 10, count)
    front = spot + way * objects["w"]
    back = spot - way * objects["w"]

    # One level may have a wall in the way.
    walled = rng.integers(3, size=count)
    wall["x"] = sometimes(rng, 0.5, front[rows, walled] + way[rows, walled] * wall["w"])
    wall["y"] = LEVELS[walled] - wall["h"]

    # Another may have the fourth object, which most often waits to be hit.
    shared = (walled + rng.integers(1, 3, count)) % 3
    meeting = front[rows, shared] + way[rows, shared] * fourth["w"]
    fourth["vx"] = rng.choice([-1, 1], count) * speeds(rng, count, resting=0.7)
    fourth["x"] = sometimes(rng, 0.5, meeting - time[rows, shared] * fourth["vx"])
    fourth["y"] = LEVELS[shared] - fourth["h"]

    # Most other shelves end at the spot, and a few are missing. The floor is always whole.
    whole = rng.random(each) < 0.2
    whole[rows, walled] |= wall["x"] != AWAY
    whole[rows, shared] |= fourth["x"] != AWAY
    whole[:, FLOOR] = True
    shelves["x"] = np.where(whole, SIDE / 2, sometimes(rng, 0.9, back - way * LONG))

    screen["x"] = sometimes(rng, 0.8, rng.uniform(12, 20, count))
    return world


def open_sky(rng: Generator, count: int) -> np.ndarray:
    """Only a floor, for long falls. One object flies through the air, and another slides below."""
    world = bare(rng, count)
    world["x"][:, SHELVES][:, :FLOOR] = AWAY
    flying, sliding = world[:, 0], world[:, 1]
    for thing in (flying, sliding):
        thing["vx"] = rng.choice([-1, 1], count) * speeds(rng, count, resting=0.1)
        thing["y"] = LEVELS[FLOOR] - thing["h"]
    flying["x"] = rng.uniform(12, 20, count) - 9 * flying["vx"]  # in view in mid-clip
    passing = rng.uniform(10, 22, count) - rng.uniform(3, 12, count) * sliding["vx"]
    sliding["x"] = sometimes(rng, 0.92, passing)

    # It is tossed up from the floor, or more often dropped from above the picture.
    tossed = rng.random(count) < 0.3
    flying["vy"] = np.where(tossed, -rng.uniform(3.3, 4.5, count), 0)
    flying["y"] = np.where(tossed, flying["y"], rng.uniform(-15, 0, count))
    return world


def sometimes(rng: Generator, chance: float, x: np.ndarray) -> np.ndarray:
    """Put each body at its `x` with this chance, and otherwise leave it out of the world."""
    return np.where(rng.random(x.shape) < chance, x, AWAY)


def speeds(rng: Generator, shape: int | tuple[int, ...], resting: float) -> np.ndarray:
    """Random speeds to slide at. `resting` is the chance of a speed of 0."""
    return np.where(rng.random(shape) < resting, 0, rng.uniform(SLOWEST, FASTEST, shape))


# --------------------------------------------------------------------------------------------------
# The laws of physics


def simulate(world: np.ndarray, frames: int) -> np.ndarray:
    """The true state of every body in every frame: (count, frames, 9)."""
    world = world.copy()
    history = np.empty((len(world), frames, 9), BODY)
    for frame in range(frames):
        history[:, frame] = world
        slide(world[:, SOLIDS])
        fall(world[:, SOLIDS])
    return history


def slide(solids: np.ndarray) -> None:
    """Objects keep their speed until they meet. Two swap velocities; a wall sends one back."""
    objects = solids[:, OBJECTS]
    x, vx = objects["x"].copy(), objects["vx"].copy()

    # When would each object touch each solid? These are all (count, 4, 8).
    same_height = overlap(solids, "y", "h")
    towards = np.sign(solids["x"][:, None] - x[..., None])
    closing_speed = towards * (vx[..., None] - solids["vx"][:, None])
    when = gaps(solids, "x", "w") / np.maximum(closing_speed, 1e-6)
    when = np.where(same_height & (closing_speed > 0), when, np.inf)

    # Each moves at its old speed until its first touch, and at its new one for the rest.
    other = when.argmin(axis=-1)
    before = when.min(axis=-1).clip(0, 1)  # as a share of this frame
    others_vx = np.take_along_axis(solids["vx"], other, axis=1)
    bounced = np.where(other < OBJECTS.stop, others_vx, -vx)
    objects["vx"] = np.where(before < 1, bounced, vx)
    objects["x"] += before * vx + (1 - before) * objects["vx"]

    # Where three things meet at once, those that would overlap wait a frame, which may in turn
    # block the next.
    for _ in range(3):
        blocked = (same_height & overlap(solids, "x", "w")).any(axis=-1)
        if not blocked.any():
            break
        objects["x"] = np.where(blocked, x, objects["x"])


def fall(solids: np.ndarray) -> None:
    """Objects gather speed until they rest on something. None is ever tossed at a ceiling."""
    objects = solids[:, OBJECTS]
    lower = solids["y"][:, None] > objects["y"][..., None]  # (count, 4, 8)
    beneath = lower & overlap(solids, "x", "w")
    room = np.where(beneath, gaps(solids, "y", "h"), np.inf).min(axis=-1).clip(0)
    objects["vy"] = np.minimum(objects["vy"] + GRAVITY, room)
    objects["y"] += objects["vy"]


def gaps(solids: np.ndarray, centre: str, half: str) -> np.ndarray:
    """The room between each object's box and each solid's, along one axis: (count, 4, 8)."""
    centres, halves = solids[centre], solids[half]
    distance = np.abs(centres[:, None] - centres[:, OBJECTS, None])
    return distance - halves[:, None] - halves[:, OBJECTS, None]


def overlap(solids: np.ndarray, centre: str, half: str) -> np.ndarray:
    """Whether each object's box overlaps each other solid's, along one axis: (count, 4, 8)."""
    return (gaps(solids, centre, half) < -0.01) & ~ITSELF


# --------------------------------------------------------------------------------------------------
# The camera


def render(history: np.ndarray, resolution: int) -> Tensor:
    """Draw (count, frames, 9) bodies as uint8 video, with edges as soft as one pixel."""
    pixel = SIDE / resolution
    centres = (torch.arange(resolution) + 0.5) * pixel

    def fields(bodies: np.ndarray, *names: str) -> list[Tensor]:
        return [torch.from_numpy(bodies[name].copy())[..., None] for name in names]

    # An object covers each pixel by a share that falls from 1 to 0 across its outline, which is
    # where |x|^p + |y|^p = 1. The slope makes that fall one pixel wide.
    x, y, radius, p, hue = fields(history[:, :, OBJECTS], "x", "y", "w", "shape", "hue")
    slope = radius / (p * pixel)
    across = slope * ((centres - x).abs() / radius) ** p  # (count, frames, 4, resolution)
    down = slope * ((centres - y).abs() / radius) ** p
    cover = (slope + 0.5 - down)[..., None] - across[..., None, :]
    cover = cover.clamp_(0, 1).flatten(-2)  # (count, frames, 4, pixels)
    colour = 120 + 110 * torch.cos(2 * torch.pi * (hue - torch.arange(3) / 3))
    video = colour.mT @ cover  # (count, frames, 3, pixels)

    # The rest are boxes that stand still, so they are drawn once for all frames.
    x, y, w, h = fields(history[:, :1], "x", "y", "w", "h")
    across = ((w - (centres - x).abs()) / pixel + 0.5).clamp(0, 1)
    down = ((h - (centres - y).abs()) / pixel + 0.5).clamp(0, 1)
    boxes = (down[..., None] * across[..., None, :]).flatten(-2)  # (count, 1, 9, pixels)
    screen = boxes[:, :, [SCREEN]]
    scenery = boxes[:, :, SCENERY].amax(dim=2, keepdim=True)

    # The screen is in front of the objects, and behind the scenery.
    dark, grey, light = torch.tensor([[16.0, 18, 25], [72, 78, 96], [190, 190, 200]])[..., None]
    backdrop = dark.lerp(grey, screen).lerp(light, scenery)
    video *= (1 - screen) * (1 - scenery)
    video += backdrop + 0.5  # the half makes byte() round to the nearest
    red, green, blue = video.clamp_(max=255).byte().unbind(dim=2)
    return torch.stack([red, green, blue], dim=-1).unflatten(2, (resolution, resolution))


def add_noise(video: Tensor, strength: float, rng: Generator) -> Tensor:
    """A (T, H, W, 3) uint8 video as a poor camera films it. A strength of 0 changes nothing.

    All of the noise is new in every frame, so no model can predict it. One that predicts pixels
    is charged for it all the same. One that predicts latents can learn to leave it out.
    """
    frames, side, _, _ = video.shape
    clean = video.numpy().reshape(frames, side, side * 3)  # each row is r, g, b, r, g, b ...

    # Flicker: the whole frame is brighter or darker.
    flicker = np.exp(0.1 * strength * rng.standard_normal((frames, 1, 1), np.float32))

    # Haze: a grey for each point of a 3 x 3 grid, blended linearly into the pixels between.
    greys = 55 + 40 * rng.standard_normal((frames, 3, 3), np.float32)
    haze = blend(side) @ greys @ blend(side).T.repeat(3, axis=1)

    # Grain: each colour of each pixel is off by up to 16. Whole bytes are the fastest to draw.
    random_bytes = np.frombuffer(rng.bytes(clean.size), np.uint8).reshape(clean.shape)
    grain = (random_bytes // 8).view(np.int8) - 16

    contrast = 1 - 0.3 * strength  # leaves room for the haze below white
    noisy = flicker * contrast * clean + strength * (haze + grain)
    return torch.from_numpy(noisy.round().clip(0, 255).astype(np.uint8).reshape(video.shape))


@functools.cache
def blend(side: int) -> np.ndarray:
    """How much each pixel of a row takes from each of three evenly spaced points: (side, 3)."""
    distance = np.abs(np.linspace(0, 2, side)[:, None] - np.arange(3))
    return np.maximum(1 - distance, 0).astype(np.float32)


def lone_objects(
    clips: range, frames: int, resolution: int
) -> tuple[Tensor, dict[str, np.ndarray]]:
    """Clips for a probe, with one object each, and its state in every frame: NaN out of view."""
    world = draw(np.random.default_rng([1003, clips.start]), len(clips))
    world["x"][:, 1:4] = AWAY
    history = simulate(world, frames)

    thing = history[:, :, 0].ravel()
    in_view = (thing["x"] > 0) & (thing["x"] < SIDE) & (thing["y"] > 0)
    known = np.where(in_view, 1, np.nan)[:, None]
    truth = {
        "position": known * np.column_stack([thing["x"], thing["y"]]),
        "velocity": known * np.column_stack([thing["vx"], thing["vy"]]),
        "episode": np.repeat(clips, frames),
    }
    return render(history, resolution), truth
