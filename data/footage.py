"""A video under test, and how its frames are picked and sized for the model."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from av.video.reformatter import VideoReformatter
from torch import Tensor

from data import toy, video


@dataclass(frozen=True)
class Protocol:
    skip: int | None  # keep every skip-th frame; with None, pick frames by the clock, at `fps`
    window: int  # like the stride and the contexts, in kept frames
    contexts: tuple[int, ...]
    stride: int = 2
    resolution: int = 224
    fps: float | None = None


@dataclass
class Video:
    label: dict[str, Any]  # how its line of scores begins
    source: Path | np.ndarray  # a video file, a folder of images, or the toy world's bodies
    images: tuple[str, ...] = ()  # in a folder, the frames' names
    square: bool = False  # keep the centre square, in place of squashing the whole frame
    first: Callable[[], int] = lambda: 0  # the frame to begin at; finding it out may take a while

    def __str__(self) -> str:
        return str(self.source if isinstance(self.source, Path) else self.label["video"])

    def frames(self, protocol: Protocol) -> Iterator[tuple[float, Tensor]]:
        """The kept frames, one at a time, as (H, W, 3) from 0 to 255, each with its time.

        Times are in seconds. Images and the toy world have no clock, and count frames.
        """
        if isinstance(self.source, np.ndarray):
            drawn = toy.render(self.source[None], protocol.resolution)[0]
            yield from itertools.islice(enumerate(drawn), 0, None, protocol.skip)
        elif self.images:
            for number, name in itertools.islice(enumerate(self.images), 0, None, protocol.skip):
                yield number, self.resize(video.image(self.source / name), protocol.resolution)
        else:
            first, scaler = self.first(), VideoReformatter()
            with video.opened(self.source) as file:
                kept: Iterator[video.Timed]
                kept = itertools.islice(video.decode(file), first, None, protocol.skip)
                for time, frame in video.at_rate(kept, protocol.fps) if protocol.fps else kept:
                    yield time, self.resize(video.rgb(frame, scaler), protocol.resolution)

    def resize(self, picture: np.ndarray, side: int) -> Tensor:
        """As the paper's evaluation does it: bilinear, in floating point, with no antialiasing."""
        if self.square:
            top, left = ((length - min(picture.shape[:2])) // 2 for length in picture.shape[:2])
            picture = picture[top:, left:][: min(picture.shape[:2]), : min(picture.shape[:2])]
        image = torch.from_numpy(picture.astype(np.float32, order="C")).permute(2, 0, 1)
        return F.interpolate(image[None], (side, side), mode="bilinear")[0].permute(1, 2, 0)

    @cached_property
    def checksum(self) -> str:
        """Of the content, so that a video that has changed is never taken for one already scored."""
        if isinstance(self.source, np.ndarray):
            return f"{zlib.crc32(self.source.tobytes()):08x}"
        crc = 0
        for path in [self.source / name for name in self.images] or [self.source]:
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    crc = zlib.crc32(chunk, crc)
        return f"{crc:08x}"


def labelled(
    name: str, scene: str, pair: str, possible: bool, group: str, *properties: str, **more: Any
) -> dict[str, Any]:
    names = dict(video=name, scene=scene, pair=pair, possible=possible)
    return names | dict(group=group, properties=list(properties), **more)
