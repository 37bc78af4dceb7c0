"""A video's length, or a few of its frames, without decoding all of it.

Each shortcut checks itself. Where a check fails, the answer comes from decoding.from_start.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import av
from av.container import InputContainer

from common.cli import BadInput
from data import decoding
from data.decoding import ROUNDING, Shown, container, opened, seconds

# Seconds. MPEG streams have no index of key frames, and MP4's has when they are decoded, not shown.
SEEK_EARLY = {"mpeg": 15, "mpegts": 15, "mov": 0.25}


def measure(path: Path) -> tuple[int, float]:
    """How many frames a video has, and when the last one ends."""
    with opened(path) as file:
        stamps = decoding.scan(file)
    with suppress(BadInput), opened(path) as file:
        origin = seconds(file.streams.video[0], first_stamp(file))
        # Packets stand for frames if each has a time of its own, and the first of them is shown.
        times = [time for time, _ in stamps if time is not None]
        distinct = all(b - a > 1.5 * ROUNDING for a, b in itertools.pairwise(sorted(times)))
        forward = all(a < b for a, b in zip(times, times[2 * decoding.REORDERED :]))
        if len(times) == len(stamps) and distinct and forward and min(times) == origin:
            return len(times), last_end(stamps) - origin
    ends = [shown.until for shown in decoding.from_start(path)]
    return len(ends), ends[-1]


def sample(
    path: Path, start: Callable[[float], float], fps: float, count: int
) -> list[av.VideoFrame]:
    """`count` frames, `fps` a second. `start` says from when, given the video's length."""
    with suppress(BadInput), opened(path) as file:
        return by_seeking(file, start, fps, count)
    _, length = measure(path)
    return pick(decoding.from_start(path), start(length), fps, count)


def pick(frames: Iterable[Shown], start: float, fps: float, count: int) -> list[av.VideoFrame]:
    """The frames on show at those times. After the video's end, its last frame stays."""
    picked: list[av.VideoFrame] = []
    for shown in frames:
        while start + len(picked) / fps < shown.until - ROUNDING:
            picked.append(shown.frame)
            if len(picked) == count:
                return picked
    return picked + [shown.frame] * (count - len(picked))


def by_seeking(
    file: InputContainer, start: Callable[[float], float], fps: float, count: int
) -> list[av.VideoFrame]:
    stream = file.streams.video[0]
    origin = first_stamp(file)

    # Headers are often wrong about the length, so go to the end and look.
    file.seek(2**48, stream=stream)
    length = last_end(decoding.scan(file)) - seconds(stream, origin)
    if length <= 0:
        raise ValueError("its clock starts again")
    first = start(length)
    times = [first + i / fps for i in range(count)]

    early = first - SEEK_EARLY.get(container(file), 0)
    file.seek(origin + int(early / seconds(stream, 1)), stream=stream)
    packets = file.demux(stream)
    # Only in these formats is it known that skipping frames changes no pixel of the others.
    if stream.codec_context.name == "h264" and container(file) in ("mov", "matroska"):
        kept = [min(time, length - 2 * ROUNDING) for time in times]  # so also the last frame
        packets = sparing(packets, stream, origin, kept)

    timed = ((time_of(frame, stream, origin), frame) for frame in decoding.decode(packets))
    frames = decoding.showings(stream, timed)  # which refuses timestamps that run backwards
    landed = next(frames)
    if landed.since > first + ROUNDING:
        raise ValueError("the seek landed late")
    return pick(itertools.chain([landed], frames), first, fps, count)


def first_stamp(file: InputContainer) -> int:
    """The timestamp of the first frame, in a file whose timestamps can be sought by.

    Decoding that frame also shows the decoder the notes that old encoders left only there.
    """
    stream = file.streams.video[0]
    packets = file.demux(stream)
    packet = next(packets)
    stamped_as_stored = container(file) == "avi" or packet.pts == packet.dts
    if stream.codec_context.has_b_frames and stamped_as_stored:
        raise ValueError("its timestamps are out of order")
    frame = next(decoding.decode(itertools.chain([packet], packets)), None)
    if frame is None or frame.pts is None or not stream.time_base:
        raise ValueError("its first frame has no timestamp")
    return frame.pts


def last_end(stamps: list[tuple[float | None, float]]) -> float:
    timed = [(time, duration) for time, duration in stamps if time is not None]
    time, duration = max(timed, default=(-math.inf, 0))
    return time + min(duration, decoding.LONGEST_FRAME)


def time_of(item: av.VideoFrame | av.Packet, stream: av.VideoStream, origin: int) -> float:
    if item.pts is None:
        raise ValueError("a frame has no timestamp")
    return seconds(stream, item.pts - origin)


def sparing(
    packets: Iterator[av.Packet], stream: av.VideoStream, origin: int, times: list[float]
) -> Iterator[av.Packet]:
    """Have the decoder skip a frame that is not on show at `times`, if no other builds on it."""
    # Such a frame is stored after the one that replaces it on the screen.
    recent: deque[float] = deque(maxlen=decoding.REORDERED)
    for packet in packets:
        if packet.size:
            since = time_of(packet, stream, origin)
            recent.append(since)
            until = min((time for time in recent if time > since), default=math.inf)
            shown = any(since - 2 * ROUNDING <= time < until for time in times)
            stream.codec_context.skip_frame = "DEFAULT" if shown else "NONREF"
        yield packet
