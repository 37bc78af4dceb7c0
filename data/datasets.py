"""From a command line's --data to the videos that it names, and the protocol to score them by."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from numpy.random import default_rng

from common import cli, distributed
from common.cli import BadInput
from common.scores import PERTURBATIONS
from data import download, episodes, own, toy, video
from data.benchmarks import BENCHMARKS, SHORT, Benchmark
from data.footage import Protocol, Video, labelled
from masks import TUBELET

# Training draws from none of these seeds. Tune on toy-dev, and report on toy.
TOYS = {"toy": 1001, "toy-dev": 1002}
TOY_SCENES = 50  # for each property and condition, so 100 pairs
SETTINGS = ("skip", "window", "stride", "contexts", "resolution")


def add_flags(parser: argparse.ArgumentParser, windows: bool = True) -> None:
    names = ", ".join([*TOYS, *BENCHMARKS])
    add = parser.add_argument
    add("--data", nargs="+", default=["toy"], help=f"{names}; or your own videos, or pairs")
    add("--root", type=Path, help="where the benchmark lies (default: downloads/NAME)")
    add("--scenes", type=cli.whole(1), help="score only this many, taken from all groups in turn")
    add = parser.add_argument_group(
        "the protocol (default: the paper's, for that data)"
    ).add_argument
    add("--skip", type=cli.whole(1), help="keep every SKIP-th frame")
    add("--resolution", type=cli.whole(1, 1024), help="default: the model's")
    if not windows:
        return parser.set_defaults(window=None, stride=None, contexts=None)
    add("--window", type=cli.whole(4, 256), help="kept frames that the model takes in at once")
    add("--stride", type=cli.whole(1), help="kept frames from one window to the next")
    add("--contexts", type=cli.whole(1), nargs="+", help="how many frames of a window it may see")


def named(args: argparse.Namespace) -> str | None:
    """The built-in set that --data names, if it does."""
    names = [name for name in args.data if name in TOYS or name in BENCHMARKS]
    if names and len(args.data) > 1:
        raise BadInput(
            f"{names[0]} is scored on its own; for a folder of that name, use ./{names[0]}"
        )
    if args.root and args.data[0] not in BENCHMARKS:
        raise BadInput("--root says where a benchmark lies; pass your own videos to --data")
    return names[0] if names else None


def protocol(args: argparse.Namespace, resolution: int, fps: float, patch: int = 1) -> Protocol:
    """What the flags ask for, and otherwise what suits the data and a model of this input."""
    if (name := named(args)) in BENCHMARKS:
        usual = BENCHMARKS[name].protocol
    elif name:
        usual = Protocol(skip=1, window=16, contexts=(4, 8))
    elif episodes.meant(Path(args.data[0])):  # one token ahead, for a curve that has every step
        usual = Protocol(skip=1, window=8, contexts=(6,))
    else:
        usual = Protocol(None, window=16, contexts=SHORT, fps=None if args.skip else fps)
    window = args.window or usual.window
    scaled = [max(1, c * window // usual.window // TUBELET) * TUBELET for c in usual.contexts]
    given = {key: getattr(args, key) or getattr(usual, key) for key in SETTINGS}
    given["contexts"] = tuple(sorted(set(args.contexts or scaled)))
    given["resolution"] = args.resolution or resolution
    chosen = replace(usual, **given)

    for flag, frames in [("--window", window), *(("--contexts", c) for c in chosen.contexts)]:
        if frames % TUBELET:
            raise BadInput(
                f"{flag} {frames} is odd, and a token spans 2 frames; use an even number"
            )
    if chosen.contexts[-1] >= window:
        cause = (
            f"--contexts {chosen.contexts[-1]} leaves nothing of a window of {window} to predict"
        )
        raise BadInput(f"{cause}; use {window - TUBELET} at most, or a longer --window")
    if chosen.resolution % patch:
        raise BadInput(f"--resolution {chosen.resolution} must be a multiple of {patch}")
    return chosen


def videos(args: argparse.Namespace) -> list[Video]:
    name, paths = named(args), [Path(path) for path in args.data]
    if any(map(episodes.meant, paths)):
        if len(paths) > 1:
            raise BadInput(
                f"{next(filter(episodes.meant, paths))}: episodes are scored on their own"
            )
        return episode_videos(paths[0], (args.window or 8) * (args.skip or 1), args.scenes)
    if name is None:
        return sample(own.videos(paths), args.scenes)
    if name in TOYS:
        found = list(toy_test(TOYS[name]))
        whole = len(found) // 2
    else:
        if distributed.FIRST:  # one process does the downloading, and the others find it done
            found = benchmark_videos(name, args.root)
        distributed.gather(None)
        if not distributed.FIRST:
            found = benchmark_videos(name, args.root)
        whole = BENCHMARKS[name].pairs
    for one in found:
        one.label |= {"dataset": name, "whole": whole}
    return sample(found, args.scenes)


def sample(found: list[Video], count: int | None) -> list[Video]:
    """The first scene of each group and tag, then the second of each, and so on."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for scene, label in {one.label["scene"]: one.label for one in found}.items():
        kinds[repr([label.get("group"), label.get("tags")])].append(scene)
    turns = {scene: turn for scenes in kinds.values() for turn, scene in enumerate(scenes)}
    chosen = set(sorted(turns, key=turns.__getitem__)[:count])
    return [one for one in found if one.label["scene"] in chosen]


