"""Episodes of an agent in a simulator: HDF5 files, as LeWorldModel's authors released them.

A file has a row for each step (pixels, action, the true state), and `ep_offset` and `ep_len` say
where each episode lies. It may hold 100 GB, and reading one frame unpacks a hundred. So episodes
are read whole, and kept at the model's resolution.
"""

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from common.cli import BadInput, counted, one_line, optional

CHUNK = 100  # frames that are compressed together
# Training holds a set of up to WHOLE_BYTES in memory. Of a larger one it holds a pool at a time.
WHOLE_BYTES = 8 * 10**9
POOL_BYTES = 2**31
POOL_STEPS = 100
BOOKKEEPING = re.compile("action|id|ep_.*|.*_idx")  # columns that are no part of the state

# A file is of one of LeWorldModel's environments if it has these columns, with these widths.
ENVIRONMENTS = {
    "cube": {"action": 5, "privileged_block_0_pos": 3},
    "reacher": {"action": 2, "finger_pos": 2},
    "pusht": {"action": 2, "state": 7},
    "tworoom": {"action": 2, "proprio": 2},
}
# Each environment's quantities, and their columns.
QUANTITIES = {
    "cube": {
        "joint position": "proprio_joint_pos",
        "joint velocity": "proprio_joint_vel",
        "effector position": "proprio_effector_pos",
        "effector yaw": "proprio_effector_yaw",
        "gripper": "proprio_gripper_opening",
        "block position": "privileged_block_0_pos",
        "block quaternion": "privileged_block_0_quat",
        "block yaw": "privileged_block_0_yaw",
    },
    "reacher": {
        "joint position": "qpos",
        "joint velocity": "qvel",
        "finger position": "finger_pos",
    },
    "tworoom": {"agent position": "proprio"},
}
# PushT's are all in one column, "state".
PUSHT = {"agent position": [0, 1], "block position": [2, 3], "block angle": [4]}
# These are angles that wrap round, so two very different numbers may give the same picture.
ANGLES = {
    "cube": ["effector yaw", "block yaw"],
    "reacher": ["joint position"],
    "pusht": ["block angle"],
}


