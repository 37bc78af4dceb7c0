"""Time peekaboo against its peers: in turn, on the same input and weights, at the same precision.

    python -m extras.bench video quadruplet train --official ../vjepa2   # your checkout
    python -m extras.bench load --video some.mp4

Each contender has a process of its own, so its peak memory is its own.
If results differ, that is an error.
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
from functools import partial
from pathlib import Path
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
from common import cli, devices
from common.cli import BadInput
from data import clips, own
from data.benchmarks import SHORT
from data.footage import Protocol, Video
from extras import peers

PEER_BATCH = 2  # windows at a time, as in the official evaluation
Job = Callable[[int], tuple[Tensor, int]]  # a round's number to its results, and their units
UNITS = {"video": "window", "quadruplet": "window", "train": "clip", "load": "clip"}
TOLERANCE = {"video": 1e-4, "quadruplet": 1e-4, "train": 1e-2, "load": 0.05}
mine: dict[str, Any] = {}  # in a contender's process: its job, and the arithmetic that it has done


def prepare(work: str, args: argparse.Namespace) -> None:
    """Random weights in each contender's format, and videos of noise, which never repeats."""
    if work != "load":
        peers.write_weights(model.SIZES[args.size], args.resolution, args.folder)
    side = args.resolution
    noise = default_rng(0).integers(256, size=(214, side, side, 3), dtype=np.uint8)
    a, b = noise[:49], noise[49:98]
    videos = {
        "video": [noise if args.gpu else noise[:18]],  # 100 windows, or 2
        "quadruplet": [a, np.r_[a[:25], b[25:]], b, np.r_[b[:25], a[25:]]],
    }
    for i, frames in enumerate(videos.get(work, [])):
        (args.folder / f"video{i}").mkdir()
        for j, frame in enumerate(frames):
            Image.fromarray(frame).save(args.folder / f"video{i}/{j}.png")


def precision(work: str, device: torch.device) -> torch.dtype:
    """What our commands use by default, and so what every contender gets."""
    if work == "train":
        return devices.training_dtype(None, device)
    return torch.float16 if device.type == "cuda" else torch.float32


def scoring(who: str, args: argparse.Namespace, device: torch.device) -> Job:
    """A peer's loop costs the same for every batch, so it is timed on one of them in each round."""
    protocol = Protocol(1, 16, SHORT, args.stride, args.resolution)
    dtype = precision("video", device)
    folders = sorted(args.folder.glob("video?"))
    videos: list[Video] = [own.single(folder, {"scene": "one"}) for folder in folders]
    windows = [window for video in videos for window in surprise.sliding_windows(video, protocol)]

    def compared(turn: int) -> list[int]:
        return [(7 + PEER_BATCH * turn + i) % len(windows) for i in range(PEER_BATCH)]

    if who == "peekaboo":
        net = load_counted(args.folder).to(device)
        measure = partial(surprise.fast_surprise, net)
        batch_size = surprise.windows_in_a_batch(net.config, protocol, device)

        def ours(turn: int) -> tuple[Tensor, int]:
            with devices.autocast(device, dtype):
                lines = surprise.score_videos(measure, protocol, batch_size, videos)
            errors = torch.cat([torch.tensor(line["surprise"]).T for line in lines])
            return errors[compared(turn)], len(errors)

        return ours
    peer = peers.MODELS[who](args).to(device)

    def theirs(turn: int) -> tuple[Tensor, int]:
        clips = surprise.clips_of([windows[i] for i in compared(turn)], device)
        return peers.surprise(peer, dtype, clips), PEER_BATCH

    return theirs


