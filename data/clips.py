"""Clips to train on, from the toy world, video files or episodes.

A source makes any rows of a group of clips from the group's key: the seed, the step and the group's
number. So any process can make any part of a batch, and a resumed run sees the same clips.
"""

import math
import os
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor
from torch.utils.data import get_worker_info
from tqdm import tqdm

from common import devices
from common.cli import BadInput, counted, explained
from common.workers import in_workers
from data import episodes, find, toy, video

WORLDS, FILES, MASKS, SUBSET, NOISE = range(5)  # each use of chance has a random stream of its own
TRIES = 1000  # unusable files in a row, before giving up
SAMPLED = 100  # files whose content a run remembers
SMALL = 128  # pixels on a frame's shorter side; videos are held in memory at this size or less
HELD_PIXELS = 2 * 10**8  # in the centre squares of all frames that are held: about 1.5 GB
MOST_WORKERS = 24  # by default

Key = tuple[int, int, int]  # seed, step, group
Skipped = dict[str, str]  # files that were passed over, and why


class Shape(NamedTuple):
    group: int  # clips in a group
    frames: int
    resolution: int
    fps: float


# --------------------------------------------------------------------------------------------------
# Sources


class Toy:
    """Ever new clips of the toy world, or only the first `limit` of one fixed collection."""

    def __init__(self, shape: Shape, limit: int | None, noise: float = toy.MAX_NOISE) -> None:
        self.shape = shape
        self.limit = limit
        self.noise = noise
        self.name = f"{limit} clips of the toy world" if limit else "the toy world"
        if limit:
            groups = range(math.ceil(limit / shape.group))
            worlds = [toy.draw(default_rng([SUBSET, group]), shape.group) for group in groups]
            self.worlds = np.concatenate(worlds)

    def load(self, step: int) -> bool:
        """Bring into memory what is to be held there, and say whether there is any."""
        return False

    def clips(self, key: Key, rows: slice, skipped: Skipped) -> Tensor:
        rng = default_rng([WORLDS, *key])
        if self.limit:
            worlds = self.worlds[rng.integers(self.limit, size=self.shape.group)]
        else:
            worlds = toy.draw(rng, self.shape.group)
        videos = toy.render(toy.simulate(worlds[rows], self.shape.frames), self.shape.resolution)
        for frames, row in zip(videos, range(rows.start, rows.stop)):
            rng = default_rng([NOISE, *key, row])  # the same noise, however the batch is split
            frames[:] = toy.add_noise(frames, rng.uniform(0, self.noise), rng)
        return videos


class Episodes:
    """Runs of steps from an HDF5 file, neither cropped nor mirrored: places matter there."""

    def __init__(self, shape: Shape, path: Path, fraction: float) -> None:
        found = episodes.listed(path, shortest=shape.frames)
        kept = found[: max(1, round(fraction * len(found)))]
        self.shape = shape
        self.pools = episodes.Pools(kept, shape.resolution)
        self.name = self.pools.name

    def load(self, step: int) -> bool:
        return bool(self.pools.load(step))

    def clips(self, key: Key, rows: slice, skipped: Skipped) -> Tensor:
        _, step, _ = key
        rng = default_rng([FILES, *key])
        runs = self.pools.draw(step, self.shape.frames, self.shape.group, rng)
        return self.pools.pixels(runs[rows])


