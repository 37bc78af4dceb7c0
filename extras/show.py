"""Show one pair: its frames, both videos' surprise, when and where they differ, and the verdict.

    python -m extras.show --pair gravity/visible/00/A      # of the toy test, with an animation
    python -m extras.show --data intphys --pair O1/01/1    # of a benchmark
    python -m extras.show --data pairs/ --pair ramp        # of your own
    python -m extras.show --animate                        # the README's animation, of three pairs
    python -m extras.show --sheet                          # a pair of each of the toy's conditions

A pair's name is the "pair" of its lines in a scores file. Without --pair, the first is shown.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

import masks
import model
import surprise
from common import checkpoint, cli, devices, plots
from common.cli import BadInput
from data import clips, testsets, toy, toy_events
from data.testsets import Video
from masks import TUBELET

README_PAIRS = {  # each is the test's first pair of its kind, and not a chosen one
    "permanence/occluded/00/A": "Permanence: what goes behind the screen comes out again",
    "continuity/visible/00/A": "Continuity: nothing jumps from place to place",
    "solidity/visible/00/A": "Solidity: nothing passes through a wall",
}
PANELS = ["possible", "impossible", "red: more surprising", "what the model expects"]


def main() -> None:
    args = parse()
    if args.sheet:
        sheet((args.out or Path("figures")) / "conditions.png")
        return

    # The model and the videos are chosen as surprise.py chooses them.
    test = testsets.TestSet(**cli.given(args, *testsets.FLAGS))
    saved = checkpoint.find(args.checkpoint, test.is_toy)
    print(saved, flush=True)
    net = model.load(saved.path)
    net.to(devices.choose_device(args.device, small=net.config.is_toy))
    protocol = surprise.choose_protocol(test.kind, net.config, **test.changes)
    videos = test.videos(protocol)
    folder = args.out or saved.path.parent / "figures"
    all_toy = test.is_toy and net.config.is_toy

    # Only a toy can be animated, because the decoder learns from the toy world.
    if args.animate:
        if not all_toy:
            raise BadInput("--animate needs a toy model and the toy test")
        pairs = {title: find_pair(videos, name) for name, title in README_PAIRS.items()}
        animate(net, pairs, folder / "surprise.gif")
        return

    # Score the two videos, and draw them as surprise.py draws pairs of your own.
    pair = find_pair(videos, args.pair)
    lines = []
    for video, line in zip(pair, surprise.score_videos(net, pair, protocol, net.device)):
        if isinstance(line, BadInput):
            raise line
        lines.append(video.label | line)

    # Each set of flags has a folder, so that one figure does not replace another.
    folder /= test.file_name(*saved.words).removesuffix(".jsonl")
    path = surprise.draw(lines, folder, net, pair, protocol)
    print(f"The verdict is {surprise.verdict(lines)}. Wrote {path}")
    if all_toy:
        animate(net, {lines[0]["pair"]: pair}, path.with_suffix(".gif"))


def find_pair(videos: list[Video], name: str | None) -> list[Video]:
    """The possible video, and then the impossible one."""
    names = [video.label["pair"] for video in videos if "pair" in video.label]
    if not names:
        raise BadInput("--data has no pairs; surprise.py draws videos that stand alone")

    name = name or names[0]
    if name not in names:
        raise BadInput(f"--data has no pair named {name}; its first is {names[0]}")

    pair = [video for video in videos if video.label.get("pair") == name]
    return sorted(pair, key=lambda video: not video.label["possible"])


def sheet(path: Path) -> None:
    """The first pair of every condition, without noise."""
    title = "Time runs from left to right. The upper video is possible, the lower is not."
    with plots.drawing(path, title) as figure:
        for number, (name, occluded) in enumerate(toy_events.CONDITIONS, start=1):
            scenes = toy_events.quadruplets(
                testsets.TOYS["toy"], testsets.TOY_SCENES, name, occluded
            )
            frames = toy.render(scenes[0, :2, 4:17:3], 64)  # (2, times, H, W, 3)
            frames = F.pad(frames, (0, 0, 2, 2, 2, 2), value=255)  # a white border

            # One picture holds them all: a row for each video, and a column for each time.
            plot = figure.add_subplot(4, 4, number)
            plot.imshow(frames.transpose(1, 2).flatten(2, 3).flatten(0, 1).numpy())
            plot.set_title(f"{name}, occluded" if occluded else name)
            plot.set_axis_off()
    print(f"Wrote {path}")


# --------------------------------------------------------------------------------------------------
# What the model expects
#
# It predicts representations, which no one can look at. So a decoder turns them back into pixels.
# It is for our eyes only, and is no part of training or of any score.

WINDOW = slice(2, 18)  # the frames of a toy video that are shown
FRAMES = 16  # in that window
CONTEXT = 8  # how many of them the model may see: all that come before the splice


def fit_decoder(net: model.VJEPA) -> Tensor:
    """Ridge regression from a token's target representation to its pixels, on training clips."""
    source = clips.Toy(clips.Shape(240, FRAMES, net.config.resolution, net.config.fps), limit=None)
    patches, positions = model.tokenise(source.clips((0, 0, 0), slice(0, 240), {}), net.config)

    # A row for each token. The penalty is needed, since normalised targets have no full rank.
    X = net.targets(patches, positions).flatten(0, 1).double()
    Y = patches.flatten(0, 1).double()
    return torch.linalg.solve(X.T @ X + torch.eye(X.shape[1]), X.T @ Y).float()


