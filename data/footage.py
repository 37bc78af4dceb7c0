"""A video under test, and how its frames are picked and sized for the model."""

import itertools
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from common import devices
from common.cli import BadInput
from data import toy_events, video
from data.episodes import Episode

T = TypeVar("T")
Label = dict[str, Any]  # how a video's line of scores begins
Timed = tuple[float, np.ndarray]  # a time, and a picture: (H, W, 3), from 0 to 255


@dataclass(frozen=True)
class Protocol:
    skip: int | None  # keep every skip-th frame; with None, pick frames by the clock, at `fps`
    window: int  # like the stride and the contexts, in kept frames
    contexts: tuple[int, ...]
    stride: int = 2
    resolution: int = 224
    fps: float | None = None
    last_window: bool = False  # add one that ends on the last frame, if the stride misses that

    def kept(self, frames: Iterable[T]) -> Iterator[T]:
        return itertools.islice(frames, 0, None, self.skip)


@dataclass(eq=False)
class Video(ABC):
    label: Label
    limit: int | None = field(default=None, kw_only=True)  # kept frames, to match a partner's
    unit = "frame"  # of its times. Only video files have a clock.

    def __str__(self) -> str:
        return str(self.label["video"])

    def frames(self, protocol: Protocol) -> Iterator[Timed]:
        """The kept frames, one at a time, at the protocol's resolution."""
        count = 0
        for time, picture in itertools.islice(self.pictures(protocol), self.limit):
            count += 1
            yield time, np.ascontiguousarray(picture)
        if count < protocol.window:
            cause = f"gives {count} frames, fewer than one window of {protocol.window}"
            raise BadInput(f"{self}: {cause}; use a longer video, or a smaller --skip or --window")

    @cached_property
    def checksum(self) -> str:
        """Of the content, so that a changed video is never taken for one already scored."""
        crc = 0
        for chunk in self.chunks():
            crc = zlib.crc32(chunk, crc)
        return f"{crc:08x}"

    @abstractmethod
    def pictures(self, protocol: Protocol) -> Iterator[Timed]: ...

    @abstractmethod
    def chunks(self) -> Iterator[bytes]:
        """The content as it is stored."""

    @abstractmethod
    def stills(self, times: Iterable[float]) -> list[np.ndarray]:
        """Pictures for a figure."""


@dataclass(eq=False)
class VideoFile(Video):
    path: Path
    square: bool = False  # keep the centre square, in place of squashing the whole frame
    first: Callable[[], int] = lambda: 0  # the frame to begin at; finding it out may take a while
    unit = "seconds"

    def __str__(self) -> str:
        return str(self.path)

    def pictures(self, protocol: Protocol) -> Iterator[Timed]:
        for time, picture in video.read(self.path, protocol.fps, protocol.skip, self.first()):
            yield time, resize(picture, protocol.resolution, self.square)

    def count(self, protocol: Protocol) -> int:
        """How many frames will be kept, without decoding them."""
        if protocol.fps:
            return math.ceil((video.length(self.path) - 0.001) * protocol.fps)
        return math.ceil(video.count_frames(self.path) / (protocol.skip or 1))

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            while chunk := file.read(1 << 20):
                yield chunk

    def stills(self, times: Iterable[float]) -> list[np.ndarray]:
        return [video.still(self.path, time) for time in times]


@dataclass(eq=False)
class ImageFolder(Video):
    path: Path
    names: tuple[str, ...]

    def __str__(self) -> str:
        return str(self.path)

    def pictures(self, protocol: Protocol) -> Iterator[Timed]:
        kept = protocol.kept(enumerate(self.names))
        side = protocol.resolution
        begun = ((number, sized(Image.at(self.path / name), side)) for number, name in kept)
        for number, picture in devices.look_ahead(begun):
            if picture.exception():  # its message may name another file, that has the same bytes
                yield number, read_sized(self.path / self.names[number], side)
            else:
                yield number, picture.result()

    def count(self, protocol: Protocol) -> int:
        return len(self.names[:: protocol.skip])

    def chunks(self) -> Iterator[bytes]:
        return ((self.path / name).read_bytes() for name in self.names)

    def stills(self, times: Iterable[float]) -> list[np.ndarray]:
        return [video.image(self.path / self.names[round(time)]) for time in times]


@dataclass(frozen=True)
class Image:
    """An image file, which equals any other with the same bytes."""

    content: bytes
    path: Path = field(compare=False)

    @staticmethod
    def at(path: Path) -> "Image":
        if not path.is_file():  # also keeps out pipes, which could hang
            raise BadInput(f"{path}: no such file; check the path")
        with video.naming(path):
            return Image(path.read_bytes(), path)


