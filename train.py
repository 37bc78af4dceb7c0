"""Train a V-JEPA: videos in, checkpoint out.

    python train.py                                         # the toy model, in the toy world
    torchrun --nproc-per-node gpu train.py --size L --data kinetics/ howto100m.txt   # the paper's
    python train.py --init runs/L --data videos/ --steps 500 --batch 24 --lr 1e-5    # fine-tune

Stop it whenever you like. The same command resumes, on any number of devices.
"""

import argparse
import math
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

import masks
import model
from common import checkpoint, cli, devices, files, log
from common.cli import BadInput, Stopped
from data import clips, episodes, toy, video

# --------------------------------------------------------------------------------------------------
# The recipe


@dataclass(frozen=True)
class Recipe:
    """How a model is trained. The defaults are the paper's (Table S1)."""

    steps: int = 90_000
    batch: int = 3072  # clips in a step
    mask: str = "block"
    warmup: float = 12_000 / 90_000  # as a share of the steps
    hold: float = 0.0  # the share of the steps, after the warm-up, that stay at the peak rate
    # The schedules are planned for more steps than are taken, because the cosine's last, tiny
    # rates would partly collapse the encoders (the paper's section 1.3).
    stretch: float = 1.25
    start_lr: float = 2e-4
    peak_lr: float = 6.25e-4
    final_lr: float = 1e-6
    start_decay: float = 0.04  # weight decay
    final_decay: float = 0.4
    start_momentum: float = 0.998  # of the target encoder's exponential moving average (EMA)
    final_momentum: float = 1.0
    muon: bool = False  # Muon in place of AdamW, for the matrices of the linear layers
    noise: float = toy.MAX_NOISE  # the strongest, in clips of the toy world


PAPER = Recipe()
TOY = Recipe(  # for minutes on a CPU; docs/toy.md gives the reason for each value
    steps=2100,
    batch=24,
    mask="future",  # so unlike the paper's model, the toy learns to predict just as it is tested
    warmup=0.03,
    hold=0.4,
    stretch=1.0,
    peak_lr=3e-3,
    start_decay=0.08,
    final_decay=0.08,
    start_momentum=0.993,
    final_momentum=0.993,
    muon=True,
)
# Boxes are less like the test, so they take longer. A clearer picture wins some of that back.
TOY_BOXES = replace(TOY, mask="boxes", steps=7200, noise=0.8)


def schedule(recipe: Recipe, step: int) -> tuple[float, float, float]:
    """The learning rate, the weight decay and the EMA's momentum at a step."""

    def line(start: float, end: float, progress: float) -> float:
        return start + (end - start) * progress

    def cosine(start: float, end: float, progress: float) -> float:
        return line(start, end, (1 - math.cos(math.pi * progress)) / 2)

    warmup = recipe.warmup * recipe.steps
    descent = warmup + recipe.hold * recipe.steps  # where the rate begins to fall
    planned = recipe.stretch * recipe.steps
    if step < warmup:
        lr = line(recipe.start_lr, recipe.peak_lr, step / warmup)
    elif step < descent:
        lr = recipe.peak_lr
    else:
        lr = cosine(recipe.peak_lr, recipe.final_lr, (step - descent) / (planned - descent))
    decay = cosine(recipe.start_decay, recipe.final_decay, step / planned)
    # In the paper's recipe the target follows ever more slowly, from 0.998 to 0.9996.
    momentum = line(recipe.start_momentum, recipe.final_momentum, step / planned)
    return lr, decay, momentum


def make_optimizers(net: model.VJEPA, recipe: Recipe, dtype: torch.dtype) -> list[Optimizer]:
    """AdamW, and for a toy Muon too. `update` sets their rates, from the schedule."""
    learned = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    vectors = [weight for weight in learned.values() if weight.ndim == 1]
    names = [name for name, weight in learned.items() if weight.ndim == 2]
    # Checkpoints hold an optimiser's state by position, and have always had the blocks last.
    names.sort(key=lambda name: ".blocks." in name)
    matrices = [learned[name] for name in names]

    def adamw(decaying: list[nn.Parameter]) -> Optimizer:
        # Biases and the norms' scales do not decay.
        groups = [{"params": decaying, "decays": True}, {"params": vectors, "decays": False}]
        return torch.optim.AdamW(groups, fused=True)

    if not recipe.muon:
        return [adamw(matrices)]
    # Muon is for matrices that map one vector to another, and the mask tokens are only a list.
    mask_tokens = net.predictor.mask_tokens
    linear = [matrix for matrix in matrices if matrix is not mask_tokens]
    return [adamw([mask_tokens]), Muon(linear, dtype)]