def episode_videos(path: Path, shortest: int, count: int | None) -> list[Video]:
    """Some of a file's episodes. In a test they come in threes: untouched, and two perturbations."""
    found = episodes.listed(path, shortest)
    with episodes.opened(path) as file:
        kinds = (
            [file["perturbation"][one.start] for one in sorted(found)]
            if "perturbation" in file
            else []
        )
    if not kinds:
        names = {f"{path.name}#{one.number}": one for one in sorted(found[: count or 100])}
        return [Video({"video": name, "scene": name}, one) for name, one in names.items()]
    if kinds != [0, 1, 2] * (len(kinds) // 3):
        raise BadInput(f"{path}: its perturbations do not come in threes; record it again")
    made, found = [], sorted(found)
    for trial in range(len(found) // 3)[:count]:
        for i, group in enumerate(PERTURBATIONS, 1):
            for possible, one in [(True, found[3 * trial]), (False, found[3 * trial + i])]:
                pair = f"{trial}/{group}"
                label = labelled(pair + "/untouched" * possible, str(trial), pair, possible, group)
                made.append(Video(label | {"dataset": path.stem}, one))
    return made


def toy_test(seed: int) -> Iterator[Video]:
    for i, (law, occluded) in enumerate(toy.CONDITIONS):
        tag = "occluded" if occluded else "visible"
        for number, four in enumerate(
            toy.quadruplets(default_rng([seed, i]), TOY_SCENES, law, occluded)
        ):
            scene = f"{law}/{tag}/{number:02}"
            for name, bodies in zip(("A", "AB", "B", "BA"), four):
                pair, possible = f"{scene}/{name[0]}", len(name) == 1
                label = labelled(f"{scene}/{name}", scene, pair, possible, law, law, tags=[tag])
                yield Video(label, bodies)


def benchmark_videos(name: str, given: Path | None) -> list[Video]:
    benchmark, root = BENCHMARKS[name], given or download.HOME / name
    if not locate(benchmark, root) and not (given and root.exists() and video.entries(root)):
        if isinstance(benchmark.source, str):
            way_out = f"Put that in {root}, or say where it is with --root"
            raise BadInput(f"{name} is not in {root}. By hand, {benchmark.source}. {way_out}")
        download.install(benchmark.source, root)
    folder = locate(benchmark, root)
    found = list(benchmark.videos(folder)) if folder else []
    if not found:
        raise BadInput(
            f"{root}: holds no videos of {name}; give --root its {benchmark.folder}/ folder"
        )
    [(title, times)] = Counter(one.label["video"] for one in found).most_common(1)
    if times > 1:
        raise BadInput(f"{folder}: its labels list {title} {times} times; restore the label file")
    return found


def locate(benchmark: Benchmark, root: Path) -> Path | None:
    """The set's own folder: `root` itself, or one or two levels below it."""
    below = [
        path for path in root.glob(f"*/{benchmark.folder}") if not video.stray(path.parent.name)
    ]
    for folder in [root / benchmark.folder, root, *sorted(below)]:
        if any(any(folder.glob(mark)) for mark in benchmark.marks):
            return folder
    return None
