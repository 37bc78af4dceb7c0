"""Show one pair: its frames, the surprise of both videos on one axis, and the model's verdict.

    python -m extras.show --pair gravity/visible/00/A      # of the toy test, with an animation
    python -m extras.show --data intphys --pair O1/01/1    # of a benchmark
    python -m extras.show --data pairs/ --pair ramp        # of your own
    python -m extras.show --sheet                          # a pair of each of the toy's conditions

A pair's name is the "pair" of its lines in a scores file. Without --pair, the first is shown.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import torch

import model
import surprise
from common import checkpoint, cli, devices, files, plots, report
from common.cli import BadInput
from common.scores import Pair
from data import testsets, toy, toy_events
from data.footage import ToyVideo, Video
from extras import animation


def find_pair(videos: list[Video], name: str | None, data: str) -> list[Video]:
    """The possible video, and then the impossible one."""
    names = [video.label["pair"] for video in videos if "pair" in video.label]
    if not names:
        raise BadInput(f"{data}: has no pairs; surprise.py draws videos that stand alone")
    if name and name not in names:
        raise BadInput(f"{data}: has no pair named {name}; its first is {names[0]}")
    pair = [video for video in videos if video.label.get("pair") == (name or names[0])]
    return sorted(pair, key=lambda video: not video.label["possible"])


def show(args: argparse.Namespace) -> None:
    test = testsets.TestSet(**cli.given(args, *testsets.FLAGS))
    saved = checkpoint.find(args.checkpoint, test.is_toy)
    net = model.load(saved.path)
    device = devices.choose_device(args.device, small=net.config.is_toy)
    protocol = test.protocol(net.config.resolution, net.config.fps, net.config.patch)
    videos = find_pair(test.videos(protocol), args.pair, " ".join(test.words))
    name = videos[0].label["pair"]
    print(f"{saved}\nScoring the pair {name} on {device}", flush=True)

    measure = partial(surprise.fast_surprise, net.to(device))
    curves = surprise.score_videos(measure, protocol, batch_size=1, videos=videos)
    pair = Pair(*(video.label | line for video, line in zip(videos, curves)))
    possible, impossible = (surprise.avg_and_max(line["surprise"])[0] for line in pair)

    folder = args.out or saved.path.parent / "figures"
    folder.mkdir(parents=True, exist_ok=True)
    stem = test.file_name(*saved.words, files.plain(name)[-80:]).removesuffix(".jsonl")
    report.draw_pair(pair, possible, impossible, report.stills_of(videos), folder / f"{stem}.png")
    print(f"The verdict is {report.verdict(possible, impossible)}. Wrote {folder / stem}.png")
    toy_videos = [video for video in videos if isinstance(video, ToyVideo)]
    if toy_videos and net.config.is_toy:
        animation.animate(net, {name: toy_videos}, folder / f"{stem}.gif")


def sheet(path: Path) -> None:
    """The first pair of every condition, without noise: the possible video above the impossible."""
    times = [4, 7, 10, 13, 16]
    figure = plots.canvas(*plots.SLIDE)
    rows = math.ceil(len(toy_events.CONDITIONS) / 4)
    for number, (name, occluded) in enumerate(toy_events.CONDITIONS, start=1):
        plot = figure.add_subplot(rows, 4, number)
        scene = toy_events.quadruplets(testsets.TOYS["toy"], testsets.TOY_SCENES, name, occluded)[0]
        frames = toy.render(scene[:2, times], 64)  # (2, times, H, W, 3)
        frames = torch.nn.functional.pad(frames, (0, 0, 2, 2, 2, 2), value=255)
        plot.imshow(frames.transpose(1, 2).flatten(2, 3).flatten(0, 1))
        plot.set_title(f"{name}, occluded" if occluded else name, fontsize=11)
        plot.set_axis_off()
    figure.suptitle("Time runs from left to right. The upper video is possible, the lower is not.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Wrote {path}")


def main() -> None:
    parser = cli.Parser(__doc__)
    testsets.add_flags(parser)
    add = parser.add_argument
    add("--pair", help="its name (default: the first)")
    add("--sheet", action="store_true", help="draw all the toy's conditions, as conditions.png")
    add("--checkpoint", type=Path, help="default: as for surprise.py")
    add("--out", type=Path, help="a folder (default: figures/ beside the checkpoint)")
    devices.add_device_flag(parser)
    args = parser.parse_args()
    if args.sheet:
        sheet((args.out or Path("figures")) / "conditions.png")
    else:
        show(args)


if __name__ == "__main__":
    cli.run(main)
