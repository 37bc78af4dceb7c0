"""A video file's frames and their times, decoded from the start with PyAV.

This is the definition of what a file holds. seeking.py gets the same frames faster.
"""

import heapq
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from common.cli import BadInput

LONGEST_FRAME = 600  # seconds; beyond this, timestamps are taken to be damaged
ROUNDING = 0.001  # seconds; many files round their timestamps to this
MOST_MISSING = 0.5  # seconds by which a whole file may fall short of its header
REORDERED = 16  # a frame is stored at most this many places from where it is shown
# PyAV 18, the last for Python 3.11, must be told to accept tags that are not UTF-8.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}


class Shown(NamedTuple):
    """A frame, and when it comes on and leaves the screen, in seconds since the first frame."""

    frame: av.VideoFrame
    since: float
    until: float


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Whatever goes wrong with a video in here becomes one line that names the file."""
    try:
        yield
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"{path}: not a readable video ({cause}); replace it") from error


@contextmanager
def opened(path: Path) -> Iterator[InputContainer]:
    if not os.path.isfile(path):  # also keeps out pipes and addresses, which could hang
        raise BadInput(f"{path}: no such file; check the path")
    options = {"pattern_type": "none"}  # a % in an image's name is just a %
    with naming(path), av.open(os.path.abspath(path), "r", options=options, **ANY_TAGS) as file:
        if not file.streams.video or container(file) == "tty":  # FFmpeg can play plain text
            raise ValueError("it holds no pictures")
        if file.streams.video[0].codec_context is None:
            raise ValueError("its codec is unknown")
        yield file


def container(file: InputContainer) -> str:
    """FFmpeg's name for the file's format. MP4 goes by "mov", and WebM by "matroska"."""
    return file.format.name.split(",")[0]


def seconds(stream: av.stream.Stream, ticks: int) -> float:
    unit = stream.time_base
    return ticks * unit.numerator / unit.denominator if unit else 0.0


def usual_duration(stream: av.VideoStream) -> float:
    """How long a frame lasts where its timestamp does not say. FFmpeg, too, falls back on 25."""
    return 1 / float(stream.guessed_rate or 25)


# --------------------------------------------------------------------------------------------------
# Packets: what a file tells without being decoded


def scan(file: InputContainer) -> list[tuple[float | None, float]]:
    """The timestamp and duration of each video packet from here on. The file must be whole."""
    video = file.streams.video[0]
    stamps = []
    reached = 0.0  # by any stream, since the sound may last longer than the pictures
    for packet in file.demux():
        stream = file.streams[packet.stream_index]
        is_video = stream.index == video.index
        # An AVI file's header is no help below, so any packet that breaks off has to tell.
        if packet.is_corrupt and (is_video or container(file) == "avi"):
            raise ValueError("it is cut short or damaged")
        stamp = None if packet.pts is None else seconds(stream, packet.pts)
        duration = seconds(stream, packet.duration or 0)
        reached = max(reached, (stamp or 0) + duration)
        if is_video and packet.size and not packet.is_discard:
            stamps.append((stamp, duration or usual_duration(video)))

    # For other formats FFmpeg has no stated length, or only a count of frames that is often wrong.
    if container(file) in ("mov", "matroska", "flv"):
        stated = (file.duration or 0) / av.time_base
        if reached < stated - MOST_MISSING:
            raise ValueError(f"it is cut short, at {reached:.1f} s of {stated:.1f} s")
    return stamps


# --------------------------------------------------------------------------------------------------
# Frames


def decode(packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
    """The frames from the first key frame on. Any before it build on pictures that are missing."""
    for packet in itertools.dropwhile(lambda packet: not packet.is_keyframe, packets):
        for frame in packet.decode():
            assert isinstance(frame, av.VideoFrame)
            if packet.is_corrupt or frame.is_corrupt:
                raise ValueError(f"it is damaged at about {frame.time or 0:.1f} s")
            yield frame


def image(path: Path) -> av.VideoFrame:
    # To open a PNG file, FFmpeg decodes it once merely to learn its size. This halves the time.
    content = path.read_bytes() if path.suffix == ".png" and os.path.isfile(path) else b""
    if content.startswith(b"\x89PNG"):
        for frame in av.CodecContext.create("png", "r").decode(av.Packet(content)):
            return frame
    with opened(path) as file:
        for frame in decode(file.demux(video=0)):
            return frame
        raise ValueError("it is empty")


def from_start(path: Path) -> Iterator[Shown]:
    """Every frame of a file, in order."""
    with opened(path) as file:
        scan(file)  # a file that is cut short gives no frame at all
    with opened(path) as file:
        stream = file.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        frames = decode(file.demux(stream))
        yield from showings(stream, clocked(stream, frames))


def clocked(
    stream: av.VideoStream, frames: Iterable[av.VideoFrame]
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Each frame with its time. The decoder's order is believed, where timestamps contradict it."""
    origin = 0
    previous = None
    for stamp, frame in with_sorted_stamps(frames):
        if previous is None:
            origin = stamp or 0
            time = 0.0
        elif stamp is None or seconds(stream, stamp - origin) < previous:
            time = previous + usual_duration(stream)
        else:
            time = seconds(stream, stamp - origin)
        yield time, frame
        previous = time


def with_sorted_stamps(
    frames: Iterable[av.VideoFrame],
) -> Iterator[tuple[int | None, av.VideoFrame]]:
    """AVI files, and copies of them, stamp their frames in the order in which they are stored."""
    waiting: deque[av.VideoFrame] = deque()
    stamps: list[int] = []

    def oldest() -> tuple[int | None, av.VideoFrame]:
        frame = waiting.popleft()
        return None if frame.pts is None else heapq.heappop(stamps), frame

    for frame in frames:
        waiting.append(frame)
        if frame.pts is not None:
            heapq.heappush(stamps, frame.pts)
        if len(waiting) > REORDERED:
            yield oldest()
    while waiting:
        yield oldest()


def showings(
    stream: av.VideoStream, timed: Iterator[tuple[float, av.VideoFrame]]
) -> Iterator[Shown]:
    """A frame stays on the screen until the next one comes."""
    first = next(timed, None)
    if first is None:
        raise ValueError("it has no whole frame")
    since, frame = first
    for until, following in timed:
        if not 0 <= until - since < LONGEST_FRAME:
            raise ValueError(f"its clock jumps from {since:.0f} s to {until:.0f} s")
        yield Shown(frame, since, until)
        since = until
        frame = following
    duration = seconds(stream, frame.duration) or usual_duration(stream)
    yield Shown(frame, since, since + min(duration, LONGEST_FRAME))


def at_rate(
    frames: Iterable[Shown], fps: float, start: float = 0.0
) -> Iterator[tuple[float, av.VideoFrame]]:
    """The frame on show at `start`, and every 1 / fps after it, whatever the file's own rate."""
    tick = 0
    for frame, _, until in frames:
        while (time := start + tick / fps) < until - ROUNDING:
            yield time, frame
            tick += 1
