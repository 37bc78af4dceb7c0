"""Video files and images as pictures: upright, in RGB, and in SDR colours.

`from_start` is the definition of what a file holds. `measure` and `sample` get the same answers
without decoding all of it. Each checks itself, and falls back on `from_start` where a check fails.
"""

import functools
import math
import os
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from threading import get_ident
from typing import NamedTuple

import av
import numpy as np
from av import Packet, VideoFrame, VideoStream
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from common.cli import BadInput

LONGEST_FRAME = 600  # seconds; beyond this, timestamps are taken to be damaged
ROUNDING = 0.001  # seconds; many files round their timestamps to this
MOST_MISSING = 0.5  # seconds by which a whole file may fall short of its header
REORDERED = 16  # a frame is stored at most this many places from where it is shown
MERGING = ("gif", "apng", "webp_anim", "ogg")  # these store equal frames as one long frame
# Seconds. MPEG streams have no index of key frames, and MP4's has when they are decoded, not shown.
SEEK_EARLY = {"mpeg": 15, "mpegts": 15, "mov": 0.25}
BT709 = 1  # FFmpeg's number for the primaries and the transfer curve of SDR video
HDR = (16, 18)  # its numbers for the transfer curves PQ and HLG

Timed = tuple[float, VideoFrame]


class Shown(NamedTuple):
    """A frame, and when it comes on and leaves the screen, in seconds since the first frame."""

    frame: VideoFrame
    since: float
    until: float


def read(
    path: Path, fps: float | None = None, skip: int | None = None, first: int = 0
) -> Iterator[tuple[float, np.ndarray]]:
    """A file's pictures and their times: `fps` a second, or every `skip`-th from frame `first`."""
    kept = islice(from_start(path), first, None, skip)
    timed = at_rate(kept, fps) if fps else ((one.since, one.frame) for one in kept)
    with naming(path):
        for time, frame in timed:
            yield time, rgb(frame)


def count_frames(path: Path) -> int:
    return measure(path)[0]


def length(path: Path) -> float:
    """In seconds."""
    return measure(path)[1]


def still(path: Path, time: float) -> np.ndarray:
    """The picture on show at that time, with 240 pixels on its shorter side."""
    [frame] = sample(path, lambda length: time, fps=1, count=1)
    return scaled(frame, 240)


def shrunk(path: Path, shorter_side: int) -> Iterator[Shown]:
    """Every frame, upright and small enough to keep."""
    with naming(path):
        for frame, since, until in from_start(path):
            yield Shown(VideoFrame.from_ndarray(scaled(frame, shorter_side)), since, until)


def image(path: Path) -> np.ndarray:
    with naming(path):
        return rgb(decoded_image(path))


# --------------------------------------------------------------------------------------------------
# Files, and what their packets tell without being decoded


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
    with naming(path), av.open(os.path.abspath(path), "r", options=options) as file:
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


def usual_duration(stream: VideoStream) -> float:
    """How long a frame lasts where its timestamp does not say. FFmpeg, too, falls back on 25."""
    return 1 / float(stream.guessed_rate or 25)


def scan(file: InputContainer) -> tuple[list[float], float]:
    """The timestamps of the video's packets from here on, and when the last of them ends.

    A packet that has no timestamp gets NaN. The file must be whole.
    """
    video = file.streams.video[0]
    kind = container(file)
    if kind.endswith(("image2", "_pipe")):
        raise ValueError("it is a single picture")
    stamps = []
    latest = end = -math.inf
    reached = 0.0  # by any stream, since the sound may last longer than the pictures
    for packet in file.demux():
        stream = file.streams[packet.stream_index]
        is_video = stream.index == video.index
        # An AVI file's header is no help below, so any packet that breaks off has to tell.
        if packet.is_corrupt and (is_video or kind == "avi"):
            raise ValueError("it is cut short or damaged")
        stamp = math.nan if packet.pts is None else seconds(stream, packet.pts)
        duration = seconds(stream, packet.duration or 0)
        reached = max(reached, stamp + duration)
        # In Ogg, an empty packet repeats the frame before it. A file's final packet is empty too.
        if is_video and (packet.size or duration) and not packet.is_discard:
            stamps.append(stamp)
            if stamp > latest:
                latest = stamp
                end = stamp + min(duration or usual_duration(video), LONGEST_FRAME)

    # For other formats FFmpeg has no stated length, or only a count of frames that is often wrong.
    stated = (file.duration or 0) / av.time_base
    if kind in ("mov", "matroska", "flv") and reached < stated - MOST_MISSING:
        raise ValueError(f"it is cut short, at {reached:.1f} s of {stated:.1f} s")
    return stamps, end


