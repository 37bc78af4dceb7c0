"""Time peekaboo against its peers, on the same input and weights, and at the same precision.

    python -m extras.bench video quadruplet train --official ../vjepa2   # your checkout
    python -m extras.bench load --video some.mp4

Each contender has a process of its own, so its peak memory is its own.
If results differ, that is an error.
"""

import argparse
import copy
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator, default_rng
from PIL import Image
from torch import Tensor, nn
from tqdm import trange

import masks
import model
import surprise
import train
from common import cli, devices
from common.cli import BadInput, optional
from data import clips, testsets
from extras import convert

Job = Callable[[int], tuple[Tensor, int]]  # a round's number to its results, and their count
RIVALS = {
    "video": ["official", "transformers"],
    "quadruplet": ["official", "transformers"],
    "train": ["official"],  # transformers' encoder takes no mask
    "load": ["decord"],
}
TOLERANCE = {"video": 1e-4, "quadruplet": 1e-4, "train": 1e-2, "load": 0.05}
FLOP: list[int] = []  # the arithmetic that our model has done in this round

# --------------------------------------------------------------------------------------------------
# The contenders: V-JEPA 2, the architecture that all three can run, with the same random weights


def prepare(work: str, args: argparse.Namespace) -> None:
    """The weights in each contender's format, and videos of noise, which never repeats."""
    transformers, size = optional("transformers", "bench"), model.SIZES[args.size]
    config = transformers.VJEPA2Config(
        crop_size=args.resolution,
        hidden_size=size.width,
        num_hidden_layers=size.depth,
        num_attention_heads=size.heads,
    )
    transformers.VJEPA2Model(config).save_pretrained(args.folder)

    noise = default_rng(0).integers(256, size=(214, args.resolution, args.resolution, 3))
    a, b = noise[:49], noise[49:98]
    videos = {
        "video": [noise if args.gpu else noise[:18]],  # 100 windows, or 2
        "quadruplet": [a, np.r_[a[:25], b[25:]], b, np.r_[b[:25], a[25:]]],
    }
    for i, frames in enumerate(videos.get(work, [])):
        (args.folder / f"video{i}").mkdir()
        for j, frame in enumerate(frames):
            Image.fromarray(frame.astype(np.uint8)).save(args.folder / f"video{i}/{j}.png")


def peekaboo(args: argparse.Namespace) -> model.VJEPA:
    """Our model, made to count the arithmetic of its blocks' matrices and attention."""

    def count(body: Any, inputs: tuple[Tensor, ...]) -> None:
        B, N, width = inputs[0].shape
        weights = sum(p.numel() for p in body.parameters() if p.ndim == 2)
        passes = 3 if torch.is_grad_enabled() else 1  # a backward pass is twice the forward
        FLOP.append(passes * B * N * (2 * weights + 4 * N * width * len(body.blocks)))

    weights, stated = convert.read(str(args.folder))
    weights["target_encoder"] = copy.deepcopy(weights["encoder"])
    net = model.assemble(*convert.convert(weights, **stated), args.folder)
    for part in model.PARTS:
        getattr(net, part).body.register_forward_pre_hook(count)
    return net


