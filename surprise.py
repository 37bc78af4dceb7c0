"""Measure surprise: how wrong a model is about what happens next. Checkpoint and videos in, scores out.

    python surprise.py                       # the toy model, on the toy test
    python surprise.py --data intphys        # or intphys-test, grasp, inflevel, intphys2
    python surprise.py --data a.mp4 frames/  # your own videos: files, folders of images, or episodes (.h5)
    python surprise.py --data pairs/         # your own pairs: pairs/[GROUP/]{possible,impossible}/NAME

A window slides along each video. The model sees its first frames, the context, and predicts the rest.
Stop it whenever you like: the same command goes on. Under torchrun the processes share the scenes.
"""

import argparse
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import masks
import model
from common import cli, distributed
from common.cli import BadInput
from common.scores import Line
from data import datasets, naming, scoring
from data.footage import Frame, Protocol, Video, ahead
from data.report import report


class Window(NamedTuple):
    video: Video
    start: int  # in kept frames
    frames: tuple[Frame, ...]

    def content(self, count: int | None = None) -> bytes:
        """The same for any two windows whose first `count` frames have the same pixels."""
        return b"".join(frame.digest for frame in self.frames[:count])


Measure = Callable[[list[Window], tuple[int, ...]], Tensor]  # windows and contexts to (contexts, B)


@torch.inference_mode()
def surprise(
    net: model.VJEPA, dtype: torch.dtype, batch: list[Window], contexts: tuple[int, ...]
) -> Tensor:
    """S2: the training loss, with a mask that shows a window's first frames and hides the rest."""
    clips = pixels(batch).to(net.device)
    grid = net.config.grid(frames=clips.shape[1], resolution=clips.shape[2])
    patches, where = model.tokenise(clips, net.config)
    errors = []
    with torch.autocast(net.device.type, dtype, enabled=dtype != torch.float32):
        targets = net.targets(patches, where)  # once, for all contexts
        for context in contexts:
            future = masks.future(grid, context).to(net.device)
            distinct, copies = distinct_pasts(batch, context)
            predictions = net.predict(patches[distinct], where, future, mask_index=0)[copies]
            errors.append(net.distance(predictions, model.take(targets, future.hidden)).mean(dim=1))
    return torch.stack(errors)


def distinct_pasts(batch: list[Window], context: int) -> tuple[list[int], list[int]]:
    """One window for each past, and which of those each window copies.

    The videos of a pair are the same until they part, and the same past has the same prediction.
    """
    pasts = [window.content(context) for window in batch]
    distinct = list(dict.fromkeys(pasts))
    return [pasts.index(past) for past in distinct], [distinct.index(past) for past in pasts]


def copy_surprise(batch: list[Window], contexts: tuple[int, ...]) -> Tensor:
    """A control with no model: expect the last frame seen to stay, and compare pixels from 0 to 1."""
    clips = pixels(batch).flatten(2) / 255
    return torch.stack([(clips[:, c:] - clips[:, c - 1 : c]).abs().mean((1, 2)) for c in contexts])


def pixels(batch: list[Window]) -> Tensor:
    frames = torch.stack([frame.pixels for window in batch for frame in window.frames])
    return frames.unflatten(0, (len(batch), -1))  # (B, T, H, W, 3)


def windows(video: Video, protocol: Protocol) -> Iterator[Window]:
    """Slide a window along a video. Only the window's own frames are held."""
    recent: deque[Frame] = deque(maxlen=protocol.window)
    count = 0
    for count, frame in enumerate(video.frames(protocol), 1):
        recent.append(frame)
        start = count - protocol.window
        if start >= 0 and start % protocol.stride == 0:
            yield Window(video, start, tuple(recent))
    if count < protocol.window:
        cause = f"gives {count} frames, fewer than one window of {protocol.window}"
        raise BadInput(f"{video}: {cause}; use a longer video, or a smaller --skip or --window")


