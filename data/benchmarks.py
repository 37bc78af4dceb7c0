"""The benchmarks: where each comes from, how it lies on disk, and which videos are a pair."""

import csv
import json
import os
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.cli import BadInput
from common.scores import inflevel_event
from data import download, find, video
from data.download import Source

Label = dict[str, Any]  # how a video's line of scores begins
Entry = tuple[Label, Path, dict[str, Any]]  # and its file or folder, and which frames of it count


def labelled(
    name: str, scene: str, pair: str, possible: bool, group: str, *properties: str, **more: Any
) -> Label:
    names = dict(video=name, scene=scene, pair=pair, possible=possible)
    return names | dict(group=group, properties=list(properties), **more)


# --------------------------------------------------------------------------------------------------
# IntPhys

BLOCKS = {"O1": "object permanence", "O2": "shape constancy", "O3": "continuity"}
OCCLUDED = {  # the files do not say: these scenes are as others have reported them
    "O1": {1, 3, 4, 5, 6, 8, 9, 14, 18, 22, 23, 24, 26, 27, 29},
    "O2": {1, 3, 4, 5, 7, 10, 11, 13, 14, 17, 19, 21, 27, 28, 30},
    "O3": {1, 2, 4, 8, 9, 10, 14, 18, 19, 20, 22, 23, 24, 29, 30},
}
FRAMES = [f"scene_{number:03}.png" for number in range(1, 101)]
USED = FRAMES[:98]  # as in the paper's code


def intphys(folder: Path, labels: bool = True) -> Iterator[Entry]:
    """O1/01/{1,2,3,4}: two possible videos and two splices of them, in shuffled order.

    Of the test set, only the leaderboard has the labels.
    """
    for block in (block for block in BLOCKS if (folder / block).is_dir()):
        for scene in filter(Path.is_dir, find.entries(folder / block)):
            if not scene.name.isdecimal():
                raise BadInput(f"{scene}: not a scene of IntPhys, which are numbered; remove it")
            four = [scene / number / "scene" for number in "1234"]
            for path in four:
                if missing := set(FRAMES) - set(os.listdir(present(path))):
                    present(path / min(missing))

            name = f"{block}/{scene.name}"
            told = pairing(scene, four) if labels else [{}] * 4
            for number, (path, more) in enumerate(zip(four, told), start=1):
                label = {"video": f"{name}/{number}", "scene": name, "group": block}
                yield label | more, path, {"images": USED}


def pairing(scene: Path, four: list[Path]) -> Iterator[Label]:
    """Which of a scene's videos are possible, and which are partners."""
    possible = [is_possible(path.parent / "status.json") for path in four]
    if sum(possible) != 2:
        raise BadInput(f"{scene}: {sum(possible)} of its videos are possible, not 2; replace it")
    opposites = [i for i in range(4) if possible[i] != possible[0]]
    partner = max(opposites, key=lambda i: shared_start(four[0], four[i]))
    block = scene.parent.name
    for i in range(4):
        yield {
            "pair": f"{block}/{scene.name}/{1 if i in (0, partner) else 2}",
            "possible": possible[i],
            "properties": [BLOCKS[block]],
            "tags": ["occluded" if int(scene.name) in OCCLUDED[block] else "visible"],
        }


def write_submission(lines: list[Label], surprise: np.ndarray, path: Path) -> None:
    """The leaderboard wants plausibilities in [0, 1]. A linear map keeps both of its errors."""
    plausibility = 1 - (surprise - surprise.min()) / (np.ptp(surprise) or 1)
    answer = "".join(f"{line['video']} {p:.15f}\n" for line, p in zip(lines, plausibility))
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("answer.txt", answer)


def is_possible(path: Path) -> bool:
    try:
        possible = json.loads(present(path).read_bytes())["header"]["is_possible"]
    except (ValueError, KeyError, TypeError):
        possible = None
    if not isinstance(possible, bool):
        raise BadInput(f"{path}: has no header.is_possible that is true or false; replace it")
    return possible


def shared_start(one: Path, other: Path) -> int:
    """For how many kept frames two videos are the same. Partners share the longest start."""
    for count, name in enumerate(USED[::2]):
        a, b = one / name, other / name
        if a.read_bytes() != b.read_bytes() and not np.array_equal(video.image(a), video.image(b)):
            return count
    return len(USED)


# --------------------------------------------------------------------------------------------------
# GRASP, InfLevel and IntPhys 2

