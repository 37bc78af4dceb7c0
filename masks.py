"""Masks: which tokens the encoder sees (the context), and which the predictor is asked for.

    block    rectangles, hidden in every frame. The paper's choice.
    causal   the same, and the last quarter of the clip too
    random   90% of the tokens, anywhere
    future   everything after some moment. Surprise is measured with this one.

A mask is two tensors of token indices, a row for each clip. Tokens run by time, row, then column.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

KINDS = ("block", "causal", "random", "future")
TUBELET = 2  # frames in a token
GROUP = 24  # clips whose masks are drawn together: what one GPU held in the paper (see `stack`)


class Grid(NamedTuple):
    """A clip's size, in tokens."""

    time: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.time * self.rows * self.columns

    def positions(self, device: torch.device | None = None) -> Tensor:
        """Every token's (time, row, column), as (1, N, 3)."""
        return torch.cartesian_prod(*(torch.arange(size, device=device) for size in self))[
            None
        ].float()


class Mask(NamedTuple):
    seen: Tensor  # (B, K)
    hidden: Tensor  # (B, M)

    def to(self, device: torch.device) -> "Mask":
        return Mask(*(indices.to(device, non_blocking=device.type == "cuda") for indices in self))


def draw(kind: str, grid: Grid, rng: Generator) -> list[Mask]:
    """The masks of one group of clips. With blocks each clip gets two, and is predicted twice."""
    if kind == "future":
        steps = int(rng.integers(1, max(1, grid.time * 5 // 8) + 1))  # 2 to 10 frames of 16
        return [future(grid, steps * TUBELET, clips=GROUP)]
    if kind == "random":
        return [stack([scattered(grid, rng) for _ in range(GROUP)])]
    causal = kind == "causal"
    return [
        blocks(grid, 8, 0.15, causal, rng),
        blocks(grid, 2, 0.7, causal, rng),
    ]  # short and long range


def future(grid: Grid, seen_frames: int, clips: int = 1) -> Mask:
    """See the first frames, and predict the rest."""
    tokens = torch.arange(grid.size).expand(clips, -1)
    now = seen_frames // TUBELET * grid.rows * grid.columns
    return Mask(tokens[:, :now], tokens[:, now:])


def scattered(grid: Grid, rng: Generator) -> np.ndarray:
    return rng.permutation(grid.size) >= max(1, round(0.1 * grid.size))


def blocks(grid: Grid, count: int, scale: float, causal: bool, rng: Generator) -> Mask:
    """Hide `count` rectangles, each `scale` of the frame. Clips share their size, not their places."""
    if grid.rows * grid.columns < 4:  # no room for rectangles
        return stack([scattered(grid, rng) for _ in range(GROUP)])
    area, aspect = int(scale * grid.rows * grid.columns), rng.uniform(0.75, 1.5)
    height = min(max(round(math.sqrt(area * aspect)), 1), grid.rows)
    width = min(max(round(math.sqrt(area / aspect)), 1), grid.columns)
    group: list[np.ndarray] = []
    while len(group) < GROUP:
        hidden = np.zeros(grid, dtype=bool)
        for _ in range(count):
            top = rng.integers(grid.rows - height + 1)
            left = rng.integers(grid.columns - width + 1)
            hidden[:, top : top + height, left : left + width] = True
        if causal:
            hidden[max(1, grid.time * 3 // 4) :] = True
        if not hidden.all():  # with no context there is nothing to predict from: draw again
            group.append(hidden)
    return stack(group)


def stack(group: list[np.ndarray]) -> Mask:
    """Turn each clip's map of hidden tokens into rows of indices, all cut to the shortest.

    The cut, which is the official code's, looks like mere batching. But it drops the latest tokens,
    so most clips lose the end of their context: block masks partly train a model to see ahead.
    """

    def rows(maps: list[np.ndarray]) -> Tensor:
        indices = [np.flatnonzero(chosen) for chosen in maps]
        shortest = min(map(len, indices))
        return torch.from_numpy(np.stack([row[:shortest] for row in indices]))

    return Mask(seen=rows([~hidden for hidden in group]), hidden=rows(group))
