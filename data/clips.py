"""Clips to train on, from the toy world, video files or episodes.

A source makes any rows of a group of clips from the group's key: the seed, the step and the group's
number. So any process can make any part of a batch, and a resumed run sees the same clips.
"""

import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor

from common.cli import BadInput, counted
from data import episodes, find, toy, video_clips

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
        for video, row in zip(videos, range(rows.start, rows.stop)):
            rng = default_rng([NOISE, *key, row])  # the same noise, however the batch is split
            video[:] = toy.add_noise(video, rng.uniform(0, toy.MAX_NOISE), rng)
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
        return video_clips.clip(path, frames, fps, resolution, self.frame_fraction, rng)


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