SCENARIOS = {
    "Collision": ["collision"],
    "Continuity": ["continuity"],
    "Gravity": ["gravity"],
    "GravityContinuity": ["gravity", "continuity"],
    "GravityInertia": ["gravity", "inertia"],
    "GravitySupport": ["gravity", "support"],
    "Inertia": ["inertia"],
    "ObjectPermanence": ["object permanence"],
    "SolidityContinuity": ["solidity", "continuity"],
    "Unchangeableness": ["colour constancy"],
}


def grasp(folder: Path) -> Iterator[Entry]:
    """P_Gravity/000.mp4 is possible, and IP_Gravity/000.mp4 is its partner."""
    files = [path for side in ("P", "IP") for path in folder.glob(f"{side}_*/*.[mM][pP]4")]
    names = {(p.parent.name.split("_", 1)[1], p.name) for p in files if not find.stray(p.name)}
    for scenario, file in sorted(names):
        properties = SCENARIOS.get(scenario.rstrip("23"))  # Inertia2 tests what Inertia does
        if not properties:
            raise BadInput(f"{folder}: {scenario} is no scenario of GRASP level 2; remove it")
        pair = f"{scenario}/{Path(file).stem}"
        for side in ("P", "IP"):
            label = labelled(f"{side}_{pair}", pair, pair, side == "P", scenario, *properties)
            yield label, present(folder / f"{side}_{scenario}" / file), {"square": True}


CATEGORIES = {"continuity": "object permanence", "gravity": "gravity", "solidity": "solidity"}
PAIR_LISTS = (
    "https://raw.githubusercontent.com/facebookresearch/jepa-intuitive-physics/"
    "41fbfff6c52d5bc27c8731fa0f12250b49b34e63/evaluation_code/auxiliary_data_loading_files/inflevel"
)


def inflevel(folder: Path) -> Iterator[Entry]:
    """A list for each category pairs the videos, and says where their priming ends."""
    columns = [f"vid{n}_{key}" for n in "12" for key in ("path", "label", "end_priming_2")]
    for category in (category for category in CATEGORIES if (folder / category).is_dir()):
        places = [place / f"{category}.csv" for place in (folder, folder.parent)]
        listing = next(filter(Path.exists, places), download.HOME / "inflevel" / f"{category}.csv")
        if not listing.exists():
            download.fetch(Source(f"{PAIR_LISTS}/{category}.csv"), listing)
        for where, row in rows(listing, columns):
            names, labels, ends = row[0::3], row[1::3], row[2::3]
            paths = [folder / name for name in names]
            if not any(path.exists() for path in paths):
                continue  # not in this part of the set
            if not all(end.isdecimal() for end in ends):
                raise BadInput(f"{where}: end_priming_2 must be a frame number, not {ends}")
            starts = {present(path): int(end) + 1 for path, end in zip(paths, ends)}
            tags = ["uncut"] if all(path.stem.endswith(("__ui", "__uv")) for path in paths) else []
            event = inflevel_event(names[0])
            for name, path, possible in zip(names, paths, opposite(labels, where)):
                label = labelled(name, event, names[0], possible, category, CATEGORIES[category])
                yield label | {"tags": tags}, path, {"priming": starts}


def aligned(path: Path, starts: dict[Path, int]) -> int:
    """Where to begin, so that a video is past its priming and exactly as long as its partner."""
    lengths = {each: video.count_frames(each) for each in starts}
    return lengths[path] - min(lengths[each] - start for each, start in starts.items())


def intphys2(folder: Path) -> Iterator[Entry]:
    """metadata.csv has a row for each video. The types 1_Possible and 1_Impossible are a pair."""
    columns = ["SceneIndex", "type", "file_name", "condition", "Difficulty", "Camera"]
    pairs = defaultdict(list)
    for where, (scene, kind, file, condition, *tags) in rows(folder / "metadata.csv", columns):
        number, _, side = kind.partition("_")
        tags = [tag.lower() for tag in tags if tag != "Unknown"]
        pairs[scene, number].append((where, side, file, condition, tags))
    for (scene, number), halves in sorted(pairs.items()):
        wheres, sides, files, conditions, tag_lists = zip(*halves)
        if not any((folder / file).exists() for file in files):
            continue  # not in this part of the set
        name = conditions[0].replace("permanence", "object permanence")
        for file, possible in zip(files, opposite(list(sides), wheres[0])):
            label = labelled(file, scene, f"{scene}/{number}", possible, conditions[0], name)
            yield label | {"tags": tag_lists[0]}, present(folder / file), {}


