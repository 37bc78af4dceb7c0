"""What --data names: the videos to score, and the protocol to score them by."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from common import devices, files
from common.cli import BadInput, Parser, whole
from data import download, episodes, find, own, toy_events
from data.benchmarks import BENCHMARKS, SHORT, Benchmark
from data.footage import ArrayVideo, EpisodeVideo, Protocol, ToyVideo, Video, labelled

# Training draws from none of these seeds. Tune on toy-dev, and report on toy.
TOYS = {"toy": 1001, "toy-dev": 1002}
TOY_SCENES = 50  # for each property and condition, so 100 pairs
TOY_NOISE = 0.5  # the level at which results are reported
PROTOCOL = ("skip", "window", "stride", "contexts", "resolution")
FLAGS = ("data", "root", "scenes", "noise", *PROTOCOL)


def add_flags(parser: Parser, windows: bool = True) -> None:
    names = ", ".join([*TOYS, *BENCHMARKS])
    add = parser.add_argument
    add("--data", nargs="+", default=["toy"], help=f"{names}; or your own videos, or pairs")
    add("--root", type=Path, help="where the benchmark lies (default: downloads/NAME)")
    add("--scenes", type=whole(1), help="score only this many, taken from all groups in turn")
    add("--noise", type=float, help=f"the toy test's camera noise, 0 to 3 (default: {TOY_NOISE})")
    add = parser.add_argument_group("the protocol (default: the paper's)").add_argument
    add("--skip", type=whole(1), help="keep every SKIP-th frame")
    add("--resolution", type=whole(1, 1024), help="default: the model's")
    if windows:
        add("--window", type=whole(4, 256), help="kept frames that the model takes in at once")
        add("--stride", type=whole(1), help="kept frames from one window to the next")
        add(
            "--contexts", type=whole(1), nargs="+", help="lengths of context to try, in kept frames"
        )


@dataclass
class TestSet:
    """The fields are the flags above. Those left at None get what suits the data and the model."""

    data: str | PathLike[str] | Sequence[str | PathLike[str]] = "toy"
    root: str | PathLike[str] | None = None
    scenes: int | None = None
    noise: float | None = None
    skip: int | None = None
    window: int | None = None
    stride: int | None = None
    contexts: Sequence[int] | None = None
    resolution: int | None = None

    def __post_init__(self) -> None:
        several = [self.data] if isinstance(self.data, str | PathLike) else self.data
        self.words = [str(one) for one in several]
        self.paths = [Path(word) for word in self.words]
        # A built-in set's name is a string. A Path is always a file or a folder.
        self.name = next((one for one in several if one in [*TOYS, *BENCHMARKS]), None)
        self.is_toy = self.name in TOYS
        self.is_episodes = any(map(episodes.meant, self.paths))
        self.is_own = not self.name and not self.is_episodes

        if self.name and len(self.paths) > 1:
            advice = f"for a folder of that name, use ./{self.name}"
            raise BadInput(f"{self.name} is scored on its own; {advice}")
        if self.is_episodes and len(self.paths) > 1:
            raise BadInput(f"{' '.join(self.words)}: episodes are scored on their own")
        if self.root and self.name not in BENCHMARKS:
            raise BadInput("--root says where a benchmark lies; pass your own videos to --data")
        if self.noise is not None and not (self.is_toy and 0 <= self.noise <= 3):
            raise BadInput("--noise is for the toy test alone, and runs from 0 to 3")
        self.noise_level = TOY_NOISE if self.noise is None else float(self.noise)
        for flag in ("scenes", *PROTOCOL):
            value = getattr(self, flag)
            if value is not None and np.min(value) < 1:
                raise BadInput(f"{flag} must be 1 or more, not {value}")

    @property
    def settings(self) -> dict[str, Any]:
        """What a scores file records of the data."""
        return {"data": self.name} | ({"noise": self.noise_level} if self.is_toy else {})

    def protocol(self, resolution: int, fps: float, patch: int = 1) -> Protocol:
        """The protocol for a model of this resolution, frame rate and size of patch."""
        if self.name in BENCHMARKS:
            usual = BENCHMARKS[str(self.name)].protocol
        elif self.is_toy:
            usual = Protocol(skip=1, window=16, contexts=(4, 8))
        elif self.is_episodes:  # one token ahead, for a curve that has every step
            usual = Protocol(skip=1, window=8, contexts=(6,))
        else:
            usual = Protocol(None, 16, SHORT, fps=None if self.skip else fps, last_window=True)

        window = self.window or usual.window
        scaled = [2 * max(1, context * window // usual.window // 2) for context in usual.contexts]
        chosen = replace(
            usual,
            skip=self.skip or usual.skip,
            window=window,
            stride=self.stride or usual.stride,
            contexts=tuple(sorted(set(self.contexts or scaled))),
            resolution=self.resolution or resolution,
        )
        check(chosen, patch)
        return chosen

    def videos(self, protocol: Protocol) -> list[Video]:
        if self.is_episodes:
            shortest = protocol.window * (protocol.skip or 1)
            return list(episode_videos(self.paths[0], shortest, self.scenes))
        if self.is_own:
            return sample(own.videos(self.paths, protocol), self.scenes)
        name = str(self.name)
        found: Sequence[Video]
        if self.is_toy:
            found = list(toy_test(TOYS[name], self.noise_level))
            pairs = len(found) // 2
        else:
            root = Path(self.root) if self.root else None
            # The main process does any downloading, and the others wait to find it done.
            found = benchmark_videos(name, root) if devices.IS_MAIN else []
            devices.gather(None)
            found = found or benchmark_videos(name, root)
            pairs = BENCHMARKS[name].pairs
        for one in found:
            one.label |= {"dataset": name, "whole": pairs}
        return sample(found, self.scenes)

    def file_name(self, *more: str | None) -> str:
        """The data, each setting that was changed, and whatever else sets these scores apart."""
        first = self.paths[0]
        if self.name:
            words = [str(self.name)]
            words += [files.digest(str(Path(self.root).resolve()))] if self.root else []
        elif self.is_episodes:
            words = [files.unique_stem(first, self.words, "")]
        else:  # a lone video may be edited and tried again; a collection is resumed as it grows
            found = [name for path in self.paths if path.exists() for name in find.videos(path)]
            content = own.single(Path(found[0])).checksum if len(found) == 1 else None
            words = [files.unique_stem(first, self.words, {"content": content})]
        for flag in (*PROTOCOL, "scenes", "noise"):
            if getattr(self, flag) is not None:
                words.append(flag + "_".join(map(str, np.ravel(getattr(self, flag)))))
        return "-".join([*words, *filter(None, more)]) + ".jsonl"


def check(protocol: Protocol, patch: int) -> None:
    window, longest = protocol.window, max(protocol.contexts)
    for flag, frames in [("--window", window), *(("--contexts", c) for c in protocol.contexts)]:
        if frames % 2:
            raise BadInput(
                f"{flag} {frames} is odd, and a token spans 2 frames; use an even number"
            )
    if longest >= window:
        cause = f"--contexts {longest} leaves nothing of a window of {window} to predict"
        raise BadInput(f"{cause}; use {window - 2} at most, or a longer --window")
    if protocol.resolution % patch:
        raise BadInput(f"--resolution {protocol.resolution} must be a multiple of {patch}")


def own_protocol(model_resolution: int, fps: float, patch: int, **flags: Any) -> Protocol:
    return TestSet(Path(), **flags).protocol(model_resolution, fps, patch)


def one_video(video: Any) -> Video:
    """A file, a folder of images, or frames in an array or a tensor."""
    if isinstance(video, str | PathLike):
        return own.single(Path(video))
    frames = video.cpu() if hasattr(video, "cpu") else video
    return ArrayVideo({"video": "the array"}, np.asarray(frames))


def sample(found: Sequence[Video], count: int | None) -> list[Video]:
    """The first scene of each group and tag, then the second of each, and so on."""
    labels = {one.label["scene"]: one.label for one in found}
    kinds: dict[str, list[str]] = defaultdict(list)
    for scene, label in labels.items():
        kinds[repr([label.get("group"), label.get("tags")])].append(scene)
    turns = {scene: turn for scenes in kinds.values() for turn, scene in enumerate(scenes)}
    chosen = set(sorted(turns, key=lambda scene: turns[scene])[:count])
    return [one for one in found if one.label["scene"] in chosen]


def episode_videos(path: Path, shortest: int, count: int | None) -> list[EpisodeVideo]:
    """Some of a file's episodes. In a test they come in threes: untouched, and two perturbed."""
    found = episodes.listed(path, shortest)
    with episodes.opened(path) as file:
        is_test = "perturbation" in file
        kinds = [file["perturbation"][one.start] for one in sorted(found) if is_test]
    if not is_test:
        names = {f"{path.name}#{one.number}": one for one in sorted(found[: count or 100])}
        return [EpisodeVideo({"video": name, "scene": name}, one) for name, one in names.items()]
    if kinds != [0, 1, 2] * (len(kinds) // 3):
        raise BadInput(f"{path}: its perturbations do not come in threes; record it again")

    found.sort()
    made = []
    for trial in range(len(found) // 3)[:count]:
        untouched, visual, physical = found[3 * trial : 3 * trial + 3]
        for group, perturbed in [("visual", visual), ("physical", physical)]:
            pair = f"{trial}/{group}"
            for name, one in [(f"{pair}/untouched", untouched), (pair, perturbed)]:
                label = labelled(name, str(trial), pair, one is untouched, group, dataset=path.stem)
                made.append(EpisodeVideo(label, one))
    return made


def toy_test(seed: int, noise: float) -> Iterator[ToyVideo]:
    for law, occluded in toy_events.CONDITIONS:
        tag = "occluded" if occluded else "visible"
        for number, four in enumerate(toy_events.quadruplets(seed, TOY_SCENES, law, occluded)):
            scene = f"{law}/{tag}/{number:02}"
            for name, bodies in zip(toy_events.VIDEOS, four):
                pair = f"{scene}/{name[0]}"
                possible = name in ("A", "B")
                label = labelled(f"{scene}/{name}", scene, pair, possible, law, law, tags=[tag])
                yield ToyVideo(label, bodies, noise, seed)


def benchmark_folder(name: str, given: Path | None) -> Path | None:
    """Where a benchmark lies. A missing one is downloaded, but never into a folder in use."""
    benchmark, root = BENCHMARKS[name], given or download.HOME / name
    in_use = given and root.exists() and find.entries(root)
    if not locate(benchmark, root) and not in_use:
        if isinstance(benchmark.source, str):
            advice = f"Put that in {root}, or say where it is with --root"
            raise BadInput(f"{name} is not in {root}. By hand, {benchmark.source}. {advice}")
        download.install(benchmark.source, root)
    return locate(benchmark, root)


def benchmark_videos(name: str, given: Path | None) -> list[Video]:
    benchmark, folder = BENCHMARKS[name], benchmark_folder(name, given)
    found = list(benchmark.videos(folder)) if folder else []
    if not found:
        advice = f"give --root its {benchmark.folder}/ folder"
        raise BadInput(f"{given or download.HOME / name}: holds no videos of {name}; {advice}")
    [(title, times)] = Counter(one.label["video"] for one in found).most_common(1)
    if times > 1:
        raise BadInput(f"{folder}: its labels list {title} {times} times; restore the label file")
    return found


def locate(benchmark: Benchmark, root: Path) -> Path | None:
    """The set's own folder: `root` itself, or one or two levels below it."""
    deeper = [
        path for path in root.glob(f"*/{benchmark.folder}") if not find.stray(path.parent.name)
    ]
    for folder in [root / benchmark.folder, root, *sorted(deeper)]:
        if any(any(folder.glob(mark)) for mark in benchmark.marks):
            return folder
    return None
