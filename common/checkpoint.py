"""Checkpoints as plain dictionaries: writing, reading, resuming, and finding the one to use."""

import copy
import glob
import hashlib
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from common import devices, files
from common.cli import BadInput, command, one_line

Checkpoint = dict[str, Any]
FORMAT = 1
NAME = "checkpoint.pt"
TOY = Path("runs/toy", NAME)
HOW_TO_GET_ONE = (
    f"train one with `{command('train')}`, or get one with `{command('extras.convert')}`"
)

# --------------------------------------------------------------------------------------------------
# Writing and reading


def write(checkpoint: Checkpoint, path: Path) -> None:
    with files.atomically(path) as file:
        torch.save(checkpoint, file)


def mapped(path: Path) -> Checkpoint:
    """Any file of tensors. They are read only when they are used, so they follow the file."""
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    except pickle.UnpicklingError as error:
        raise BadInput(
            f"{path}: holds objects besides tensors, which could run code if they were read; "
            "save it again with the weights alone"
        ) from error
    except Exception as error:  # a damaged file can raise nearly anything
        raise BadInput(f"{path}: cut short, or not a checkpoint; get a new copy") from error


def read(path: Path, keys: Sequence[str] | None = None) -> Checkpoint:
    """A checkpoint, or these keys of it, copied so that nothing done to the file can change it."""
    if not path.is_file():
        raise BadInput(f"{path}: no such checkpoint; {HOW_TO_GET_ONE}")
    written = os.path.getmtime(path)
    wanted = {key: value for key, value in mapped(path).items() if keys is None or key in keys}
    copied = copy.deepcopy(wanted)
    if os.path.getmtime(path) != written:
        raise BadInput(f"{path}: changed while it was being read; try again")
    return copied


def read_vjepa(path: Path, keys: Sequence[str]) -> Checkpoint:
    checkpoint = read(path, ["format", *keys])
    found = checkpoint.get("format", "none")
    if found != FORMAT:
        raise BadInput(f"{path}: has format {found}, so is not a peekaboo V-JEPA; {HOW_TO_GET_ONE}")
    return checkpoint


@contextmanager
def strictly(source: Path | str) -> Iterator[None]:
    """Around putting a file's content in its place, and never around the model's own code."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise BadInput(
            f"{source}: does not fit the model in this code ({one_line(error)}); "
            "use the code that wrote it, or a new copy"
        ) from error


def file_in(path: Path | str) -> Path:
    """A run's folder stands for its checkpoint."""
    return Path(path, NAME) if os.path.isdir(path) else Path(path)


# The fields of a V-JEPA's and a LeWorldModel's first configs. A newer one changes no fingerprint.
FINGERPRINTED = """name width depth heads predictor_heads predictor_width predictor_depth mlp
    mlp_ratio positions theta mask_tokens init_std target patch resolution frames fps
    actions position_std projector history head_width predictor_mlp"""


def fingerprint(net: nn.Module) -> str:
    """A short name for exactly these weights."""
    text = repr(net.config)
    if text.startswith("Config("):  # one of ours
        kept = [f"{k}={v!r}" for k, v in vars(net.config).items() if k in FINGERPRINTED.split()]
        text = f"Config({', '.join(kept)})"
    digest = hashlib.sha256(text.encode())
    for tensor in net.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


# --------------------------------------------------------------------------------------------------
# Resuming

# What a run records of itself besides its settings, as it stands before the first step.
FRESH = {"step": 0, "skipped": [], "skipped_steps": 0, "collapsed": False, "code": [], "run": None}


