"""Time peekaboo against its peers: in turn, on the same input and weights, at the same precision.

    python -m extras.bench video quadruplet train --official ../vjepa2    # your checkout of that code
    python -m extras.bench load --video some.mp4

Each contender has a process of its own, so its peak memory is its own. If results differ, that is an error.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.random import default_rng
from PIL import Image
from torch import Tensor
from tqdm import trange

import masks
import model
import surprise
import train
from common import cli, distributed, tables
from common.cli import BadInput
from data import clips, own
from data.benchmarks import SHORT
from data.footage import Protocol
from extras import peers

Job = Callable[
    [int], tuple[Tensor, int]
]  # from a round's number to its results, and how many units they are
UNITS = {"video": "window", "quadruplet": "window", "train": "clip", "load": "clip"}
TOLERANCE = {"video": 1e-4, "quadruplet": 1e-4, "train": 1e-2, "load": 0.05}
mine: dict[str, Any] = {}  # in a contender's process: its job, and the arithmetic that it has done


def prepare(work: str, args: argparse.Namespace) -> None:
    """Random weights, in each contender's format, and videos of noise: no frame repeats by accident."""
    if work != "load":
        peers.write_weights(model.SIZES[args.size], args.resolution, args.folder)
    a, b = default_rng(0).integers(
        256, size=(2, 49, args.resolution, args.resolution, 3), dtype=np.uint8
    )
    videos = {"video": [a[:16]], "quadruplet": [a, np.r_[a[:25], b[25:]], b, np.r_[b[:25], a[25:]]]}
    for i, frames in enumerate(videos.get(work, [])):
        (args.folder / f"video{i}").mkdir()
        for j, frame in enumerate(frames):
            Image.fromarray(frame).save(args.folder / f"video{i}/{j}.png")


def scoring(who: str, args: argparse.Namespace, device: torch.device) -> Job:
    """A peer's loop costs the same for every window, so it is timed on one of them in each round."""
    protocol, dtype = (
        Protocol(1, 16, SHORT, args.stride, args.resolution),
        surprise.safe_dtype(device),
    )
    videos = own.videos(sorted(args.folder.glob("video?")))
    for video in videos:
        video.label["scene"] = "one scene"
    if who == "peekaboo":
        net = load_counted(args.folder).to(device)
        measure = partial(surprise.surprise, net, dtype)
        size = surprise.batch_size(net.config.grid(16, args.resolution), device)

        def ours(turn: int) -> tuple[Tensor, int]:
            lines = surprise.score(measure, protocol, size, videos, lambda text: None)
            errors = torch.cat([torch.tensor(line["surprise"]).T for line in lines])
            return errors[(7 + turn) % len(errors)], len(errors)

        return ours
    peer = peers.MODELS[who](args).to(device)
    windows = [window for video in videos for window in surprise.windows(video, protocol)]

    def theirs(turn: int) -> tuple[Tensor, int]:
        window = windows[(7 + turn) % len(windows)]
        return peers.surprise(peer, dtype, surprise.pixels([window]).to(device)), 1

    return theirs