class Episode(NamedTuple):
    path: Path
    number: int
    start: int
    length: int

    def __str__(self) -> str:
        return f"{self.path}#{self.number}"

    def column(self, name: str) -> np.ndarray:
        """(length, width)"""
        with opened(self.path) as file:
            return file[name][self.start : self.start + self.length].reshape(self.length, -1)

    def chunks(self) -> Iterator[np.ndarray]:
        """The frames as they are stored, cut where the file's own chunks end."""
        stop = self.start + self.length
        cuts = [self.start, *range((self.start // CHUNK + 1) * CHUNK, stop, CHUNK), stop]
        with opened(self.path) as file:
            for begin, end in pairwise(cuts):
                yield file["pixels"][begin:end]

    def pixels(self, side: int) -> Tensor:
        """(length, side, side, 3)"""
        return torch.cat([shrink(chunk, side) for chunk in self.chunks()])

    def actions(self) -> np.ndarray:
        """Action t leads from frame t to the next. The last leads nowhere, and is NaN or stale."""
        actions = self.column("action").astype(np.float32)
        actions[-1] = np.nan
        return actions

    def quantities(self) -> dict[str, np.ndarray]:
        """The true state at each step. An angle is given as stored, and as its sine and cosine.

        In a file of any other environment, each column of numbers is given under its own name.
        """
        world = environment(self.path)
        if world == "pusht":
            found = {name: self.column("state")[:, part] for name, part in PUSHT.items()}
        else:
            keys = QUANTITIES.get(world) or own_names(self.path)
            found = {name: self.column(key) for name, key in keys.items()}
        for name in ANGLES.get(world, []):
            found[f"{name}, sin and cos"] = np.hstack([np.sin(found[name]), np.cos(found[name])])
        return found

    def clips(self, frames: int, side: int) -> tuple[Tensor, dict[str, np.ndarray]]:
        """As many whole clips as the episode holds, and the truth for each of their frames."""
        truth = self.quantities() | {"episode": np.full(self.length, self.number)}
        count = self.length // frames
        clips = self.pixels(side)[: count * frames].unflatten(0, (count, frames))
        return clips, {name: values[: count * frames] for name, values in truth.items()}


def shrink(frames: np.ndarray, side: int) -> Tensor:
    """With antialiasing, or a small thing could fall between the pixels."""
    images = torch.from_numpy(frames).permute(0, 3, 1, 2)
    return F.interpolate(images, (side, side), mode="bilinear", antialias=True).permute(0, 2, 3, 1)


def meant(path: Path) -> bool:
    """Is this meant as episodes? `opened` says what to do if it is in the wrong form."""
    return bool(re.search(r"\.(h5|hdf5|lance|zst)(\.\w+)?$", path.name.lower()))


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    if not path.exists():
        raise BadInput(f"{path}: no such file; check the path")
    if path.is_dir() or path.suffix in (".zst", ".gz", ".tar"):
        raise BadInput(
            f"{path}: not an HDF5 file; unpack an archive (`tar -xf`, `zstd -d`, `gunzip`), "
            "or convert a Lance table (`swm convert -f hdf5`)"
        )
    optional("hdf5plugin", "episodes")  # teaches h5py to unpack Blosc
    try:
        with optional("h5py", "episodes").File(path, "r", locking="best-effort") as file:
            yield file
    except BlockingIOError as error:
        raise BadInput(f"{path}: another command is writing it; wait for that") from error
    except (OSError, KeyError) as error:
        raise BadInput(
            f"{path}: not a whole HDF5 file of episodes ({one_line(error)}); see docs/data.md"
        ) from error


def listed(path: Path, shortest: int = 1) -> list[Episode]:
    """The episodes that are long enough, in one random order: the first few are a fair sample."""
    with opened(path) as file:
        starts, lengths, pixels = file["ep_offset"][:], file["ep_len"][:], file["pixels"]
        if pixels.ndim != 4 or pixels.shape[-1] != 3 or pixels.dtype != np.uint8:
            raise BadInput(f"{path}: its pixels must be uint8, of shape (steps, height, width, 3)")
        if starts.shape != lengths.shape or ((starts < 0) | (starts + lengths > len(pixels))).any():
            raise BadInput(f"{path}: ep_offset and ep_len point outside its pixels; get a new copy")
    order = np.random.default_rng(0).permutation(len(starts)).tolist()
    found = [
        Episode(path, i, int(starts[i]), int(lengths[i])) for i in order if lengths[i] >= shortest
    ]
    if not found:
        raise BadInput(f"{path}: has no episode of {shortest} steps or more; record longer ones")
    return found


def name(episodes: list[Episode]) -> str:
    """Tells these episodes from others, wherever their file lies, without reading them all."""
    first = next(episodes[0].chunks()).tobytes()
    checksum = zlib.crc32(repr([episode[1:] for episode in episodes]).encode() + first)
    return f"{counted(len(episodes), 'episode')} ({checksum:08x})"


def columns(path: Path) -> dict[str, int]:
    """The width of each column that has a number, or a row of numbers, for every step."""
    with opened(path) as file:
        return {
            key: math.prod(column.shape[1:])
            for key, column in file.items()
            if getattr(column, "ndim", 0) in (1, 2)
            and column.dtype.kind in "fiu"
            and len(column) == len(file["pixels"])
        }


def environment(path: Path) -> str:
    """The environment that has this file's columns, or "" if it is none of the four."""
    widths = columns(path).items()
    return next((world for world, marks in ENVIRONMENTS.items() if marks.items() <= widths), "")


def own_names(path: Path) -> dict[str, str]:
    """Quantities and their columns, in a file of any other environment."""
    return {
        # Beside the quantities, a file of latents has arrays of these three names.
        f"column {key}" if key in ("z", "untrained", "episode") else key: key
        for key in columns(path)
        if not BOOKKEEPING.fullmatch(key)
    }


Run = tuple[Episode, slice]  # some steps in a row


class Pools:
    """Episodes to train on: all at once if they are small enough, or else a pool at a time."""

    def __init__(self, episodes: list[Episode], side: int) -> None:
        size = sum(episode.length for episode in episodes) * side * side * 3
        count = 1 if size <= WHOLE_BYTES else min(math.ceil(size / POOL_BYTES), len(episodes))
        self.pools = [episodes[i::count] for i in range(count)]
        self.side = side
        self.held: dict[Episode, Tensor] = {}
        self.name = name(episodes)

    def load(self, step: int) -> list[Episode]:
        """The episodes that this step draws from. `held` then has their pixels."""
        pool = self.pools[step // POOL_STEPS % len(self.pools)]
        if pool[0] not in self.held:
            self.held.clear()
            for episode in tqdm(pool, "loading", unit="episode", leave=False, delay=5):
                self.held[episode] = episode.pixels(self.side)
        return pool

    def draw(self, step: int, span: int, count: int, rng: np.random.Generator) -> list[Run]:
        """Random runs of `span` steps. Each that there is has the same chance."""
        pool = self.load(step)
        room = np.array([episode.length - span + 1 for episode in pool])
        chosen = rng.choice(len(pool), count, p=room / room.sum())
        starts = rng.integers(room[chosen])
        return [(pool[i], slice(start, start + span)) for i, start in zip(chosen, starts)]

    def pixels(self, runs: list[Run], skip: int = 1) -> Tensor:
        """Every `skip`-th frame of the runs that were last drawn: (B, T, H, W, 3)."""
        return torch.stack([self.held[episode][steps][::skip] for episode, steps in runs])
