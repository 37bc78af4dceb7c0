"""Masks: which tokens the encoder sees (the context), and which must be predicted (the target).

    block    the target is some rectangles, in every frame. This is the paper's choice.
    causal   the same, and the last quarter of the clip too
    random   90% of the tokens, anywhere; or fewer, in a toy's small frame
    boxes    some boxes in space and time, anywhere. They favour neither the past nor the future.
    future   everything after some moment. Surprise is measured with this one.

A clip is cut into tokens, numbered by time, then row, then column. A mask is two tensors of those
numbers, with a row for each clip.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

KINDS = ("block", "causal", "random", "boxes", "future")
TUBELET = 2  # frames in a token
GROUP = 24  # clips whose masks are drawn together: one GPU's in the official code (see `stack`)
TOY_CONTEXT = 4 / 9  # the share of a clip that a toy needs to see, if its masks are not the future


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
        axes = [torch.arange(length, device=device) for length in self]
        return torch.cartesian_prod(*axes)[None].float()


class Mask(NamedTuple):
    context: Tensor  # (B, K), or one row that all clips share
    target: Tensor  # (B, M)

    def to(self, device: torch.device) -> "Mask":
        without_waiting = device.type == "cuda"
        return Mask(*(indices.to(device, non_blocking=without_waiting) for indices in self))

    def select(self, clips: slice) -> "Mask":
        if len(self.context) == 1:  # all clips share this row, so there is nothing to pick
            return self
        return Mask(self.context[clips].contiguous(), self.target[clips].contiguous())


def draw(kind: str, grid: Grid, rng: Generator) -> list[Mask]:
    """The masks of one group of clips. With blocks each clip gets two, and is predicted twice.

    The paper's section 1.3 can be read as one union of all blocks, but its code keeps two masks.
    """
    if kind in ("block", "causal"):
        causal = kind == "causal"
        short_range = blocks(grid, rng, count=8, scale=0.15, causal=causal)
        long_range = blocks(grid, rng, count=2, scale=0.7, causal=causal)
        return [short_range, long_range]
    if kind == "random":
        return [random(grid, rng)]
    if kind == "boxes":
        return [boxes(grid, rng)]
    if kind == "future":
        # See 6 to 10 frames of 16. With fewer, many objects have not yet come in to be predicted.
        shortest = max(1, grid.time * 3 // 8)
        longest = max(1, grid.time * 5 // 8)
        time_steps = int(rng.integers(shortest, longest + 1))
        return [future(grid, time_steps * TUBELET)]
    raise NotImplementedError(f"the mask {kind!r} is in KINDS, and needs a branch in draw")


def future(grid: Grid, context_frames: int) -> Mask:
    """See the first frames, and predict the rest."""
    tokens = torch.arange(grid.size)[None]
    now = context_frames // TUBELET * grid.rows * grid.columns
    return Mask(context=tokens[:, :now], target=tokens[:, now:])


def random(grid: Grid, rng: Generator) -> Mask:
    """See a tenth of the tokens, from anywhere in the clip."""
    # With 3 x 3 tokens a frame, a tenth would be 7 tokens, from which nothing is learned.
    share = 0.1 if grid.rows > 3 else TOY_CONTEXT
    context_size = max(1, round(share * grid.size))
    return stack([rng.permutation(grid.size) >= context_size for _ in range(GROUP)])


def blocks(grid: Grid, rng: Generator, count: int, scale: float, causal: bool) -> Mask:
    """Predict `count` rectangles, each `scale` of the frame. Clips share their size, not places."""
    if grid.rows * grid.columns < 4:  # there is no room for rectangles
        return random(grid, rng)
    area = int(scale * grid.rows * grid.columns)
    aspect = rng.uniform(0.75, 1.5)
    height = np.clip(round(math.sqrt(area * aspect)), 1, grid.rows)
    width = np.clip(round(math.sqrt(area / aspect)), 1, grid.columns)

    group: list[np.ndarray] = []
    while len(group) < GROUP:
        is_target = np.zeros(grid, dtype=bool)  # (time, rows, columns)
        for _ in range(count):
            top = rng.integers(grid.rows - height + 1)
            left = rng.integers(grid.columns - width + 1)
            # A block spans all frames, or the model could copy it from the frame before.
            is_target[:, top : top + height, left : left + width] = True
        if causal:
            last_quarter_start = max(1, grid.time * 3 // 4)
            is_target[last_quarter_start:] = True
        if not is_target.all():  # with no context there is nothing to predict from: draw again
            group.append(is_target)
    return stack(group)


def boxes(grid: Grid, rng: Generator) -> Mask:
    """Three boxes grow from random points of the clip, until they hide enough of it.

    Every clip hides equally many tokens, so `stack` cuts none, and time has no favoured direction.
    """
    # Points of the clip are (time, height, width), each from 0 to 1.
    places = (grid.positions().numpy() + 0.5) / grid  # the tokens' middles: (1, N, 3)
    count = 3
    centres = rng.random((GROUP, count, 1, 3))

    # How fast each box grows along each axis. They are wide, or a thing that slides would soon
    # come into view again, and its path would only have to be joined up.
    slowest = [1 / 8, 1 / 6, 1]
    fastest = [3 / 8, 1 / 2, 1]
    speeds = rng.uniform(slowest, fastest, centres.shape)

    # A box reaches a token once it has grown far enough along all three axes.
    distances = abs(places - centres)  # (clips, boxes, N, 3)
    reached = (distances / speeds).max(axis=-1)  # when: (clips, boxes, N)
    first_reached = reached.min(axis=1)  # by any box: (clips, N)
    # A box reaches a whole face at once. Left to the sort, such ties would go to earlier tokens.
    first_reached += 1e-9 * rng.random(first_reached.shape)

    # The tokens that are reached first are the target.
    target_size = round((1 - TOY_CONTEXT) * grid.size)
    order = first_reached.argsort()
    rank = order.argsort()  # each token's place in that order
    is_target = rank < target_size
    return stack(list(is_target))


def stack(group: list[np.ndarray]) -> Mask:
    """Turn each clip's map of target tokens into rows of indices, all cut to the shortest.

    The cut, which is the official code's, looks like mere batching. But it drops the latest tokens,
    so most clips lose the end of their context: block masks partly train a model to see ahead.
    The latest targets go too, so the target is not quite all that the context leaves.
    """

    def cut_to_shortest(rows: list[np.ndarray]) -> Tensor:
        shortest = min(len(row) for row in rows)
        return torch.from_numpy(np.stack([row[:shortest] for row in rows]))

    contexts = [np.flatnonzero(~is_target) for is_target in group]
    targets = [np.flatnonzero(is_target) for is_target in group]
    return Mask(cut_to_shortest(contexts), cut_to_shortest(targets))