class Videos:
    """Clips from random places in random videos, decoded as they are wanted or held in memory."""

    def __init__(
        self, shape: Shape, sources: list[Path], video_fraction: float, frame_fraction: float
    ) -> None:
        self.shape = shape
        self.frame_fraction = frame_fraction
        self.held: dict[Path, list[video.Shown]] = {}
        paths = [os.fsencode(path) for source in sources for path in find.videos(source)]
        # One fixed order for every fraction and seed, so that smaller subsets lie within larger.
        order = default_rng(SUBSET).permutation(len(paths))
        self.count = max(1, round(video_fraction * len(paths)))
        paths = [paths[i] for i in order[: self.count]]
        self.paths = np.array(paths)  # each loader worker would end up with its own copy of a list

        home = os.path.dirname(os.path.commonprefix(paths))  # this changes when the videos move
        checksum = zlib.crc32(b"".join(path[len(home) :] for path in paths).replace(b"\\", b"/"))
        middle = f"the middle {frame_fraction} of " if frame_fraction < 1 else ""
        self.name = f"{middle}{counted(self.count, 'video file')} (list {checksum:08x})"

    def path(self, number: int) -> Path:
        return Path(os.fsdecode(self.paths[number]))

    def load(self, step: int) -> bool:
        """Decode a small collection once, and not for every clip, if the model is small too."""
        side = 2 * self.shape.resolution  # so that even the smallest crop is not enlarged
        if side > SMALL or self.count > SAMPLED:
            return False
        counts = {}
        for path in map(self.path, range(self.count)):
            with suppress(BadInput):  # a broken file is reported when it is drawn
                first = next(video.from_start(path)).frame
                if min(first.height, first.width) > SMALL:  # or it is quick to decode as it is
                    counts[path] = video.count_frames(path)
            if path.is_dir() or sum(counts.values()) * side**2 > HELD_PIXELS:
                return False
        for path, count in counts.items():
            frames = tqdm(video.shrunk(path, side), path.name, count, leave=False, unit="frame")
            with suppress(BadInput):
                self.held[path] = list(frames)
        return bool(self.held)

    def clips(self, key: Key, rows: slice, skipped: Skipped) -> Tensor:
        rngs = [default_rng([FILES, *key, row]) for row in range(rows.start, rows.stop)]
        return torch.stack([self.first_usable(rng, skipped) for rng in rngs])

    def first_usable(self, rng: Generator, skipped: Skipped) -> Tensor:
        """A clip of a random file, or of another in its place if that is of no use."""
        numbers = rng.choice(self.count, min(self.count, TRIES), replace=False)
        for path in map(self.path, numbers.tolist()):
            try:
                return clip(path, self.shape, self.frame_fraction, rng, self.held.get(path))
            except BadInput as error:
                skipped[str(path)] = str(error)
        raise BadInput(f"no usable video among {len(skipped)} tried. For one, {skipped[str(path)]}")


Source = Toy | Episodes | Videos


def source(
    shape: Shape,
    data: list[str],
    video_fraction: float,
    frame_fraction: float,
    clips: int | None,
    noise: float,
) -> Source:
    """What train.py's --data names, cut down as its other flags ask."""
    if not (0 < video_fraction <= 1 and 0 < frame_fraction <= 1):
        raise BadInput("--video-fraction and --frame-fraction must be above 0, and at most 1")
    if data == ["toy"]:
        if video_fraction < 1 or frame_fraction < 1:
            raise BadInput("the toy world has no end to take a fraction of; limit it with --clips")
        return Toy(shape, clips, noise)
    if clips:
        raise BadInput("--clips limits the toy world; for videos, use --video-fraction")
    paths = [Path(name) for name in data]
    for path in filter(episodes.meant, paths):
        if len(paths) > 1 or frame_fraction < 1:
            raise BadInput(f"{path}: episodes are trained on alone, and with no --frame-fraction")
        return Episodes(shape, path, video_fraction)
    return Videos(shape, paths, video_fraction, frame_fraction)


def contents(source: Source, before: list[int | None], skipped: list[str]) -> list[int | None]:
    """Checksums of a sample of the files, since two collections may have the very same names.

    A run resumes only if they are as `before`. A file that was unusable may have been replaced.
    """
    if not isinstance(source, Videos):
        return []
    paths = [source.path(number) for number in range(min(source.count, SAMPLED))]
    for path, then in zip(paths, before):
        if then and glance(path) not in (then, None) and str(path) not in skipped:
            raise BadInput(f"{path}: is not the video that this run began with; use another --out")
    return before or list(map(glance, paths))


def glance(path: Path) -> int | None:
    """A checksum of a video's size and its first bytes. None if there is nothing to read."""
    with suppress(OSError, IndexError, BadInput):
        if path.is_dir():
            path /= find.images_in(path)[0]
        if path.is_file():  # a pipe could hang
            with path.open("rb") as file:
                return zlib.crc32(file.read(1 << 16), path.stat().st_size % 2**32)
    return None


# --------------------------------------------------------------------------------------------------
# One clip from one video: a random moment, a random crop, and perhaps a mirror


