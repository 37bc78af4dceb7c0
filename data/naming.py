"""Where a command looks for its checkpoint, and what it calls its results, when it is not told."""

import argparse
import hashlib
import os
import re
from pathlib import Path
from typing import Any

import model
from common.cli import BadInput
from data import datasets
from data.footage import Video


def checkpoint(given: Path | None, toy: bool) -> Path:
    """The toy model for the toy world. For anything else, the newest model that is not a toy."""
    if given or toy:
        path = given or Path("runs/toy/checkpoint.pt")
        return path / "checkpoint.pt" if path.is_dir() else path
    for path in sorted(Path("runs").glob("**/checkpoint.pt"), key=lambda p: -p.stat().st_mtime):
        if not model.load(path)[0].config.is_toy:
            return path
    raise BadInput(
        "runs/ has no checkpoint for real video. Train one with `torchrun train.py --size L --data "
        "VIDEOS`, convert one with `python -m extras.convert facebook/vjepa2-vitl-fpc64-256`, "
        "or name one with --checkpoint"
    )


def weights(path: Path, saved: dict[str, Any]) -> list[str]:
    """What sets a checkpoint apart from the others that its folder holds, or will hold."""
    unfinished = saved.get("step") != saved.get("settings", {}).get("steps")
    return [path.stem] * (path.name != "checkpoint.pt") + (
        [f"step{saved['step']}"] if unfinished else []
    )


def scores(args: argparse.Namespace, videos: list[Video], *more: str | None) -> str:
    """The data, each setting that the command changes, and whatever else sets it apart."""
    if name := datasets.named(args):
        parts = [name, *([digest(str(args.root.resolve()))] if args.root else [])]
    else:  # a lone video may be edited and tried again; a collection goes on as it grows
        parts = [stem(Path(args.data[0]), args.data, videos[0].checksum * (len(videos) == 1))]
    for key in (*datasets.SETTINGS, "scenes"):
        if value := getattr(args, key):
            parts.append(key + ("_".join(map(str, value)) if key == "contexts" else str(value)))
    return "-".join([*parts, *filter(None, more)]) + ".jsonl"


def stem(path: Path, *more: object) -> str:
    """A file's name, and a few letters that tell it from others of that name."""
    return (
        re.sub(r"[^\w-]+", "_", path.resolve().stem)[:40]
        + "-"
        + digest(repr([path.resolve(), *more]))
    )


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:6]
