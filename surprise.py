"""Measure surprise: how wrong a model is about what happens next. Checkpoint and videos in, scores out.

    python surprise.py                       # the toy model, on the toy test
    python surprise.py --data intphys        # or intphys-test, grasp, inflevel, intphys2
    python surprise.py --data a.mp4 frames/  # your own videos: files, or folders of images
    python surprise.py --data pairs/         # your own pairs: pairs/[GROUP/]{possible,impossible}/NAME

Stop it whenever you like: the same command goes on. Under torchrun the processes share the scenes.
"""

import argparse
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import data
import masks
import model
from data import BadInput, datasets, ranks, scoring
from data.footage import Protocol, Video
from data.report import report
from data.scores import Line

Measure = Callable[[Tensor, tuple[int, ...]], Tensor]  # (B, T, H, W, 3) and contexts to (contexts, B)


@torch.inference_mode()
def surprise(net: model.VJEPA, dtype: torch.dtype, clips: Tensor, contexts: tuple[int, ...]) -> Tensor:
    """S2: the training loss, with a mask that shows the first frames and hides the rest."""
    device = net.predictor.mask_tokens.device
    grid = net.config.grid(frames=clips.shape[1], resolution=clips.shape[2])
    futures = [masks.future(grid, context).to(device) for context in contexts]
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        errors, _ = net(clips.to(device), futures, token=0)
    return errors


def copy_surprise(clips: Tensor, contexts: tuple[int, ...]) -> Tensor:
    """A control with no model: expect the last frame seen to stay, and compare pixels from 0 to 1."""
    clips = clips.flatten(2) / 255
    return torch.stack([(clips[:, c:] - clips[:, c - 1 : c]).abs().mean((1, 2)) for c in contexts])


def windows(video: Video, protocol: Protocol) -> Iterator[tuple[int, list[float], Tensor]]:
    """Slide a window along a video: its start, its first and last times, and its frames."""
    recent: deque[tuple[float, Tensor]] = deque(maxlen=protocol.window)
    count = 0
    for count, timed_frame in enumerate(video.frames(protocol), 1):
        recent.append(timed_frame)
        start = count - protocol.window
        if start >= 0 and start % protocol.stride == 0:
            times, frames = zip(*recent)
            yield start, [round(times[0], 3), round(times[-1], 3)], torch.stack(frames)
    if count < protocol.window:
        cause = f"gives {count} frames, fewer than one window of {protocol.window}"
        raise BadInput(f"{video}: {cause}; use a longer video, or a smaller --skip or --window")


def score(
    measure: Measure, protocol: Protocol, batch: int, videos: list[Video], progress: Callable[[str], None]
) -> list[Line]:
    """The surprise curves of a scene's videos. Only one batch of windows is held at a time."""
    contexts = protocol.contexts
    lines: list[Line] = [
        {"contexts": list(contexts), "starts": [], "spans": [], "surprise": [[] for _ in contexts]}
        for _ in videos
    ]
    stream = ((i, *window) for i, video in enumerate(videos) for window in windows(video, protocol))
    while taken := list(itertools.islice(stream, batch)):
        owners, starts, spans, clips = zip(*taken)
        progress(f"window at frame {starts[0]}")
        errors = measure(torch.stack(clips), contexts)
        if not errors.isfinite().all():
            way_out = "try --dtype float32, or another checkpoint"
            raise BadInput(f"{videos[owners[0]]}: its surprise is not a finite number; {way_out}")
        for i, start, span, values in zip(owners, starts, spans, errors.T.tolist()):
            lines[i]["starts"].append(start)
            lines[i]["spans"].append(span)
            for curve, value in zip(lines[i]["surprise"], values):
                curve.append(value)
    return lines


def default_checkpoint(toy: bool) -> Path:
    """The toy model for the toy test. For anything else, the newest model that is not a toy."""
    if toy:
        return Path("runs/toy/checkpoint.pt")
    for path in sorted(Path("runs").glob("**/checkpoint.pt"), key=lambda p: -p.stat().st_mtime):
        if not model.load(path)[0].config.is_toy:
            return path
    raise BadInput(
        "runs/ has no checkpoint for real video. Train one with `torchrun train.py --size L --data "
        "VIDEOS`, convert one with `python -m extras.convert facebook/vjepa2-vitl-fpc64-256`, "
        "or name one with --checkpoint"
    )


def names(args: argparse.Namespace, path: Path, checkpoint: Line) -> tuple[str, list[str]]:
    """What to call the model, and the words that keep its scores file apart from others."""
    words = [] if path.name == "checkpoint.pt" else [path.stem]
    if args.copy:
        return "copy", [*words, "copy"]
    if args.untrained is not None:
        return "untrained", [*words, f"untrained{args.untrained}"]
    name = str(path if words else path.parent)
    unfinished = checkpoint.get("step") != checkpoint.get("settings", {}).get("steps")
    return name, [*words, f"step{checkpoint['step']}"] if unfinished else words


def main() -> None:
    args = parse()
    path = args.checkpoint or default_checkpoint(toy=datasets.named(args) in datasets.TOYS)
    path = path / "checkpoint.pt" if path.is_dir() else path
    net, checkpoint = model.load(path)
    if args.untrained is not None:
        torch.manual_seed(args.untrained)
        net = model.VJEPA(net.config)
    weights = "copy" if args.copy else model.fingerprint(net)

    protocol = datasets.protocol(args, net.config)
    device = ranks.join(patience=timedelta(days=1))  # another process may be downloading
    videos = datasets.videos(args)
    name, words = names(args, path, checkpoint)
    out = args.out or path.parent / scoring.default_name(args, videos, *words, args.dtype)
    ranks.say(f"Scoring {data.counted(len(videos), 'video')} with {name} ({path}), into {out}")

    # Never bfloat16 by default: it would round away the difference between the two videos of a pair.
    dtype = args.dtype or ("float16" if device.type == "cuda" else "float32")
    measure = copy_surprise if args.copy else partial(surprise, net.to(device), getattr(torch, dtype))
    tokens = net.config.grid(protocol.window, protocol.resolution).size
    batch = max(1, (32_768 if device.type == "cuda" else 2048) // tokens)  # windows at a time

    settings = {"weights": weights, "dtype": dtype, "data": datasets.named(args), **asdict(protocol)}
    lines = scoring.fill(out, videos, name, settings, partial(score, measure, protocol, batch))
    if ranks.FIRST:
        report(out, videos, lines, protocol)


def parse() -> argparse.Namespace:
    parser = data.Parser(__doc__)
    datasets.add_flags(parser)
    add = parser.add_argument
    add("--checkpoint", type=Path, help="default: runs/toy for toy data, else the newest in runs/")
    add("--out", type=Path, help="the scores file (default: beside the checkpoint)")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: float32; CUDA float16")
    add = parser.add_argument_group("the controls").add_mutually_exclusive_group().add_argument
    add("--untrained", type=data.whole(0), metavar="SEED", help="same architecture, fresh weights")
    add("--copy", action="store_true", help="no model: repeat the last frame seen")
    return parser.parse_args()


if __name__ == "__main__":
    data.run(main)