def resume(
    path: Path, config: Any, recipe: Any, code: str, flag: str = "--out", **more: Any
) -> tuple[Checkpoint, Checkpoint]:
    """The record of this command's run, and what it has saved at `path`, which may be nothing.

    The config, the recipe and `more` make a run what it is, and must not change. The hardware may.
    """
    settings = asdict(config) | asdict(recipe) | more
    saved = read(path) if path.exists() else {}
    if saved and "settings" not in saved:
        raise BadInput(f"{path}: holds weights, but no run that could resume; use another {flag}")
    run = {key: saved.get(key, value) for key, value in FRESH.items()}
    run["settings"] = settings

    if changed := files.differences(devices.from_main(run), run):
        raise BadInput(
            f"the nodes differ ({changed}); "
            f"give all the same command and data, with {flag} on a shared disk"
        )
    if not saved:
        return run | {"code": [code], "run": files.digest(repr([settings, code]), 12)}, saved

    # A field that is newer than the file had its default.
    defaults = {field.name: field.default for field in fields(config) + fields(recipe)}
    if changed := files.differences(defaults | saved["settings"], settings):
        raise BadInput(f"{path}: holds another run ({changed}); undo that, or use another {flag}")
    if run["code"][-1:] != [code]:
        if run["step"] == recipe.steps:
            raise BadInput(
                f"{path}: was trained by other code, or another version; "
                f"to train this code, use another {flag}, or give make another RUNS"
            )
        run["code"] = [*(run["code"] or ["unrecorded"]), code]
    devices.print_main(f"{path} is at step {run['step']} of {recipe.steps}{remarks(run)}")
    return run, saved


def remarks(run: Checkpoint) -> str:
    """What must be said wherever a run is reported."""
    found = {
        "; ITS TARGETS HAD COLLAPSED": run.get("collapsed"),
        "; other code trained its first steps": len(run.get("code", [])) > 1,
        f"; unusable files skipped: {len(run.get('skipped', []))}": run.get("skipped"),
        f"; non-finite steps skipped: {run.get('skipped_steps')}": run.get("skipped_steps"),
    }
    return "".join(remark for remark, holds in found.items() if holds)


# --------------------------------------------------------------------------------------------------
# Which checkpoint to use


class Summary(NamedTuple):
    """What a V-JEPA's checkpoint says of itself. Converted weights have no step and no run."""

    path: Path
    config: dict[str, Any]
    name: str  # what tables and figures call the model
    words: list[str]  # what sets its results apart from those of others in its folder
    origin: dict[str, Any]  # the step and the run, for its lines of scores
    story: str

    def __str__(self) -> str:
        return f"{self.path}: {self.story}"


def summary(path: Path) -> Summary:
    saved = read_vjepa(path, ["config", "settings", *FRESH])
    step, settings = saved.get("step"), saved.get("settings", {})
    is_a_runs_own = path.name in (NAME, f"step{step}.pt")
    words = [] if is_a_runs_own else [path.stem]
    if step != settings.get("steps"):
        words.append(f"step{step}")

    story = "released weights"
    if settings:
        log = path.with_name("log.jsonl")
        if "collapsed" not in saved and log.exists():  # only the log tells, in version 0.1's runs
            saved["collapsed"] = b"true" in log.read_bytes().strip().rpartition(b"\n")[2]
        story = f"step {step} of {settings['steps']}, trained on {settings['data']}{remarks(saved)}"
    name = (path.parent if is_a_runs_own else path).as_posix()
    origin = {key: saved[key] for key in ("step", "run") if saved.get(key)}
    return Summary(path, saved["config"], name, words, origin, story)


def candidates(toy: bool) -> list[Summary]:
    """runs/toy for the toy world, and for real video every model of full size in runs/."""
    names = glob.glob(str(TOY) if toy else f"runs/**/{NAME}", recursive=True)  # follows links
    found = []
    for name in sorted(names):
        try:
            found.append(summary(Path(name)))
        except BadInput as error:
            devices.print_main(f"Passing over {error}")
    return [one for one in found if toy or not one.config["name"].startswith("toy")]


def find(given: Path | None, toy: bool) -> Summary:
    """The checkpoint that was named, or the only one that suits the data."""
    if given or toy:
        return summary(file_in(given or TOY))
    found = candidates(toy)
    if len(found) > 1:
        names = ", ".join(one.name for one in found)
        raise BadInput(f"runs/ has several models ({names}); name one with --checkpoint")
    if not found:
        raise BadInput(
            "runs/ has no full-size model for real video; "
            f"name a toy with --checkpoint, {HOW_TO_GET_ONE}"
        )
    return found[0]
