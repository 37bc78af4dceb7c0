"""Train a V-JEPA: videos in, checkpoint out.

    python train.py                                          # the toy model, in the toy world
    torchrun --nproc-per-node gpu train.py --size L --data kinetics/ howto100m.txt    # the paper's

Stop it whenever you like. The same command goes on from where it was, on any number of devices.
"""

import argparse
import math
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import masks
import model
from common import cli, distributed
from common.cli import BadInput
from data import clips
from data.runs import Run


@dataclass(frozen=True)
class Recipe:
    """How a model is trained. The defaults are the paper's (Table S1)."""

    steps: int = 90_000
    batch: int = 3072
    mask: str = "block"
    warmup: float = 12_000 / 90_000  # as a share of the steps
    stretch: float = 1.25  # the schedules are planned for more steps than are taken
    start_lr: float = 2e-4
    peak_lr: float = 6.25e-4
    final_lr: float = 1e-6
    start_decay: float = 0.04
    final_decay: float = 0.4
    start_momentum: float = 0.998
    final_momentum: float = 1.0
    muon: bool = False  # Muon in place of AdamW, for the matrices inside the blocks


PAPER = Recipe()
TOY = Recipe(
    steps=1500,
    batch=24,
    mask="future",
    warmup=0.03,
    peak_lr=7e-3,
    final_decay=0.04,
    start_momentum=0.99,
    final_momentum=0.99,
    muon=True,
)
MICRO_BATCH = {"B": 8, "L": 4, "H": 2}  # clips on a device at once, for about 24 GB; a toy takes 24


def schedule(recipe: Recipe, step: int) -> tuple[float, float, float]:
    """The learning rate, the weight decay and the EMA's momentum at a step."""

    def line(start: float, end: float, progress: float) -> float:
        return start + (end - start) * progress

    def cosine(start: float, end: float, progress: float) -> float:
        return line(start, end, (1 - math.cos(math.pi * progress)) / 2)

    warmup, planned = recipe.warmup * recipe.steps, recipe.stretch * recipe.steps
    if step < warmup:
        lr = line(recipe.start_lr, recipe.peak_lr, step / warmup)
    else:
        lr = cosine(recipe.peak_lr, recipe.final_lr, (step - warmup) / (planned - warmup))
    decay = cosine(recipe.start_decay, recipe.final_decay, step / planned)
    momentum = line(recipe.start_momentum, recipe.final_momentum, step / planned)
    return lr, decay, momentum


def train(
    run: Run, recipe: Recipe, batches: clips.Loader, device: torch.device, dtype: torch.dtype
) -> None:
    net = run.net
    ddp = DistributedDataParallel(net) if distributed.COUNT > 1 else None
    for step in range(run.step, recipe.steps):
        lr, decay, momentum = schedule(recipe, step)

        # The gradient of the whole batch, added up over micro-batches and averaged over processes.
        loss = torch.zeros((), device=device)
        for i in range(1, batches.per_step + 1):
            batch = next(batches)
            run.stop_if_needed(batch, i, batches.per_step)
            videos, drawn = batch.to(device)
            with ddp.no_sync() if ddp and i < batches.per_step else nullcontext():
                with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                    errors, targets = (ddp or net)(videos, drawn)
                part = errors.mean() / batches.per_step  # S1
                part.backward()
            loss += part.detach()
            run.watch(targets)

        # As in the official code: clip after the warm-up, and each network on its own.
        limit = 10.0 if step > recipe.warmup * recipe.steps else math.inf
        for module in (net.encoder, net.predictor):
            nn.utils.clip_grad_norm_(module.parameters(), limit)
        for optimizer in run.optimizers:
            for group in optimizer.param_groups:
                group.update(lr=lr, weight_decay=decay if group["decays"] else 0.0)
            optimizer.step()
            optimizer.zero_grad()
        net.update_target(momentum)
        run.finish_step(loss, lr=lr, weight_decay=decay, momentum=momentum)


def optimizers_for(net: model.VJEPA, recipe: Recipe) -> list[Optimizer]:
    """Biases and norms do not decay. The schedule sets the rates, before each step."""
    learned = [(name, p) for name, p in net.named_parameters() if p.requires_grad]
    vectors = [p for _, p in learned if p.ndim == 1]
    inner = [p for name, p in learned if p.ndim == 2 and ".blocks." in name]
    outer = [p for name, p in learned if p.ndim == 2 and ".blocks." not in name]
    matrices = outer if recipe.muon else outer + inner
    groups = [{"params": matrices, "decays": True}, {"params": vectors, "decays": False}]
    optimizers: list[Optimizer] = [torch.optim.AdamW(groups, fused=True)]
    if recipe.muon:
        optimizers.append(Muon(inner, {"decays": True}))
    return optimizers


