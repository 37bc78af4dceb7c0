"""Your own videos to score: files, folders of images, lists, and folders of pairs.

pairs/[GROUP/]possible/NAME
pairs/[GROUP/]impossible/NAME
"""

import os
from collections.abc import Iterator
from pathlib import Path

from common.cli import BadInput
from data import find, video
from data.footage import ImageFolder, Label, Protocol, VideoFile, labelled

Own = VideoFile | ImageFolder
SIDES = ("possible", "impossible")
MOST_CUT = 0.1  # the share of a video that may be cut off, to make it as long as its partner


def videos(paths: list[Path], protocol: Protocol) -> list[Own]:
    found: dict[str, Own] = {}
    for path in dict.fromkeys(paths):
        if not path.exists():
            raise BadInput(f"{path}: no such video, folder or benchmark; see --help")
        # Pairs are named from within their folder, unless that could confuse two folders' pairs.
        root = path if len(paths) == 1 else Path()
        paired = [one for group in folders(path) for one in pairs(group, root, protocol)]
        taken = {os.path.abspath(one.path) for one in paired}
        others = [single(as_given(name, path)) for name in find.videos(path) if name not in taken]
        found |= {one.label["video"]: one for one in paired + others}
    return list(found.values())


def as_given(name: str, source: Path) -> Path:
    """An absolute path, spelled as the user spelled the folder, file or list that it came from."""
    folder = source if source.is_dir() else source.parent
    whole = os.path.abspath(folder)
    return (
        folder / Path(name).relative_to(whole) if Path(name).is_relative_to(whole) else Path(name)
    )


def folders(path: Path, depth: int = 3) -> Iterator[Path]:
    """Where pairs may lie: a folder, and those a few levels below it."""
    if path.is_dir() and depth >= 0:
        yield path
        for entry in find.entries(path):
            if entry.name.lower() not in SIDES:
                yield from folders(entry, depth - 1)


def single(path: Path, label: Label | None = None) -> Own:
    """A video file, or a folder of images."""
    label = label or {"video": path.as_posix(), "scene": path.as_posix()}
    if path.is_dir():
        return ImageFolder(label, path, find.images_in(path))
    return VideoFile(label, path)


def pairs(folder: Path, root: Path, protocol: Protocol) -> Iterator[Own]:
    sides = {path.name.lower(): path for path in find.entries(folder)}
    named = {side: by_name(sides[side]) if side in sides else {} for side in SIDES}
    inside = folder.relative_to(root) if folder.is_relative_to(root) else folder
    group = inside.as_posix() if inside.name else "pairs"
    for name, path in (named["possible"] | named["impossible"]).items():
        pair, partners = (inside / name).as_posix(), []
        for side in SIDES:
            if name not in named[side]:
                raise BadInput(f"{path}: has no partner in {folder / side}; add one, or remove it")
            mine = named[side][name]
            title = (inside / side / mine.name).as_posix()
            partners.append(single(mine, labelled(title, pair, pair, side == "possible", group)))
        match(*partners, protocol=protocol)
        yield from partners


def by_name(folder: Path) -> dict[str, Path]:
    """Partners share a name, but need not share a format."""
    found: dict[str, Path] = {}
    for path in find.entries(folder):
        if not (path.is_dir() or find.is_video(path.name)):
            continue  # find.videos tells of it
        name = path.name if path.is_dir() else path.stem
        if found.setdefault(name, path) != path:
            raise BadInput(f"{path}: has the same name as {found[name]}; rename one")
    return found


def match(*partners: Own, protocol: Protocol) -> None:
    """Give partners the same frame rate and length. Surprise grows with both, violation or not."""
    both = " and ".join(map(str, partners))
    files = [one for one in partners if isinstance(one, VideoFile)]
    if protocol.fps and len(files) == 1:
        cause = "a file is sampled by its clock, and images have none"
        raise BadInput(f"{both}: {cause}; use one format, or sample both by frame with --skip")

    counts = [one.count(protocol) for one in partners]
    if not alike(*counts):
        cause = f"give {counts[0]} and {counts[1]} frames, and a longer video has a higher peak"
        raise BadInput(f"{both}: {cause}; cut them to one length")
    if protocol.skip and len(files) == 2:
        rates = [video.count_frames(one.path) / video.length(one.path) for one in files]
        if not alike(*rates, tolerance=0.02):
            cause = f"have {rates[0]:.1f} and {rates[1]:.1f} frames a second"
            raise BadInput(f"{both}: {cause}; leave out --skip, to sample both by the clock")
    for one, count in zip(partners, counts):
        if count > min(counts):
            one.limit = min(counts)
            one.label["cut"] = count - min(counts)


def alike(*values: float, tolerance: float = MOST_CUT) -> bool:
    return min(values) >= (1 - tolerance) * max(values)
