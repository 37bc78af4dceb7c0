"""The benchmarks: where each comes from, how it lies on disk, and which videos are a pair."""

import csv
import json
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.cli import BadInput
from common.files import beside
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
FRAMES = [f"scene_{number:03}.png" for number in range(1, 99)]  # of 100, as in the paper's code


def intphys(folder: Path, labels: bool = True) -> Iterator[Entry]:
    """O1/01/{1,2,3,4}: two possible videos and two splices of them, in shuffled order.

    Of the test set, only the leaderboard has the labels.
    """
    for scene in sorted(folder.glob("O[123]/*")):
        if not scene.name.isdecimal():
            continue
        block = scene.parent.name
        name = f"{block}/{scene.name}"
        four = [present(scene / number / "scene") for number in "1234"]
        if labels:
            possible = [is_possible(path.with_name("status.json")) for path in four]
            if sum(possible) != 2:
                raise BadInput(f"{scene}: {sum(possible)} of its videos are possible, not 2")
            opposites = [i for i in range(4) if possible[i] != possible[0]]
            partner = max(opposites, key=lambda i: shared_start(four[0], four[i]))

        for i, path in enumerate(four):
            label: Label = {"video": f"{name}/{i + 1}", "scene": name, "group": block}
            if labels:
                label["pair"] = f"{name}/{1 if i in (0, partner) else 2}"
                label["possible"] = possible[i]
                label["properties"] = [BLOCKS[block]]
                label["tags"] = ["occluded" if int(scene.name) in OCCLUDED[block] else "visible"]
            yield label, path, {"images": FRAMES}


def write_submissions(lines: list[Label], out: Path) -> None:
    """Avg is best for the leaderboard's relative error, and Max for its absolute error."""
    for summary, ending in [("avg", ".zip"), ("max", "-max.zip")]:
        surprise = np.array([line[summary] for line in lines])
        # It wants plausibilities from 0 to 1. A linear map keeps both of its errors.
        plausibility = 1 - (surprise - surprise.min()) / (np.ptp(surprise) or 1)
        answer = "".join(f"{line['video']} {p:.15f}\n" for line, p in zip(lines, plausibility))
        with zipfile.ZipFile(beside(out, ending), "w") as file:
            file.writestr("answer.txt", answer)
    part = "a part of the set" if len(lines) < 2 * lines[0]["whole"] else "the whole set"
    print(f"Wrote two zips for the leaderboard beside {out}, of {part}")


def is_possible(path: Path) -> bool:
    with suppress(ValueError):
        match json.loads(present(path).read_bytes()):
            case {"header": {"is_possible": bool(possible)}}:
                return possible
    raise BadInput(f"{path}: has no header.is_possible that is true or false; replace it")


def shared_start(one: Path, other: Path) -> int:
    """For how many kept frames two videos are the same. Partners share the longest start."""
    for count, name in enumerate(FRAMES[::2]):
        a, b = present(one / name), present(other / name)
        if a.read_bytes() != b.read_bytes() and not np.array_equal(video.image(a), video.image(b)):
            return count
    return len(FRAMES)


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
    paths = folder.glob("*P_*/[!.]*.mp4")
    for scenario, file in sorted({(path.parent.name.split("_")[-1], path.stem) for path in paths}):
        properties = SCENARIOS.get(scenario.rstrip("23"))  # Inertia2 tests what Inertia does
        if not properties:
            raise BadInput(f"{folder}: {scenario} is no scenario of GRASP level 2; remove it")
        pair = f"{scenario}/{file}"
        for side in ("P", "IP"):
            name = f"{side}_{pair}"
            label = labelled(name, pair, pair, side == "P", scenario, *properties)
            yield label, present(folder / f"{name}.mp4"), {"square": True}


CATEGORIES = {"continuity": "object permanence", "gravity": "gravity", "solidity": "solidity"}
PAIR_LISTS = (
    "https://raw.githubusercontent.com/facebookresearch/jepa-intuitive-physics/"
    "41fbfff6c52d5bc27c8731fa0f12250b49b34e63/evaluation_code/auxiliary_data_loading_files/inflevel"
)


def inflevel(folder: Path) -> Iterator[Entry]:
    """A list for each category pairs the videos, and says where their priming ends."""
    columns = [f"vid{n}_{key}" for n in "12" for key in ("path", "label", "end_priming_2")]
    for category, tested in CATEGORIES.items():
        if not (folder / category).is_dir():
            continue
        file = f"{category}.csv"
        own = filter(Path.exists, [folder / file, folder.parent / file])
        listing = next(own, download.HOME / "inflevel" / file)
        if not listing.exists():
            download.fetch(Source(f"{PAIR_LISTS}/{file}"), listing)

        for row in rows(listing, columns):
            names, sides, ends = row[0::3], row[1::3], row[2::3]
            paths = [folder / name for name in names]
            if not any(map(Path.exists, paths)):
                continue  # not in this part of the set
            if not "".join(ends).isdecimal():
                raise BadInput(f"{listing}: end_priming_2 must be a frame number, not {ends}")
            starts = {present(path): int(end) + 1 for path, end in zip(paths, ends)}
            tags = ["uncut"] if all(path.stem.endswith(("__ui", "__uv")) for path in paths) else []
            event = inflevel_event(names[0])
            for name, possible in zip(names, opposite(sides, f"{listing}, {names[0]}")):
                label = labelled(name, event, names[0], possible, category, tested, tags=tags)
                yield label, folder / name, {"priming": starts}