class Muon(Optimizer):
    """Momentum, with its singular values brought near 1: a matrix learns in all directions at once.

    This is torch.optim.Muon in float32. That one is in bfloat16, which most laptops must emulate.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for p in group["params"]:
            if not self.state[p]:
                self.state[p]["average"] = torch.zeros_like(p)
            average = self.state[p]["average"].lerp_(p.grad, 0.05)
            update = p.grad.lerp(average, 0.95)  # Nesterov's look ahead
            tall = p.shape[0] > p.shape[1]
            x = (update.T if tall else update) / update.norm().clamp(min=1e-7)
            for _ in range(
                5
            ):  # Newton-Schulz: each singular value s becomes 3.4 s - 4.8 s^3 + 2 s^5
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            size = 0.2 * math.sqrt(
                max(p.shape)
            )  # as large as a step of AdamW, so they share a rate
            p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                x.T if tall else x, alpha=group["lr"] * size
            )


def compile_blocks(net: model.VJEPA) -> None:
    """All blocks share their code, so this compiles a few small graphs, for masks of any length."""
    try:
        torch.compile(torch.sin)(torch.zeros(2, device=net.device))
    except RuntimeError:  # there is no compiler here, so the blocks run as they are
        return
    torch._dynamo.config.suppress_errors = True  # and so they do, should the compiler fail on them
    for block in net.modules():
        if isinstance(block, model.Block):
            block.compile(dynamic=True)


def best_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def share_of(batch: int) -> range:
    """Which clips of every batch fall to this process."""
    each, left = divmod(batch, distributed.COUNT)
    if left:
        nearest = " or ".join(str(n * distributed.COUNT) for n in (each, each + 1) if n)
        raise BadInput(
            f"{distributed.COUNT} processes cannot share a batch of {batch}; use --batch {nearest}"
        )
    return range(distributed.RANK * each, (distributed.RANK + 1) * each)


def main() -> None:
    args = parse()
    config = replace(model.SIZES[args.size], target=args.target)
    given = {name: getattr(args, name) for name in ("steps", "batch", "mask")}
    recipe = replace(TOY if config.is_toy else PAPER, **{k: v for k, v in given.items() if v})
    parts = clips.split(share_of(recipe.batch), args.micro_batch or MICRO_BATCH.get(args.size, 24))
    source = clips.source(config, args.data, args.video_fraction, args.frame_fraction, args.clips)

    device = distributed.join(patience=timedelta(hours=1))
    dtype = getattr(torch, args.dtype) if args.dtype else best_dtype(device)
    hardware = f"{distributed.COUNT} x {device.type}, {dtype}, micro-batch {len(parts[0])}"
    distributed.say(f"Training size {args.size} on {source.name}: {hardware}")
    torch.manual_seed(args.seed)
    net = model.VJEPA(config).to(device)
    if not config.is_toy and recipe.steps * recipe.batch >= 1000:  # enough to repay a minute or two
        compile_blocks(net)
    settings = {**asdict(config), **asdict(recipe), "seed": args.seed, "data": source.name}
    with Run(
        args.out or Path("runs", args.size), settings, net, optimizers_for(net, recipe)
    ) as run:
        steps = range(run.step, recipe.steps)
        batches = clips.Loader(source, recipe.mask, args.seed, steps, parts, args.workers)
        train(run, recipe, batches, device, dtype)
    skipped = f"; {len(run.skipped)} unusable files were skipped" if run.skipped else ""
    distributed.say(f"Trained: {run.path}{skipped}")


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add, count = parser.add_argument, cli.whole(1)
    add("--size", choices=model.SIZES, default="toy", help="the model, and with it the recipe")
    add(
        "--data",
        nargs="+",
        default=["toy"],
        help="folders of videos and lists of paths; or episodes (.h5)",
    )
    add("--out", type=Path, help="the run's folder (default: runs/SIZE)")
    add("--steps", type=count, help="also scales the warm-up and every schedule")
    add("--batch", type=count, help="clips in a step, over all processes")
    add("--seed", type=cli.whole(0), default=0)
    add = parser.add_argument_group("the paper's ablations").add_argument
    add("--mask", choices=masks.KINDS, help="default: block, or future for a toy")
    add("--target", choices=["latent", "pixels"], default="latent", help="what is predicted")
    add("--video-fraction", type=float, default=1.0, help="use this share of the videos")
    add("--frame-fraction", type=float, default=1.0, help="use this share of each, its middle")
    add("--clips", type=cli.whole(1, 10**6), help="use only this many clips of the toy world")
    add = parser.add_argument_group(
        "the hardware; these may change when a run goes on"
    ).add_argument
    add("--micro-batch", type=count, help="clips on a device at once, 24 at most")
    add("--workers", type=cli.whole(0, 256), help="decoding processes (default: one a core)")
    add("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where it is native")
    return parser.parse_args()


if __name__ == "__main__":
    cli.run(main)