def training(who: str, args: argparse.Namespace, device: torch.device) -> Job:
    """Whole steps, with the optimiser and the EMA, and with new block masks each time."""
    side, dtype = args.resolution, train.best_dtype(device)
    noise = default_rng(0).integers(256, size=(args.batch, 16, side, side, 3), dtype=np.uint8)

    def batch(turn: int) -> clips.Batch:
        drawn = masks.draw("block", masks.Grid(8, side // 16, side // 16), default_rng(turn))
        drawn = [masks.Mask(*(part[: args.batch].clone() for part in mask)) for mask in drawn]
        return clips.Batch(torch.from_numpy(noise), drawn, {})

    if who != "peekaboo":
        step = peers.trainer(peers.MODELS[who](args).to(device), dtype)
        return lambda turn: (step(*batch(turn).to(device)), args.batch)
    net, losses = load_counted(args.folder).to(device), []
    train.compile_blocks(net)
    run: Any = SimpleNamespace(net=net, optimizers=train.optimizers_for(net, train.PAPER), step=0)
    run.stop_if_needed = run.watch = lambda *_: None
    run.finish_step = lambda loss, **_: losses.append(loss)

    def ours(turn: int) -> tuple[Tensor, int]:
        loader: Any = type("Loader", (), {"per_step": 1, "__next__": lambda _: batch(turn)})()
        train.train(run, replace(train.PAPER, steps=1), loader, device, dtype)
        return losses[-1], args.batch

    return ours


def loading(who: str, args: argparse.Namespace, device: torch.device) -> Job:
    """Timed in seconds of one core. The same seeds give both sides the same moments, crops and mirrors."""
    torch.set_num_threads(1)
    ours = clips.Videos(model.SIZES["L"], [args.video], 1, 1)
    clip = ours.clip if who == "peekaboo" else peers.decord_clip

    def job(turn: int) -> tuple[Tensor, int]:
        drawn = [clip(args.video, default_rng([turn, i])) for i in range(20)]
        last = (
            model.normalise(drawn[-1]) if who == "peekaboo" else drawn[-1]
        )  # ours leaves it to the device
        return last.view(16, 2, 112, 2, 112, 3).mean(dim=(2, 4)), len(drawn)

    return job


def load_counted(folder: Path) -> model.VJEPA:
    """Our model, made to count the arithmetic of its blocks' matrices and attention."""

    def count(body: Any, inputs: tuple[Tensor, ...]) -> None:
        B, N, width = inputs[0].shape
        weights = sum(p.numel() for p in body.parameters() if p.ndim == 2)
        passes = 3 if torch.is_grad_enabled() else 1  # a backward pass is twice the forward
        mine["flop"] += passes * B * N * (2 * weights + 4 * N * width * len(body.blocks))

    net, _ = model.load(folder / "checkpoint.pt")
    for part in model.PARTS:
        getattr(net, part).body.register_forward_pre_hook(count)
    return net


def play(work: str, who: str, args: argparse.Namespace, turn: int) -> dict[str, Any]:
    device = distributed.join()
    if "job" not in mine:
        mine["job"] = {"train": training, "load": loading}.get(work, scoring)(who, args, device)
    clock = (
        time.process_time if work == "load" else time.perf_counter
    )  # decord spreads over the cores
    mine["flop"], start = 0, clock()
    result, units = mine["job"](turn)
    result, seconds = result.detach().cpu().numpy(), clock() - start  # the copy waits for a GPU
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    memory = (
        torch.cuda.max_memory_allocated() if device.type == "cuda" and work != "load" else memory
    )
    return {
        "result": result,
        "seconds": seconds / units,
        "rate": mine["flop"] / seconds,
        "memory": memory,
    }


@torch.inference_mode()
def matrix_rate(work: str) -> float:
    """The most FLOP a second that a large product reaches here, by either of torch's ways."""
    device = distributed.join()
    dtype = train.best_dtype(device) if work == "train" else surprise.safe_dtype(device)
    side = 2048 if device.type == "cpu" else 8192
    layer, x = (
        model.Linear(side, side, 0.02).to(device, dtype),
        torch.randn(side, side).to(device, dtype),
    )
    seconds = []
    for product in [layer.forward, x.mm] * 10:
        start = time.perf_counter()
        product(x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def contest(work: str, args: argparse.Namespace) -> None:
    rivals = {"train": ["official"], "load": ["decord"]}.get(work, ["official", "transformers"])
    names = ["peekaboo", *(name for name in rivals if name != "official" or args.official)]
    warmup = 3 if work == "train" else int(work == "load" or torch.accelerator.is_available())
    with ExitStack() as stack:
        args.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spawn = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
        with spawn() as helper:
            helper.submit(prepare, work, args).result()
            limit = helper.submit(matrix_rate, work).result()
        processes = {name: stack.enter_context(spawn()) for name in names}
        rounds = [
            {name: processes[name].submit(play, work, name, args, turn).result() for name in names}
            for turn in trange(warmup + args.rounds, desc=work, unit="round")
        ]

    def median(name: str, key: str) -> float:
        return statistics.median(one[name][key] for one in rounds[warmup:])

    rows, ours = [], median("peekaboo", "seconds")
    for name in names:
        gap = max(np.abs(one[name]["result"] - one["peekaboo"]["result"]).mean() for one in rounds)
        if not gap < TOLERANCE[work] * (10 if torch.cuda.is_available() else 1):
            raise BadInput(
                f"{work}: {name}'s results differ from ours by {gap:.2g}, so times mean nothing"
            )
        seconds, rate = median(name, "seconds"), median(name, "rate")
        share = f"{rate / limit:.0%} of {limit / 1e9:,.0f} GFLOP/s" if rate else ""
        memory = f"{rounds[-1][name]['memory'] / 1e9:.1f}"
        rows.append([name, f"{seconds:.3g}", f"{seconds / ours:.2f}", memory, f"{gap:.1g}", share])
    head = [work, f"s a {UNITS[work]}", "ratio", "peak GB", "difference", "matrix rate"]
    print(tables.table(head, rows), flush=True)


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("work", nargs="+", choices=UNITS)
    add("--official", type=Path, help="a checkout of github.com/facebookresearch/vjepa2")
    add("--video", type=Path, help="a file of a steady frame rate, to load clips from")
    add("--size", choices=["B", "L", "H"], help="default: L, but B to train on a CPU")
    add("--resolution", type=int, choices=range(32, 385, 16), default=224, metavar="PIXELS")
    add("--stride", type=cli.whole(1), default=2, help="between a quadruplet's windows")
    add(
        "--batch",
        type=cli.whole(1, 24),
        help="clips in a training step (default: 2, or 8 on a GPU)",
    )
    add("--rounds", type=cli.whole(1), default=3)
    args = parser.parse_args()
    if args.official and not (args.official / "src/models/predictor.py").exists():
        raise BadInput(f"{args.official}: not a checkout of vjepa2; give its top folder")
    if ("train" in args.work and not args.official) or ("load" in args.work and not args.video):
        parser.error("train needs --official, and load needs --video")
    gpu, size = torch.accelerator.is_available(), args.size
    args.batch = args.batch or (8 if gpu else 2)
    for work in args.work:
        args.size = size or ("B" if work == "train" and not gpu else "L")
        contest(work, args)


if __name__ == "__main__":
    cli.run(main)