# --------------------------------------------------------------------------------------------------
# Frames, and their times


def decode(packets: Iterable[Packet]) -> Iterator[VideoFrame]:
    """The frames from the first key frame on. Any before it build on pictures that are missing."""
    frame = None
    for packet in dropwhile(lambda packet: not packet.is_keyframe, packets):
        if packet.duration and not packet.size:  # a repeat, which a decoder takes for the end
            continue
        for frame in packet.decode():
            assert isinstance(frame, VideoFrame)
            if packet.is_corrupt or frame.is_corrupt:
                raise ValueError(f"it is damaged at about {frame.time or 0:.1f} s")
            yield frame
    if frame is None:
        raise ValueError("it has no whole frame")


def decoded_image(path: Path) -> VideoFrame:
    # To open a PNG file, FFmpeg decodes it once merely to learn its size. This halves the time.
    if path.suffix == ".png" and os.path.isfile(path):
        with suppress(av.FFmpegError, OSError, IndexError):
            return av.CodecContext.create("png", "r").decode(Packet(path.read_bytes()))[0]
    with opened(path) as file:
        return next(decode(file.demux(video=0)))


def from_start(path: Path) -> Iterator[Shown]:
    """Every frame of a file, in order."""
    with opened(path) as file:
        stamps, end = scan(file)  # a file that is cut short gives no frame at all
    with opened(path) as file:
        stream = file.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        timed = clocked(stream, decode(file.demux(stream)))
        if container(file) not in MERGING:
            yield from showings(stream, timed)
            return
        # A freeze is one long frame here. Give it back as the several frames that it stands for.
        usual = statistics.median_low(np.diff([*stamps, end]))
        for frame, since, until in showings(stream, timed, end - stamps[0]):
            repeats = max(1, round((until - since) / max(usual, ROUNDING)))
            for span in pairwise(np.linspace(since, until, repeats + 1).tolist()):
                yield Shown(frame, *span)


def clocked(stream: VideoStream, frames: Iterator[VideoFrame]) -> Iterator[Timed]:
    """Each frame with its time. The decoder's order is believed, where timestamps contradict it."""
    waiting = list(islice(frames, REORDERED + 1))
    origin = None
    time = -usual_duration(stream)
    while waiting:
        frame = waiting[0]
        stated = -math.inf
        if frame.pts is not None:
            # AVI files, and copies of them, stamp their frames in the order in which they are
            # stored. So this frame takes the earliest timestamp in sight, and gives up its own.
            stamp, place = min((one.pts, i) for i, one in enumerate(waiting) if one.pts is not None)
            waiting[place].pts = frame.pts
            origin = stamp if origin is None else origin
            stated = seconds(stream, stamp - origin)
        time = stated if stated >= time else time + usual_duration(stream)
        yield time, frame
        waiting = [*waiting[1:], *islice(frames, 1)]


def showings(stream: VideoStream, timed: Iterator[Timed], end: float = 0) -> Iterator[Shown]:
    """A frame stays on the screen until the next one comes, and the last at least until `end`."""
    since, frame = next(timed)
    for until, following in timed:
        if not 0 <= until - since < LONGEST_FRAME:
            raise ValueError(f"its clock jumps from {since:.0f} s to {until:.0f} s")
        yield Shown(frame, since, until)
        since = until
        frame = following
    duration = seconds(stream, frame.duration) or usual_duration(stream)
    yield Shown(frame, since, max(end, since + min(duration, LONGEST_FRAME)))


def at_rate(
    frames: Iterable[Shown], fps: float, start: float = 0.0, padded: bool = False
) -> Iterator[Timed]:
    """The frame on show at `start`, and every 1 / fps after it, whatever the file's own rate.

    If `padded`, the last frame stays on show for ever.
    """
    tick = 0
    for frame, _, until in frames:
        while (time := start + tick / fps) < until - ROUNDING:
            yield time, frame
            tick += 1
    while padded:
        yield time, frame


def pick(frames: Iterable[Shown], start: float, fps: float, count: int) -> list[VideoFrame]:
    return [frame for _, frame in islice(at_rate(frames, fps, start, padded=True), count)]


# --------------------------------------------------------------------------------------------------
# Shortcuts: a video's length, or a few of its frames


