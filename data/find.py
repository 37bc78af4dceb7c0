"""Finding videos by name, in folders and in lists. Training and scoring both ask here."""

import os
import re
from pathlib import Path

from common.cli import BadInput

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mts", ".wmv")
IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")


def videos(source: Path) -> list[str]:
    """The videos in a folder, or in a text file with a path on each line."""
    source = Path(os.path.abspath(source))
    if not source.exists():
        raise BadInput(
            f"{source}: no such folder or file; --data takes folders, and lists of paths"
        )
    if source.is_dir():
        paths = search(source)
    elif source.suffix.lower() in VIDEOS:
        paths = [str(source)]
    else:
        try:
            text = source.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise BadInput(f"{source}: not a list of paths in UTF-8; save it as that") from error
        text = re.sub(
            r"(?m)[ ,\t]-?\d+[ \t]*$", "", text
        )  # the official lists end each line with a label
        folder, lines = str(source.parent), (line.strip().strip('"') for line in text.split("\n"))
        paths = [os.path.join(folder, os.path.expanduser(line)) for line in lines if line]
    if not paths:
        raise BadInput(f"{source}: no videos there (looked for {' '.join(VIDEOS)})")
    return paths


def stray(name: str) -> bool:
    """Left by a file manager or an archiver, like .DS_Store and ._clip.mp4."""
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def natural(name: str) -> tuple[list[str | int], str]:
    """A sorting key that puts frame2 before frame10."""
    parts = re.split(r"(\d+)", name.lower())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder), key=natural) if not stray(name)]


def search(folder: Path) -> list[str]:
    """Every video file below a folder, by name alone. Links are followed, each folder once."""
    found: list[str] = []
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=unreadable):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not stray(name))
        videos = (name for name in files if name.lower().endswith(VIDEOS) and not stray(name))
        here = [os.path.join(parent, name) for name in sorted(videos)]
        found += here or ([parent] if images_in(Path(parent)) else [])
    return found


def unreadable(error: OSError) -> None:
    raise BadInput(
        f"{error.filename}: cannot be searched ({error.strerror}); change that, or move it"
    )


def images_in(folder: Path) -> tuple[str, ...]:
    return tuple(path.name for path in entries(folder) if path.suffix.lower() in IMAGES)
