"""Your own videos: files, folders of images, and folders of pairs.

pairs/[GROUP/]possible/NAME
pairs/[GROUP/]impossible/NAME
"""

from collections.abc import Iterator
from pathlib import Path

from common.cli import BadInput
from data import video
from data.footage import Video, labelled

SIDES = ("possible", "impossible")
NOTES = (
    ".txt",
    ".md",
    ".json",
    ".csv",
    ".srt",
)  # may lie among the pairs; anything else must be a video


def videos(paths: list[Path]) -> list[Video]:
    found: dict[str, Video] = {}
    for path in dict.fromkeys(paths):
        if not path.exists():
            raise BadInput(f"{path}: no such video, folder or benchmark; see --help")
        # Pairs are named from within their folder, unless that could confuse two folders' pairs.
        root = path if len(paths) == 1 else Path()
        paired = [one for group in folders(path) for one in pairs(group, root)]
        taken = {one.source for one in paired}
        others = [other for other in unlabelled(path) if other not in taken]
        for one in paired + [single(other) for other in others or ([] if paired else [path])]:
            found[one.label["video"]] = one
    return list(found.values())


def folders(path: Path, depth: int = 3) -> Iterator[Path]:
    """Where pairs may lie: a folder, and those a few levels below it."""
    if path.is_dir() and depth >= 0:
        yield path
        for entry in video.entries(path):
            if entry.name.lower() not in SIDES:
                yield from folders(entry, depth - 1)


def unlabelled(path: Path) -> list[Path]:
    """The video files below a folder, and the folder itself if its images are more than thumbnails."""
    if not path.is_dir():
        return []
    files = [Path(name) for name in video.search(path)]
    return [path, *files] if len(images_in(path)) > 2 * len(files) + 8 else files


def images_in(folder: Path) -> tuple[str, ...]:
    return tuple(path.name for path in video.entries(folder) if path.suffix.lower() in video.IMAGES)


def single(path: Path, label: dict[str, str] | None = None) -> Video:
    """A video file, or a folder of images."""
    label = label or {"video": path.as_posix(), "scene": path.as_posix()}
    if not path.is_dir():
        with video.opened(path):  # refuse what is no video now, not hours into the work
            return Video(label, path)
    if not (images := images_in(path)):
        raise BadInput(f"{path}: holds no videos, no images and no possible/ and impossible/")
    return Video(label, path, images)


def pairs(folder: Path, root: Path) -> Iterator[Video]:
    sides = {p.name.lower(): p for p in video.entries(folder) if p.name.lower() in SIDES}
    inside = folder.relative_to(root) if folder.is_relative_to(root) else folder
    group = inside.as_posix() if inside.name else "pairs"
    named = {side: by_name(sides[side]) if side in sides else {} for side in SIDES}
    for name, path in (named["possible"] | named["impossible"]).items():
        pair = (inside / name).as_posix()
        for side in SIDES:
            if name not in named[side]:
                raise BadInput(f"{path}: has no partner in {folder / side}; add one, or remove it")
            mine = named[side][name]
            title = (inside / side / mine.name).as_posix()
            yield single(mine, labelled(title, pair, pair, side == "possible", group))


def by_name(folder: Path) -> dict[str, Path]:
    """Partners share a name, but need not share a format."""
    found: dict[str, Path] = {}
    for path in video.entries(folder):
        if path.suffix.lower() in NOTES:
            continue
        name = path.name if path.is_dir() else path.stem
        if found.setdefault(name, path) != path:
            raise BadInput(f"{path}: has the same name as {found[name]}; rename one")
    return found
