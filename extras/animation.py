"""The README's animation: a toy model watches a possible video and an impossible one."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import masks
import model
from data import testsets, toy
from masks import TUBELET

SCENES = {  # each is the test's first scene of its kind, and not a chosen one
    "permanence/occluded/00/A": "Permanence: what goes behind the screen comes out again",
    "continuity/visible/00/A": "Continuity: nothing jumps from place to place",
    "inertia/visible/00/A": "Inertia: nothing turns back by itself",
}
SHOWN, CONTEXT = slice(2, 18), 6  # one window of the video, and how much of it the model may see
COLOURS = {"possible": "#2a9d8f", "impossible": "#e63946"}


@torch.inference_mode()
def token_errors(net: model.VJEPA, bodies: np.ndarray) -> np.ndarray:
    """The surprise of S2 before it is averaged: (videos, time steps ahead, rows, columns)."""
    grid = net.config.grid(bodies.shape[1], net.config.resolution)
    patches, where = model.tokenise(toy.render(bodies, net.config.resolution), net.config)
    future = masks.future(grid, CONTEXT)
    targets = model.take(net.targets(patches, where), future.target)
    errors = net.distance(net.predict(patches, where, future, mask_index=0), targets)
    return errors.unflatten(1, (-1, grid.rows, grid.columns)).numpy()


def scene_frames(net: model.VJEPA, bodies: np.ndarray, title: str) -> list[Image.Image]:
    videos, errors = toy.render(bodies, 240).numpy(), token_errors(net, bodies)
    curves, times = errors.mean(axis=(2, 3)), np.arange(CONTEXT, 16, TUBELET) + 1
    heat = ((errors - np.median(errors)) / (errors.max() - np.median(errors))).clip(0, 1) ** 2
    figure = Figure(figsize=(6.4, 5), dpi=90, layout="constrained")
    canvas, (screens, plots) = (
        FigureCanvasAgg(figure),
        figure.subplots(2, 2, height_ratios=[2.4, 1]),
    )
    figure.suptitle(title)
    parts = []
    for i, (name, colour) in enumerate(COLOURS.items()):
        picture = screens[i].imshow(videos[i, 0], extent=(0, 1, 0, 1))
        glow = screens[i].imshow(np.zeros((1, 1, 4)), extent=(0, 1, 0, 1), interpolation="nearest")
        screens[i].set_title(name, color=colour)
        screens[i].set_axis_off()
        plots[i].set(
            xlim=(0, 15.5), ylim=(0, 1.1 * curves.max()), xticks=[], yticks=[], ylabel="surprise"
        )
        plots[i].axvspan(0, CONTEXT - 0.5, color="0.92")
        plots[i].text(
            CONTEXT / 2 - 0.25, curves.max() / 2, "the model\nsees this", ha="center", va="center"
        )
        parts.append((picture, glow, *plots[i].plot([], [], "o-", color=colour, linewidth=2.5)))

    frames = []
    for time in range(16):
        for i, (picture, glow, curve) in enumerate(parts):
            picture.set_data(videos[i, time])
            curve.set_data(times[times <= time], curves[i, times <= time])
            if time >= CONTEXT:
                alpha = 0.5 * heat[i, (time - CONTEXT) // TUBELET]
                glow.set_data(np.stack(np.broadcast_arrays(1, 0.2, 0.2, alpha), axis=-1))
        canvas.draw()
        figure.set_layout_engine("none")  # once is enough, and the frames must not shift
        frames.append(Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB"))
    return frames


def write(checkpoint: Path, path: Path) -> None:
    net, frames = model.load(checkpoint), []
    videos = list(testsets.toy_test(testsets.TOYS["toy"]))
    for pair, title in SCENES.items():
        bodies = np.array([video.bodies for video in videos if video.label["pair"] == pair])
        frames += scene_frames(net, bodies[:, SHOWN], title)
    milliseconds = ([500] + [160] * 14 + [1500]) * len(SCENES)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    print(f"Wrote {path}")
