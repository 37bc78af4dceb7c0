"""Checkpoints as plain dictionaries: writing, reading, resuming, and finding the one to use."""

import copy
import glob
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from common import files, training_log
from common.cli import BadInput, command, one_line

Checkpoint = dict[str, Any]
FORMAT = 1
NAME = "checkpoint.pt"
TOY = Path("runs/toy", NAME)
# Settings that version 0.1 did not record: two of a V-JEPA, and two of LeWorldModel.
UNSTATED = {"hold": 0.0, "predictor_mlp_ratio": 4.0, "encoder": "vit", "muon": False}
HOW_TO_GET_ONE = (
    f"train one with `{command('train')}`, or get one with `{command('extras.convert')}`"
)


def write(checkpoint: Checkpoint, path: Path) -> None:
    with files.atomically(path) as file:
        torch.save(checkpoint, file)


def mapped(path: Path) -> Checkpoint:
    """Any file of tensors. They are read only when they are used, so they follow the file."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadInput(f"{path}: cut short, or not a checkpoint; get a new copy") from error
    if not isinstance(checkpoint, dict):
        raise BadInput(f"{path}: holds no dictionary of weights; get a new copy")
    return checkpoint


def read(path: Path, keys: Sequence[str] | None = None) -> Checkpoint:
    """A checkpoint, or these keys of it, copied so that nothing done to the file can change it."""
    before = version(path)
    checkpoint = mapped(path)
    wanted = {key: value for key, value in checkpoint.items() if keys is None or key in keys}
    copied = copy.deepcopy(wanted)
    if version(path) != before:
        raise BadInput(f"{path}: changed while it was being read; try again")
    return copied


def version(path: Path) -> tuple[int, int]:
    if not path.is_file():
        raise BadInput(f"{path}: no such checkpoint; {HOW_TO_GET_ONE}")
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def read_vjepa(path: Path, keys: Sequence[str]) -> Checkpoint:
    checkpoint = read(path, ["format", *keys])
    if "format" not in checkpoint:
        raise BadInput(f"{path}: not a peekaboo checkpoint; {HOW_TO_GET_ONE}")
    if checkpoint["format"] != FORMAT:
        raise BadInput(
            f"{path}: has format {checkpoint['format']}, which this version cannot read as a V-JEPA"
        )
    return checkpoint


def resume(path: Path, settings: dict[str, Any], flag: str = "--out") -> Checkpoint | None:
    """The checkpoint that this very command wrote before, if there is one."""
    if not path.exists():
        return None
    checkpoint = read(path)
    if "settings" not in checkpoint:
        raise BadInput(f"{path}: holds weights, but no run that could resume; use another {flag}")
    if changed := files.differences(UNSTATED | checkpoint["settings"], settings):
        raise BadInput(f"{path}: holds another run ({changed}); undo that, or use another {flag}")
    return checkpoint


@contextmanager
def strictly(source: Path | str) -> Iterator[None]:
    """A missing, extra or misshapen weight is an error, in one line."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"incomplete or misshapen ({one_line(error)})"
        raise BadInput(f"{source}: {cause}; get a new copy") from error


def fingerprint(net: nn.Module) -> str:
    """A short name for exactly these weights."""
    digest = hashlib.sha256(repr(net.config).encode())
    for tensor in net.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def file_in(path: Path | str) -> Path:
    """A run's folder stands for its checkpoint."""
    return Path(path, NAME) if os.path.isdir(path) else Path(path)


class Summary(NamedTuple):
    """What a V-JEPA's checkpoint says of itself. Converted weights have no step and no data."""

    path: Path
    config: dict[str, Any]
    step: int | None
    steps: int | None
    data: str | None
    collapsed: bool

    def __str__(self) -> str:
        if self.step is None:
            return f"{self.path}: released weights"
        health = "ITS TARGETS HAD COLLAPSED" if self.collapsed else "no collapse was seen"
        return f"{self.path}: step {self.step} of {self.steps}, trained on {self.data}; {health}"

    @property
    def is_toy(self) -> bool:
        return self.config["name"].startswith("toy")

    @property
    def is_a_runs_own(self) -> bool:
        return self.path.name in (NAME, f"step{self.step}.pt")

    @property
    def name(self) -> str:
        """What tables and figures call the model."""
        return str(self.path.parent if self.is_a_runs_own else self.path)

    @property
    def words(self) -> list[str]:
        """What sets its results apart from those of the other checkpoints in its folder."""
        words = [] if self.is_a_runs_own else [self.path.stem]
        return words if self.step == self.steps else [*words, f"step{self.step}"]


def summary(path: Path) -> Summary:
    saved = read_vjepa(path, ["config", "step", "settings", "collapsed"])
    with strictly(path):
        step, settings = saved.get("step"), saved.get("settings", {})
        collapsed = saved.get("collapsed")
        if collapsed is None:  # only the log tells, in the runs of version 0.1
            collapsed = training_log.had_collapsed(path.parent, step)
        steps, data = settings.get("steps"), settings.get("data")
        return Summary(path, saved["config"], step, steps, data, collapsed)


def find(given: Path | None, toy: bool) -> Summary:
    """The checkpoint that was named, or the one that suits the data."""
    if given or toy:
        return summary(file_in(given or TOY))
    ranked = best_first()
    if ranked and not ranked[0].is_toy:
        return ranked[0]
    raise BadInput(
        f"runs/ has no full-size checkpoint for real video. Train one with `{command('train')} "
        f"--size L --data VIDEOS`, convert one with `{command('extras.convert')} "
        "facebook/vjepa2-vitl-fpc64-256`, or name one, as in "
        f"--checkpoint {ranked[0].name if ranked else TOY.parent}"
    )


def default(toy: bool) -> Summary | None:
    """The toy for the toy world, and otherwise the best of full size, if there is one."""
    if toy:
        return summary(TOY) if TOY.exists() else None
    return next((one for one in best_first() if not one.is_toy), None)


def best_first() -> list[Summary]:
    """The checkpoints in runs/, for real video: full size, then trained on such, then newest."""
    candidates = []
    for name in sorted(glob.glob(f"runs/**/{NAME}", recursive=True), key=len):  # follows links
        try:
            candidates.append(summary(Path(name)))
        except BadInput as error:
            print(f"Passing over {error}", file=sys.stderr)

    def merit(one: Summary) -> tuple[bool, bool, float]:
        real_video = one.data is None or "video file" in one.data
        return not one.is_toy, real_video, one.path.stat().st_mtime

    return sorted(candidates, key=merit, reverse=True)
