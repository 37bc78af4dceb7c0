"""What a training run tells of itself: the bar, the warnings, and log.jsonl."""

import json
import math
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common import devices, files
from common.cli import BadInput

NAME = "log.jsonl"


def parse(row: bytes) -> dict[str, Any] | None:
    """A whole line of one of our logs, or None."""
    try:
        line = json.loads(row)
    except ValueError:
        return None
    ours = isinstance(line, dict) and {"step", "clips_per_second", "skipped_files"} <= line.keys()
    return line if ours and row.endswith(b"\n") else None


def rewind(path: Path, step: int) -> None:
    """Drop the lines after `step`, since those steps will be taken again."""
    with path.open("a+b") as file:
        file.seek(0)
        rows = file.readlines()
        if rows and not parse(rows[0]):
            raise BadInput(f"{path}: exists, and is not our log; use another --out")
        kept = [row for row in rows if (line := parse(row)) and line["step"] <= step]
        file.truncate(sum(map(len, kept)))


@contextmanager
def opened(out: Path, run: dict[str, Any]) -> Iterator["Log"]:
    """The log of a run, which holds its folder against other commands. One process writes."""
    steps, others = run["settings"]["steps"], not devices.IS_MAIN
    with files.locked(out / NAME, needed=devices.IS_MAIN):
        if devices.IS_MAIN:
            rewind(out / NAME, run["step"])
        with tqdm(initial=run["step"], total=steps, unit="step", miniters=0, disable=others) as bar:
            yield Log(out / NAME, run, bar)


class Log:
    """It counts the mishaps in `run`, the record that `checkpoint.resume` gives."""

    def __init__(self, path: Path, run: dict[str, Any], bar: "tqdm[Any]") -> None:
        self.path, self.run, self.bar = path, run, bar
        self.begin_line()

    def begin_line(self) -> None:
        self.losses: list[float] = []
        self.began = time.perf_counter()
        self.waited = 0.0

    @contextmanager
    def waiting(self, for_what: str) -> Iterator[None]:
        """Around the wait for clips. It keeps the bar alive too, since a step may take hours."""
        self.bar.set_description(for_what, refresh=False)
        self.bar.update(0)
        start = time.perf_counter()
        yield
        self.waited += time.perf_counter() - start

    def count(self, loss: float) -> None:
        """Another step is done. The loss of a skipped one is NaN."""
        self.losses.append(loss)
        self.run["step"] += 1
        self.run["skipped_steps"] += not math.isfinite(loss)
        self.bar.update()

    def write(self, values: dict[str, Any], skipped: dict[str, str]) -> None:
        """A line, with all processes' mean loss since the last. It empties `skipped`, of files."""
        run = self.run
        losses, waits, skips = zip(*devices.gather((self.losses, self.waited, skipped)))
        causes = {path: cause for theirs in skips for path, cause in theirs.items()}
        skipped.clear()
        finite = [loss for theirs in losses for loss in theirs if math.isfinite(loss)]

        if devices.IS_MAIN and finite:
            for path in sorted(causes.keys() - run["skipped"]):
                self.bar.write(f"skipping {causes[path]}", file=sys.stderr)
                run["skipped"] = [*run["skipped"], path]
            if values.get("collapsed") and not run["collapsed"]:
                warning = "the targets have collapsed, so the loss now says nothing"
                self.bar.write(f"step {run['step']}: {warning}", file=sys.stderr)
            run["collapsed"] = values.get("collapsed", False)

            seconds = time.perf_counter() - self.began
            line = {"step": run["step"], "loss": statistics.fmean(finite), **values}
            line["clips_per_second"] = len(self.losses) * run["settings"]["batch"] / seconds
            line["seconds"] = seconds
            line["waiting"] = max(waits) / seconds
            line["skipped_files"] = len(run["skipped"])
            line["skipped_steps"] = run["skipped_steps"]
            with self.path.open("ab") as file:
                file.write(json.dumps(line).encode() + b"\n")
            self.bar.set_postfix(loss=f"{line['loss']:.3f}", refresh=False)
        self.begin_line()