@torch.no_grad()
def expectation(net: model.VJEPA, clip: Tensor, decoder: Tensor) -> Tensor:
    """The (T, H, W, 3) frames that the model expects after the clip's context."""
    side, patch = net.config.resolution, net.config.patch
    grid = net.config.grid(FRAMES, side)
    patches, positions = model.tokenise(clip[None], net.config)
    prediction = net.predict(patches, positions, masks.future(grid, CONTEXT), mask_index=0)

    # Undo what `tokenise` does.
    pixels = (prediction @ decoder).view(-1, grid.rows, grid.columns, TUBELET, patch, patch, 3)
    frames = pixels.permute(0, 3, 1, 4, 2, 5, 6).reshape(-1, side, side, 3)
    return (frames * model.STD + model.MEAN).clamp(0, 255).byte()


# --------------------------------------------------------------------------------------------------
# The animation


def animate(net: model.VJEPA, pairs: dict[str, list[Video]], path: Path) -> None:
    """One pair after another, each under its title."""
    decoder = fit_decoder(net.cpu())  # a toy needs no more
    pictures: list[Image.Image] = []
    for title, pair in pairs.items():
        pictures += play(net, decoder, [video.source for video in pair], title)

    # Five frames a second, and a pause at the end of each pair.
    milliseconds = ([200] * (FRAMES - 1) + [1500]) * len(pairs)
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures[0].save(path, append_images=pictures[1:], duration=milliseconds, loop=0, save_all=True)
    print(f"Wrote {path}")


def play(net: model.VJEPA, decoder: Tensor, films: list[Any], title: str) -> Iterator[Image.Image]:
    """The animation's pictures of one pair."""
    # The model gets the noisy videos. We draw them clean, because noise would strobe.
    noisy = [film.pixels(net.config.resolution)[WINDOW] for film in films]
    clean = toy.render(np.stack([film.bodies[WINDOW] for film in films]), 200).numpy()

    # A map's mean over one time step says when the model is surprised. The difference between the
    # two maps says where, since it cancels what is hard to predict in both videos.
    maps = np.stack([surprise.surprise_map(net, clip, CONTEXT) for clip in noisy])
    curves = maps.mean(axis=(2, 3))  # (2, time steps ahead)
    tints = plots.tints(maps[1] - maps[0])  # (time steps ahead, rows, columns, 4)
    expected = expectation(net, noisy[1], decoder).numpy()

    # Four screens in a row, which begin black.
    figure = Figure((9, 4.6), dpi=90, layout="constrained")
    canvas = FigureCanvasAgg(figure)
    figure.suptitle(title)
    *panels, plot = figure.subplot_mosaic("ABCD;EEEE", height_ratios=[3, 2]).values()
    screens = []
    for panel, label in zip(panels, PANELS):
        panel.set(title=label, xticks=[], yticks=[])
        screens.append(panel.imshow(0 * clean[0, 0], interpolation="bilinear"))
    heat = panels[2].imshow(0 * tints[0], extent=screens[2].get_extent())

    # Under them, the two curves.
    plot.set(xlim=(0, FRAMES), ylim=(0, 1.15 * curves.max()), xlabel="frame", ylabel="surprise")
    plot.axvspan(0, CONTEXT - 0.5, color="0.92")
    lines = plot.plot([], "C0o-", [], "C3o-")
    plot.legend(["the context, which the model sees", *PANELS[:2]], loc="center left")

    # Changing what is on the figure is much faster than making a new one for each frame.
    for time in range(FRAMES):
        for screen, video in zip(screens, [*clean, clean[1]]):
            screen.set_data(video[time])

        # The model predicts only what follows the context, in time steps of two frames.
        if time >= CONTEXT:
            step = (time - CONTEXT) // TUBELET
            heat.set_data(tints[step])
            screens[3].set_data(expected[time - CONTEXT])
            for line, curve in zip(lines, curves):
                line.set_data(range(CONTEXT, time + 1, TUBELET), curve[: step + 1])

        canvas.draw()
        figure.set_layout_engine("none")  # once is enough, and the pictures must not shift
        yield Image.fromarray(np.array(canvas.buffer_rgba())).quantize()


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    testsets.add_flags(parser)
    add = parser.add_argument
    add("--pair", help="its name (default: the first)")
    add("--animate", action="store_true", help="draw three toy pairs, as surprise.gif")
    add("--sheet", action="store_true", help="draw all the toy's conditions, as conditions.png")
    add("--checkpoint", type=Path, help="default: as for surprise.py")
    add("--out", type=Path, help="a folder (default: figures/ beside the checkpoint)")
    devices.add_device_flag(parser)
    return parser.parse_args()


if __name__ == "__main__":
    cli.run(main)
