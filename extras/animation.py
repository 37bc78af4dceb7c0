"""An animation: a toy model watches a possible and an impossible video, and we see what it expects.

The model predicts representations, which no one can look at. So a decoder turns them back into
pixels. It is for our eyes only, and is no part of training or of any score.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

import masks
import model
from common.cli import BadInput
from data import clips, testsets, toy
from data.footage import ToyVideo
from masks import TUBELET

README_PAIRS = {  # each is the test's first pair of its kind, and not a chosen one
    "permanence/occluded/00/A": "Permanence: what goes behind the screen comes out again",
    "continuity/visible/00/A": "Continuity: nothing jumps from place to place",
    "solidity/visible/00/A": "Solidity: nothing passes through a wall",
}
WINDOW = slice(2, 18)  # the frames of a video that are shown
CONTEXT = 8  # how many of them the model may see: all that come before the splice
COLOURS = {"possible": "#2a9d8f", "impossible": "#e63946"}


def with_constant(latents: Tensor) -> Tensor:
    return torch.nn.functional.pad(latents, (0, 1), value=1.0)


@torch.no_grad()
def fit_decoder(net: model.VJEPA) -> Tensor:
    """Ridge regression from a token's target representation to its pixels, on training clips."""
    config = net.config
    source = clips.Toy(clips.Shape(240, config.frames, config.resolution, config.fps), limit=None)
    videos = source.clips((0, 0, 0), slice(0, 240), {})
    patches, positions = model.tokenise(videos.to(net.device), config)
    X = with_constant(net.targets(patches, positions)).flatten(0, 1).cpu().double()
    Y = patches.flatten(0, 1).cpu().double()
    return torch.linalg.solve(X.T @ X + torch.eye(X.shape[1]), X.T @ Y).float()


def decode(latents: Tensor, decoder: Tensor, config: model.Config) -> np.ndarray:
    """From the (tokens, D) representations of whole time steps to (T, H, W, 3) frames."""
    cells, side = config.resolution // config.patch, config.patch
    patches = (with_constant(latents) @ decoder).view(-1, cells, cells, TUBELET, side, side, 3)
    frames = patches.permute(0, 3, 1, 4, 2, 5, 6).reshape(-1, cells * side, cells * side, 3)
    mean, std = model.imagenet(frames.device)
    return (frames * std + mean).clamp(0, 255).byte().numpy()


@torch.no_grad()
def watch(net: model.VJEPA, videos: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """The predictions, and the surprise of Eq. S2 at each time step ahead: (videos, time steps)."""
    grid = net.config.grid(videos.shape[1], net.config.resolution)
    patches, positions = model.tokenise(torch.from_numpy(videos).to(net.device), net.config)
    future = masks.future(grid, CONTEXT).to(net.device)
    predictions = net.predict(patches, positions, future, mask_index=0)
    errors = net.distance(predictions, model.take(net.targets(patches, positions), future.target))
    by_step = errors.unflatten(1, (-1, grid.rows * grid.columns)).mean(dim=-1)
    return predictions.cpu(), by_step.cpu().numpy()


def pair_frames(
    net: model.VJEPA, decoder: Tensor, pair: list[ToyVideo], title: str
) -> list[Image.Image]:
    # The model gets the noisy videos. We draw them clean, because noise would strobe.
    filmed = np.stack([video.film(net.config.resolution)[WINDOW] for video in pair])
    clean = toy.render(np.stack([video.bodies[WINDOW] for video in pair]), 200).numpy()
    predictions, curves = watch(net, filmed)
    expected = decode(predictions[1], decoder, net.config)  # in the impossible video
    length = filmed.shape[1]
    times = np.arange(CONTEXT, length, TUBELET) + 1

    figure = Figure(figsize=(8, 4.9), dpi=90, layout="constrained")
    canvas = FigureCanvasAgg(figure)
    figure.suptitle(title, fontsize=13)
    layout: Any = [["possible", "impossible", "expected"], ["curves", "curves", "camera"]]
    plots = figure.subplot_mosaic(layout, height_ratios=[1.6, 1])
    screens = []
    for name, colour, label in [
        *((name, colour, name) for name, colour in COLOURS.items()),
        ("expected", "k", "what the model expects"),
    ]:
        screens.append(plots[name].imshow(clean[0, 0], interpolation="bilinear"))
        plots[name].set_title(label, color=colour)
        plots[name].set_axis_off()
    plots["camera"].imshow(filmed[1, CONTEXT - 1], interpolation="nearest")
    plots["camera"].set(xticks=[], yticks=[], xlabel="a frame as the model gets it")

    plot, top = plots["curves"], 1.15 * curves.max()
    plot.set(xlim=(0, length - 0.5), ylim=(0, top), xticks=[], yticks=[])
    plot.set(xlabel="time", ylabel="surprise")
    plot.spines[["top", "right"]].set_visible(False)
    plot.axvspan(0, CONTEXT - 0.5, color="0.92")
    plot.text(CONTEXT / 2, top / 2, "the model sees this,\nand predicts the rest", ha="center")
    lines = [plot.plot([], [], "o-", color=colour, linewidth=2.5)[0] for colour in COLOURS.values()]

    frames = []
    for time in range(length):
        for video, curve, screen, line in zip(clean, curves, screens, lines):
            screen.set_data(video[time])
            line.set_data(times[times <= time], curve[times <= time])
        waiting = np.full((1, 1, 3), 40, np.uint8)
        screens[2].set_data(expected[time - CONTEXT] if time >= CONTEXT else waiting)
        canvas.draw()
        figure.set_layout_engine("none")  # once is enough, and the frames must not shift
        frame = Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB")
        frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
    return frames


def animate(net: model.VJEPA, pairs: dict[str, list[ToyVideo]], path: Path) -> None:
    """One pair after another, each under its title."""
    if net.config.resolution > 128:
        raise BadInput("only a toy model is animated; name one with --checkpoint")
    decoder = fit_decoder(net)
    frames, milliseconds = [], []
    for title, pair in pairs.items():
        scene = pair_frames(net, decoder, pair, title)
        frames += scene
        milliseconds += [500] + [200] * (len(scene) - 2) + [1500]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    print(f"Wrote {path}")


def write(checkpoint: Path, path: Path) -> None:
    """The README's animation."""
    videos = list(testsets.toy_test(testsets.TOYS["toy"], testsets.TOY_NOISE))
    pairs = {}
    for name, title in README_PAIRS.items():
        pairs[title] = [video for video in videos if video.label["pair"] == name]
    animate(model.load(checkpoint), pairs, path)
