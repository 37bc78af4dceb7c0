"""A training run's folder: the checkpoint that lets it go on, and the log that shows its health."""

import copy
import json
import math
import re
import signal
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

import model
from common import distributed
from common.cli import BadInput
from common.files import claim, differences
from data.clips import Batch

SAVE_EVERY = 600.0  # seconds


class Run:
    """Resumes on entry, and keeps the books while the loop in train.py does the learning."""

    def __init__(
        self, out: Path, settings: dict[str, Any], net: model.VJEPA, optimizers: list[Optimizer]
    ) -> None:
        self.path = out / "checkpoint.pt"
        self.settings, self.net, self.optimizers = settings, net, optimizers
        self.step, self.steps, self.micro_batch = 0, settings["steps"], 0
        self.skipped: set[str] = set()
        if self.path.exists():
            self.resume()
        if changed := differences(distributed.gather(settings)[0], settings):
            raise BadInput(f"the nodes differ ({changed}); give all the same command and data")
        if len(set(distributed.gather(self.step))) > 1:
            raise BadInput(
                f"{self.path}: the nodes see different files; put --out on a shared disk"
            )
        if distributed.FIRST:
            self.log_file = claim(out / "log.jsonl")
            self.rewind_log()

        self.recent: deque[Tensor] = deque(maxlen=48)
        self.collapsed = self.interrupted = False
        self.saved_at = self.logged_at = time.monotonic()
        self.losses: list[Tensor] = []
        self.bar = tqdm(
            initial=self.step,
            total=self.steps,
            unit="step",
            miniters=0,
            disable=not distributed.FIRST,
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "interrupted", True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Put the accidents of long runs into words. torch raises each as a plain RuntimeError."""
        self.bar.close()
        if distributed.FIRST:
            self.log_file.close()
        text = str(error) if isinstance(error, RuntimeError) else ""
        if re.search("out of memory|can't allocate memory", text):
            advice = (
                f"lower --micro-batch (now {self.micro_batch}), which does not change the result"
            )
            raise BadInput(f"out of memory; {advice}") from error
        if re.search("DataLoader worker .pid|shared memory|</torch_", text):
            advice = "lower --workers, or give /dev/shm more room"
            raise BadInput(
                f"a loader worker died or ran out of memory; {advice}, and go on"
            ) from error
        if re.search("Connection (closed|reset) by peer|Broken pipe", text):
            self.save()
            raise BadInput(
                f"lost another process at step {self.step}; start all of them again to go on"
            )

    def resume(self) -> None:
        saved, checkpoint = model.load(self.path)
        if "settings" not in checkpoint:
            raise BadInput(f"{self.path}: holds weights that are no run of ours; use another --out")
        if changed := differences(checkpoint["settings"], self.settings):
            raise BadInput(
                f"{self.path}: holds another run ({changed}); undo that, or use another --out"
            )
        self.net.load_state_dict(saved.state_dict())
        for optimizer, state in zip(self.optimizers, checkpoint["optimizers"], strict=True):
            optimizer.load_state_dict(copy.deepcopy(state))  # let go of the file, which is mapped
        self.step, self.skipped = checkpoint["step"], set(checkpoint["skipped"])
        distributed.say(f"{self.path} is at step {self.step} of {self.steps}")

    def rewind_log(self) -> None:
        """Drop what was logged after the checkpoint: those steps are about to be taken again."""
        kept = 0
        for row in self.log_file:
            whole = re.fullmatch(rb'{"step": (\d+).*}\n', row)
            if not whole or int(whole[1]) > self.step:
                break
            kept += len(row)
        self.log_file.truncate(kept)

    def save(self) -> None:
        if not torch.stack([weight.isfinite().all() for weight in self.net.parameters()]).all():
            raise BadInput(
                f"step {self.step - 1}: the weights are not finite; {self.path} is left as it was"
            )
        if distributed.FIRST and self.step:
            states = [optimizer.state_dict() for optimizer in self.optimizers]
            books = dict(step=self.step, settings=self.settings, skipped=sorted(self.skipped))
            model.save(self.net, self.path, optimizers=states, **books)
        self.saved_at = time.monotonic()

    def stop_if_needed(self, batch: Batch, part: int, parts: int) -> None:
        """Before each micro-batch, all processes share their news, so that they stop together."""
        news = distributed.gather((self.interrupted, batch.clips is None, batch.skipped))
        for interrupted, starved, skipped in news:
            if starved:
                example = next(iter(skipped.values()))
                self.stop(f"error: no usable video among {len(skipped)} tried. For one, {example}")
            if interrupted:
                self.stop(f"stopped at step {self.step}; run the same command to go on")
        for _, _, skipped in news:
            for path in sorted(skipped.keys() - self.skipped):
                self.skipped.add(path)
                self.warn(f"skipping {skipped[path]}")
        self.micro_batch = len(batch.masks[0].seen)
        if parts > 1:
            self.bar.set_description(f"micro-batch {part}/{parts}", refresh=False)
            self.bar.update(0)

    def stop(self, reason: str) -> None:
        """Leave in mid-step. The weights are still those of the last whole step."""
        self.save()
        distributed.leave(reason)

    def watch(self, targets: Tensor) -> None:
        """Keep a few tokens of each clip's targets, always from the same positions."""
        places = torch.linspace(0, targets.shape[1] - 1, 12, device=targets.device).long()
        self.recent.extend(targets[:, places])

    def finish_step(self, loss: Tensor, **values: float) -> None:
        """Reading a loss makes the host wait for the device, so they are read only now and then."""
        self.step += 1
        self.losses.append(loss)
        self.bar.update()
        if self.step % min(10, math.ceil(self.steps / 100)) == 0 or self.done:
            mean = (
                sum(distributed.gather(torch.stack(self.losses).mean().item())) / distributed.COUNT
            )
            if not math.isfinite(mean):
                raise BadInput(
                    f"step {self.step - 1}: the loss is not finite; {self.path} is left as it was"
                )
            self.bar.set_postfix(loss=f"{mean:.3f}", refresh=False)
            if distributed.FIRST:
                self.log({"loss": mean, **values})
            self.losses = []
        if self.done or time.monotonic() - self.saved_at > SAVE_EVERY:
            self.save()

    @property
    def done(self) -> bool:
        return self.step == self.steps

    def log(self, values: dict[str, float]) -> None:
        now, steps = time.monotonic(), len(self.losses)
        row: dict[str, Any] = {"step": self.step, **values}
        row["clips_per_second"] = steps * self.settings["batch"] / (now - self.logged_at)
        row["skipped_files"] = len(self.skipped)
        if len(self.recent) > 1:
            row |= health(torch.stack(list(self.recent)))
            if row["collapsed"] and not self.collapsed:
                self.warn(
                    f"step {self.step}: the targets have collapsed (spread {row['spread']:.3f}, "
                    f"effective rank {row['rank']:.1f}); the loss now says nothing about learning"
                )
            self.collapsed = row["collapsed"]
        self.log_file.write(json.dumps(row).encode() + b"\n")
        self.log_file.flush()
        self.logged_at = now

    def warn(self, text: str) -> None:
        if distributed.FIRST:
            self.bar.write(text, file=sys.stderr)


def health(targets: Tensor) -> dict[str, Any]:
    """Do (clips, positions, D) targets still tell clips apart? A JEPA's loss cannot say.

    An encoder can cheat by giving all clips the same latents, which may still vary with position. So
    take out each position's mean, and measure what is left: how large it is (the spread; 1 at most),
    and in how many directions (the effective rank: exp of the entropy of the singular values).
    """
    targets = targets.float().cpu()
    spread = targets.std(dim=0).mean().item()
    sizes = torch.linalg.svdvals((targets - targets.mean(dim=0)).flatten(0, 1))
    rank = torch.special.entr(sizes / sizes.sum().clamp(min=1e-12)).sum().exp().item()
    return {"spread": spread, "rank": rank, "collapsed": spread < 0.01 or rank < 2}
