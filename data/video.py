"""Video files and images as pictures: upright, in RGB, and in SDR colours."""

import functools
import heapq
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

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


def decoded_image(path: Path) -> av.VideoFrame:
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


# Seconds. MPEG streams have no index of key frames, and MP4's has when they are decoded, not shown.
SEEK_EARLY = {"mpeg": 15, "mpegts": 15, "mov": 0.25}


def measure(path: Path) -> tuple[int, float]:
    """How many frames a video has, and when the last one ends."""
    with opened(path) as file:
        stamps = scan(file)
    with suppress(BadInput), opened(path) as file:
        origin = seconds(file.streams.video[0], first_stamp(file))
        # Packets stand for frames if each has a time of its own, and the first of them is shown.
        times = [time for time, _ in stamps if time is not None]
        distinct = all(b - a > 1.5 * ROUNDING for a, b in itertools.pairwise(sorted(times)))
        forward = all(a < b for a, b in zip(times, times[2 * REORDERED :]))
        if len(times) == len(stamps) and distinct and forward and min(times) == origin:
            return len(times), last_end(stamps) - origin
    ends = [shown.until for shown in from_start(path)]
    return len(ends), ends[-1]


def sample(
    path: Path, start: Callable[[float], float], fps: float, count: int
) -> list[av.VideoFrame]:
    """`count` frames, `fps` a second. `start` says from when, given the video's length."""
    with suppress(BadInput), opened(path) as file:
        return by_seeking(file, start, fps, count)
    _, length = measure(path)
    return pick(from_start(path), start(length), fps, count)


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
    length = last_end(scan(file)) - seconds(stream, origin)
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

    timed = ((time_of(frame, stream, origin), frame) for frame in decode(packets))
    frames = showings(stream, timed)  # which refuses timestamps that run backwards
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
    frame = next(decode(itertools.chain([packet], packets)), None)
    if frame is None or frame.pts is None or not stream.time_base:
        raise ValueError("its first frame has no timestamp")
    return frame.pts


def last_end(stamps: list[tuple[float | None, float]]) -> float:
    timed = [(time, duration) for time, duration in stamps if time is not None]
    time, duration = max(timed, default=(-math.inf, 0))
    return time + min(duration, LONGEST_FRAME)


def time_of(item: av.VideoFrame | av.Packet, stream: av.VideoStream, origin: int) -> float:
    if item.pts is None:
        raise ValueError("a frame has no timestamp")
    return seconds(stream, item.pts - origin)


def sparing(
    packets: Iterator[av.Packet], stream: av.VideoStream, origin: int, times: list[float]
) -> Iterator[av.Packet]:
    """Have the decoder skip a frame that is not on show at `times`, if no other builds on it."""
    # Such a frame is stored after the one that replaces it on the screen.
    recent: deque[float] = deque(maxlen=REORDERED)
    for packet in packets:
        if packet.size:
            since = time_of(packet, stream, origin)
            recent.append(since)
            until = min((time for time in recent if time > since), default=math.inf)
            shown = any(since - 2 * ROUNDING <= time < until for time in times)
            stream.codec_context.skip_frame = "DEFAULT" if shown else "NONREF"
        yield packet


BT709 = 1  # FFmpeg's number for the primaries and the transfer curve of SDR video
HDR = (16, 18)  # its numbers for the transfer curves PQ and HLG
TONE_MAPPING = threading.Lock()  # threads share the tone mappers


def read(
    path: Path, fps: float | None = None, skip: int | None = None, first: int = 0
) -> Iterator[tuple[float, np.ndarray]]:
    """A file's pictures and their times: `fps` a second, or every `skip`-th from frame `first`."""
    kept = itertools.islice(from_start(path), first, None, skip)
    timed = at_rate(kept, fps) if fps else ((one.since, one.frame) for one in kept)
    scaler = VideoReformatter()
    with naming(path):
        for time, frame in timed:
            yield time, rgb(frame, scaler)


def count_frames(path: Path) -> int:
    count, _ = measure(path)
    return count


def length(path: Path) -> float:
    """In seconds."""
    _, seconds = measure(path)
    return seconds


def still(path: Path, time: float) -> np.ndarray:
    """The picture on show at that time, 240 pixels high."""
    [frame] = sample(path, lambda length: time, fps=1, count=1)
    height, width = upright_size(frame)
    with naming(path):
        return rgb(frame, VideoReformatter(), (240, max(1, 240 * width // height)))


def image(path: Path) -> np.ndarray:
    with naming(path):
        return rgb(decoded_image(path), VideoReformatter())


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
