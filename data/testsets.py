"""The videos to score: the toy test, a benchmark, episodes, or your videos, pairs and splices."""

import itertools
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from common import cli, devices, files
from common.cli import BadInput
from data import benchmarks, episodes, find, toy_events, video
from data.benchmarks import BENCHMARKS, Label, labelled
from data.episodes import Episode
from data.toy_events import Film

Timed = tuple[float, np.ndarray]  # a time, and a picture: (H, W, 3), from 0 to 255


@dataclass(frozen=True)
class Protocol:
    """How a video is scored. surprise.py has one for each kind of test."""

    skip: int | None  # keep every skip-th frame; with None, pick frames by the clock, at `fps`
    window: int  # like the stride and the contexts, in kept frames
    contexts: tuple[int, ...]
    stride: int = 2
    resolution: int = 224
    fps: float | None = None
    last_window: bool = False  # add one that ends on the last frame, if the stride misses that

    def changed(self, flags: dict[str, Any], patch: int) -> "Protocol":
        """As the user's flags change it, for a model with patches of this size."""
        # As plain numbers, which a scores file can hold.
        flags = {key: np.array(value).tolist() for key, value in flags.items() if value is not None}
        for flag, value in flags.items():
            if np.min(value) <= 0:
                raise BadInput(f"{flag} must be above 0, not {value}")

        window = flags.get("window", self.window)
        scaled = [2 * max(1, context * window // self.window // 2) for context in self.contexts]
        contexts = flags["contexts"] = tuple(np.unique(flags.get("contexts", scaled)).tolist())
        if any(frames % 2 for frames in (window, *contexts)):
            raise BadInput("a token spans 2 frames, so --window and --contexts must be even")
        if contexts[-1] >= window:
            raise BadInput(
                f"--contexts {contexts[-1]} leaves nothing of --window {window} to predict"
            )

        protocol = replace(self, **flags)
        if protocol.resolution % patch:
            raise BadInput(f"--resolution must be a multiple of {patch}")
        return replace(protocol, fps=None) if protocol.skip else protocol


# --------------------------------------------------------------------------------------------------
# One video


@dataclass(eq=False)
class Video:
    label: Label
    source: Path | Film | Episode | np.ndarray | list[np.ndarray]  # a Path is a file or a folder
    images: Sequence[str] = ()  # the folder's frames
    square: bool = False  # keep the centre square, in place of squashing the whole frame
    priming: dict[Path, int] | None = None  # InfLevel's pair, and the frames of each to leave out
    limit: int | None = None  # kept frames, to match a partner's

    def __str__(self) -> str:
        return str(self.source if isinstance(self.source, Path | Episode) else self.label["video"])

    @property
    def file(self) -> Path | None:
        """Only a video file has a clock. The times of all others are their frames' numbers."""
        return self.source if isinstance(self.source, Path) and not self.images else None

    @property
    def scene(self) -> str:
        """Videos that begin alike, and so are scored together."""
        return self.label.get("quadruplet") or self.label["scene"]

    def pictures(self, protocol: Protocol) -> Iterator[Timed]:
        """The kept frames, one at a time, at the protocol's resolution."""
        source = self.source
        side = protocol.resolution
        skip = protocol.skip or 1
        if self.file:
            first = benchmarks.aligned(self.file, self.priming) if self.priming else 0
            for time, picture in video.read(self.file, protocol.fps, protocol.skip, first):
                yield time, resize(picture, side, self.square)
            return

        pictures: Iterable[np.ndarray]
        if isinstance(source, Path):
            pictures = read_images([source / name for name in self.images[::skip]], side)
        elif isinstance(source, Film | Episode):
            pictures = source.pixels(side).numpy()[::skip]
        elif isinstance(source, list):  # a splice, made of frames that were kept and resized before
            pictures, skip = source, 1
        else:
            pictures = (resize(picture, side) for picture in source[::skip])
        yield from zip(itertools.count(step=skip), pictures)

    def frames(self, protocol: Protocol) -> Iterator[Timed]:
        """The same, as far as its partner goes. There must be enough for a window."""
        _ = self.checksum  # first, so that a file that is replaced meanwhile gets no credit
        count = 0
        for timed in itertools.islice(self.pictures(protocol), self.limit):
            count += 1
            yield timed

        if count < protocol.window:
            advice = f"--window {count // 2 * 2}" if count >= 4 else "a longer video"
            if self.file and protocol.fps:
                advice = f"--fps {math.ceil(protocol.window / video.length(self.file))}"
            raise BadInput(
                f"{self}: gives {count} frames, fewer than one window of {protocol.window}; "
                f"use {advice}"
            )

    def stills(self, times: Iterable[float]) -> list[np.ndarray]:
        """Pictures for a figure."""
        if self.file:
            return [video.still(self.file, time) for time in times]
        if isinstance(self.source, Path):
            return [video.image(self.source / self.images[round(time)]) for time in times]
        pictures = dict(self.pictures(Protocol(1, 0, (), resolution=120)))
        return [pictures[round(time)].astype(np.uint8) for time in times]

    @cached_property
    def checksum(self) -> str:
        """Of the content, so that a changed video is never taken for one already scored."""
        crc = 0
        for chunk in self.content():
            crc = zlib.crc32(chunk, crc)
        return f"{crc:08x}"

    def content(self) -> Iterator[bytes]:
        source = self.source
        if isinstance(source, Path):
            for path in [source / name for name in self.images] or [source]:
                with video.naming(path), path.open("rb") as file:
                    while chunk := file.read(1 << 20):
                        yield chunk
        elif isinstance(source, Film):
            yield source.bodies.tobytes() + repr([source.noise, source.seed]).encode()
        else:
            for frames in source.chunks() if isinstance(source, Episode) else source:
                yield frames.tobytes()


def one_video(given: Any, label: Label | None = None) -> Video:
    """A file, a folder of images, or frames in an array or a tensor."""
    if isinstance(given, str | os.PathLike):
        path = Path(given)
        if not (path.is_file() or path.is_dir()):  # this also keeps out pipes, which could hang
            raise BadInput(f"{path}: no such video, folder or benchmark; see --help")
        label = label or {"video": path.as_posix(), "scene": path.as_posix()}
        return Video(label, path, find.images_in(path) if path.is_dir() else ())

    frames = np.asarray(given.cpu() if torch.is_tensor(given) else given)
    if frames.shape[3:] != (3,):
        raise BadInput(f"frames must have the shape (T, H, W, 3), not {frames.shape}")
    # Fractions may run to 1 or to 255, and nothing tells for certain which.
    if not np.array_equal(frames, frames.astype(np.uint8)):
        raise BadInput(
            f"frames must be uint8, from 0 to 255; these are other {frames.dtype} values"
        )
    return Video({"video": "the array", "scene": ""}, frames)


def resize(picture: np.ndarray, side: int, square: bool = False) -> np.ndarray:
    """As the paper's evaluation does it: bilinear, in floating point, with no antialiasing.

    Not by torch, which gives each decoding thread a team of its own, and fails in a forked process.
    """
    if square:
        shortest = min(picture.shape[:2])
        top, left = ((length - shortest) // 2 for length in picture.shape[:2])
        picture = picture[top : top + shortest, left : left + shortest]
    above, below, down = neighbours(picture.shape[0], side, channels=1)
    left, right, across = neighbours(picture.shape[1], side, channels=3)

    # NumPy is fastest along long rows, so each is taken as r, g, b, r, g, b ...
    upper, lower = (picture[at].reshape(side, -1).astype(np.float32) for at in (above, below))
    rows = upper + (lower - upper) * down[:, None]
    before, after = rows.take(left, axis=1), rows.take(right, axis=1)
    return (before + (after - before) * across).reshape(side, side, 3)


@lru_cache
def neighbours(length: int, side: int, channels: int) -> tuple[np.ndarray, ...]:
    """The old pixels on both sides of each new one, and how far it lies towards the second."""
    centres = ((np.arange(side) + 0.5) * length / side - 0.5).clip(0, length - 1).repeat(channels)
    channel = np.tile(np.arange(channels), side)
    before = channels * np.floor(centres).astype(int) + channel
    after = channels * np.ceil(centres).astype(int) + channel
    return before, after, (centres % 1).astype(np.float32)


@dataclass(frozen=True)
class Image:
    """An image file, which equals any other with the same bytes."""

    content: bytes
    path: Path = field(compare=False)


@lru_cache(maxsize=64)  # the four videos of an IntPhys scene are read together, and share frames
def decoded(image: Image, side: int) -> np.ndarray:
    return resize(video.image(image.path), side)


def read_images(paths: list[Path], side: int) -> Iterator[np.ndarray]:
    """Sixteen at a time, on all cores."""
    with ThreadPoolExecutor(devices.cores()) as threads:
        for first in range(0, len(paths), 16):
            images = [Image(path.read_bytes(), path) for path in paths[first : first + 16]]
            yield from threads.map(decoded, images, itertools.repeat(side))


# --------------------------------------------------------------------------------------------------
# A test: what --data names

# Training draws from none of these seeds. Tune on toy-dev, and report on toy.
TOYS = {"toy": 1001, "toy-dev": 1002}
TOY_SCENES = 50  # for each property and condition, so 100 pairs
TOY_NOISE = 0.5  # the level at which results are reported
NAMES = [*TOYS, *BENCHMARKS]
FLAGS: tuple[str, ...] = ("data", "root", "scenes", "noise", "splice")
FLAGS += ("skip", "window", "stride", "contexts", "resolution", "fps")  # these change a protocol


def add_flags(parser: cli.Parser, windows: bool = True) -> None:
    """For every command that scores a test."""
    names = ", ".join(NAMES)
    add, count = parser.add_argument, cli.whole(1)
    add("--data", nargs="+", default=["toy"], help=f"{names}; or your own videos, or pairs")
    add("--splice", action="store_true", help="make impossible videos by splicing your own")
    add("--root", type=Path, help="where the benchmark lies (default: downloads/NAME)")
    add("--scenes", type=count, help="score only this many (default: all, or 100 splices)")
    add("--noise", type=float, help="the toy test's camera noise, 0 to 3 (default: 0.5)")

    add = parser.add_argument_group("the protocol (default: the paper's)").add_argument
    add("--skip", type=count, help="keep every SKIP-th frame")
    add("--fps", type=cli.positive, help="frames a second of your own files (default: the model's)")
    add("--resolution", type=cli.whole(1, 1024), help="default: the model's")
    if windows:
        add("--window", type=cli.whole(4, 256), help="kept frames that the model takes in at once")
        add("--stride", type=count, help="kept frames from one window to the next")
        add("--contexts", type=count, nargs="+", help="lengths of context to try, in kept frames")


class TestSet:
    """What the FLAGS ask for. `data` is a name or a path, or a list of paths."""

    def __init__(
        self,
        data: Any,
        root: Path | str | None = None,
        scenes: int | None = None,
        noise: float | None = None,
        splice: bool = False,
        **changes: Any,  # to the protocol
    ) -> None:
        self.root = root
        self.scenes = scenes
        self.noise = noise
        self.splice = splice
        self.changes = changes

        self.data = [data] if isinstance(data, str | os.PathLike) else data
        self.paths = [Path(one) for one in self.data]
        # A built-in set's name is a string. A Path is always a file or a folder.
        self.name = next((one for one in self.data if one in NAMES), None)
        self.kind = self.name or ("episodes" if any(map(episodes.meant, self.paths)) else "own")
        self.is_toy = self.name in TOYS

        self.settings: dict[str, Any] = {"data": self.name}  # what a scores file records of it
        if self.is_toy:
            self.settings["noise"] = TOY_NOISE if noise is None else float(noise)

        if self.kind != "own" and (len(self.paths) > 1 or splice):
            raise BadInput(
                f"{self.kind} is scored on its own, and with no --splice; "
                f"for a folder of that name, use ./{self.kind}"
            )
        if root and self.name not in BENCHMARKS:
            raise BadInput("--root says where a benchmark lies; pass your own videos to --data")
        if noise is not None and not (self.is_toy and 0 <= noise <= 3):
            raise BadInput("--noise is for the toy test alone, and runs from 0 to 3")
        if scenes is not None and scenes < 1:
            raise BadInput("scenes must be 1 or more")

    def videos(self, protocol: Protocol) -> list[Video]:
        if self.kind == "episodes":
            shortest = protocol.window * (protocol.skip or 1)
            return episode_videos(self.paths[0], shortest, self.scenes)
        if self.kind in BENCHMARKS:
            found = benchmark_videos(self.kind, self.root)
        elif self.is_toy:
            found = list(toy_test(TOYS[self.kind], self.settings["noise"]))
        elif self.splice:
            found = list(splices(own_videos(self.paths), protocol, self.scenes or 100))
        else:
            found = own_videos(self.paths)
            match_partners(found, protocol)

        # Each line says how many pairs the whole set has, so that a part is reported as a part.
        paired = [one for one in found if "pair" in one.label or self.name]
        whole = BENCHMARKS[self.kind].pairs if self.kind in BENCHMARKS else len(paired) // 2
        for one in paired:
            one.label["whole"] = whole
            if self.name:
                one.label["dataset"] = self.name
        return sample(found, self.scenes)

    def file_name(self, *more: str | None) -> str:
        """The data, each flag that was set, and whatever else sets these scores apart."""
        given = [str(one) for one in self.data]
        words: list[Any]
        if self.name:
            words = [self.name, self.root and files.digest(str(Path(self.root).resolve()))]
        elif self.kind == "episodes":
            words = [files.unique_stem(self.paths[0], given, "")]
        else:  # a lone video may be edited and tried again; a collection is resumed as it grows
            found = own_videos(self.paths)
            content = found[0].checksum if len(found) == 1 else None
            words = [files.unique_stem(self.paths[0], given, {"content": content})]
            words.append(self.splice and "splice")

        for flag, value in dict(self.changes, scenes=self.scenes, noise=self.noise).items():
            if value is not None:
                words.append(flag + "_".join(map(str, np.ravel(value))))
        return "-".join(filter(None, [*words, *more])) + ".jsonl"


def in_turn(lists: Iterable[Iterable[Any]], count: int | None) -> list[Any]:
    """The first of each list, then the second of each, and so on, up to `count`."""
    turns = itertools.zip_longest(*lists)
    return [one for turn in turns for one in turn if one is not None][:count]


def sample(found: list[Video], count: int | None) -> list[Video]:
    """Some scenes, taken from all groups and tags in turn."""
    kinds = defaultdict(list)
    for scene, label in {one.label["scene"]: one.label for one in found}.items():
        kinds[repr([label.get("group"), label.get("tags")])].append(scene)
    chosen = set(in_turn(kinds.values(), count))
    return [one for one in found if one.label["scene"] in chosen]


def toy_test(seed: int, noise: float) -> Iterator[Video]:
    for law, occluded in toy_events.CONDITIONS:
        tag = "occluded" if occluded else "visible"
        for number, four in enumerate(toy_events.quadruplets(seed, TOY_SCENES, law, occluded)):
            scene = f"{law}/{tag}/{number:02}"
            for letters, bodies in zip(toy_events.VIDEOS, four):
                name = f"{scene}/{letters}"
                pair = f"{scene}/{letters[0]}"  # partners begin alike: A and AB, or B and BA
                label = labelled(name, scene, pair, len(letters) == 1, law, law, tags=[tag])
                yield Video(label, Film(bodies, noise, seed, name))


def benchmark_videos(name: str, root: Path | str | None) -> list[Video]:
    # The main process does any downloading, and the others wait to find it done.
    entries = benchmarks.entries(name, root) if devices.IS_MAIN else []
    devices.gather(None)
    entries = entries or benchmarks.entries(name, root)
    return [Video(label, path, **options) for label, path, options in entries]


def episode_videos(path: Path, shortest: int, count: int | None) -> list[Video]:
    """Some of a file's episodes. In a test they come in threes: untouched, and two perturbed."""
    found = episodes.listed(path, shortest)
    with episodes.opened(path) as file:
        if "perturbation" not in file:
            names = {f"{path.name}#{one.number}": one for one in sorted(found[: count or 100])}
            return [Video({"video": name, "scene": name}, one) for name, one in names.items()]
        found.sort()
        trials = len(found) // 3
        if [file["perturbation"][one.start] for one in found] != [0, 1, 2] * trials:
            raise BadInput(f"{path}: its perturbations do not come in threes; record it again")

    made = []
    for trial in range(trials)[:count]:
        untouched, *others = found[3 * trial : 3 * trial + 3]
        for group, perturbed in zip(["visual", "physical"], others):
            pair = f"{trial}/{group}"
            for name, one in [(f"{pair}/untouched", untouched), (pair, perturbed)]:
                label = labelled(name, str(trial), pair, one is untouched, group, dataset=path.stem)
                made.append(Video(label, one))
    return made


# --------------------------------------------------------------------------------------------------
# Your own videos and pairs

SIDES = ("possible", "impossible")


def own_videos(sources: list[Path]) -> list[Video]:
    """Every video below these paths. [GROUP/]possible/NAME and [GROUP/]impossible/NAME pair up."""
    paired: dict[Path, Video] = {}
    alone: dict[Path, Video] = {}
    for source in sources:
        folder = source if source.is_dir() else source.parent
        for name in find.videos(source):
            # It is spelled as the user spelled the folder, file or list that it came from.
            path = Path(name)
            with suppress(ValueError):  # a list may name videos that lie elsewhere
                path = folder / path.relative_to(os.path.abspath(folder))
            side = path.parent.name.lower()
            if not (source.is_dir() and side in SIDES and source not in (path, path.parent)):
                alone[path] = one_video(path)
                continue

            # Pairs are named from within their folder, unless that could confuse two folders'.
            inside = path.parents[1].relative_to(source) if len(sources) == 1 else path.parents[1]
            group = inside.as_posix() if inside.name else "pairs"
            pair = (inside / (path.name if path.is_dir() else path.stem)).as_posix()
            title = (inside / side / path.name).as_posix()
            paired[path] = one_video(path, labelled(title, pair, pair, side == "possible", group))

    def order(one: Video) -> Any:
        return find.natural(one.label["pair"]), not one.label["possible"]

    return sorted(paired.values(), key=order) + list(alone.values())


def match_partners(found: list[Video], protocol: Protocol) -> None:
    """Surprise changes with a video's size, rate and length, so partners must share them."""
    paired = [one for one in found if "pair" in one.label]
    for _, group in itertools.groupby(paired, key=lambda one: one.label["pair"]):
        partners = list(group)
        both = " and ".join(map(str, partners))
        if [one.label["possible"] for one in partners] != [True, False]:
            raise BadInput(
                f"{both}: has no partner of the same name on the other side, or has several; "
                "each pair needs one possible and one impossible"
            )

        sizes, counts, rates = zip(*(measurements(one, protocol) for one in partners))
        if sizes[0] != sizes[1]:
            raise BadInput(
                f"{both}: have pictures of {sizes[0]} and {sizes[1]}, which are not equally sharp; "
                "save them at one size"
            )
        if protocol.fps and rates.count(None) == 1:
            raise BadInput(
                f"{both}: a file is sampled by its clock, and images have none; "
                "use one format, or sample both by frame with --skip"
            )
        if min(counts) < 0.9 * max(counts):
            raise BadInput(
                f"{both}: give {counts[0]} and {counts[1]} frames, and a longer video has a higher "
                "peak; cut them to one length"
            )
        if protocol.skip and all(rates) and min(rates) < 0.98 * max(rates):
            raise BadInput(
                f"{both}: have {rates[0]:.1f} and {rates[1]:.1f} frames a second; "
                "leave out --skip, to sample both by the clock"
            )

        # A small difference is cut off the longer one's end.
        for one, count in zip(partners, counts):
            if count > min(counts):
                one.limit = min(counts)
                one.label["cut"] = count - min(counts)


def measurements(one: Video, protocol: Protocol) -> tuple[str, int, float | None]:
    """Its picture's size, how many frames will be kept, and a file's frames a second."""
    if not one.file:
        height, width, _ = one.stills([0])[0].shape
        return f"{width} x {height}", len(one.images[:: protocol.skip]), None
    _, first = next(video.read(one.file))
    height, width, _ = first.shape
    frames, seconds = video.measure(one.file)
    kept = (seconds - 0.001) * protocol.fps if protocol.fps else frames / (protocol.skip or 1)
    return f"{width} x {height}", math.ceil(kept), frames / seconds


# --------------------------------------------------------------------------------------------------
# Splices: any footage as a test


def splices(footage: list[Video], protocol: Protocol, count: int) -> Iterator[Video]:
    """Quadruplets as in IntPhys: two moments of a video, A and B, and their splices AB and BA.

    Both moments lie in one stretch of three windows. Stretches share no frames, so each is a scene
    to the statistics, however many quadruplets it gives.
    """
    window = protocol.window
    cut = 2 * (5 * window // 16)  # the first frame after the splice

    # Moments are chosen at one small size, so that every model gets the same ones.
    rng = np.random.default_rng(0)
    choices = []
    for index, one in enumerate(footage):
        for number, (_, frames) in enumerate(stretches(one, replace(protocol, resolution=64))):
            at_cut = [frame.mean(axis=-1) for frame in frames[cut:]]
            usable = []
            for a, b in itertools.combinations(range(len(frames) - window + 1), 2):
                if b - a >= window and np.mean(abs(at_cut[a] - at_cut[b]) > 30) >= 0.02:
                    usable.append((index, number, a, b))  # a fiftieth of it differs visibly
            choices.append(rng.permutation(usable).tolist())
    rng.shuffle(choices)

    chosen: dict[int, Any] = defaultdict(lambda: defaultdict(list))
    for index, number, *moments in sorted(in_turn(choices, count)):
        chosen[index][number].append(moments)
    if not chosen:
        raise BadInput(
            f"{footage[0]}: has no two moments of {window} frames that differ visibly; "
            "use more footage, or a higher --fps"
        )

    for index, by_stretch in chosen.items():
        group = footage[index].label["video"]
        for number, (times, frames) in enumerate(stretches(footage[index], protocol)):
            scene = f"{group}/{number}"
            for a, b in by_stretch[number]:
                # A quadruplet is named by its two times, so they must tell its frames apart.
                digits = 1 if np.diff(times).min() > 0.1 else 3
                name = f"{group}/{times[a]:.{digits}f}+{times[b]:.{digits}f}"
                A, B = frames[a : a + window], frames[b : b + window]
                four = {"A": A, "AB": A[:cut] + B[cut:], "B": B, "BA": B[:cut] + A[cut:]}
                for letters, spliced in four.items():
                    pair = f"{name}/{letters[0]}"
                    possible = len(letters) == 1
                    label = labelled(f"{name}/{letters}", scene, pair, possible, group)
                    made = Video(label | {"quadruplet": name}, spliced)
                    made.checksum = footage[index].checksum
                    yield made


def stretches(one: Video, protocol: Protocol) -> Iterator[tuple[Any, list[np.ndarray]]]:
    """The times and the frames of three windows' length, then of the next three, and so on."""
    pictures = iter(tqdm(one.pictures(protocol), str(one), unit="frame", delay=5, leave=False))
    while stretch := list(itertools.islice(pictures, 3 * protocol.window)):
        times, frames = zip(*stretch)
        yield times, [frame.round().astype(np.uint8) for frame in frames]
