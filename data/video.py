"""Decoding, with PyAV: video files and images to upright RGB frames, each with its time."""

import itertools
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from common.cli import BadInput

LONGEST_FRAME = 600  # seconds; beyond this, timestamps are taken to be damaged
# Seconds. MPEG streams have no index of key frames, and MP4's has when they are decoded, not shown.
SEEK_EARLY = {"mpeg": 15, "mpegts": 15, "mov": 0.25}
# PyAV 18, the last for Python 3.11, must be told to accept tags that are not UTF-8.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}

Timed = tuple[float, av.VideoFrame]  # seconds since the first frame, and the frame
Packets = Iterator[av.Packet]


@contextmanager
def opened(path: Path) -> Iterator[InputContainer]:
    """Open a video or an image. Whatever goes wrong while it is read, the error names the file."""
    if not os.path.isfile(path):  # also keeps out pipes and addresses, which could hang
        raise BadInput(f"{path}: no such file; check the path")
    try:
        options = {"pattern_type": "none"}  # a % in an image's name is just a %
        with av.open(os.path.abspath(path), "r", options=options, **ANY_TAGS) as file:
            if not file.streams.video or file.format.name == "tty":  # FFmpeg can play plain text
                raise ValueError("it holds no pictures")
            if file.streams.video[0].codec_context is None:
                raise ValueError("its codec is unknown")
            yield file
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"{path}: not a readable video ({cause}); replace it") from error


def seconds(stream: av.VideoStream, stamp: int | None) -> float:
    if stamp is None or (unit := stream.time_base) is None:
        raise ValueError("its frames have no timestamps")
    return (stamp - (stream.start_time or 0)) * unit.numerator / unit.denominator


def duration(file: InputContainer) -> float:
    """When the last frame ends. Headers are often wrong about that, so go there and look."""
    stream, avi = file.streams.video[0], file.format.name == "avi"
    file.seek(2**48, stream=stream)
    stamps = ((packet.dts if avi else packet.pts, packet.duration) for packet in file.demux(stream))
    ends = [stamp + (length or 0) for stamp, length in stamps if stamp is not None]
    if not ends:
        raise ValueError("it is cut short")
    return seconds(stream, max(ends))


def sample(file: InputContainer, start: float, fps: float = 1, count: int = 1) -> Iterator[Timed]:
    """The frame on show at `start`, and every 1 / fps after it: `count` at most."""
    times = [start + i / fps for i in range(count)]
    return itertools.islice(at_rate(decode(file, times), fps, start), count)


def decode(file: InputContainer, times: Sequence[float] = ()) -> Iterator[Timed]:
    """Every frame; or only as many as it takes to have those that are on show at these `times`."""
    stream, kind = file.streams.video[0], file.format.name.split(",")[0]
    packets = file.demux(stream)
    if times and stream.time_base:
        start = times[0] - SEEK_EARLY.get(kind, 0)
        file.seek((stream.start_time or 0) + int(start / stream.time_base), stream=stream)
        if stream.name == "h264" and kind in ("mov", "matroska"):  # where sparing is exact
            packets = sparing(packets, stream, times)
    slot = -1
    for packet in packets:
        if packet.is_corrupt:
            raise ValueError("it is cut short or damaged")
        for frame in packet.decode():
            if kind == "avi":  # it stores no times, only slots, and FFmpeg's guess is off
                slot = (
                    slot + 1
                    if frame.dts is None
                    else frame.dts - stream.codec_context.reorder_depth
                )
                frame.pts = slot
            yield seconds(stream, frame.pts), frame


def sparing(packets: Packets, stream: av.VideoStream, times: Sequence[float]) -> Packets:
    """Have the decoder skip a frame that is not on show, if no other builds on it."""
    recent: deque[float] = deque(maxlen=16)  # such a frame is stored after the one that replaces it
    for packet in packets:
        if packet.pts is not None:
            recent.append(since := seconds(stream, packet.pts))
            until = min((time for time in recent if time > since), default=math.inf)
            shown = any(since - 0.002 <= time < until for time in times)
            stream.codec_context.skip_frame = "DEFAULT" if shown else "NONREF"
        yield packet


def at_rate(frames: Iterable[Timed], fps: float, start: float = 0.0) -> Iterator[Timed]:
    """The frame on show at `start`, and every 1 / fps after it, whatever the file's own rate."""
    tick = 0
    for (since, frame), until in showings(frames):
        if not -1 < until - since < LONGEST_FRAME:
            raise ValueError(f"its clock jumps from {since:.0f} s to {until:.0f} s")
        while (time := start + tick / fps) < until - 0.001:  # timestamps may be rounded to 1 ms
            yield time, frame
            tick += 1


def showings(frames: Iterable[Timed]) -> Iterator[tuple[Timed, float]]:
    """Each frame, and when it leaves the screen."""
    shown = None
    for following in frames:
        if shown:
            yield shown, following[0]
        shown = following
    if shown:
        time, last = shown
        yield shown, time + float(last.duration * (last.time_base or 0))


def rgb(
    frame: av.VideoFrame, scaler: VideoReformatter, size: tuple[int, int] | None = None
) -> np.ndarray:
    """A frame as (H, W, 3) uint8, turned as its rotation tag asks. `size` is (H, W) once turned."""
    turns = round(frame.rotation / 90) % 4
    height, width = (size[::-1] if turns % 2 else size) if size else (None, None)
    method = "FAST_BILINEAR" if size else None  # no antialiasing, as in the paper's training
    converted = scaler.reformat(frame, width, height, "rgb24", interpolation=method, threads=1)
    return np.rot90(converted.to_ndarray(), turns)


def upright_size(frame: av.VideoFrame) -> tuple[int, int]:
    sideways = round(frame.rotation / 90) % 2
    return (frame.width, frame.height) if sideways else (frame.height, frame.width)


def image(path: Path) -> np.ndarray:
    with opened(path) as file:
        for frame in file.decode(video=0):
            return rgb(frame, VideoReformatter())
        raise ValueError("it is empty")


def count_frames(path: Path) -> int:
    with opened(path) as file:
        return sum(packet.size > 0 and not packet.is_discard for packet in file.demux(video=0))


def read(
    path: Path, fps: float | None = None, skip: int | None = None, first: int = 0
) -> Iterator[tuple[float, np.ndarray]]:
    """A file's pictures and their times: `fps` a second, or every `skip`-th from frame `first`."""
    scaler = VideoReformatter()
    with opened(path) as file:
        file.streams.video[0].thread_type = "AUTO"
        frames = itertools.islice(decode(file), first, None, skip)
        for time, frame in at_rate(frames, fps) if fps else frames:
            yield time, rgb(frame, scaler)


def length(path: Path) -> float:
    """In seconds."""
    with opened(path) as file:
        return duration(file)


def still(path: Path, time: float) -> np.ndarray:
    """The picture on show at that time, 240 pixels high."""
    with opened(path) as file:
        [(_, frame)] = sample(file, time)
        height, width = upright_size(frame)
        return rgb(frame, VideoReformatter(), (240, max(1, 240 * width // height)))
