"""The latents file: an .npz with `z`, `episode`, and an array for each physical quantity.

All have a row for each sample. The optional `untrained` is z from an encoder with fresh weights.
"""

import shutil
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common import files
from common.cli import BadInput

Latents = dict[str, np.ndarray]
RESERVED = ("z", "untrained", "episode")
WIDEST = 20_000  # the linear probe takes time as the cube of this


def quantities(latents: Latents) -> Latents:
    return {
        name: values.reshape(len(values), -1)
        for name, values in latents.items()
        if name not in RESERVED
    }


def read(path: Path) -> Latents:
    try:
        with np.load(path) as file:
            latents = dict(file)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(
            f"{path}: not a whole .npz of plain arrays; write it with numpy.savez"
        ) from error
    if problem := fault(latents):
        raise BadInput(f"{path}: {problem}; see docs/formats.md")
    return latents


def fault(latents: Latents) -> str | None:
    if not {"z", "episode"} <= latents.keys() or not latents.keys() - RESERVED:
        return "needs arrays named z and episode, and at least one quantity"
    for name, values in latents.items():
        shapes = {"z": [2], "untrained": [2], "episode": [1]}.get(name, [1, 2])
        if (
            values.ndim not in shapes
            or values.shape[:1] != latents["z"].shape[:1]
            or not values.size
        ):
            return f"{name} has the shape {values.shape}, and z has {latents['z'].shape}"
        if values.dtype.kind not in "biuf" and name != "episode":
            return f"{name} does not hold numbers"
        if values[0].size > WIDEST:
            return f"{name} has over {WIDEST:,} columns, so pool it first"
    return None


def write(path: Path, latents: dict[str, Any]) -> None:
    with files.atomically(path) as file:
        np.savez(file, **latents)


def collect(jobs: Sequence[Callable[[], Latents]], folder: Path, identity: object) -> Latents:
    """Join the rows of all jobs. Each is kept on disk until the end, so a stopped run resumes."""
    scratch = folder / f".encoding-{files.digest(repr(identity))}"
    paths = [scratch / f"{number}.npz" for number in range(len(jobs))]
    for job, path in zip(tqdm(jobs, "encoding"), paths):
        if not path.exists():
            write(path, job())
    parts = [read(path) for path in paths]
    shutil.rmtree(scratch)
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
