"""Pictures of training: a run's curves, and what each kind of mask hides."""

import json
import math
from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from common import plots
from common.cli import BadInput

CURVES = {
    "loss": "loss (it may rise)",
    "spread": "spread of targets",
    "rank": "effective rank of targets",
    "lr": "learning rate",
    "weight_decay": "weight decay",
    "momentum": "EMA momentum",
    "clips_per_second": "clips a second",
}


def training_curves(path: Path) -> Figure:
    try:
        *rows, _ = path.read_bytes().split(b"\n")  # the run may be writing its last line just now
        log = [json.loads(row) for row in rows]
        steps = [row["step"] for row in log]
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path}: not a training log; pass a run's log.jsonl") from error
    if not log:
        raise BadInput(f"{path}: has no steps yet; wait for the run")
    figure = plots.canvas(*plots.SLIDE)
    for i, (key, title) in enumerate(CURVES.items(), 1):
        plot = figure.add_subplot(2, 4, i)
        values = [row.get(key, math.nan) for row in log]
        plot.plot(steps, values, ".-" if len(log) < 50 else "-")
        plot.set_title(title, fontsize=12)
        plot.set_xlabel("step")
        if key in ("spread", "rank", "clips_per_second"):
            plot.set_ylim(bottom=0)
    collapsed = [row["step"] for row in log if row.get("collapsed")]
    if collapsed:
        figure.suptitle(f"The targets had collapsed, first at step {collapsed[0]}", color="red")
    return figure


def four_masks() -> Figure:
    """One clip's masks, as train.py draws them. Block and causal masks come in twos."""
    import masks  # here, because it needs torch

    grid = masks.Grid(8, 14, 14)
    rows = []
    for kind in masks.KINDS:
        rows += [(kind, mask) for mask in masks.draw(kind, grid, np.random.default_rng(1))]

    labels = ["context", "target", "cut, to fit the batch"]
    colours = to_rgba_array(["C0", "C1", "0.7"])
    figure = plots.canvas(8.5, 6.5)
    for panels, (kind, (context, target)) in zip(figure.subplots(len(rows), grid.time), rows):
        roles = np.full(grid.size, 2)  # for each token, its place in `labels`
        roles[context[0]] = 0
        roles[target[0]] = 1
        for plot, step in zip(panels, roles.reshape(grid)):
            plot.imshow(colours[step])
            plot.set(xticks=[], yticks=[], frame_on=False)
        panels[0].set_ylabel(kind)
    figure.suptitle("16 frames: 8 time steps of 14 x 14 tokens, from left to right", fontsize=12)
    plots.legend(figure, {label: Patch(color=ink) for label, ink in zip(labels, colours)})
    return figure