def training(who: str, args: argparse.Namespace, device: torch.device) -> Job:
    """Whole steps, with the optimiser and the EMA, and with new block masks each time."""
    side, dtype = args.resolution, precision("train", device)
    noise = default_rng(0).integers(256, size=(args.batch, 16, side, side, 3), dtype=np.uint8)

    def batch(turn: int) -> train.MicroBatch:
        drawn = masks.draw("block", masks.Grid(8, side // 16, side // 16), default_rng(turn))
        ours = [mask.select(slice(args.batch)).to(device) for mask in drawn]
        return torch.from_numpy(noise).to(device), ours

    if who != "peekaboo":
        step = peers.trainer(peers.MODELS[who](args).to(device), dtype)
        return lambda turn: (step(*batch(turn)), args.batch)
    net = load_counted(args.folder).to(device)
    if not model.SIZES[args.size].is_toy:  # as in train.py
        train.compile_blocks(net)
    optimizers = train.make_optimizers(net, train.PAPER, dtype)

    def ours(turn: int) -> tuple[Tensor, int]:
        loss, _ = train.train_step(net, optimizers, [batch(turn)], 1, train.PAPER, 0, dtype)
        return torch.tensor(loss), args.batch

    return ours


def loading(who: str, args: argparse.Namespace, device: torch.device) -> Job:
    """Timed in seconds of one core. Both sides get the same moments, crops and mirrors."""
    torch.set_num_threads(1)

    def clip(rng: np.random.Generator) -> Tensor:
        if who == "peekaboo":
            return clips.clip(args.video, 16, model.SIZES["L"].fps, 224, 1, rng)
        return peers.decord_clip(args.video, rng)

    def job(turn: int) -> tuple[Tensor, int]:
        drawn = [clip(default_rng([turn, i])) for i in range(20)]
        # We leave it to the device to normalise.
        last = model.normalise(drawn[-1]) if who == "peekaboo" else drawn[-1]
        return last.view(16, 2, 112, 2, 112, 3).mean(dim=(2, 4)), len(drawn)

    return job


def load_counted(folder: Path) -> model.VJEPA:
    """Our model, made to count the arithmetic of its blocks' matrices and attention."""

    def count(body: Any, inputs: tuple[Tensor, ...]) -> None:
        B, N, width = inputs[0].shape
        weights = sum(p.numel() for p in body.parameters() if p.ndim == 2)
        passes = 3 if torch.is_grad_enabled() else 1  # a backward pass is twice the forward
        mine["flop"] += passes * B * N * (2 * weights + 4 * N * width * len(body.blocks))

    net = model.load(folder)
    for part in model.PARTS:
        getattr(net, part).body.register_forward_pre_hook(count)
    return net


def play(work: str, who: str, args: argparse.Namespace, turn: int) -> dict[str, Any]:
    device = devices.choose_device(args.device, small=False)
    if "job" not in mine:
        mine["job"] = {"train": training, "load": loading}.get(work, scoring)(who, args, device)
    if device.type == "cuda":
        # The peers keep torch's default attention. A first, untimed pass makes its plans for this
        # round's shapes, and takes back the memory that the last contender needed.
        torch.backends.cuda.enable_cudnn_sdp(who != "peekaboo")
        mine["job"](turn)[0].cpu()
    clock = time.process_time if work == "load" else time.perf_counter  # decord uses all cores
    mine["flop"] = 0
    start = clock()
    result, units = mine["job"](turn)
    result = result.detach().cpu().numpy()  # the copy waits for a GPU
    seconds = clock() - start

    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    memory *= 1 if sys.platform == "darwin" else 1024
    if device.type == "cuda" and work != "load":
        memory = torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()  # the next contender needs the room
    rate = mine["flop"] / seconds
    return {"result": result, "seconds": seconds / units, "rate": rate, "memory": memory}


@torch.inference_mode()
def peak_flops(work: str, args: argparse.Namespace) -> float:
    """The most FLOP a second that a large matrix product reaches here."""
    device = devices.choose_device(args.device, small=False)
    side = 2048 if device.type == "cpu" else 8192
    x = torch.randn(side, side).to(device, precision(work, device))
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        with devices.fastest_products(device):
            torch.nn.functional.linear(x, x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def contest(work: str, args: argparse.Namespace) -> list[list[str]]:
    rivals = {"train": ["official"], "load": ["decord"]}.get(work, ["official", "transformers"])
    names = ["peekaboo", *(name for name in rivals if name != "official" or args.official)]
    warmup = 3 if work == "train" else int(work == "load" or args.gpu)
    with ExitStack() as stack:
        args.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spawn = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
        with spawn() as helper:
            helper.submit(prepare, work, args).result()
            limit = helper.submit(peak_flops, work, args).result()
        processes = {name: stack.enter_context(spawn()) for name in names}
        rounds = [
            {name: processes[name].submit(play, work, name, args, turn).result() for name in names}
            for turn in trange(warmup + args.rounds, desc=work, unit="round")
        ]

    def median(name: str, key: str) -> float:
        return statistics.median(one[name][key] for one in rounds[warmup:])

    rows, ours = [], median("peekaboo", "seconds")
    what = args.video.name if work == "load" else f"{args.size}, {args.resolution} px"
    if work == "train":
        what += f", {cli.counted(args.batch, 'clip')}"
    for name in names:
        gap = max(np.abs(one[name]["result"] - one["peekaboo"]["result"]).mean() for one in rounds)
        if not gap < TOLERANCE[work] * (10 if args.gpu else 1):
            cause = f"{name}'s results differ from ours by {gap:.2g}"
            raise BadInput(f"{work}: {cause}, so times mean nothing")
        seconds, rate = median(name, "seconds"), median(name, "rate")
        cells = [
            f"{work}: {what}",
            name,
            f"{seconds:.3g} a {UNITS[work]}",
            f"{seconds / ours:.2f}",
            f"{rate / limit:.0%} of {limit / 1e9:,.0f} GFLOP/s" if rate else "",
            f"{rounds[-1][name]['memory'] / 1e9:.1f}",
            f"{gap:.1g}",
        ]
        rows.append(cells)
    return rows


def markdown(rows: list[list[str]]) -> str:
    head = ["work", "code", "seconds", "ratio", "share of peak FLOP/s", "peak GB", "difference"]
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("work", nargs="+", choices=UNITS, help="what to time")
    add("--official", type=Path, help="a checkout of github.com/facebookresearch/vjepa2")
    add("--video", type=Path, help="a file of a steady frame rate, to load clips from")
    add("--size", choices=model.SIZES, help="default: L, but B to train on a CPU")
    sides = range(32, 385, 16)
    add("--resolution", type=int, choices=sides, default=224, metavar="PIXELS", help="default: 224")
    add("--stride", type=cli.whole(1), default=2, help="between a quadruplet's windows")
    add(
        "--batch",
        type=cli.whole(1, 24),
        help="clips in a step (default: 2, or by the GPU's memory)",
    )
    add("--rounds", type=cli.whole(1), default=3, help="the table has their median (default: 3)")
    devices.add_device_flag(parser)
    args = parser.parse_args()
    if args.official and not (args.official / "src/models/predictor.py").exists():
        raise BadInput(f"{args.official}: not a checkout of vjepa2; give its top folder")
    if "load" in args.work and not args.video:
        parser.error("load needs --video")
    device = devices.choose_device(args.device, small=False)
    args.gpu = device.type != "cpu"
    place, batch = str(device), 2
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        place = card.name
        batch = max(1, card.total_memory // 10**10)  # leaves room for all contenders' weights
    args.batch = args.batch or min(batch, masks.GROUP)

    rows, size = [], args.size
    try:
        with cli.out_of_memory("lower --size, --resolution or --batch"):
            for work in args.work:
                args.size = size or ("B" if work == "train" and not args.gpu else "L")
                rows += contest(work, args)
    finally:  # a contest that fails does not take the finished ones with it
        if rows:
            print(f"On {place}, with torch {torch.__version__}:\n\n{markdown(rows)}")


if __name__ == "__main__":
    cli.run(main)
