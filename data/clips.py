"""Training clips, from the toy world, video files or episodes, with their masks.

A step's clips and masks depend on the seed and the step alone. So any process can make any part of
any batch, and a resumed run sees what an unbroken one would have seen.
"""

import atexit
import itertools
import math
import multiprocessing
import os
import re
import signal
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from numpy.random import Generator, default_rng
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

import masks
from common.cli import BadInput, counted
from data import episodes, toy, video
from masks import GROUP, Mask
from model import Config

WORLDS, FILES, MASKS, SUBSET = range(4)  # each use of chance has a stream of its own
TRIES = 1000  # unusable files in a row, before giving up


class Batch(NamedTuple):
    clips: Tensor | None  # (B, T, H, W, 3) uint8, or None if no usable file was found
    masks: list[Mask]
    skipped: dict[str, str]  # files that were passed over, and why

    def to(self, device: torch.device) -> tuple[Tensor, list[Mask]]:
        assert self.clips is not None
        clips = self.clips.to(device, non_blocking=device.type == "cuda")
        return clips, [mask.to(device) for mask in self.masks]


class Toy:
    """Ever new clips of the toy world, or only the first `limit` of one fixed collection."""

    def __init__(self, config: Config, limit: int | None) -> None:
        self.config, self.limit = config, limit
        self.name = f"{limit} clips of the toy world" if limit else "the toy world"
        if limit:
            groups = range(math.ceil(limit / GROUP))
            self.worlds = np.concatenate(
                [toy.draw(default_rng([SUBSET, i]), GROUP) for i in groups]
            )

    def clips(self, key: list[int], rows: slice, skipped: dict[str, str]) -> Tensor | None:
        rng = default_rng([WORLDS, *key])
        worlds = (
            self.worlds[rng.integers(self.limit, size=GROUP)]
            if self.limit
            else toy.draw(rng, GROUP)
        )
        return toy.render(toy.simulate(worlds[rows], self.config.frames), self.config.resolution)


class Episodes:
    """Runs of steps from an HDF5 file, neither cropped nor mirrored: places mean something there."""

    def __init__(self, config: Config, path: Path, fraction: float) -> None:
        found = episodes.listed(path, shortest=config.frames)
        self.pools = episodes.Pools(
            found[: max(1, round(fraction * len(found)))], config.resolution
        )
        self.config, self.name = config, self.pools.name

    def clips(self, key: list[int], rows: slice, skipped: dict[str, str]) -> Tensor | None:
        (_, step, _), frames = key, self.config.frames
        drawn = self.pools.draw(step, frames, GROUP, default_rng([FILES, *key]))
        return torch.stack([self.pools.held[one][at : at + frames] for one, at in drawn[rows]])


class Videos:
    """Clips from random places in random files. No file is opened until a clip is wanted from it."""

    def __init__(
        self, config: Config, sources: list[Path], video_fraction: float, frame_fraction: float
    ) -> None:
        paths = [os.fsencode(path) for source in sources for path in listed(source)]
        # One fixed order for every fraction and seed, so that smaller subsets lie within larger ones.
        order = default_rng(SUBSET).permutation(len(paths))
        paths = [paths[i] for i in order[: max(1, round(video_fraction * len(paths)))].tolist()]
        self.config, self.frame_fraction = config, frame_fraction
        # One string of bytes, because each loader worker would end up with its own copy of a list.
        self.paths, self.ends = b"".join(paths), np.cumsum([0, *map(len, paths)])
        middle = f"the middle {frame_fraction} of " if frame_fraction < 1 else ""
        home = os.path.dirname(os.path.commonprefix(paths))  # may change, when a run moves
        checksum = zlib.crc32(b"".join(path[len(home) :] for path in paths))
        self.name = f"{middle}{counted(len(paths), 'video file')} (list {checksum:08x})"

    def clips(self, key: list[int], rows: slice, skipped: dict[str, str]) -> Tensor | None:
        clips = []
        for row in range(rows.start, rows.stop):
            rng = default_rng([FILES, *key, row])
            for path in self.candidates(rng):
                try:
                    clips.append(self.clip(path, rng))
                    break
                except BadInput as error:
                    skipped[str(path)] = str(error)
            else:
                return None
        return torch.stack(clips)

    def candidates(self, rng: Generator) -> Iterator[Path]:
        """A random file, and then its replacements, in case it is of no use."""
        count = len(self.ends) - 1
        for i in rng.choice(count, min(count, TRIES), replace=False):
            yield Path(os.fsdecode(self.paths[self.ends[i] : self.ends[i + 1]]))

    def clip(self, path: Path, rng: Generator) -> Tensor:
        count, fps = self.config.frames, self.config.fps
        needed = (count - 1) / fps + 0.002
        with video.opened(path) as file:
            length = video.duration(file)
            if length < needed:
                raise BadInput(f"{path}: lasts {length:.2f} s, and a clip takes {needed:.2f} s")
            middle = max(self.frame_fraction * length, needed)
            start = (length - middle) / 2 + rng.uniform(0, middle - needed)
            timed = video.sample(file, start, fps, count)

            first = next(timed, None)
            if first is None:
                raise ValueError("it ends early")
            size, rows, columns = crop(*video.upright_size(first[1]), self.config.resolution, rng)
            scaler = VideoReformatter()
            frames = [
                video.rgb(frame, scaler, size)[rows, columns]
                for _, frame in itertools.chain([first], timed)
            ]
            if len(frames) < count:
                raise ValueError("it ends early")
        clip = torch.from_numpy(np.stack(frames))
        return clip.flip(2) if rng.integers(2) else clip  # mirrored, half of the time


