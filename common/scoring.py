"""Filling a scores file: resuming it, and sharing the scenes among processes."""

import itertools
import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

from tqdm import tqdm

from common import devices, files, scores
from common.cli import BadInput
from common.scores import Line

# What the files of version 0.1 meant, where they did not say.
UNSTATED = {"dtype": "torch.float32", "last_window": False}


class Scorable(Protocol):
    """All that this file needs to know of a video."""

    label: dict[str, Any]

    @property
    def checksum(self) -> str: ...


V = TypeVar("V", bound=Scorable)
Progress = Callable[[str], None]


def fill(
    out: Path,
    videos: Sequence[V],
    score: Callable[[list[V], Progress], list[Line]],
    model: Line,
    together: int = 1,
    unit: str = "scene",
    announce: Callable[[int], None] = lambda portions: None,
) -> tuple[list[Line], list[BadInput]]:
    """Score the videos that `out` still lacks. The main process writes, and gets all the lines.

    `score` takes the videos of up to `together` scenes. `model` is how every line ends: the model's
    name, and the settings, which one file never mixes. A pair that cannot be scored stops the run,
    since accuracy on the rest would mislead. For other videos, the errors are returned.
    """
    model = json.loads(json.dumps(model))  # as it will read back: tuples become lists

    def attempt(scenes: list[list[V]]) -> list[Line | BadInput]:
        some = list(itertools.chain(*scenes))
        try:
            results = score(some, progress)
            return [whole_line(video, result, model) for video, result in zip(some, results)]
        except BadInput as error:
            if len(scenes) == 1:
                return [error]
            return [outcome for scene in scenes for outcome in attempt([scene])]

    def progress(text: str) -> None:
        bar.set_postfix_str(text, refresh=False)
        bar.update(0)

    failures: list[BadInput] = []
    has_pairs = any("pair" in video.label for video in videos)
    with files.claim(out) if devices.IS_MAIN else nullcontext() as file:
        lines = resume(file, videos, model["settings"]) if file else {}
        if lines:  # a change to the code goes unnoticed, so say that these are not scored again
            print(f"{out} has {len(lines):,} of them already; delete it to score those again")
        todo = portions(videos, devices.from_main(set(lines)), together, unit)
        announce(len(todo))
        bar = tqdm(
            initial=len(lines), total=len(videos), unit="video", miniters=0, disable=not file
        )
        with bar:
            for turn in range(0, len(todo), devices.WORLD_SIZE):  # a portion for each process
                mine = turn + devices.RANK
                outcomes = attempt(todo[mine]) if mine < len(todo) else []
                outcomes = list(itertools.chain(*devices.gather(outcomes)))
                new = [outcome for outcome in outcomes if isinstance(outcome, dict)]
                failures += [outcome for outcome in outcomes if isinstance(outcome, BadInput)]
                if file:
                    file.write("".join(json.dumps(line) + "\n" for line in new).encode())
                    file.flush()
                    lines |= {line["video"]: line for line in new}
                    bar.update(len(outcomes))
                if failures and has_pairs:
                    devices.fail_together(failures[0])
    names = [video.label["video"] for video in videos]
    return [lines[name] for name in names if name in lines], failures


def whole_line(video: Scorable, result: Line, model: Line) -> Line:
    if not all(map(math.isfinite, itertools.chain(*result["surprise"]))):
        advice = "try float32, or other weights"
        raise BadInput(f"{video}: its surprise is not a finite number; {advice}")
    return {"format": scores.FORMAT} | video.label | result | {"checksum": video.checksum} | model


def tell_of(failures: list[BadInput]) -> None:
    """Name each video that was passed over, and fail if there was any."""
    if failures and devices.IS_MAIN:
        for failure in failures[:-1]:
            print(f"error: {failure}", file=sys.stderr)
    if failures:
        devices.fail_together(failures[-1])


def portions(videos: Sequence[V], done: set[str], together: int, unit: str) -> list[list[list[V]]]:
    by_scene = defaultdict(list)
    for video in videos:
        if video.label["video"] not in done:
            by_scene[video.label[unit]].append(video)
    scenes = list(by_scene.values())
    sixteenth = len(scenes) // (16 * devices.WORLD_SIZE)  # so that a stop never costs much
    size = max(1, min(together, sixteenth))
    return [scenes[first : first + size] for first in range(0, len(scenes), size)]


def resume(file: BinaryIO, videos: Sequence[Scorable], settings: dict[str, Any]) -> dict[str, Line]:
    """The lines that a file has already, if this very command could have written them."""
    out, advice = Path(file.name), "use another --out"
    *rows, rest = file.read().split(b"\n")  # `rest` is what a kill left of the last line
    ours = b'{"format": %d, "video": ' % scores.FORMAT
    if not ours.startswith(rest[: len(ours)]):
        raise BadInput(f"{out}: exists, and is not a scores file; {advice}")
    parsed = [scores.parse(row, out, number) for number, row in enumerate(rows, 1) if row.strip()]
    lines = {line["video"]: line for line in parsed}
    with suppress(ValueError):  # if it is whole, it may be someone else's: check it like the others
        parsed.append(json.loads(rest))

    for line in parsed:
        if changed := files.differences(UNSTATED | line.get("settings", {}), settings):
            raise BadInput(f"{out}: was scored differently ({changed}); {advice}")
    if others := lines.keys() - {video.label["video"] for video in videos}:
        raise BadInput(f"{out}: holds {min(others)}, which is not among these videos; {advice}")
    for video in videos:
        if video.label["video"] in lines:
            now = {key: video.label.get(key) for key in ("pair", "possible", "group", "cut")}
            if files.differences(lines[video.label["video"]], now | {"checksum": video.checksum}):
                raise BadInput(f"{video}: has changed since it was scored in {out}; {advice}")
    file.truncate(file.tell() - len(rest))
    return lines
