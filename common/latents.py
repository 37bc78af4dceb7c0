"""The latents file: an .npz with `z`, `episode`, and an array for each physical quantity.

All have a row for each sample. The optional `untrained` is z from an encoder with fresh weights.
"""

import pickle
import shutil
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import trange

from common import files
from common.cli import BadInput

Latents = dict[str, np.ndarray]
AXES = {"z": [2], "untrained": [2], "episode": [1]}  # of the arrays that are not quantities
WIDEST = 20_000  # the linear probe takes time as the cube of this


def quantities(latents: Latents) -> list[str]:
    return [name for name in latents if name not in AXES]


def read(path: Path) -> Latents:
    with path.open("rb") as file:
        try:
            return dict(np.lib.npyio.NpzFile(file))
        except Exception as error:  # a damaged archive can raise nearly anything
            raise BadInput(
                f"{path}: not a whole .npz of plain arrays; write it with numpy.savez"
            ) from error


def write(path: Path, latents: dict[str, Any]) -> None:
    with files.atomically(path) as file:
        np.savez(file, **latents)


def fault(latents: Latents) -> str | None:
    """Why these arrays cannot be probed, if they cannot."""
    if "z" not in latents or "episode" not in latents or not quantities(latents):
        return "needs arrays named z and episode, and at least one quantity"
    shape = latents["z"].shape
    for name, values in latents.items():
        axes = AXES.get(name, [1, 2])
        if values.ndim not in axes or values.shape[:1] != shape[:1] or not values.size:
            return f"{name} has the shape {values.shape}, and z has {shape}"
        if name == "episode":  # any names will do
            continue
        if values.dtype.kind not in "biuf":
            return f"{name} does not hold numbers"
        if values[0].size > WIDEST:
            return f"{name} has over {WIDEST:,} columns, so pool it first"
        # Overflow strikes at the extremes, so the remaining rows would be no fair sample. Only a
        # quantity may have holes, and it marks them with NaN.
        broken = ~np.isfinite(values) if name in AXES else np.isinf(values)
        if broken.any():
            first = np.argwhere(broken)[0].tolist()
            return (
                f"{name}{first} is not finite ({broken.sum():,} in all), as when float16 overflows"
            )
    return None


def collect(jobs: Sequence[Callable[[], Latents]], folder: Path, identity: object) -> Latents:
    """Join the rows of all jobs. Each is kept on disk until the end, so a stopped run resumes."""
    scratch = folder / f".encoding-{files.digest(repr(identity))}"
    # The first job always runs, and the kept pieces are named after its result. So those of other
    # weights, or of code that has been edited since, are never found.
    parts = [jobs[0]()]
    proof = zlib.crc32(pickle.dumps(parts))
    for number in trange(1, len(jobs), desc="encoding"):
        path = scratch / f"{proof}-{number}.npz"
        if not path.exists():
            write(path, jobs[number]())
        parts.append(read(path))
    shutil.rmtree(scratch, ignore_errors=True)
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