def aligned(path: Path, starts: dict[Path, int]) -> int:
    """Where to begin, so that a video is past its priming and exactly as long as its partner."""
    lengths = {each: video.count_frames(each) for each in starts}
    return lengths[path] - min(lengths[each] - start for each, start in starts.items())


def intphys2(folder: Path) -> Iterator[Entry]:
    """metadata.csv has a row for each video. The types 1_Possible and 1_Impossible are a pair."""
    columns = ["SceneIndex", "type", "file_name", "condition", "Difficulty", "Camera"]
    listing = folder / "metadata.csv"
    pairs = defaultdict(list)
    for scene, kind, *rest in rows(listing, columns):
        number, _, side = kind.partition("_")
        pairs[scene, number].append([side, *rest])

    for (scene, number), halves in sorted(pairs.items()):
        sides, files, *_ = zip(*halves)
        if not any((folder / file).exists() for file in files):
            continue  # not in this part of the set
        _, _, group, *tags = halves[0]
        tags = [tag.lower() for tag in tags if tag != "Unknown"]
        tested = group.replace("permanence", "object permanence")
        for file, possible in zip(files, opposite(sides, f"{listing}, scene {scene}")):
            label = labelled(file, scene, f"{scene}/{number}", possible, group, tested, tags=tags)
            yield label, present(folder / file), {}


def rows(path: Path, columns: list[str]) -> Iterator[list[str]]:
    """Some columns of a label file, which a spreadsheet may have saved with ; or tabs."""
    try:
        header, *body = path.read_text("utf-8-sig").splitlines()
    except ValueError as error:
        raise BadInput(f"{path}: is empty, or not CSV in UTF-8; save it as that") from error
    delimiter = max(",;\t", key=header.count)
    table = csv.DictReader([header.lower(), *body], delimiter=delimiter, restval="")
    for row in table:
        values = [row.get(name.lower(), "").strip() for name in columns]
        if all(values):
            yield values
        elif any(row.values()):
            missing = columns[values.index("")]
            raise BadInput(f"{path}, line {table.line_num}: has no {missing}; restore it")


def opposite(sides: Sequence[str], where: str) -> list[bool]:
    sides = [side.lower() for side in sides]
    if sorted(sides) != ["impossible", "possible"]:
        raise BadInput(f"{where}: a pair is one possible and one impossible video, not {sides}")
    return [side == "possible" for side in sides]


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
    mark: str  # what that folder is known by
    source: Source | str  # a download, or how to get it


INTPHYS = "https://download-intphys.cognitive-ml.fr"
BENCHMARKS = {
    "intphys": Benchmark(
        intphys,
        pairs=180,
        folder="dev",
        mark="O[123]",
        source=Source(
            f"{INTPHYS}/dev.tar.gz",
            sha256="441eebe09f6583a18dbcd9d2b6c6b5667c66bac99e3875622e0768dc22e16a0a",
        ),
    ),
    "intphys-test": Benchmark(
        partial(intphys, labels=False),
        pairs=6480,
        folder="test",
        mark="O[123]",
        source=f"download {INTPHYS}/test.O1.tar.gz, test.O2.tar.gz and test.O3.tar.gz "
        "(36 GB each), and unpack each with `tar -xzf`, to get test/O1/0001/1/scene/",
    ),
    "grasp": Benchmark(
        grasp,
        pairs=2048,
        folder="level2",
        mark="*P_*/*.mp4",
        source="follow the Google Drive link on https://github.com/i-machine-think/grasp, download "
        "the videos, and unpack level 2, to get level2/P_Collision/000.mp4",
    ),
    "inflevel": Benchmark(
        inflevel,
        pairs=2748,
        folder="inflevel_lab",
        mark="*ity",  # continuity, gravity or solidity
        source=Source("https://pub-7320908bcb5b4cdea63c22bc2a38600c.r2.dev/inflevel_lab.tar.gz"),
    ),
    "intphys2": Benchmark(
        intphys2,
        pairs=506,
        folder="Main",
        mark="metadata.csv",
        source=Source("https://dl.fbaipublicfiles.com/IntPhys2/IntPhys2.zip"),
    ),
}


def entries(name: str, given: Path | str | None) -> list[Entry]:
    """A benchmark's videos. A missing one is downloaded, but never into a folder in use."""
    benchmark, root = BENCHMARKS[name], Path(given or download.HOME / name)
    in_use = given and root.exists() and not all(map(find.stray, os.listdir(root)))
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
    return found


def locate(benchmark: Benchmark, root: Path) -> Path | None:
    """The set's own folder: `root` itself, or one or two levels below it."""
    for folder in [root / benchmark.folder, root, *sorted(root.glob(f"[!._]*/{benchmark.folder}"))]:
        if any(folder.glob(benchmark.mark)):
            return folder
    return None
