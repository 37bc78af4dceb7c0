"""Filling a scores file: going on where a run stopped, and sharing the scenes among processes."""

import argparse
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data import BadInput, datasets, differences, ranks, scores
from data.footage import Video
from data.scores import Line

Scorer = Callable[[list[Video], Callable[[str], None]], list[Line]]


def fill(out: Path, videos: list[Video], maker: Line, score: Scorer) -> list[Line]:
    """Score the videos that `out` still lacks, and return the lines of all. Only rank 0 writes.

    `maker` goes into every line: the model's name, and the `settings` that one file never mixes.
    `score` takes a scene's videos, and a function to report its progress to.
    """
    maker = json.loads(json.dumps(maker))  # as it will read back: tuples become lists
    lines = resume(out, videos, maker["settings"]) if ranks.FIRST else {}
    done = ranks.gather(set(lines))[0]
    scenes = defaultdict(list)
    for video in videos:
        if video.label["video"] not in done:
            scenes[video.label["scene"]].append(video)
    todo = list(scenes.values())

    had = len(videos) - sum(map(len, todo))
    with tqdm(initial=had, total=len(videos), unit="video", miniters=0, disable=not ranks.FIRST) as bar:

        def progress(text: str) -> None:
            bar.set_postfix_str(text, refresh=False)
            bar.update(0)

        for turn in range(0, len(todo), ranks.COUNT):  # a scene for each process, while they last
            mine = [
                {"format": scores.FORMAT, **video.label, **result, "checksum": video.checksum, **maker}
                for scene in todo[turn : turn + ranks.COUNT][ranks.RANK :][:1]
                for video, result in zip(scene, score(scene, progress), strict=True)
            ]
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
    *rows, rest = out.read_bytes().split(b"\n")
    ours = b'{"format": %d, "video": ' % scores.FORMAT
    if not ours.startswith(rest[: len(ours)]):
        raise BadInput(f"{out}: exists, and is not a scores file; use another --out")
    parsed = [scores.parse(row, out, number) for number, row in enumerate(rows, 1) if row.strip()]
    if rest.endswith(b"}}"):  # a whole line that lacks only its end: check it, and then redo it
        parsed.append(scores.parse(rest, out, len(rows) + 1))
    for line in parsed:
        if changed := differences(line.get("settings", {}), settings):
            raise BadInput(f"{out}: was scored differently ({changed}); use another --out")
    lines = {line["video"]: line for line in parsed[: len(parsed) - rest.endswith(b"}}")]}
    for video in videos:
        had = lines.get(video.label["video"])
        if had and differences(had, video.label | {"checksum": video.checksum}):
            raise BadInput(f"{video}: has changed since it was scored in {out}; use another --out")
    os.truncate(out, out.stat().st_size - len(rest))  # what a kill left of the last line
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
