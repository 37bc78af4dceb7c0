"""Finding videos by name, in folders and in lists. Training and scoring both ask here."""

import functools
import os
import re
from pathlib import Path

from common import devices
from common.cli import BadInput, counted

VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".gif", ".flv", ".ogv", ".wmv"),
    *(".asf", ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".y4m"),
)
IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
LISTS = (".txt", ".csv", ".tsv", ".lst", ".list")
NOTES = (*LISTS, ".md", ".json", ".jsonl", ".srt", ".vtt")  # these never hold pictures


def videos(source: Path) -> list[str]:
    """The video files and folders of frames that a folder holds, or that a list names."""
    source = Path(os.path.abspath(source))
    if not source.exists():
        raise BadInput(
            f"{source}: no such folder or file; --data takes folders, and lists of paths"
        )
    if source.is_dir():
        return search(source)
    if source.suffix.lower() in LISTS:
        return listed(source)
    return [str(source)]


@functools.cache  # a command may search twice, and should say this once
def tell(source: Path, passed_over: str) -> None:
    devices.print_main(f"{source}: passed over {passed_over}")


# --------------------------------------------------------------------------------------------------
# Folders


def search(folder: Path) -> list[str]:
    """Every video below a folder, by name alone. Links are followed, each folder once."""
    found: list[str] = []
    others: list[str] = []
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=unreadable):
        real = os.path.realpath(parent)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not stray(name))
        names = sorted(name for name in files if not stray(name))

        frames = set(frames_among(names))
        if frames:
            found.append(parent)
        for name in names:
            if is_video(name):
                found.append(os.path.join(parent, name))
            elif name not in frames and not name.lower().endswith(NOTES):
                others.append(os.path.join(parent, name))

    if not found:
        raise BadInput(f"{folder}: no videos there (looked for images and {' '.join(VIDEOS)})")
    if others:
        suffixes = sorted({os.path.splitext(path)[1].lower() or "no suffix" for path in others})
        which = f"{counted(len(others), 'file')} ({', '.join(suffixes)})"
        example = os.path.relpath(others[0], folder)
        tell(folder, f"{which}, such as {example}; to use one as a video, name it in a list")
    return found


def unreadable(error: OSError) -> None:
    raise BadInput(
        f"{error.filename}: cannot be searched ({error.strerror}); change that, or move it"
    )


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEOS)


def frames_among(names: list[str]) -> list[str]:
    """A folder's images are the frames of one video, unless they lie beside a video file."""
    if any(map(is_video, names)):
        return []
    return [name for name in names if name.lower().endswith(IMAGES)]


def images_in(folder: Path) -> tuple[str, ...]:
    """The names of a folder's frames, in order."""
    files = [entry.name for entry in os.scandir(folder) if not entry.is_dir()]
    names = [name for name in files if not stray(name)]
    return tuple(sorted(frames_among(names), key=natural))


def entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder), key=natural) if not stray(name)]


def stray(name: str) -> bool:
    """Left by a file manager or an archiver, like .DS_Store and ._clip.mp4."""
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def natural(name: str) -> tuple[list[str | int], str]:
    """A sorting key that puts frame2 before frame10."""
    parts = re.split(r"(\d+)", name.lower())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


# --------------------------------------------------------------------------------------------------
# Lists: a path begins each line, and any labels after it are ignored

SUFFIXES = "|".join(re.escape(suffix) for suffix in VIDEOS)
VIDEO_END = re.compile(rf'(?:{SUFFIXES})(?=[\s,;"]|::|$)', re.IGNORECASE)
QUOTED = re.compile(r'"((?:[^"]|"")*)"')
LABELS = re.compile(r"[,;\t].*|::.*|( +-?\d+)+$")


def listed(source: Path) -> list[str]:
    """The paths in a list, which may have millions. None of their files is opened."""
    try:
        lines = source.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise BadInput(f"{source}: not a list of paths in UTF-8; save it as that") from error

    folder = str(source.parent)
    paths: list[str] = []
    headings = []
    for number, line in enumerate(lines, 1):
        name, labels = split(line.strip())
        if VIDEO_END.search(labels):
            advice = "begin each line with one path, in quotes if need be"
            raise BadInput(f"{source}, line {number}: names a video among its labels; {advice}")
        if not name:
            continue
        path = os.path.join(folder, os.path.expanduser(name.replace("\\", "/")))
        if paths or is_video(name) or os.path.exists(path):
            paths.append(path)
        else:
            headings.append(line.strip())

    if not paths:
        cause = "no line begins with the path of a video, or of a folder that exists"
        raise BadInput(f"{source}: not a list of videos, since {cause}")
    if headings:
        tell(source, f"{counted(len(headings), 'line')} before the first video: {headings[0]:.60}")
    return paths


def split(line: str) -> tuple[str, str]:
    """A line's path, and the rest. A path may hold spaces and commas, so its suffix ends it."""
    if quoted := QUOTED.match(line):
        return quoted[1].replace('""', '"').strip(), line[quoted.end() :]
    if suffix := VIDEO_END.search(line):
        return line[: suffix.end()], line[suffix.end() :]
    return LABELS.sub("", line).strip(), ""