def clip(
    path: Path,
    shape: Shape,
    frame_fraction: float,
    rng: Generator,
    held: list[video.Shown] | None = None,
) -> Tensor:
    """A clip, as (T, H, W, 3) uint8, from within the middle `frame_fraction` of a video.

    A video that is shorter than the clip is padded with its last frame, as in the official loader.
    """
    _, count, resolution, fps = shape
    place = rng.random()

    def start(length: float, needed: float = (count - 1) / fps + 2 * video.ROUNDING) -> float:
        """As `place` goes from 0 to 1, the clip moves across the video's middle."""
        middle = max(frame_fraction * length, needed)
        return max(0, (length - middle) / 2 + place * (middle - needed))

    with video.naming(path):
        if held:
            frames = video.pick(held, start(held[-1].until), fps, count)
        elif path.is_dir():
            # Images have no clock, so a clip takes consecutive ones, as scoring does.
            names = find.images_in(path)
            if not names:
                raise BadInput(f"{path}: not a folder of frames; list the videos in it one by one")
            first = int(start(len(names), needed=count - 1))
            frames = [video.decoded_image(path / name) for name in names[first : first + count]]
            frames += frames[-1:] * (count - len(frames))
        else:
            frames = video.sample(path, start, fps, count)
        size, rows, columns = crop(*video.upright_size(frames[0]), resolution, rng)
        cropped = [video.rgb(frame, size)[rows, columns] for frame in frames]
    clip = torch.from_numpy(np.stack(cropped))
    return clip.flip(2) if rng.integers(2) else clip  # mirrored, half of the time


def crop(
    height: int, width: int, side: int, rng: Generator
) -> tuple[tuple[int, int], slice, slice]:
    """The paper's random resized crop, as a size to scale to and the square to keep of that."""
    for _ in range(10):
        area = rng.uniform(0.3, 1.0) * height * width
        aspect = math.exp(rng.uniform(math.log(0.75), math.log(1.35)))
        h, w = math.sqrt(area / aspect), math.sqrt(area * aspect)
        if h <= height and w <= width:
            break
    else:  # a long, thin frame: take the largest crop of an allowed shape
        h, w = min(height, width / 0.75), min(width, height * 1.35)
    # Even sizes, because odd ones scale slowly.
    size = (2 * round(height * side / h / 2), 2 * round(width * side / w / 2))
    top, left = (int(rng.integers(length - side + 1)) for length in size)
    return size, slice(top, top + side), slice(left, left + side)


# --------------------------------------------------------------------------------------------------
# Micro-batches, prefetched by worker processes


class Part(NamedTuple):
    """Where a micro-batch lies in the whole batch: some rows of one group."""

    group: int
    rows: slice

    @property
    def size(self) -> int:
        return self.rows.stop - self.rows.start


def split(batch: int, largest: int, group: int) -> list[Part]:
    """Cut this process's share of a batch into equal micro-batches, each within one group."""
    processes = devices.WORLD_SIZE
    share, left = divmod(batch, processes)
    if left:
        raise BadInput(f"--batch {batch} must be a multiple of the {processes} processes")
    size = max(n for n in range(1, min(largest, group) + 1) if math.gcd(share, group) % n == 0)
    firsts = range(devices.RANK * share, (devices.RANK + 1) * share, size)
    return [Part(first // group, slice(first % group, first % group + size)) for first in firsts]


def micro_batch(source: Source, item: tuple[Key, slice]) -> tuple[Tensor, Skipped]:
    """Some rows of a group of clips, and the files that were skipped on the way."""
    skipped: Skipped = {}
    clips = source.clips(*item, skipped)
    if get_worker_info():
        advice = "a worker could not hand over its clips; lower --workers, or enlarge /dev/shm"
        with explained("RuntimeError", advice):
            clips.share_memory_()  # left to the queue, a full /dev/shm would hang and not fail
    return clips, skipped


@dataclass
class Loader:
    """This process's clips, in order: each of its parts of each step's batch."""

    source: Source
    seed: int
    parts: list[Part]
    device: torch.device
    workers: int | None
    skipped: Skipped = field(default_factory=dict)

    def start(self, steps: range) -> None:
        count = self.workers
        # Load now, while a signal still stops the run at once.
        if self.source.load(steps.start):
            count = 0  # the clips come from memory, and each worker would hold a copy
        elif count is None:  # on a CPU, toy clips are too cheap to be worth another process
            worthwhile = self.device.type != "cpu" or isinstance(self.source, Videos)
            count = min(devices.cores(), MOST_WORKERS) if worthwhile else 0
        items = (
            ((self.seed, step, part.group), part.rows) for step in steps for part in self.parts
        )
        self.pin = self.device.type == "cuda"
        self.coming = in_workers(partial(micro_batch, self.source), items, count, self.pin)

    def __next__(self) -> Tensor:
        clips, skipped = next(self.coming)
        self.skipped |= skipped
        return clips.to(self.device, non_blocking=self.pin)

    def close(self) -> None:
        self.coming.close()
