"""Your own videos: files, folders of images, and folders of pairs.

pairs/[GROUP/]possible/NAME
pairs/[GROUP/]impossible/NAME
"""

from collections.abc import Iterator
from pathlib import Path

from data import BadInput, video
from data.footage import Video, labelled

SIDES = ("possible", "impossible")
NOTES = (".txt", ".md", ".json", ".csv", ".srt")  # may lie among the pairs; anything else must be a video


def videos(paths: list[Path]) -> list[Video]:
    found: dict[str, Video] = {}
    for path in dict.fromkeys(paths):
        if not path.exists():
            raise BadInput(f"{path}: no such video, folder or benchmark; see --help")
        # Pairs are named from within their folder, unless that could confuse two folders' pairs.
        root = path if len(paths) == 1 else Path()
        groups = [path, *filter(Path.is_dir, video.entries(path))] if path.is_dir() else []
        paired = [one for group in groups for one in pairs(group, root)]
        found |= {one.label["video"]: one for one in paired or unlabelled(path)}
    return list(found.values())


def unlabelled(path: Path) -> list[Video]:
    """A file or a folder of images is one video. A folder of video files is all of them."""
    paths = [Path(name) for name in video.search(path)] or [path]
    return [single(path, {"video": path.as_posix(), "scene": path.as_posix()}) for path in paths]


def single(path: Path, label: dict[str, str]) -> Video:
    if not path.is_dir():
        with video.opened(path):  # refuse what is no video now, not hours into the work
            return Video(label, path)
    images = tuple(p.name for p in video.entries(path) if p.suffix.lower() in video.IMAGES)
    if not images:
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
