"""A video under test, and how its frames are picked and sized for the model."""

import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from torch import Tensor

from data import toy, video
from data.episodes import Episode

T = TypeVar("T")


@dataclass(frozen=True)
class Protocol:
    skip: int | None  # keep every skip-th frame; with None, pick frames by the clock, at `fps`
    window: int  # like the stride and the contexts, in kept frames
    contexts: tuple[int, ...]
    stride: int = 2
    resolution: int = 224
    fps: float | None = None


class Frame(NamedTuple):
    time: float  # in seconds. Only video files have a clock: all else counts frames.
    pixels: Tensor  # (H, W, 3), from 0 to 255
    digest: bytes  # of the pixels


@dataclass(eq=False)
class Video:
    label: dict[str, Any]  # how its line of scores begins
    source: (
        Path | Episode | np.ndarray
    )  # a video file or a folder of images; or the toy world's bodies
    images: tuple[str, ...] = ()  # in a folder, the frames' names
    square: bool = False  # keep the centre square, in place of squashing the whole frame
    first: Callable[[], int] = lambda: 0  # the frame to begin at; finding it out may take a while

    def __str__(self) -> str:
        return str(self.label["video"] if isinstance(self.source, np.ndarray) else self.source)

    def frames(self, protocol: Protocol) -> Iterator[Frame]:
        """The kept frames, one at a time."""
        for time, picture in self.pictures(protocol):
            picture = np.ascontiguousarray(picture)
            yield Frame(time, torch.from_numpy(picture), hashlib.sha256(picture.data).digest()[:12])

    def pictures(self, protocol: Protocol) -> Iterator[tuple[float, np.ndarray]]:
        def kept(frames: Iterable[T], first: int = 0) -> Iterator[T]:
            return itertools.islice(frames, first, None, protocol.skip)

        side = protocol.resolution
        if isinstance(self.source, np.ndarray):
            yield from kept(enumerate(toy.render(self.source[None], side)[0].numpy()))
        elif isinstance(self.source, Episode):
            yield from kept(enumerate(self.source.pixels(side).numpy()))
        elif self.images:
            for number, name in kept(enumerate(self.images)):
                yield number, self.resize(video.image(self.source / name), side)
        else:
            first, scaler = self.first(), VideoReformatter()
            with video.opened(self.source) as file:
                file.streams.video[0].thread_type = "AUTO"
                frames = kept(video.decode(file), first)
                for time, frame in video.at_rate(frames, protocol.fps) if protocol.fps else frames:
                    yield time, self.resize(video.rgb(frame, scaler), side)

    def resize(self, picture: np.ndarray, side: int) -> np.ndarray:
        """As the paper's evaluation does it: bilinear, in floating point, with no antialiasing.

        That reads only two rows and two columns for each one it writes, so only those become floats.
        """
        shortest = min(picture.shape[:2])
        for _ in ("rows", "columns"):
            length = shortest if self.square else len(picture)
            at = ((np.arange(side) + 0.5) * length / side - 0.5).clip(0, length - 1)
            at += (len(picture) - length) // 2
            low, high = (
                picture[index.astype(int)].astype("f4") for index in (np.floor(at), np.ceil(at))
            )
            picture = (low + (high - low) * (at % 1).astype("f4")[:, None, None]).swapaxes(0, 1)
        return picture

    @cached_property
    def checksum(self) -> str:
        """Of the content, so that a video that has changed is never taken for one already scored."""
        crc = 0
        for chunk in self.chunks():
            crc = zlib.crc32(chunk, crc)
        return f"{crc:08x}"

    def chunks(self) -> Iterator[bytes]:
        if isinstance(self.source, np.ndarray):
            yield self.source.tobytes()
        elif isinstance(self.source, Episode):
            yield from (frames.tobytes() for frames in self.source.chunks())
        else:
            for path in [self.source / name for name in self.images] or [self.source]:
                with path.open("rb") as file:
                    yield from iter(lambda: file.read(1 << 20), b"")


def labelled(
    name: str, scene: str, pair: str, possible: bool, group: str, *properties: str, **more: Any
) -> dict[str, Any]:
    names = dict(video=name, scene=scene, pair=pair, possible=possible)
    return names | dict(group=group, properties=list(properties), **more)


def ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made in a thread while the one before is in use: decode as the model works."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
