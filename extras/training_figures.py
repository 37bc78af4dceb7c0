"""Pictures of training: a run's curves, and what each kind of mask hides."""

import json
import math
from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from common.cli import BadInput

CURVES = {
    "loss": "loss (may rise: no cause for alarm)",
    "spread": "spread of targets across clips",
    "rank": "effective rank of targets",
    "lr": "learning rate",
    "weight_decay": "weight decay",
    "momentum": "EMA momentum",
    "clips_per_second": "clips a second",
}


def training_curves(path: Path) -> Figure:
    try:
        log = [json.loads(row) for row in path.read_bytes().split(b"\n")[:-1]]  # whole lines only
        steps = [row["step"] for row in log]
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path}: not a training log; pass a run's log.jsonl") from error
    if not log:
        raise BadInput(f"{path}: has no steps yet; wait for the run")
    figure = Figure(figsize=(14, 6))
    for i, (key, title) in enumerate(CURVES.items(), 1):
        plot = figure.add_subplot(2, 4, i)
        plot.plot(steps, [row.get(key, math.nan) for row in log], ".-" if len(log) < 50 else "-")
        plot.set_title(title, fontsize=12)
        plot.set_xlabel("step")
        if key in ("spread", "rank", "clips_per_second"):
            plot.set_ylim(bottom=0)
    if collapsed := [row["step"] for row in log if row.get("collapsed")]:
        figure.suptitle(f"The targets had collapsed, first at step {collapsed[0]}", color="red")
    return figure


def four_masks() -> Figure:
    """One clip's masks, as train.py draws them. Block and causal masks come in twos."""
    import masks  # here, because it needs torch

    grid, colours = masks.Grid(8, 14, 14), to_rgba_array(["C0", "C1", "0.7"])
    rows = [
        (kind, mask)
        for kind in masks.KINDS
        for mask in masks.draw(kind, grid, np.random.default_rng(1))
    ]
    figure = Figure(figsize=(8.5, 6.5))
    for plots, (kind, mask) in zip(figure.subplots(len(rows), grid.time), rows):
        roles = np.full(grid.size, 2)
        roles[mask.seen[0]], roles[mask.hidden[0]] = 0, 1
        for plot, step in zip(plots, roles.reshape(grid)):
            plot.imshow(colours[step])
            plot.set(xticks=[], yticks=[], frame_on=False)
        plots[0].set_ylabel(kind)
    figure.suptitle("16 frames: 8 time steps of 14 x 14 tokens, from left to right", fontsize=12)
    labels = ["seen", "predicted", "cut, to fit the batch"]
    figure.legend(
        [Patch(color=colour) for colour in colours], labels, loc="outside lower center", ncols=3
    )
    return figure