# --------------------------------------------------------------------------------------------------
# The loop

SAVE_EVERY = 600.0  # seconds


def train(
    net: model.VJEPA,
    optimizers: list[Optimizer],
    recipe: Recipe,
    batches: clips.Loader,
    dtype: torch.dtype,
    run: dict[str, Any],
    out: Path,
    keep_every: int | None,
) -> None:
    """Take the steps that are left. `run` is the record of those that were taken."""
    grid = net.config.grid(net.config.frames, net.config.resolution)
    log_every = min(10, math.ceil(recipe.steps / 100))  # a short run logs more often
    learner = data_parallel(net) if devices.DISTRIBUTED else net
    recent_targets: deque[Tensor] = deque(maxlen=48)  # for the collapse check
    skipped_in_a_row = 0  # steps whose gradient was not finite
    most_skipped = min(20, recipe.steps)
    path = out / checkpoint.NAME
    saved_at = time.monotonic()

    steps = range(run["step"], recipe.steps)
    batches.start(steps)
    with devices.StopRequests() as stop_requests, closing(batches), log.opened(out, run) as logger:
        try:
            for step in steps:
                # The paper's batch fits on no device. So each process takes a share of it, a
                # micro-batch at a time, and the gradients add up (gradient accumulation).
                loss = torch.zeros((), device=net.device)
                count = len(batches.parts)
                for number, part in enumerate(batches.parts, start=1):
                    stop_requests.check()
                    with logger.waiting(f"micro-batch {number}/{count}"):
                        videos = next(batches)  # (B, T, H, W, 3), some rows of a group of 24 clips

                    # Masks are drawn for the whole group. Like the clips, they depend only on the
                    # seed and the step, so a run is the same on any hardware, and when resumed.
                    rng = np.random.default_rng([clips.MASKS, batches.seed, step, part.group])
                    drawn = masks.draw(recipe.mask, grid, rng)
                    drawn = [mask.select(part.rows).to(net.device) for mask in drawn]

                    # DDP averages the gradients of all processes. Once a step is enough.
                    if isinstance(learner, DDP):
                        learner.require_backward_grad_sync = number == count
                    with devices.communicating():
                        # bfloat16 has the range of float32, so the loss needs no scaling.
                        with devices.autocast(net.device, dtype):
                            errors, targets = learner(videos, drawn)
                        share = errors.mean() / count  # Eq. S1, averaged over masks and clips
                        share.backward()
                    loss += share.detach()
                    recent_targets.extend(sample_of(targets))

                lr, decay, momentum = schedule(recipe, step)
                # As in the official code, gradients are clipped only after the warm-up.
                limit = 10.0 if step > recipe.warmup * recipe.steps else math.inf
                learned = update(net, optimizers, lr, decay, momentum, limit)
                logger.count(loss.item() if learned else math.nan)
                skipped_in_a_row = 0 if learned else skipped_in_a_row + 1
                if skipped_in_a_row == most_skipped:
                    raise BadInput(
                        f"step {step + 1}: {most_skipped} gradients in a row were not finite; "
                        f"{path} is left as it was"
                    )

                done = step + 1
                if done % log_every == 0 or done == recipe.steps:
                    line: dict[str, Any] = {"lr": lr, "weight_decay": decay, "momentum": momentum}
                    line["peak_gb"] = devices.peak_memory(net.device)
                    if devices.IS_MAIN and len(recent_targets) > 1:
                        line |= collapse_check(torch.stack(list(recent_targets)))
                    logger.write(line, batches.skipped)

                # Keep weights along the way, to see what was learned when.
                if keep_every and done % keep_every == 0:
                    save(net, [], run, out / f"step{done}.pt")
                if done == recipe.steps or time.monotonic() - saved_at > SAVE_EVERY:
                    save(net, optimizers, run, path)
                    saved_at = time.monotonic()
        except (Stopped, BadInput):  # by a signal, a dead process, or videos that cannot be read
            if skipped_in_a_row < most_skipped:
                save(net, optimizers, run, path)  # the weights are those of the last whole step
            raise


