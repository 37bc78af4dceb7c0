"""Filling a scores file: going on where a run stopped, and sharing the scenes among processes."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from common import distributed, scores
from common.cli import BadInput
from common.files import claim, differences
from common.scores import Line
from data.footage import Video

Scorer = Callable[[list[Video], Callable[[str], None]], list[Line]]


def fill(
    out: Path,
    videos: list[Video],
    model: str,
    settings: dict[str, Any],
    score: Scorer,
    together: int = 1,
    unit: str = "scene",
    announce: Callable[[int], None] = lambda portions: None,
) -> list[Line]:
    """Score the videos that `out` still lacks. The first process writes, and gets the lines of all.

    The `settings` go into every line, and one file never mixes them. `score` takes the videos of up to
    `together` scenes, and a function to report its progress to.
    """
    settings = json.loads(json.dumps(settings))  # as they will read back: tuples become lists

    def scored(some: list[Video]) -> list[Line] | BadInput:
        head, tail = {"format": scores.FORMAT}, {"model": model, "settings": settings}
        try:
            results = list(zip(some, score(some, progress), strict=True))
        except BadInput as error:  # what the other processes have scored meanwhile is written first
            return error
        for one, result in results:
            if not all(map(math.isfinite, itertools.chain(*result["surprise"]))):
                return BadInput(
                    f"{one}: its surprise is not a finite number; try float32, or other weights"
                )
        return [
            head | one.label | result | {"checksum": one.checksum} | tail for one, result in results
        ]

    def progress(text: str) -> None:
        bar.set_postfix_str(text, refresh=False)
        bar.update(0)

    with claim(out) if distributed.FIRST else nullcontext() as file:
        lines = resume(file, videos, settings) if file else {}
        todo = portions(videos, distributed.gather(set(lines))[0], together, unit)
        announce(len(todo))
        with tqdm(
            initial=len(lines), total=len(videos), unit="video", miniters=0, disable=not file
        ) as bar:
            for turn in range(
                0, len(todo), distributed.COUNT
            ):  # a portion for each process, while they last
                mine = turn + distributed.RANK
                results = distributed.gather(scored(todo[mine]) if mine < len(todo) else [])
                new = [line for result in results if isinstance(result, list) for line in result]
                if file:
                    file.write("".join(json.dumps(line) + "\n" for line in new).encode())
                    file.flush()
                    lines |= {line["video"]: line for line in new}
                    bar.update(len(new))
                for error in (result for result in results if isinstance(result, BadInput)):
                    distributed.leave(f"error: {error}")
    return [lines[video.label["video"]] for video in videos] if distributed.FIRST else []


def portions(videos: list[Video], done: set[str], together: int, unit: str) -> list[list[Video]]:
    by_scene = defaultdict(list)
    for video in videos:
        if video.label["video"] not in done:
            by_scene[video.label[unit]].append(video)
    scenes = list(by_scene.values())
    size = max(
        1, min(together, len(scenes) // (16 * distributed.COUNT))
    )  # a failure never costs much
    return [list(itertools.chain(*scenes[i : i + size])) for i in range(0, len(scenes), size)]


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
        raise BadInput(
            f"{out}: holds {min(others)}, which is not among these videos; use another --out"
        )
    for video in videos:
        had = lines.get(video.label["video"])
        if had and differences(
            had, video.label | {"checksum": video.checksum, "tags": had.get("tags")}
        ):
            raise BadInput(f"{video}: has changed since it was scored in {out}; use another --out")
    file.truncate(file.tell() - len(rest))
    return lines