@lru_cache(maxsize=64)  # the four videos of an IntPhys scene are read together, and share frames
def sized(image: Image, side: int) -> Future[np.ndarray]:
    """Begin to decode and resize an image, on any free core."""
    return devices.POOL.submit(read_sized, image.path, side)


def read_sized(path: Path, side: int) -> np.ndarray:
    return resize(video.image(path), side)


@dataclass(eq=False)
class ToyVideo(Video):
    bodies: np.ndarray  # (frames, 9)
    noise: float
    seed: int

    def film(self, resolution: int) -> np.ndarray:
        name = self.label["video"]  # which gives every video noise of its own
        return toy_events.film(self.bodies, resolution, self.noise, self.seed, name).numpy()

    def pictures(self, protocol: Protocol) -> Iterator[Timed]:
        return protocol.kept(enumerate(self.film(protocol.resolution)))

    def chunks(self) -> Iterator[bytes]:
        yield self.bodies.tobytes()
        yield repr([self.noise, self.seed]).encode()

    def stills(self, times: Iterable[float]) -> list[np.ndarray]:
        return list(self.film(120)[[round(time) for time in times]])


@dataclass(eq=False)
class EpisodeVideo(Video):
    episode: Episode

    def __str__(self) -> str:
        return str(self.episode)

    def pictures(self, protocol: Protocol) -> Iterator[Timed]:
        return protocol.kept(enumerate(self.episode.pixels(protocol.resolution).numpy()))

    def chunks(self) -> Iterator[bytes]:
        return (frames.tobytes() for frames in self.episode.chunks())

    def stills(self, times: Iterable[float]) -> list[np.ndarray]:
        return list(self.episode.pixels(128).numpy()[[round(time) for time in times]])


@dataclass(eq=False)
class ArrayVideo(Video):
    """Frames that a program has passed in."""

    array: np.ndarray

    def __post_init__(self) -> None:
        shape = self.array.shape
        if len(shape) != 4 or shape[-1] != 3 or not self.array.size:
            hint = "; their channels seem to come first" if 3 in shape[:2] else ""
            raise BadInput(f"frames must have the shape (T, H, W, 3), not {shape}{hint}")
        low, high = self.array.min(), self.array.max()
        if self.array.dtype != np.uint8 and not (low >= 0 and 1 < high <= 255):
            found = f"these are {self.array.dtype} from {low:.3g} to {high:.3g}"
            raise BadInput(f"frames must be uint8, from 0 to 255; {found}")

    def pictures(self, protocol: Protocol) -> Iterator[Timed]:
        for number, picture in protocol.kept(enumerate(self.array)):
            yield number, resize(picture, protocol.resolution)

    def chunks(self) -> Iterator[bytes]:
        yield self.array.tobytes()

    def stills(self, times: Iterable[float]) -> list[np.ndarray]:
        return [self.array[round(time)] for time in times]


def resize(picture: np.ndarray, side: int, square: bool = False) -> np.ndarray:
    """As the paper's evaluation does it: bilinear, in floating point, with no antialiasing.

    That reads only two rows and two columns for each one it writes, so only those become floats.
    """
    height, width, _ = picture.shape
    shortest = min(height, width)
    above, below, down = neighbours(height, shortest if square else height, side, channels=1)
    left, right, across = neighbours(width, shortest if square else width, side, channels=3)

    def blend(before: np.ndarray, after: np.ndarray, share: np.ndarray) -> np.ndarray:
        before = before.astype(np.float32, copy=False)
        return before + (after.astype(np.float32, copy=False) - before) * share

    # NumPy is fastest along long rows, so each is taken as r, g, b, r, g, b ...
    rows = blend(picture[above].reshape(side, -1), picture[below].reshape(side, -1), down[:, None])
    return blend(rows.take(left, axis=1), rows.take(right, axis=1), across).reshape(side, side, 3)


@lru_cache(maxsize=64)
def neighbours(length: int, used: int, side: int, channels: int) -> tuple[np.ndarray, ...]:
    """The old pixels on both sides of each new one, and how far it lies towards the second."""
    margin = (length - used) // 2
    centres = margin + ((np.arange(side) + 0.5) * used / side - 0.5).clip(0, used - 1)
    centres = centres.repeat(channels)
    channel = np.tile(np.arange(channels), side)
    before = channels * np.floor(centres).astype(int) + channel
    after = channels * np.ceil(centres).astype(int) + channel
    return before, after, (centres % 1).astype(np.float32)


def labelled(
    name: str, scene: str, pair: str, possible: bool, group: str, *properties: str, **more: Any
) -> Label:
    names = dict(video=name, scene=scene, pair=pair, possible=possible)
    return names | dict(group=group, properties=list(properties), **more)