def update(
    net: model.VJEPA,
    optimizers: list[Optimizer],
    lr: float,
    decay: float,
    momentum: float,
    limit: float,
) -> bool:
    """Learn from the gradients, and let the target encoder follow. False if they are not finite."""
    # As in the official code, each network is clipped on its own.
    encoder_norm = nn.utils.clip_grad_norm_(net.encoder.parameters(), limit)
    predictor_norm = nn.utils.clip_grad_norm_(net.predictor.parameters(), limit)

    # One gradient that is not finite would ruin the weights for good, so such a step is skipped.
    finite = math.isfinite(encoder_norm + predictor_norm)
    if finite:
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
                group["weight_decay"] = decay if group["decays"] else 0.0
            optimizer.step()
        net.update_target(momentum)
    net.zero_grad(set_to_none=not devices.DISTRIBUTED)  # see `data_parallel`
    return finite


def save(net: model.VJEPA, optimizers: list[Optimizer], run: dict[str, Any], path: Path) -> None:
    if not all(weight.isfinite().all() for weight in net.parameters()):
        raise BadInput(f"step {run['step']}: the weights are not finite; {path} is left as it was")
    if devices.IS_MAIN and run["step"] > 0:
        states = [optimizer.state_dict() for optimizer in optimizers]
        model.save(net, path, optimizers=states, **run)


def data_parallel(net: model.VJEPA) -> DDP:
    """Distributed data parallel (DDP): the backward pass averages all processes' gradients."""
    # DDP does that in buffers of its own. If the gradients exist from the start and are only ever
    # zeroed, they live in those buffers. Otherwise they would take as much memory again.
    for weight in net.parameters():
        if weight.requires_grad:
            weight.grad = torch.zeros_like(weight)
    return DDP(net, gradient_as_bucket_view=True)


# --------------------------------------------------------------------------------------------------
# Is it learning?
#
# The loss cannot tell. The target moves, so the loss of a healthy run falls and rises. And it is
# lowest of all after a collapse, in which the encoder gives every clip the same representation.


def sample_of(targets: Tensor) -> Tensor:
    """Twelve tokens of each clip's (B, N, D) targets, always from the same positions.

    256 channels are enough to see a collapse, and keep the check short on a wide model.
    """
    positions = torch.linspace(0, targets.shape[1] - 1, 12, device=targets.device).long()
    return targets[:, positions, :256].nan_to_num()  # a skipped step's may not be finite


def collapse_check(targets: Tensor) -> dict[str, Any]:
    """Do (clips, positions, D) targets still tell clips apart?"""
    targets = targets.float().cpu()
    # How much do clips differ? Compare them at one position, because a collapsed encoder may still
    # tell positions apart. The targets are normalised, so this is 1 at most.
    spread = targets.std(dim=0).mean().item()
    # In how many directions? The effective rank is exp of the entropy of the singular values.
    differences = targets - targets.mean(dim=0)
    singular_values = torch.linalg.svdvals(differences.flatten(0, 1))
    shares = singular_values / singular_values.sum().clamp(min=1e-12)
    entropy = torch.special.entr(shares).sum()
    rank = entropy.exp().item()
    # The two limits are rules of thumb, far below what healthy runs show.
    return {"spread": spread, "rank": rank, "collapsed": spread < 0.01 or rank < 2}


# --------------------------------------------------------------------------------------------------
# What makes it fast: a better optimiser for the toy, and compiled blocks for the rest


