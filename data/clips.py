"""Clips to train on, from the toy world, video files or episodes.

A source makes any rows of a group of clips from the group's key: the seed, the step and the group's
number. So any process can make any part of a batch, and a resumed run sees the same clips.
"""

import math
import os
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from numpy.random import Generator, default_rng
from torch import Tensor
from torch.utils.data import get_worker_info

from common import devices
from common.cli import BadInput, counted, one_line
from common.workers import Workers
from data import episodes, find, toy, video

WORLDS, FILES, MASKS, SUBSET, NOISE = range(5)  # each use of chance has a random stream of its own
TRIES = 1000  # unusable files in a row, before giving up
SAMPLED = 100  # files whose content a run remembers

Key = tuple[int, int, int]  # seed, step, group
Skipped = dict[str, str]  # files that were passed over, and why


class Shape(NamedTuple):
    group: int  # clips in a group
    frames: int
    resolution: int
    fps: float


class Toy:
    """Ever new clips of the toy world, or only the first `limit` of one fixed collection."""

    def __init__(self, shape: Shape, limit: int | None) -> None:
        self.shape = shape
        self.limit = limit
        self.name = f"{limit} clips of the toy world" if limit else "the toy world"
        if limit:
            groups = range(math.ceil(limit / shape.group))
            worlds = [toy.draw(default_rng([SUBSET, group]), shape.group) for group in groups]
            self.worlds = np.concatenate(worlds)

    def clips(self, key: Key, rows: slice, skipped: Skipped) -> Tensor:
        rng = default_rng([WORLDS, *key])
        if self.limit:
            worlds = self.worlds[rng.integers(self.limit, size=self.shape.group)]
        else:
            worlds = toy.draw(rng, self.shape.group)
        videos = toy.render(toy.simulate(worlds[rows], self.shape.frames), self.shape.resolution)
        for frames, row in zip(videos, range(rows.start, rows.stop)):
            rng = default_rng([NOISE, *key, row])  # the same noise, however the batch is split
            frames[:] = toy.add_noise(frames, rng.uniform(0, toy.MAX_NOISE), rng)
        return videos


class Episodes:
    """Runs of steps from an HDF5 file, neither cropped nor mirrored: places matter there."""

    def __init__(self, shape: Shape, path: Path, fraction: float) -> None:
        found = episodes.listed(path, shortest=shape.frames)
        kept = found[: max(1, round(fraction * len(found)))]
        self.shape = shape
        self.pools = episodes.Pools(kept, shape.resolution)
        self.name = self.pools.name

    def clips(self, key: Key, rows: slice, skipped: Skipped) -> Tensor:
        _, step, _ = key
        frames = self.shape.frames
        drawn = self.pools.draw(step, frames, self.shape.group, default_rng([FILES, *key]))
        return torch.stack([self.pools.held[one][at : at + frames] for one, at in drawn[rows]])


class Videos:
    """Clips from random places in random videos. None is decoded until a clip is wanted from it."""

    def __init__(
        self, shape: Shape, sources: list[Path], video_fraction: float, frame_fraction: float
    ) -> None:
        self.shape = shape
        self.frame_fraction = frame_fraction
        paths = [os.fsencode(path) for source in sources for path in find.videos(source)]
        # One fixed order for every fraction and seed, so that smaller subsets lie within larger.
        order = default_rng(SUBSET).permutation(len(paths))
        self.count = max(1, round(video_fraction * len(paths)))
        paths = [paths[i] for i in order[: self.count].tolist()]
        # One string of bytes, because each loader worker would end up with its own copy of a list.
        self.paths = b"".join(paths)
        self.ends = np.cumsum([0, *map(len, paths)])

        home = os.path.dirname(os.path.commonprefix(paths))  # this changes when the videos move
        checksum = zlib.crc32(b"".join(path[len(home) :] for path in paths))
        middle = f"the middle {frame_fraction} of " if frame_fraction < 1 else ""
        self.name = f"{middle}{counted(self.count, 'video file')} (list {checksum:08x})"

    def path(self, number: int) -> Path:
        return Path(os.fsdecode(self.paths[self.ends[number] : self.ends[number + 1]]))

    def clips(self, key: Key, rows: slice, skipped: Skipped) -> Tensor:
        rngs = [default_rng([FILES, *key, row]) for row in range(rows.start, rows.stop)]
        return torch.stack([self.first_usable(rng, skipped) for rng in rngs])

    def first_usable(self, rng: Generator, skipped: Skipped) -> Tensor:
        for path in self.candidates(rng):
            try:
                return self.clip(path, rng)
            except BadInput as error:
                skipped[str(path)] = str(error)
        example = next(iter(skipped.values()))
        raise BadInput(f"no usable video among {len(skipped)} tried. For one, {example}")

    def candidates(self, rng: Generator) -> Iterator[Path]:
        """A random file, and then its replacements, in case it is of no use."""
        numbers = rng.choice(self.count, min(self.count, TRIES), replace=False)
        return map(self.path, numbers.tolist())

    def clip(self, path: Path, rng: Generator) -> Tensor:
        _, frames, resolution, fps = self.shape
        return clip(path, frames, fps, resolution, self.frame_fraction, rng)


Source = Toy | Episodes | Videos