class Official(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        sys.path.append(str(args.official))
        size = model.SIZES[args.size]
        shared = dict(img_size=args.resolution, num_frames=16, embed_dim=size.width, use_rope=True)
        shared["norm_layer"] = partial(nn.LayerNorm, eps=1e-6)
        encoders = optional("src.models.vision_transformer", "bench")
        predictors = optional("src.models.predictor", "bench")
        self.encoder = encoders.VisionTransformer(depth=size.depth, num_heads=size.heads, **shared)
        self.predictor = predictors.VisionTransformerPredictor(
            depth=12, use_mask_tokens=True, num_mask_tokens=10, **shared
        )
        weights, _ = convert.read(str(args.folder))
        self.encoder.load_state_dict(weights["encoder"])
        names = {r"^(blocks|norm)\.": r"predictor_\1."}
        self.predictor.load_state_dict(convert.renamed(weights["predictor"], names))
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    def targets(self, videos: Tensor) -> Tensor:
        return self.target_encoder(videos.movedim(-1, 1))

    def predict(self, videos: Tensor, mask: masks.Mask, mask_index: int) -> Tensor:
        context = self.encoder(videos.movedim(-1, 1), mask.context)
        return self.predictor(context, mask.context, mask.target, mask_index=mask_index)


class Transformers(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.net = optional("transformers", "bench").VJEPA2Model.from_pretrained(args.folder)

    def targets(self, videos: Tensor) -> Tensor:
        return self.net.encoder(videos.movedim(-1, 2)).last_hidden_state

    def predict(self, videos: Tensor, mask: masks.Mask, mask_index: int) -> Tensor:
        frames = masks.TUBELET * mask.context.shape[1] // (videos.shape[2] // 16) ** 2
        context = self.targets(videos[:, :frames])  # it is shown the past alone
        return self.net.predictor(context, [mask.context], [mask.target]).last_hidden_state


def peer_errors(peer: Any, videos: Tensor, drawn: list[masks.Mask]) -> Tensor:
    """Eq. S1 for each mask and each clip, as the official code has it."""
    targets = peer.targets(videos).float()
    targets = F.layer_norm(targets, targets.shape[-1:])
    errors = []
    for index, mask in enumerate(drawn):
        prediction = peer.predict(videos, mask, index).float()
        errors.append((prediction - model.take(targets, mask.target)).abs().mean(dim=(1, 2)))
    return torch.stack(errors)


MODELS: dict[str, Any] = {"peekaboo": peekaboo, "official": Official, "transformers": Transformers}

# --------------------------------------------------------------------------------------------------
# The jobs


def scoring(who: str, args: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Job:
    """We score whole videos. A peer's batches all cost the same, so it is timed on one of them."""
    net = MODELS[who](args).to(device)
    protocol = testsets.Protocol(1, 16, surprise.SHORT, args.stride, args.resolution)
    folders = sorted(args.folder.glob("video?"))
    videos = [testsets.one_video(folder, {"scene": "one"}) for folder in folders]
    windows = [window for one in videos for window in surprise.sliding_windows(one, protocol)]
    # The official evaluation takes two windows at a time. On a GPU a peer gets as many as we take.
    batch = min(max(2, surprise.batch_size(protocol, device)), len(windows))
    grid = model.SIZES["L"].grid(16, args.resolution)

    def ours(turn: int) -> tuple[Tensor, int]:
        testsets.decoded.cache_clear()
        with devices.autocast(device, dtype):
            lines: Any = surprise.score_videos(net, videos, protocol, device)
        errors = torch.cat([torch.tensor(line["surprise"]) for line in lines], dim=1)
        return errors[:, -batch:], len(windows)

    @torch.inference_mode()
    def theirs(turn: int) -> tuple[Tensor, int]:
        given = model.normalise(surprise.clips_of(windows[-batch:], device))
        errors = []
        for context in protocol.contexts:  # each on its own, as in the official evaluation
            mask = masks.Mask(*(row.expand(batch, -1) for row in masks.future(grid, context)))
            with devices.autocast(device, dtype):
                errors.append(peer_errors(net, given, [mask.to(device)]))
        return torch.cat(errors), batch

    return ours if who == "peekaboo" else theirs


def training(who: str, args: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Job:
    """Whole steps, with the optimiser and the EMA, and with new block masks each time."""
    net, side = MODELS[who](args).to(device), args.resolution
    noise = default_rng(0).integers(256, size=(args.batch, 16, side, side, 3), dtype=np.uint8)
    videos = torch.from_numpy(noise).to(device)
    if who == "peekaboo":
        optimizers = train.make_optimizers(net, train.PAPER, dtype)
        if not model.SIZES[args.size].is_toy:  # as in train.py
            train.compile_blocks(net)
    else:
        learned = [weight for weight in net.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(learned, 2e-4, weight_decay=0.04)
        ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.998)

    def step(turn: int) -> tuple[Tensor, int]:
        drawn = masks.draw("block", model.SIZES["L"].grid(16, side), default_rng(turn))
        drawn = [mask.select(slice(args.batch)).to(device) for mask in drawn]
        with devices.autocast(device, dtype):
            if who == "peekaboo":
                errors, _ = net(videos, drawn)
            else:
                errors = peer_errors(net, model.normalise(videos), drawn)
        errors.mean().backward()
        if who == "peekaboo":
            train.update(net, optimizers, *train.schedule(train.PAPER, 0), limit=np.inf)
        else:
            optimizer.step()
            optimizer.zero_grad()
            ema(list(net.target_encoder.parameters()), list(net.encoder.parameters()), None)
        return errors.mean(), args.batch

    return step


def loading(who: str, args: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Job:
    """Both sides get the same moments, crops and mirrors."""
    torch.set_num_threads(1)

    def job(turn: int) -> tuple[Tensor, int]:
        for i in range(20):
            if who == "peekaboo":
                clip = clips.clip(
                    args.video, clips.Shape(1, 16, 224, 16 / 3), 1, default_rng([turn, i])
                )
            else:
                clip = decord_clip(args.video, default_rng([turn, i]))
        last = model.normalise(clip) if who == "peekaboo" else clip  # we leave that to the device
        return last.view(16, 2, 112, 2, 112, 3).mean(dim=(2, 4)), 20

    return job


def decord_clip(path: Path, rng: Generator) -> Tensor:
    """Decode to full-size RGB, make that float32, and only then crop, resize and normalise."""
    reader = optional("decord", "bench").VideoReader(str(path), num_threads=1)
    fps, times = reader.get_avg_fps(), np.arange(16) * 3 / 16
    times += rng.uniform(0, len(reader) / fps - times[-1] - 0.002)
    numbers = ((times + 0.001) * fps).astype(int)
    frames = torch.tensor(reader.get_batch(numbers).asnumpy(), dtype=torch.float32)
    size, *square = clips.crop(frames.shape[1], frames.shape[2], 224, rng)
    rows, columns = (
        slice(round(part.start * full / scaled), round(part.stop * full / scaled))
        for part, full, scaled in zip(square, frames.shape[1:], size)
    )
    cropped = frames[:, rows, columns].movedim(-1, 1)
    frames = F.interpolate(cropped, (224, 224), mode="bilinear").movedim(1, -1)
    return model.normalise(frames.flip(2) if rng.integers(2) else frames)


# --------------------------------------------------------------------------------------------------
# The contest


@torch.inference_mode()
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The most FLOP a second that a large matrix product reaches here."""
    side = 2048 if device.type == "cpu" else 8192
    x = torch.randn(side, side).to(device, dtype)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        with devices.fastest_products(device):
            F.linear(x, x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def play(work: str, who: str, args: argparse.Namespace) -> tuple[np.ndarray, float, str, float]:
    """A contender's results, its seconds for each, its share of the peak and its gigabytes."""
    device = devices.choose_device(args.device, small=False)
    # Every contender gets the precision that our commands use, and a peer torch's own attention.
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    if work == "train":
        dtype = devices.training_dtype(None, device)
    if who != "peekaboo":
        torch.backends.cuda.enable_cudnn_sdp(True)
    job = {"train": training, "load": loading}.get(work, scoring)(who, args, device, dtype)

    clock = time.process_time if work == "load" else time.perf_counter  # decord uses all cores
    results, seconds, rates = [], [], []
    for turn in trange(args.rounds, desc=f"{work}, {who}", unit="round"):
        if args.gpu or work not in ("video", "quadruplet"):
            job(turn)[0].cpu()  # untimed, to compile and to plan for this round's shapes
        FLOP.clear()
        start = clock()
        result, count = job(turn)
        results.append(result.detach().cpu().numpy())  # the copy waits for a GPU
        elapsed = clock() - start
        seconds.append(elapsed / count)
        rates.append(sum(FLOP) / elapsed)

    kilobytes = optional("resource", "bench").getrusage(0).ru_maxrss
    memory = devices.peak_memory(device) or kilobytes / (1e9 if sys.platform == "darwin" else 1e6)
    peak = peak_flops(device, dtype)
    share = f"{statistics.median(rates) / peak:.0%} of {peak / 1e9:,.0f} GFLOP/s" if FLOP else ""
    return np.array(results), statistics.median(seconds), share, memory


def contest(work: str, args: argparse.Namespace) -> None:
    """Print a row of the table for each contender, as soon as it is known."""
    what = args.video.name if work == "load" else f"{args.size}, {args.resolution} px"
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes,
    ):
        args.folder = Path(folder)
        if work != "load":
            processes.submit(prepare, work, args).result()
        for who in ["peekaboo", *RIVALS[work]]:
            if who == "official" and not args.official:
                continue
            results, seconds, share, memory = processes.submit(play, work, who, args).result()
            if who == "peekaboo":
                our_results, our_seconds = results, seconds
            gap = np.abs(results - our_results).mean()
            if not gap < TOLERANCE[work] * (10 if args.gpu else 1):
                raise BadInput(f"{work}: {who}'s results differ from ours by {gap:.2g}")
            times = f"{seconds:.3g} | {seconds / our_seconds:.2f}"
            print(f"| {work}: {what} | {who} | {times} | {share} | {memory:.1f} | {gap:.1g} |")


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("work", nargs="+", choices=RIVALS, help="what to time")
    add("--official", type=Path, help="a checkout of github.com/facebookresearch/vjepa2")
    add("--video", type=Path, help="a file of a steady frame rate, to load clips from")
    add("--size", choices=model.SIZES, default="L", help="default: L")
    sides = range(32, 385, 16)
    add("--resolution", type=int, choices=sides, default=224, metavar="PIXELS", help="default: 224")
    add("--stride", type=cli.whole(1), default=2, help="between a quadruplet's windows")
    add("--batch", type=cli.whole(1, 24), help="clips in a step (default: 2, or by the GPU)")
    add("--rounds", type=cli.whole(1), default=3, help="the table has their median (default: 3)")
    devices.add_device_flag(parser)
    args = parser.parse_args()
    if args.official and not (args.official / "src/models/predictor.py").exists():
        raise BadInput(f"{args.official}: not a checkout of vjepa2; give its top folder")
    if "load" in args.work and not args.video:
        parser.error("load needs --video")
    device = devices.choose_device(args.device, small=False)
    args.gpu = device.type != "cpu"
    args.batch = args.batch or (min(int(devices.capacity(device) / 3.5e9), 24) if args.gpu else 2)

    place = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"On {place}, with torch {torch.__version__}, and {args.batch} clips in a step:\n")
    print("| work | code | seconds a window or clip | ratio | share of peak | GB | difference |")
    print("|---" * 7 + "|")
    with cli.out_of_memory("lower --size, --resolution or --batch"):
        for work in args.work:
            contest(work, args)


if __name__ == "__main__":
    cli.run(main)
