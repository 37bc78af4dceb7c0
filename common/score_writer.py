"""Filling a scores file: resuming it, and sharing the scenes among processes."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common import devices, files, scores
from common.cli import BadInput
from common.scores import Line

Video = Any  # as in data/testsets.py: it has a label, a scene and a checksum
ADVICE = "delete it to score anew, use another --out, or give make another RUNS"


@contextmanager
def opened(
    out: Path, videos: Sequence[Video], about: Line, quiet: bool = False
) -> Iterator["Writer"]:
    """Hold the file while it is filled. Videos that could not be scored are an error at the end."""
    with files.locked(out, needed=devices.IS_MAIN):
        writer = Writer(out, videos, about, quiet or not devices.IS_MAIN)
        with writer.bar:
            yield writer
    writer.tell_failures()


class Writer:
    """`about` is how every line ends: the model's name, and the settings, which never mix."""

    def __init__(self, out: Path, videos: Sequence[Video], about: Line, quiet: bool) -> None:
        self.out = out
        self.videos = videos
        self.failures: list[BadInput] = []
        about = {key: value for key, value in about.items() if value is not None}
        about = json.loads(json.dumps(about))  # as it will read back: tuples become lists

        done = finished(out, videos, about["settings"]) if devices.IS_MAIN else {}
        self.done = done = devices.from_main(done)
        if done and not quiet:
            print(f"{out} has {len(done):,} of them already", flush=True)
        self.bar = tqdm(
            initial=len(done), total=len(videos), unit="video", miniters=0, disable=quiet
        )

        # A finished video, which the stage measures again to prove that its code gave the file.
        self.witness: Video = next((one for one in videos if one.label["video"] in done), None)
        self.witness_line = first = done[self.witness.label["video"]] if self.witness else about
        # New lines keep the name and the settings that the file began with.
        about["model"] = first.get("model")
        about["settings"] |= first["settings"]
        self.about = about

    def confirm(self, then: Any, now: Any, rounding: float = 0.0) -> None:
        """Go on only if the witness's numbers are the same, within the precision's rounding."""
        tolerance = max(2 * rounding, 2e-5)
        if np.shape(then) != np.shape(now) or not np.allclose(then, now, rtol=tolerance, atol=0):
            cause = "was scored by other code, since a finished scene now gets other numbers"
            devices.fail_together(BadInput(f"{self.out}: {cause}; {ADVICE}"))

    def todo(self, together: int = 1, unit: str | None = None) -> list[list[Video]]:
        """This process's videos for each turn: up to `together` scenes, or labels of `unit`."""
        missing = [one for one in self.videos if one.label["video"] not in self.done]
        by_scene = scores.split(missing, lambda one: one.label[unit] if unit else one.scene)
        scenes = list(by_scene.values())

        processes = devices.WORLD_SIZE
        sixteenth = len(scenes) // (16 * processes)  # so that a stop never costs much
        size = max(1, min(together, sixteenth))
        # All processes take the same number of turns, even if the last is empty for some.
        turns = range(0, len(scenes), size * processes)
        firsts = [turn + devices.RANK * size for turn in turns]
        return [list(itertools.chain(*scenes[first : first + size])) for first in firsts]

    def show(self, text: str) -> None:
        """A sign of life within a long turn."""
        self.bar.set_postfix_str(text, refresh=False)
        self.bar.update(0)

    def append(self, videos: Sequence[Video], results: Sequence[Line | BadInput]) -> None:
        """End a turn. A pair that fails stops the run, since accuracy on the rest would mislead."""
        lines = []
        failed = {}
        for one, result in zip(videos, results):
            if isinstance(result, BadInput):
                failed[one.scene] = result
            elif np.isfinite(result["surprise"]).all():
                line = {"format": scores.FORMAT, **one.label, **result, "checksum": one.checksum}
                lines.append((one.scene, line | self.about))
            else:
                cause = "its surprise is not a finite number; try float32, or other weights"
                failed[one.scene] = BadInput(f"{one}: {cause}")
        whole = [line for scene, line in lines if scene not in failed]

        for their_lines, their_failures in devices.gather((whole, list(failed.values()))):
            if devices.IS_MAIN:
                with self.out.open("ab") as file:
                    file.write("".join(json.dumps(line) + "\n" for line in their_lines).encode())
            self.done |= {line["video"]: line for line in their_lines}
            self.failures += their_failures
            self.bar.update(len(their_lines) + len(their_failures))
        if "pair" in self.videos[0].label:
            self.tell_failures()

    def tell_failures(self) -> None:
        if self.failures:
            devices.fail_together(BadInput("\nerror: ".join(map(str, self.failures))))

    def lines(self) -> list[Line]:
        """All the finished ones, in the order of the videos. It ends the bar."""
        self.bar.close()
        names = [one.label["video"] for one in self.videos]
        return [self.done[name] for name in names if name in self.done]


def finished(out: Path, videos: Sequence[Video], settings: dict[str, Any]) -> dict[str, Line]:
    """The lines that a file has already, if this very command could have written them."""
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
        # Version 0.1 did not state these two.
        there = {"dtype": "torch.float32", "last_window": False} | line.get("settings", {})
        if changed := files.differences(there, settings):
            raise BadInput(f"{out}: was scored differently ({changed}); {ADVICE}")

    by_name = {one.label["video"]: one for one in videos}
    for name, line in lines.items():
        if name not in by_name:
            raise BadInput(f"{out}: holds {name}, which is not among these videos; {ADVICE}")
        one = by_name[name]
        now = {key: one.label.get(key) for key in ("pair", "possible", "group", "cut")}
        if files.differences(line, now | {"checksum": one.checksum}):
            raise BadInput(f"{one}: has changed since it was scored in {out}; {ADVICE}")

    os.truncate(out, out.stat().st_size - len(rest))
    return lines
