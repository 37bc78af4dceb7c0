"""Filling a scores file: going on where a run stopped, and sharing the scenes among processes."""

import argparse
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data import BadInput, datasets, differences, ranks, scores
from data.footage import Video
from data.scores import Line

Scorer = Callable[[list[Video], Callable[[str], None]], list[Line]]


def fill(out: Path, videos: list[Video], model: str, settings: dict[str, Any], score: Scorer) -> list[Line]:
    """Score the videos that `out` still lacks, and return the lines of all. Only rank 0 writes.

    The `settings` go into every line, and one file never mixes them. `score` takes a scene's videos,
    and a function to report its progress to.
    """
    settings = json.loads(json.dumps(settings))  # as they will read back: tuples become lists
    lines = resume(out, videos, settings) if ranks.FIRST else {}
    done = ranks.gather(set(lines))[0]
    scenes = defaultdict(list)
    for video in videos:
        if video.label["video"] not in done:
            scenes[video.label["scene"]].append(video)
    todo = list(scenes.values())

    def scored(scene: list[Video]) -> list[Line]:
        head, tail = {"format": scores.FORMAT}, {"model": model, "settings": settings}
        results = zip(scene, score(scene, progress), strict=True)
        return [head | one.label | curves | {"checksum": one.checksum} | tail for one, curves in results]

    def progress(text: str) -> None:
        bar.set_postfix_str(text, refresh=False)
        bar.update(0)

    had = len(videos) - sum(map(len, todo))
    with tqdm(initial=had, total=len(videos), unit="video", miniters=0, disable=not ranks.FIRST) as bar:
        for turn in range(0, len(todo), ranks.COUNT):  # a scene for each process, while they last
            mine = scored(todo[turn + ranks.RANK]) if turn + ranks.RANK < len(todo) else []
            new = [line for theirs in ranks.gather(mine) for line in theirs]
            if ranks.FIRST:
                with out.open("a") as file:
                    file.write("".join(json.dumps(line) + "\n" for line in new))
                lines |= {line["video"]: line for line in new}
                bar.update(len(new))
    return [lines[video.label["video"]] for video in videos] if ranks.FIRST else []


def resume(out: Path, videos: list[Video], settings: dict[str, Any]) -> dict[str, Line]:
    """The lines that `out` has already, if this very command could have written them."""
    out.parent.mkdir(parents=True, exist_ok=True)
    if not out.exists():
        return {}
    *rows, rest = out.read_bytes().split(b"\n")  # `rest` is what a kill left of the last line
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
    for video in videos:
        had = lines.get(video.label["video"])
        if had and differences(had, video.label | {"checksum": video.checksum}):
            raise BadInput(f"{video}: has changed since it was scored in {out}; use another --out")
    os.truncate(out, out.stat().st_size - len(rest))
    return lines


def default_name(args: argparse.Namespace, videos: list[Video], *more: str) -> str:
    """The data, whatever else sets this command apart, and each setting that it changes."""
    if name := datasets.named(args):
        parts = [name, *([digest(str(args.root.resolve()))] if args.root else [])]
    else:
        stem = re.sub(r"\W+", "_", Path(args.data[0]).resolve().stem)[:40]
        parts = [stem, digest(repr([(video.label, video.checksum) for video in videos]))]
    for key in datasets.SETTINGS:
        if value := getattr(args, key):
            parts.append(key + ("_".join(map(str, value)) if key == "contexts" else str(value)))
    return "-".join([*parts, *filter(None, more)]) + ".jsonl"


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:6]