def measure(path: Path) -> tuple[int, float]:
    """How many frames a video has, and when the last one ends."""
    with opened(path) as file:
        stamps, end = scan(file)
    with suppress(BadInput), opened(path) as file:
        origin = seconds(file.streams.video[0], first_stamp(file))
        # Packets stand for frames if each has a time of its own, and the first of them is shown.
        distinct = all(b - a > 1.5 * ROUNDING for a, b in pairwise(sorted(stamps)))
        forward = all(a < b for a, b in zip(stamps, stamps[2 * REORDERED :]))
        if distinct and forward and min(stamps) == origin and container(file) not in MERGING:
            return len(stamps), end - origin
    ends = [shown.until for shown in from_start(path)]
    return len(ends), ends[-1]


def sample(path: Path, start: Callable[[float], float], fps: float, count: int) -> list[VideoFrame]:
    """`count` frames, `fps` a second. `start` says from when, given the video's length."""
    with suppress(BadInput), opened(path) as file:
        stream = file.streams.video[0]
        origin = first_stamp(file)

        # Headers are often wrong about the length, so go to the end and look.
        file.seek(2**48, stream=stream)
        _, end = scan(file)
        end -= seconds(stream, origin)
        if end <= 0:
            raise ValueError("its clock starts again")
        first = start(end)

        early = first - SEEK_EARLY.get(container(file), 0)
        file.seek(origin + int(early / seconds(stream, 1)), stream=stream)
        packets = file.demux(stream)
        # Only in these formats is it known that skipping frames changes no pixel of the others.
        if stream.codec_context.name == "h264" and container(file) in ("mov", "matroska"):
            times = [min(first + i / fps, end - 2 * ROUNDING) for i in range(count)]
            packets = sparing(packets, stream, origin, times)

        timed = ((seconds(stream, stamp_of(frame) - origin), frame) for frame in decode(packets))
        frames = showings(stream, timed)  # which refuses timestamps that run backwards
        landed = next(frames)
        if landed.since <= first + ROUNDING:
            return pick(chain([landed], frames), first, fps, count)
    return pick(from_start(path), start(length(path)), fps, count)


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
    return stamp_of(next(decode(chain([packet], packets))))


def stamp_of(item: VideoFrame | Packet) -> int:
    if item.pts is None:
        raise ValueError("a frame has no timestamp")
    return item.pts


def sparing(
    packets: Iterator[Packet], stream: VideoStream, origin: int, times: list[float]
) -> Iterator[Packet]:
    """Have the decoder skip a frame that is not on show at `times`, if no other builds on it.

    That saves a quarter of the time, in a file with B-frames.
    """
    # Such a frame is stored after the one that replaces it on the screen.
    recent: deque[float] = deque(maxlen=REORDERED)
    for packet in packets:
        if packet.size:
            since = seconds(stream, stamp_of(packet) - origin)
            recent.append(since)
            until = min((time for time in recent if time > since), default=math.inf)
            shown = any(since - 2 * ROUNDING <= time < until for time in times)
            stream.codec_context.skip_frame = "DEFAULT" if shown else "NONREF"
        yield packet


# --------------------------------------------------------------------------------------------------
# Pictures


def rgb(frame: VideoFrame, size: tuple[int, int] | None = None) -> np.ndarray:
    """A frame as (H, W, 3) uint8, as a player shows it. `size` is (H, W) once it is upright."""
    sideways, down, across = orientation(frame)
    if frame.color_trc in HDR:  # phones film in HDR, which looks washed out if it is taken for SDR
        # FFmpeg takes seconds to set this up, so each kind of frame has a scaler of its own.
        mapper = scaler(get_ident(), frame.width, frame.height, frame.format.name, frame.color_trc)
        frame = mapper.reformat(
            frame, format="rgb24", dst_color_trc=BT709, dst_color_primaries=BT709, threads=1
        )

    height, width = size or (None, None)
    if sideways:
        height, width = width, height
    method = "FAST_BILINEAR" if size else None  # no antialiasing, as in the paper's training
    converted = scaler(get_ident()).reformat(
        frame, width, height, "rgb24", interpolation=method, threads=1
    )

    picture = converted.to_ndarray()
    if sideways:
        picture = picture.swapaxes(0, 1)
    return picture[::down, ::across]


def scaled(frame: VideoFrame, shorter_side: int) -> np.ndarray:
    height, width = upright_size(frame)
    scale = shorter_side / min(height, width)
    return rgb(frame, (round(scale * height), round(scale * width)))


@functools.lru_cache(maxsize=64)
def scaler(thread: int, *kind: int | str) -> VideoReformatter:
    """A scaler is slow to set up, and so is kept. Two threads cannot share one."""
    return VideoReformatter()


def orientation(frame: VideoFrame) -> tuple[bool, int, int]:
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


def upright_size(frame: VideoFrame) -> tuple[int, int]:
    sideways, _, _ = orientation(frame)
    return (frame.width, frame.height) if sideways else (frame.height, frame.width)
