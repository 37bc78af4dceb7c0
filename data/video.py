"""Video files and images as pictures: upright, in RGB, and in SDR colours."""

import functools
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from data import decoding, seeking

BT709 = 1  # FFmpeg's number for the primaries and the transfer curve of SDR video
HDR = (16, 18)  # its numbers for the transfer curves PQ and HLG
TONE_MAPPING = threading.Lock()  # threads share the tone mappers


def read(
    path: Path, fps: float | None = None, skip: int | None = None, first: int = 0
) -> Iterator[tuple[float, np.ndarray]]:
    """A file's pictures and their times: `fps` a second, or every `skip`-th from frame `first`."""
    kept = itertools.islice(decoding.from_start(path), first, None, skip)
    timed = decoding.at_rate(kept, fps) if fps else ((one.since, one.frame) for one in kept)
    scaler = VideoReformatter()
    with decoding.naming(path):
        for time, frame in timed:
            yield time, rgb(frame, scaler)


def count_frames(path: Path) -> int:
    count, _ = seeking.measure(path)
    return count


def length(path: Path) -> float:
    """In seconds."""
    _, seconds = seeking.measure(path)
    return seconds


def still(path: Path, time: float) -> np.ndarray:
    """The picture on show at that time, 240 pixels high."""
    [frame] = seeking.sample(path, lambda length: time, fps=1, count=1)
    height, width = upright_size(frame)
    with decoding.naming(path):
        return rgb(frame, VideoReformatter(), (240, max(1, 240 * width // height)))


def image(path: Path) -> np.ndarray:
    with decoding.naming(path):
        return rgb(decoding.image(path), VideoReformatter())


def rgb(
    frame: av.VideoFrame, scaler: VideoReformatter, size: tuple[int, int] | None = None
) -> np.ndarray:
    """A frame as (H, W, 3) uint8, as a player shows it. `size` is (H, W) once it is upright."""
    sideways, down, across = orientation(frame)
    if frame.color_trc in HDR:
        frame = to_sdr(frame)

    height, width = size or (None, None)
    if sideways:
        height, width = width, height
    method = "FAST_BILINEAR" if size else None  # no antialiasing, as in the paper's training
    converted = scaler.reformat(frame, width, height, "rgb24", interpolation=method, threads=1)

    picture = converted.to_ndarray()
    if sideways:
        picture = picture.swapaxes(0, 1)
    return picture[::down, ::across]


def orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Whether to swap rows with columns, and then the direction of each: 1, or -1 for a mirror.

    That covers all eight orientations. FFmpeg turns an image's EXIF tag into the same matrix.
    """
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    # A stored pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    sideways = abs(b) > abs(a)
    down, across = (b, c) if sideways else (d, a)
    return sideways, -1 if down < 0 else 1, -1 if across < 0 else 1


def upright_size(frame: av.VideoFrame) -> tuple[int, int]:
    sideways, _, _ = orientation(frame)
    return (frame.width, frame.height) if sideways else (frame.height, frame.width)


def to_sdr(frame: av.VideoFrame) -> av.VideoFrame:
    """Phones film in HDR, which looks washed out if it is taken for SDR."""
    mapper = tone_mapper(frame.width, frame.height, frame.format.name, frame.color_trc)
    with TONE_MAPPING:
        return mapper.reformat(
            frame, format="rgb24", dst_color_trc=BT709, dst_color_primaries=BT709, threads=1
        )


@functools.lru_cache(maxsize=16)
def tone_mapper(*kind_of_frame: int | str) -> VideoReformatter:
    """One for each kind of frame, because FFmpeg takes seconds to set one up for another kind."""
    return VideoReformatter()