Source = Toy | Episodes | Videos


def crop(
    height: int, width: int, side: int, rng: Generator
) -> tuple[tuple[int, int], slice, slice]:
    """The paper's random resized crop, as a size to scale frames to and the square to keep of that."""
    for _ in range(10):
        area = rng.uniform(0.3, 1.0) * height * width
        aspect = math.exp(rng.uniform(math.log(0.75), math.log(1.35)))
        h, w = math.sqrt(area / aspect), math.sqrt(area * aspect)
        if h <= height and w <= width:
            break
    else:  # a long, thin frame: take the largest crop of an allowed shape
        h, w = min(height, width / 0.75), min(width, height * 1.35)
    size = (
        2 * round(height * side / h / 2),
        2 * round(width * side / w / 2),
    )  # odd ones scale slowly
    top, left = (int(rng.integers(length - side + 1)) for length in size)
    return size, slice(top, top + side), slice(left, left + side)


def listed(source: Path) -> list[str]:
    """The videos in a folder, or in a text file with a path on each line (relative to that file)."""
    source = Path(os.path.abspath(source))
    if not source.exists():
        raise BadInput(
            f"{source}: no such folder or file; --data takes folders, and lists of paths"
        )
    if source.is_dir():
        paths = video.search(source)
    elif source.suffix.lower() in video.VIDEOS:
        paths = [str(source)]
    else:
        try:
            text = source.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise BadInput(f"{source}: not a list of paths in UTF-8; save it as that") from error
        text = re.sub(
            r"(?m)[ ,\t]-?\d+[ \t]*$", "", text
        )  # the official lists end each line with a label
        folder, lines = str(source.parent), (line.strip().strip('"') for line in text.split("\n"))
        paths = [os.path.join(folder, os.path.expanduser(line)) for line in lines if line]
    if not paths:
        raise BadInput(f"{source}: no videos there (looked for {' '.join(video.VIDEOS)})")
    return paths


def source(
    config: Config, data: list[str], video_fraction: float, frame_fraction: float, clips: int | None
) -> Source:
    """What train.py's --data names, cut down as its other flags ask."""
    if not (0 < video_fraction <= 1 and 0 < frame_fraction <= 1):
        raise BadInput("--video-fraction and --frame-fraction must be above 0, and at most 1")
    if data == ["toy"]:
        if video_fraction < 1 or frame_fraction < 1:
            raise BadInput("the toy world has no end to take a fraction of; limit it with --clips")
        return Toy(config, clips)
    if clips:
        raise BadInput("--clips limits the toy world; for videos, use --video-fraction")
    paths = [Path(name) for name in data]
    if path := next(filter(episodes.meant, paths), None):
        if len(paths) > 1 or frame_fraction < 1:
            raise BadInput(f"{path}: episodes are trained on alone, and with no --frame-fraction")
        return Episodes(config, path, video_fraction)
    return Videos(config, paths, video_fraction, frame_fraction)


class MicroBatches(Dataset[Batch]):
    """Item (step, rows) is those rows of that step's global batch. They lie within one group."""

    def __init__(self, source: Source, mask: str, seed: int) -> None:
        self.source, self.mask, self.seed = source, mask, seed

    def __getitem__(self, item: tuple[int, range]) -> Batch:
        step, part = item
        group, first = divmod(part.start, GROUP)
        key, rows = [self.seed, step, group], slice(first, first + len(part))
        config = self.source.config
        grid = config.grid(config.frames, config.resolution)
        drawn = masks.draw(self.mask, grid, default_rng([MASKS, *key]))
        drawn = [Mask(seen[rows].contiguous(), hidden[rows].contiguous()) for seen, hidden in drawn]
        skipped: dict[str, str] = {}
        clips = self.source.clips(key, rows, skipped)
        if clips is not None and get_worker_info():
            clips.share_memory_()  # left to the queue, a full /dev/shm would be a hang and not an error
        return Batch(clips, drawn, skipped)


def split(share: range, most: int) -> list[range]:
    """Cut a process's share of a batch into equal micro-batches, none of which straddles a group."""
    size = max(n for n in range(1, min(most, GROUP) + 1) if math.gcd(len(share), GROUP) % n == 0)
    return [share[i : i + size] for i in range(0, len(share), size)]


class Loader(Iterator[Batch]):
    """This process's micro-batches, in order, made ahead by worker processes."""

    def __init__(
        self,
        source: Source,
        mask: str,
        seed: int,
        steps: range,
        parts: list[range],
        workers: int | None,
    ) -> None:
        gpu = torch.cuda.is_available()
        if isinstance(source, Episodes):  # already in memory, and each worker would hold a copy
            workers = 0
        elif workers is None:  # on a CPU, toy clips are too cheap to be worth another process
            cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            workers = min(max(cores, 1), 12) if gpu or isinstance(source, Videos) else 0
        loader = DataLoader(
            MicroBatches(source, mask, seed),
            batch_size=None,
            sampler=((step, part) for step in steps for part in parts),
            num_workers=workers,
            pin_memory=gpu,
            worker_init_fn=ignore_signals,
        )
        self.batches, self.per_step = iter(loader), len(parts)
        atexit.register(kill_workers)

    def __next__(self) -> Batch:
        return next(self.batches)


def ignore_signals(worker: int) -> None:
    """Workers leave Ctrl-C and SIGTERM to the training loop, which has a checkpoint to write first."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def kill_workers() -> None:
    """Python ends its children with SIGTERM, and would wait for ever for ones that ignore it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch would report their deaths
    for worker in multiprocessing.active_children():
        worker.kill()