def score(
    measure: Measure,
    protocol: Protocol,
    size: int,
    videos: list[Video],
    progress: Callable[[str], None],
) -> list[Line]:
    """Each video's surprise curves. A window that occurs twice, anywhere in them, is measured once."""
    visited: dict[Video, list[tuple[int, list[float], bytes]]] = {video: [] for video in videos}
    errors_of: dict[bytes, list[float]] = {}  # by a window's content

    def batches() -> Iterator[list[Window]]:
        """`size` new windows at a time. A scene's videos go in step, so that shared pasts meet."""
        batch: list[Window] = []
        for _, scene in itertools.groupby(videos, lambda video: video.label["scene"]):
            for moment in itertools.zip_longest(*(windows(video, protocol) for video in scene)):
                for window in filter(None, moment):
                    span = [round(window.frames[i].time, 3) for i in (0, -1)]
                    visited[window.video].append((window.start, span, window.content()))
                    if window.content() not in errors_of:
                        errors_of[window.content()] = []  # the loop below fills it in
                        batch.append(window)
                if len(batch) >= size:
                    yield batch
                    batch = []
        if batch:
            yield batch

    for batch in ahead(batches()):
        progress(f"window at frame {batch[0].start}")
        for window, errors in zip(batch, measure(batch, protocol.contexts).T.tolist()):
            errors_of[window.content()] = errors

    lines = []
    for video in videos:
        starts, spans, contents = zip(*visited[video])
        curves = list(zip(*(errors_of[content] for content in contents)))  # [context][window]
        lines.append(
            dict(contexts=list(protocol.contexts), starts=starts, spans=spans, surprise=curves)
        )
    return lines


def safe_dtype(device: torch.device) -> torch.dtype:
    """Never bfloat16: it would round away the difference between the two videos of a pair."""
    return torch.float16 if device.type == "cuda" else torch.float32


def batch_size(grid: masks.Grid, device: torch.device) -> int:
    """Enough windows to keep the device busy."""
    return max(1, (32_768 if device.type == "cuda" else 2048) // grid.size)


def main() -> None:
    args = parse()
    path = naming.checkpoint(args.checkpoint, toy=datasets.named(args) in datasets.TOYS)
    net, saved = model.load(path)
    name, words = (
        str(path.parent if path.name == "checkpoint.pt" else path),
        naming.weights(path, saved),
    )
    if args.untrained is not None:
        torch.manual_seed(args.untrained)
        net, name, words = (
            model.VJEPA(net.config),
            "untrained",
            [*words, f"untrained{args.untrained}"],
        )
    elif args.copy:
        name, words = "copy", [*words, "copy"]
    weights = "copy" if args.copy else model.fingerprint(net)

    protocol = datasets.protocol(args, net.config.resolution, net.config.fps, net.config.patch)
    device, videos = distributed.join(), datasets.videos(args)
    out = args.out or path.parent / naming.scores(args, videos, *words, args.dtype)
    distributed.say(f"Scoring {cli.counted(len(videos), 'video')} with {name} ({path}), into {out}")

    dtype = getattr(torch, args.dtype) if args.dtype else safe_dtype(device)
    measure = copy_surprise if args.copy else partial(surprise, net.to(device), dtype)
    size = batch_size(net.config.grid(protocol.window, protocol.resolution), device)
    settings = {
        "weights": weights,
        "dtype": str(dtype),
        "data": datasets.named(args),
        **asdict(protocol),
    }
    scorer = partial(score, measure, protocol, size)
    report(
        out, videos, scoring.fill(out, videos, name, settings, scorer, together=max(1, size // 2))
    )


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    datasets.add_flags(parser)
    add = parser.add_argument
    add("--checkpoint", type=Path, help="default: runs/toy for toy data, else the newest in runs/")
    add("--out", type=Path, help="the scores file (default: beside the checkpoint)")
    add(
        "--dtype", choices=["float32", "float16", "bfloat16"], help="default: float32; CUDA float16"
    )
    add = parser.add_argument_group("the controls").add_mutually_exclusive_group().add_argument
    add("--untrained", type=cli.whole(0), metavar="SEED", help="same architecture, fresh weights")
    add("--copy", action="store_true", help="no model: repeat the last frame seen")
    return parser.parse_args()


if __name__ == "__main__":
    cli.run(main)
