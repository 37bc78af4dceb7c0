"""Filling a scores file: going on where a run stopped, and sharing the scenes among processes."""

import argparse
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from data import BadInput, claim, datasets, differences, ranks, scores
from data.footage import Video
from data.scores import Line

Scorer = Callable[[list[Video], Callable[[str], None]], list[Line]]


def fill(out: Path, videos: list[Video], model: str, settings: dict[str, Any], score: Scorer) -> list[Line]:
    """Score the videos that `out` still lacks, and return the lines of all. Only rank 0 writes.

    The `settings` go into every line, and one file never mixes them. `score` takes a scene's videos,
    and a function to report its progress to.
    """
    settings = json.loads(json.dumps(settings))  # as they will read back: tuples become lists

    def scored(scene: list[Video]) -> list[Line] | BadInput:
        head, tail = {"format": scores.FORMAT}, {"model": model, "settings": settings}
        try:
            results = zip(scene, score(scene, progress), strict=True)
        except BadInput as error:  # what the other processes have scored meanwhile is written first
            return error
        return [head | one.label | curves | {"checksum": one.checksum} | tail for one, curves in results]

    def progress(text: str) -> None:
        bar.set_postfix_str(text, refresh=False)
        bar.update(0)

    with claim(out) if ranks.FIRST else nullcontext() as file:
        lines = resume(file, videos, settings) if file else {}
        todo = scenes(videos, done=ranks.gather(set(lines))[0])
        with tqdm(initial=len(lines), total=len(videos), unit="video", miniters=0, disable=not file) as bar:
            for turn in range(0, len(todo), ranks.COUNT):  # a scene for each process, while they last
                mine = turn + ranks.RANK
                results = ranks.gather(scored(todo[mine]) if mine < len(todo) else [])
                new = [line for result in results if isinstance(result, list) for line in result]
                if file:
                    file.write("".join(json.dumps(line) + "\n" for line in new).encode())
                    file.flush()
                    lines |= {line["video"]: line for line in new}
                    bar.update(len(new))
                for error in (result for result in results if isinstance(result, BadInput)):
                    ranks.leave(f"error: {error}")
    return [lines[video.label["video"]] for video in videos] if ranks.FIRST else []


def scenes(videos: list[Video], done: set[str]) -> list[list[Video]]:
    by_scene = defaultdict(list)
    for video in videos:
        if video.label["video"] not in done:
            by_scene[video.label["scene"]].append(video)
    return list(by_scene.values())


def resume(file: BinaryIO, videos: list[Video], settings: dict[str, Any]) -> dict[str, Line]:
    """The lines that a file has already, if this very command could have written them."""
    out = Path(file.name)
    *rows, rest = file.read().split(b"\n")  # `rest` is what a kill left of the last line
    ours = b'{"format": %d, "video": ' % scores.FORMAT
    if not ours.startswith(rest[: len(ours)]):
        raise BadInput(f"{out}: exists, and is not a scores file; use another --out")
    parsed = [scores.parse(row, out, number) for number, row in enumerate(rows, 1) if row.strip()]
    lines = {line["video"]: line for line in parsed}
    with suppress(ValueError):  # if it is whole, it may be someone else's: check it like the others
        parsed.append(json.loads(rest))
    for line in parsed:
        if changed := differences(line.get("settings", {}), settings):
            raise BadInput(f"{out}: was scored differently ({changed}); use another --out")
    if others := lines.keys() - {video.label["video"] for video in videos}:
        raise BadInput(f"{out}: holds {min(others)}, which is not among these videos; use another --out")
    for video in videos:
        had = lines.get(video.label["video"])
        if had and differences(had, video.label | {"checksum": video.checksum}):
            raise BadInput(f"{video}: has changed since it was scored in {out}; use another --out")
    file.truncate(file.tell() - len(rest))
    return lines


def default_name(args: argparse.Namespace, videos: list[Video], *more: str) -> str:
    """The data, whatever else sets this command apart, and each setting that it changes."""
    if name := datasets.named(args):
        parts = [name, *([digest(str(args.root.resolve()))] if args.root else [])]
    else:
        stem = re.sub(r"\W+", "_", Path(args.data[0]).resolve().stem)[:40]
        edit = videos[0].checksum if len(videos) == 1 else ""  # a lone video may be edited and tried again
        parts = [stem, digest(repr([args.data, Path.cwd(), edit]))]
    for key in datasets.SETTINGS:
        if value := getattr(args, key):
            parts.append(key + ("_".join(map(str, value)) if key == "contexts" else str(value)))
    return "-".join([*parts, *filter(None, more)]) + ".jsonl"


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:6]