class Muon(Optimizer):
    """Momentum, with its singular values brought near 1: a matrix learns in all directions at once.

    torch.optim.Muon always works in bfloat16, which most laptops must emulate. Ours uses `dtype`.
    """

    def __init__(self, matrices: list[nn.Parameter], dtype: torch.dtype) -> None:
        super().__init__(matrices, {"decays": True})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        # The matrices are small, so it is faster to work on all of one shape at once.
        for shape in {weight.shape for weight in group["params"]}:
            weights = [weight for weight in group["params"] if weight.shape == shape]
            momenta = torch.stack([self.nesterov(weight) for weight in weights])
            updates = orthogonalise(momenta.flatten(2))  # a convolution counts as a matrix too
            # This gives an update a root mean square of about 0.4, twice that of AdamW's.
            scale = 0.4 * math.sqrt(max(updates.shape[1:]))
            for weight, update in zip(weights, updates):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.view(shape), alpha=group["lr"] * scale)

    def nesterov(self, weight: Tensor) -> Tensor:
        """The running average of a weight's gradients, with Nesterov's look ahead."""
        assert weight.grad is not None
        beta = 0.95  # how much of the average each step keeps
        if not self.state[weight]:
            self.state[weight]["average"] = torch.zeros_like(weight)
        average = self.state[weight]["average"]
        average.lerp_(weight.grad, 1 - beta)
        return weight.grad.lerp(average, beta).to(self.dtype)


def orthogonalise(X: Tensor) -> Tensor:
    """The Newton-Schulz iteration, which brings each matrix's singular values roughly to 1."""
    if X.shape[-2] > X.shape[-1]:  # a wide matrix has the smaller A
        return orthogonalise(X.mT.contiguous()).mT
    # Each round turns a singular value s into a s + b s^3 + c s^5, which lifts the small ones most.
    a, b, c = 3.4445, -4.775, 2.0315
    X = X / X.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(3):  # five rounds are usual, and three are enough for the toy
        A = X @ X.mT
        X = a * X + (b * A + c * A @ A) @ X
    return X


def compile_blocks(net: model.VJEPA) -> None:
    """All blocks share their code, so this compiles a few small graphs, for masks of any length."""
    for block in net.modules():
        if isinstance(block, model.Block):
            block.compile(dynamic=True)


# --------------------------------------------------------------------------------------------------
# The command


def main() -> None:
    args = parse()
    start = model.load(args.init) if args.init else None
    config = choose_config(args, start)
    recipe = choose_recipe(args, config)
    size = args.size or "toy"
    out = args.out or Path("runs", f"{config.name}-tuned" if args.init else size)
    path = out / checkpoint.NAME

    # A clip of a video file comes from a random moment, with Table S1's random crop and flip.
    shape = clips.Shape(masks.GROUP, config.frames, config.resolution, config.fps)
    source = clips.source(
        shape, args.data, args.video_fraction, args.frame_fraction, args.clips, recipe.noise
    )
    device = devices.choose_device(args.device, small=config.is_toy)
    dtype = devices.training_dtype(args.dtype, device)
    devices.join(device, timeout=timedelta(hours=1))

    # Resume, if this very command has run before. A run records which code has trained it.
    modules = (masks, model, clips, episodes, toy, video)
    code = files.code_digest(__file__, *(str(module.__file__) for module in modules))
    init = checkpoint.fingerprint(start) if start else None
    run, saved = checkpoint.resume(
        path, config, recipe, code, seed=args.seed, data=source.name, init=init
    )
    run["contents"] = clips.contents(source, saved.get("contents", []), run["skipped"])
    if run["step"] == recipe.steps:
        devices.print_main("It was trained before, so there is nothing to do.")
        return

    # The weights are fresh, or those of --init, or those that this run has saved.
    torch.manual_seed(args.seed)
    net = model.VJEPA(config)
    if saved:
        start = model.assemble(config, saved, path)
    if start:
        net.load_state_dict(start.state_dict())
    net.to(device)
    optimizers = make_optimizers(net, recipe, dtype)
    if saved:
        for optimizer in optimizers:
            optimizer.load_state_dict(saved["optimizers"].pop(0))
    del start, saved  # these copies take gigabytes

    clips_that_fit, checkpointing = devices.fit_in_memory(
        net, config.activations, device, dtype, args.activation_checkpointing
    )
    parts = clips.split(recipe.batch, args.micro_batch or clips_that_fit, masks.GROUP)
    if checkpointing:
        net.checkpoint_activations()
    # Compiling takes a minute, which neither a toy nor a short trial would win back.
    worth_compiling = not config.is_toy and recipe.steps * recipe.batch >= 1000
    compiled = worth_compiling and devices.can_compile(device)
    if compiled:
        compile_blocks(net)
    devices.print_main(
        f"Training size {config.name} on {source.name}: {devices.WORLD_SIZE} x {device.type}, "
        f"{dtype}, micro-batch {parts[0].size}, blocks {'' if compiled else 'not '}compiled"
    )

    batches = clips.Loader(source, args.seed, parts, device, args.workers)
    try:
        with cli.out_of_memory(
            f"lower --micro-batch (now {parts[0].size}); the result is the same"
        ):
            train(net, optimizers, recipe, batches, dtype, run, out, args.keep_every)
    except Stopped:
        devices.fail_together(Stopped(f"stopped at step {run['step']}"))
    devices.print_main(f"Trained: {path}{checkpoint.remarks(run)}")