def source(
    shape: Shape, data: list[str], video_fraction: float, frame_fraction: float, clips: int | None
) -> Source:
    """What train.py's --data names, cut down as its other flags ask."""
    if not (0 < video_fraction <= 1 and 0 < frame_fraction <= 1):
        raise BadInput("--video-fraction and --frame-fraction must be above 0, and at most 1")
    if data == ["toy"]:
        if video_fraction < 1 or frame_fraction < 1:
            raise BadInput("the toy world has no end to take a fraction of; limit it with --clips")
        return Toy(shape, clips)
    if clips:
        raise BadInput("--clips limits the toy world; for videos, use --video-fraction")
    paths = [Path(name) for name in data]
    for path in filter(episodes.meant, paths):
        if len(paths) > 1 or frame_fraction < 1:
            raise BadInput(f"{path}: episodes are trained on alone, and with no --frame-fraction")
        return Episodes(shape, path, video_fraction)
    return Videos(shape, paths, video_fraction, frame_fraction)


def contents(source: Source) -> list[int | None]:
    """Checksums of a sample of the files, since two collections may have the very same names."""
    if not isinstance(source, Videos):
        return []
    return [glance(source.path(number)) for number in range(min(source.count, SAMPLED))]


def glance(path: Path) -> int | None:
    """A checksum of a video's size and its first bytes. None if there is nothing to read."""
    if os.path.isdir(path):
        path = path.joinpath(*find.images_in(path)[:1])
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with path.open("rb") as file:
        return zlib.crc32(file.read(1 << 16), path.stat().st_size % 2**32)


def check_contents(source: Source, before: list[int | None], skipped: list[str]) -> None:
    """Refuse to resume on other videos. One that was unusable before may have been replaced."""
    for number, (then, now) in enumerate(zip(before, contents(source))):
        assert isinstance(source, Videos)
        path = source.path(number)
        if then and now and then != now and str(path) not in skipped:
            raise BadInput(f"{path}: is not the video that this run began with; use another --out")


def clip(
    path: Path, count: int, fps: float, resolution: int, frame_fraction: float, rng: Generator
) -> Tensor:
    """`count` frames, as (T, H, W, 3) uint8, from within the middle `frame_fraction` of a video.

    A video that is shorter than the clip is padded with its last frame, as in the official loader.
    """
    place = rng.random()
    if os.path.isdir(path):
        frames = from_images(path, count, frame_fraction, place)
    else:
        needed = (count - 1) / fps + 2 * video.ROUNDING
        frames = video.sample(
            path, lambda length: start(length, needed, frame_fraction, place), fps, count
        )

    size, rows, columns = crop(*video.upright_size(frames[0]), resolution, rng)
    scaler = VideoReformatter()
    with video.naming(path):
        pictures = [video.rgb(frame, scaler, size)[rows, columns] for frame in frames]
    clip = torch.from_numpy(np.stack(pictures))
    return clip.flip(2) if rng.integers(2) else clip  # mirrored, half of the time


def start(length: float, needed: float, fraction: float, place: float) -> float:
    """When a clip begins. As `place` goes from 0 to 1, the clip moves across the video's middle."""
    if length < needed:
        return 0
    middle = max(fraction * length, needed)
    return (length - middle) / 2 + place * (middle - needed)


def from_images(folder: Path, count: int, fraction: float, place: float) -> list[av.VideoFrame]:
    """Images have no clock, so a clip takes consecutive ones, as scoring does."""
    names = find.images_in(folder)
    if not names:
        raise BadInput(f"{folder}: not a folder of frames; list the videos in it one by one")
    first = int(start(len(names), count - 1, fraction, place))
    frames = [video.decoded_image(folder / name) for name in names[first : first + count]]
    return frames + [frames[-1]] * (count - len(frames))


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
        nearest = " or ".join(str(n * processes) for n in (share, share + 1) if n)
        cause = f"{processes} processes cannot share a batch of {batch}"
        raise BadInput(f"{cause}; use --batch {nearest}")
    size = max(n for n in range(1, min(largest, group) + 1) if math.gcd(share, group) % n == 0)
    firsts = range(devices.RANK * share, (devices.RANK + 1) * share, size)
    return [Part(first // group, slice(first % group, first % group + size)) for first in firsts]


def micro_batch(source: Source, item: tuple[Key, slice]) -> tuple[Tensor, Skipped]:
    """Some rows of a group of clips, and the files that were skipped on the way."""
    skipped: Skipped = {}
    clips = source.clips(*item, skipped)
    if get_worker_info():
        try:
            clips.share_memory_()  # left to the queue, a full /dev/shm would hang and not fail
        except RuntimeError as error:
            cause = f"a worker could not hand over its clips ({one_line(error)})"
            raise BadInput(f"{cause}; lower --workers, or give /dev/shm more room") from error
    return clips, skipped


class Loader:
    """This process's clips, in order: each of its parts of each step's batch."""

    def __init__(
        self,
        source: Source,
        seed: int,
        parts: list[Part],
        device: torch.device,
        workers: int | None,
    ) -> None:
        self.source, self.seed, self.parts, self.device = source, seed, parts, device
        self.skipped: Skipped = {}
        if isinstance(source, Episodes):  # they are in memory, and each worker would hold a copy
            workers = 0
        elif workers is None:  # on a CPU, toy clips are too cheap to be worth another process
            worthwhile = device.type != "cpu" or isinstance(source, Videos)
            workers = min(devices.cores(), 12) if worthwhile else 0
        self.workers = workers

    def start(self, steps: range) -> None:
        if isinstance(self.source, Episodes) and steps:
            self.source.pools.load(steps.start)  # now, while a signal still stops the run at once
        items = (
            ((self.seed, step, part.group), part.rows) for step in steps for part in self.parts
        )
        make = partial(micro_batch, self.source)
        self.coming = Workers(make, items, self.workers, pin=self.device.type == "cuda")

    def __next__(self) -> Tensor:
        clips, skipped = next(self.coming)
        self.skipped |= skipped
        return clips.to(self.device, non_blocking=self.device.type == "cuda")

    def close(self) -> None:
        self.coming.close()
