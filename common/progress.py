"""What a training run tells of itself: the bar, the warnings, and the lines of its log."""

import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from common import devices, files, training_log
from common.cli import BadInput, counted


class Progress:
    def __init__(self, out: Path, settings: dict[str, Any], saved: dict[str, Any]) -> None:
        """`saved` is the checkpoint that the run resumes from, or is empty."""
        self.out, self.settings = out, settings
        self.first_step: int = saved.get("step", 0)
        self.skipped_files = set(saved.get("skipped", []))
        self.skipped_steps: int = saved.get("skipped_steps", 0)
        self.collapsed: bool = saved.get("collapsed", False)
        self.losses: list[float] = []
        self.parts_done = 0
        if changed := files.differences(devices.from_main(settings), settings):
            raise BadInput(f"the nodes differ ({changed}); give all the same command and data")
        if len(set(devices.gather(self.first_step))) > 1:
            raise BadInput(f"{out}: the nodes see different files; put --out on a shared disk")

    def __enter__(self) -> Self:
        main = devices.IS_MAIN
        self.file = training_log.open_at(self.out, self.first_step) if main else None
        steps = self.settings["steps"]
        self.bar = tqdm(
            initial=self.first_step, total=steps, unit="step", miniters=0, disable=not main
        )
        self.logged_at = time.monotonic()
        return self

    def __exit__(self, *error: object) -> None:
        self.bar.close()
        if self.file:
            self.file.close()

    def micro_batch(self, count: int) -> None:
        """Show that another of a step's `count` micro-batches has begun."""
        self.parts_done += 1
        if count > 1:
            self.bar.set_description(f"micro-batch {self.parts_done}/{count}", refresh=False)
            self.bar.update(0)

    def count(self, loss: float) -> None:
        """Another step is done. The loss of a skipped one is NaN."""
        self.losses.append(loss)
        self.skipped_steps += not math.isfinite(loss)
        self.parts_done = 0
        self.bar.update()

    def log(self, step: int, values: dict[str, Any], skipped: dict[str, str]) -> None:
        """Write a line, with all processes' mean loss since the last one. It empties `skipped`."""
        losses: list[float] = []
        for their_losses, their_skipped in devices.gather((self.losses, skipped)):
            losses += filter(math.isfinite, their_losses)
            for path in sorted(their_skipped.keys() - self.skipped_files):
                self.skipped_files.add(path)
                self.warn(f"skipping {their_skipped[path]}")
        skipped.clear()
        if not losses:
            return

        if values.get("collapsed") and not self.collapsed:
            signs = f"spread {values['spread']:.3f}, effective rank {values['rank']:.1f}"
            self.warn(
                f"step {step}: the targets have collapsed ({signs}); the loss now says nothing"
            )
        self.collapsed = values.get("collapsed", False)

        now, loss = time.monotonic(), statistics.fmean(losses)
        speed = len(self.losses) * self.settings["batch"] / (now - self.logged_at)
        counts = {"skipped_files": len(self.skipped_files), "skipped_steps": self.skipped_steps}
        if self.file:
            line = {"step": step, "loss": loss, **values, "clips_per_second": speed, **counts}
            training_log.append(self.file, line)
        self.bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self.losses, self.logged_at = [], now

    def warn(self, text: str) -> None:
        if devices.IS_MAIN:
            self.bar.write(text, file=sys.stderr)

    def state(self, step: int) -> dict[str, Any]:
        """What a checkpoint records of the run so far."""
        return {
            "step": step,
            "settings": self.settings,
            "skipped": sorted(self.skipped_files),
            "skipped_steps": self.skipped_steps,
            "collapsed": self.collapsed,
        }

    def mishaps(self) -> str:
        skipped = {"unusable file": len(self.skipped_files), "non-finite step": self.skipped_steps}
        return "".join(f"; skipped {counted(n, kind)}" for kind, n in skipped.items() if n)