def rows(path: Path, columns: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Some columns of a label file, which a spreadsheet may have saved with ; or tabs."""
    try:
        lines = path.read_text("utf-8-sig").splitlines() or [""]
        header, *body = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
    except (UnicodeDecodeError, csv.Error) as error:
        raise BadInput(f"{path}: not CSV in UTF-8; save it as that") from error
    header = [name.strip().lower() for name in header]
    for name in columns:
        if header.count(name.lower()) != 1:
            raise BadInput(f"{path}: its first line must name the column {name}, once; restore it")
    for number, row in enumerate(body, 2):
        cells = dict(zip(header, (cell.strip() for cell in row)))
        values = [cells.get(name.lower(), "") for name in columns]
        if all(values):
            yield f"{path}, line {number}", values
        elif any(cells.values()):
            raise BadInput(f"{path}, line {number}: has no {columns[values.index('')]}; restore it")


def opposite(labels: list[str], where: str) -> list[bool]:
    if sorted(label.lower() for label in labels) != ["impossible", "possible"]:
        raise BadInput(f"{where}: a pair is one possible and one impossible video, not {labels}")
    return [label.lower() == "possible" for label in labels]


def present(path: Path) -> Path:
    if not path.exists():
        raise BadInput(f"{path}: is missing; restore it, or remove the rest of its scene")
    return path


# --------------------------------------------------------------------------------------------------
# Finding and fetching them


class Benchmark(NamedTuple):
    entries: Callable[[Path], Iterator[Entry]]
    pairs: int  # in the whole set
    folder: str  # the archive's folder that holds the set
    marks: tuple[str, ...]  # what that folder is known by
    source: Source | str  # a download, or how to get it


INTPHYS = "https://download-intphys.cognitive-ml.fr"
BENCHMARKS = {
    "intphys": Benchmark(
        intphys,
        pairs=180,
        folder="dev",
        marks=tuple(BLOCKS),
        source=Source(
            f"{INTPHYS}/dev.tar.gz",
            sha256="441eebe09f6583a18dbcd9d2b6c6b5667c66bac99e3875622e0768dc22e16a0a",
        ),
    ),
    "intphys-test": Benchmark(
        partial(intphys, labels=False),
        pairs=6480,
        folder="test",
        marks=tuple(BLOCKS),
        source=f"download {INTPHYS}/test.O1.tar.gz, test.O2.tar.gz and test.O3.tar.gz "
        "(36 GB each), and unpack each with `tar -xzf`, to get test/O1/0001/1/scene/",
    ),
    "grasp": Benchmark(
        grasp,
        pairs=2048,
        folder="level2",
        marks=("P_*", "IP_*"),
        source="follow the Google Drive link on https://github.com/i-machine-think/grasp, download "
        "the videos, and unpack level 2, to get level2/P_Collision/000.mp4",
    ),
    "inflevel": Benchmark(
        inflevel,
        pairs=2748,
        folder="inflevel_lab",
        marks=tuple(CATEGORIES),
        source=Source("https://pub-7320908bcb5b4cdea63c22bc2a38600c.r2.dev/inflevel_lab.tar.gz"),
    ),
    "intphys2": Benchmark(
        intphys2,
        pairs=506,
        folder="Main",
        marks=("metadata.csv",),
        source=Source("https://dl.fbaipublicfiles.com/IntPhys2/IntPhys2.zip"),
    ),
}


def entries(name: str, given: Path | None) -> list[Entry]:
    """A benchmark's videos. A missing one is downloaded, but never into a folder in use."""
    benchmark, root = BENCHMARKS[name], given or download.HOME / name
    in_use = given and root.exists() and find.entries(root)
    if not locate(benchmark, root) and not in_use:
        if isinstance(benchmark.source, str):
            raise BadInput(
                f"{name} is not in {root}. By hand, {benchmark.source}. Put that in {root}, or say "
                "where it is with --root"
            )
        download.install(benchmark.source, root)

    folder = locate(benchmark, root)
    found = list(benchmark.entries(folder)) if folder else []
    if not found:
        raise BadInput(
            f"{root}: holds no videos of {name}; give --root its {benchmark.folder}/ folder"
        )
    [(title, times)] = Counter(label["video"] for label, _, _ in found).most_common(1)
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