def choose_config(args: argparse.Namespace, start: model.VJEPA | None) -> model.Config:
    if start and (args.size or args.target):
        raise BadInput(f"{args.init}: has a size and a target of its own; leave those flags out")
    config = start.config if start else model.SIZES[args.size or "toy"]
    # Positions are computed and not learned, so the same weights take clips of any size.
    config = replace(config, **cli.given(args, "target", "resolution", "frames", "fps"))
    if config.resolution % config.patch:
        raise BadInput(f"--resolution {config.resolution} must be a multiple of {config.patch}")
    if config.frames % masks.TUBELET:
        raise BadInput(f"--frames {config.frames} is odd, and a token spans 2; use an even number")
    return config


def choose_recipe(args: argparse.Namespace, config: model.Config) -> Recipe:
    if not config.is_toy:
        recipe = PAPER
    elif args.mask == "boxes":
        recipe = TOY_BOXES
    else:
        recipe = TOY
    recipe = replace(recipe, **cli.given(args, "steps", "batch", "mask"))
    if args.lr:  # the whole schedule keeps its shape
        scale = args.lr / recipe.peak_lr
        start_lr, final_lr = scale * recipe.start_lr, scale * recipe.final_lr
        recipe = replace(recipe, start_lr=start_lr, peak_lr=args.lr, final_lr=final_lr)
    return recipe


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add, count = parser.add_argument, cli.whole(1)
    add("--size", choices=model.SIZES, help="the model, and with it the recipe (default: toy)")
    add("--init", type=Path, metavar="CHECKPOINT", help="start from these weights, to fine-tune")
    add("--data", nargs="+", default=["toy"], help="folders of videos, lists of paths, or episodes")
    add("--out", type=Path, help="the run's folder (default: runs/SIZE, or runs/SIZE-tuned)")
    add("--steps", type=count, help="how many; the warm-up and every schedule scale with it")
    add("--batch", type=count, help="clips in a step, over all processes")
    add("--lr", type=cli.positive, help="the peak learning rate; its whole schedule scales with it")
    add("--seed", type=cli.whole(0), default=0, help="for the weights, the clips and the masks")
    add("--keep-every", type=count, metavar="N", help="keep the weights of every Nth step")
    add = parser.add_argument_group("the clips (default: the model's)").add_argument
    add("--resolution", type=cli.whole(1, 1024), help="their side, in pixels")
    add("--frames", type=cli.whole(4, 256), help="their length")
    add("--fps", type=cli.positive, help="frames taken from each second of a video file")
    add = parser.add_argument_group("the paper's ablations").add_argument
    add("--mask", choices=masks.KINDS, help="default: block, or future for a toy")
    add("--target", choices=["latent", "pixels", "raw-pixels"], help="default: latent")
    add("--video-fraction", type=float, default=1.0, help="use this share of the videos")
    add("--frame-fraction", type=float, default=1.0, help="use this share of each, from its middle")
    add("--clips", type=cli.whole(1, 10**6), help="use only this many clips of the toy world")
    devices.add_device_flag(parser)
    hardware_flags = parser.add_argument_group("the hardware (these may change when a run resumes)")
    add = hardware_flags.add_argument
    add("--micro-batch", type=count, help="clips on a device at once (default: what fits, to 24)")
    add(
        "--activation-checkpointing",
        action=argparse.BooleanOptionalAction,
        help="save memory by running each block twice (default: where the device needs it)",
    )
    add("--workers", type=cli.whole(0, 256), help="video decoders (default: one for each core)")
    add("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where it is native")
    return parser.parse_args()


if __name__ == "__main__":
    cli.run(main)
