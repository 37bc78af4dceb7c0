"""Finding videos by name, in folders and in lists. Training and scoring both ask here."""

import csv
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NoReturn

from common import devices
from common.cli import BadInput, counted

VIDEO = re.compile(
    r"\.(mp4|m4v|mov|3gp|mkv|webm|avi|gif|apng|flv|ogv|wmv|asf|mpe?g|vob|m?ts|m2ts|mxf|y4m)$", re.I
)
IMAGE = re.compile(r"\.(png|jpe?g|bmp|webp|tiff?)$", re.I)
LIST = re.compile(r"\.(txt|csv|tsv|lst|list)$", re.I)
NOTE = re.compile(r"\.(txt|csv|tsv|lst|list|md|jsonl?|srt|vtt)$", re.I)  # these hold no pictures
NUMBER = re.compile(r"(\d+)")
FEWEST_FRAMES = 3  # fewer images than this are pictures, and not a video


def videos(source: Path) -> list[str]:
    """The video files and folders of frames that a folder holds, or that a list names."""
    source = Path(os.path.abspath(source))
    if not source.exists():
        raise BadInput(
            f"{source}: no such folder or file; --data takes folders, and lists of paths"
        )
    if source.is_dir():
        return search(source)
    if LIST.search(source.name):
        return listed(source)
    return [str(source)]


@functools.cache  # a command may search twice, and should say this once
def tell(source: Path, passed_over: str) -> None:
    devices.print_main(f"{source}: passed over {passed_over}")


# --------------------------------------------------------------------------------------------------
# Folders


def search(folder: Path) -> list[str]:
    """Every video below a folder. Links are followed, each folder once."""
    found = []
    others = []
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=unreadable):
        real = os.path.realpath(parent)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not stray(name))

        films, frames = sort_out(parent, files)
        if frames:
            found.append(parent)
        found += [os.path.join(parent, name) for name in films]
        for name in set(files).difference(films, frames):
            if not (stray(name) or NOTE.search(name)):
                others.append(os.path.join(parent, name))

    if not found:
        raise BadInput(f"{folder}: no videos there, and no numbered frames; see docs/data.md")
    if others:
        which = f"{counted(len(others), 'file')}, such as {os.path.relpath(min(others), folder)}"
        tell(folder, f"{which}; to use one as a video, name it in a list")
    return found


def unreadable(error: OSError) -> NoReturn:
    raise BadInput(f"{error.filename}: cannot be searched ({error.strerror}); fix that, or move it")


def sort_out(folder: str | Path, files: list[str]) -> tuple[list[str], list[str]]:
    """A folder's video files, or else its frames in order: one numbered series of images."""
    films = []
    series = defaultdict(list)
    for name in sorted(files):
        if stray(name):
            continue
        if VIDEO.search(name):
            films.append(name)
        elif IMAGE.search(name):
            series[NUMBER.sub("#", name.lower())].append(name)

    # An animation has the suffix of an image. To save time, look first at a series' two ends.
    for names in series.values():
        if animated(Path(folder, names[0])) or animated(Path(folder, names[-1])):
            films += [name for name in names if animated(Path(folder, name))]
    patterns = [pattern for pattern, names in series.items() if len(names) >= FEWEST_FRAMES]
    # Images beside a video are its thumbnails, and so are those in a folder that is named so.
    if films or not patterns or re.fullmatch("thumb(nail)?s?", Path(folder).name, re.I):
        return sorted(films), []

    frames = sorted(series[patterns[0]], key=natural)
    # The order is certain if just one number changes from name to name, and never repeats.
    counts = [len(set(part)) for part in zip(*map(natural, frames))]
    if len(patterns) > 1 or [count for count in counts if count > 1] != [len(frames)]:
        raise BadInput(
            f"{folder}: its images ({', '.join(patterns)}) are not one series in a certain order; "
            "give each video a folder of its own, with one number in each frame's name"
        )
    return [], frames


def animated(path: Path) -> bool:
    """Is this an animated PNG or WebP file? Either says so in a chunk before its first frame."""
    if path.suffix.lower() not in (".png", ".webp") or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1 << 16)
    return b"\0\0\0\x08acTL" in head or b"ANIM\x06\0\0\0" in head


def images_in(folder: Path) -> tuple[str, ...]:
    """The names of a folder's frames, in order."""
    _, frames = sort_out(folder, os.listdir(folder))
    return tuple(frames)


def stray(name: str) -> bool:
    """Left by a file manager or an archiver, like ._clip.mp4, or a folder of our own figures."""
    return bool(re.fullmatch(r"\..*|__MACOSX|Thumbs\.db|desktop\.ini|.*\.figures", name))


def natural(name: str) -> list[str | int]:
    """A sorting key that puts frame2 before frame10."""
    return [int(part) if part.isdecimal() else part for part in NUMBER.split(name.lower())]


# --------------------------------------------------------------------------------------------------
# Lists: each line has a path, and perhaps labels

# The ways to cut a line: a separator, and the cells that are the path. A path without quotes may
# hold the separator, so it may be all of the line, or all but its last cells. Else it is one cell.
PLACES = [slice(stop) for stop in (None, -1, -2)] + [slice(i, i + 1) for i in range(20)]
CUTS = list(product(",;\t ", PLACES))


def listed(source: Path) -> list[str]:
    """The paths in a list, which may have millions. Only the first hundred are looked for."""
    try:
        text = source.read_text("utf-8-sig").replace("::", "\t")
        lines = [line.strip(" ") + "\n" for line in text.split("\n") if line.strip()]
        paths = list(cut(source, lines, *best_cut(source, lines[:100]), strict=True))
    except (UnicodeDecodeError, csv.Error) as error:
        raise BadInput(
            f"{source}: not a list of paths in UTF-8 ({error}); save it as CSV"
        ) from error

    first = next(i for i, path in enumerate(paths) if likeness(path) or VIDEO.search(path))
    if first:
        tell(source, f"{counted(first, 'line')} before the first video: {lines[0].strip():.60}")
    return paths[first:]


def best_cut(source: Path, lines: list[str]) -> tuple[str, slice]:
    """The way to cut the lines that gives the most videos that exist."""
    named = [set(cut(source, lines, *way)) for way in CUTS]
    look = functools.cache(likeness)  # many ways give the same paths
    scores = [sum(map(look, paths)) for paths in named]
    best = scores.index(max(scores))
    if not scores[best]:
        raise BadInput(
            f"{source}: not a list of videos, since its first lines name none that exists"
        )
    # Unless whole lines are paths, another column might be the one that is meant.
    for paths, score in zip(named, scores):
        if best > 0 and score > scores[best] / 2 and paths.isdisjoint(named[best]):
            raise BadInput(f"{source}: names videos in two columns; keep only one of them")
    return CUTS[best]


def cut(
    source: Path, lines: list[str], separator: str, place: slice, strict: bool = False
) -> Iterator[str]:
    folder = str(source.parent)
    for cells in csv.reader(lines, delimiter=separator, strict=strict):
        name = separator.join(cells[place] or cells).strip(",; \t")
        if re.search(r"\w", name):  # not an empty row, nor a rule or a fence of Markdown
            yield os.path.join(folder, os.path.expanduser(name.replace("\\", "/")))


def likeness(path: str) -> int:
    """0 for what does not exist. A label may be the name of a folder, so a video counts more."""
    if not os.path.exists(path):
        return 0
    is_video = VIDEO.search(path) or (os.path.isdir(path) and images_in(Path(path)))
    return 3 if is_video else 1
