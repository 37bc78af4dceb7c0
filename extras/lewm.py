"""LeWorldModel (Maes et al., arXiv 2603.19312): a JEPA with actions, and no target encoder.

    frame -> encoder -> z          (the last three z, and the actions since) -> predictor -> next z

Both ends of the prediction get gradients, so giving every frame the same z would make the error 0.
SIGReg forbids that: it asks that z be spread like a standard Gaussian.

    python -m extras.lewm train --data tworoom.h5 --size small --checkpoint runs/tworoom
    python -m extras.lewm latents --data tworoom.h5 --checkpoint runs/tworoom        # for probe.py
    python -m extras.lewm surprise --data test.h5 --checkpoint runs/tworoom        # for stats.py
"""

import argparse
import math
import time
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import trange

import model
from common import checkpoint, cli, devices, files, latents
from common.cli import BadInput, Stopped
from common.devices import StopRequests
from common.scores import Line
from data import episodes, testsets
from data.episodes import Episode
from data.footage import EpisodeVideo
from extras import lewm_files
from surprise import write_scores
from train import Muon

SKIP = 5  # steps of the simulator from one frame to the next; their actions are taken together
SAVE_EVERY = 20.0  # seconds


@dataclass(frozen=True)
class Config:
    """The defaults are the release's."""

    actions: int = 2  # numbers in one action
    resolution: int = 224
    patch: int = 14  # this, depth, heads and position_std apply only if the encoder is a ViT
    width: int = 192
    depth: int = 12
    heads: int = 3
    position_std: float = 0.02  # files of version 0.1's small model have another
    projector: int = 2048
    history: int = 3
    predictor_depth: int = 6
    predictor_heads: int = 16
    head_width: int = 64
    predictor_mlp: int = 2048
    # Fingerprints are made from the repr, and those of older checkpoints must not change.
    encoder: str = field(default="vit", repr=False)  # or "conv"


@dataclass(frozen=True)
class Recipe:
    steps: int = 139_330  # ten epochs of PushT
    batch: int = 128
    lr: float = 5e-5
    sigreg: float = 0.09  # its weight in the loss
    directions: int = 1024
    muon: bool = False  # Muon in place of AdamW, for the encoder's and its projector's matrices


SMALL = Config(  # for minutes on a CPU; docs/lewm.md gives the reasons
    encoder="conv",
    resolution=64,
    projector=512,
    predictor_depth=1,
    predictor_heads=2,
    head_width=32,
    predictor_mlp=256,
)
BRIEF = Recipe(steps=6000, batch=64, lr=2e-3, sigreg=0.3, directions=64, muon=True)
SIZES = {"paper": (Config(), Recipe()), "small": (SMALL, BRIEF)}


class LeWM(nn.Module):
    action_mean: Tensor
    action_std: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.encoder = ConvEncoder(config) if config.encoder == "conv" else ViT(config)
        self.projector = projector(config)
        self.action_encoder = nn.Sequential(
            nn.Linear(SKIP * config.actions, 10),
            nn.Linear(10, 4 * width),
            nn.SiLU(),
            nn.Linear(4 * width, width),
        )
        self.predictor = Predictor(config)
        self.pred_proj = projector(config)
        self.register_buffer("action_mean", torch.zeros(config.actions))
        self.register_buffer("action_std", torch.ones(config.actions))

    def encode(self, frames: Tensor) -> Tensor:
        """(B, T, H, W, 3), from 0 to 255, to z: (B, T, D). Each frame is encoded alone."""
        return self.projector(self.encoder(frames.flatten(0, 1))).unflatten(0, frames.shape[:2])

    def predict(self, z: Tensor, actions: Tensor) -> Tensor:
        """From each z, those before it and (B, T * SKIP, A) actions, the next z: (B, T, D)."""
        actions = ((actions - self.action_mean) / self.action_std).nan_to_num()
        x = self.predictor(z, self.action_encoder(actions.reshape(*z.shape[:2], -1)))
        return self.pred_proj(x.flatten(0, 1)).view_as(z)

    def errors(self, z: Tensor, actions: Tensor) -> Tensor:
        """The squared error of predicting each z but the first: (B, T - 1)."""
        return (self.predict(z[:, :-1], actions).float() - z[:, 1:].float()).square().mean(dim=-1)


def sigreg(z: Tensor, directions: Tensor) -> Tensor:
    """How far (T, B, D) latents are from a standard Gaussian, along (D, M) directions of length 1.

    A distribution is fixed by its characteristic function, the mean of exp(i t x). A Gaussian's is
    exp(-t^2 / 2). Integrate the squared gap between the two over t, by trapezoids, weighted by that
    same bell. In bfloat16 this ends in NaN, so call it outside autocast.
    """
    t = torch.linspace(0, 3, 17, device=z.device)
    bell = torch.exp(-(t**2) / 2)
    angles = (z.float() @ directions)[..., None] * t  # (T, B, M, 17)
    gap = (angles.cos().mean(dim=1) - bell).square() + angles.sin().mean(dim=1).square()
    return z.shape[1] * 2 * torch.trapezoid(gap * bell, t).mean()  # twice, for t below 0


def projector(config: Config) -> nn.Module:
    """A LayerNorm's output lies on a sphere, and so cannot be Gaussian. This frees it."""
    width, hidden = config.width, config.projector
    return nn.Sequential(
        nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.GELU(), nn.Linear(hidden, width)
    )


class ViT(nn.Module):
    """An image ViT, of V-JEPA's own blocks, with learned positions. Its output is a class token."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.patch, width = config.patch, config.width
        self.embed = nn.Linear(3 * config.patch**2, width)
        self.cls = nn.Parameter(0.02 * torch.randn(1, 1, width))
        tokens = 1 + (config.resolution // config.patch) ** 2
        self.positions = nn.Parameter(config.position_std * torch.randn(1, tokens, width))
        blocks = [model.Block(width, config.heads, 4 * width, "gelu") for _ in range(config.depth)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width)
        model.initialise(self, std=0.02)
        for block in blocks:  # each of a block's two branches begins by adding half the variance
            block.out.weight.data /= math.sqrt(2)
            block.down.weight.data /= math.sqrt(2)
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = 1e-12  # transformers' default, which the release has

    def forward(self, frames: Tensor) -> Tensor:
        side = self.patch
        patches = frames.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
        x = self.embed(model.normalise(patches.flatten(3).flatten(1, 2)))  # (B, N, D)
        x = torch.cat([self.cls.expand(len(x), -1, -1), x], dim=1) + self.positions
        for block in self.blocks:
            x = block(x, None)
        return self.norm(x[:, 0])


class ConvEncoder(nn.Module):
    """Our small encoder: three convolutions find features, and each is summed up by where it is."""

    mean_frame: Tensor
    pixel_std: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(3, 32, kernel_size=4, stride=4),
            nn.Hardtanh(0, 1),  # a ReLU with a ceiling, or a new colour would swamp all else
            nn.Conv2d(32, 32, kernel_size=4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=3, padding=1),
            nn.ReLU(),
        )
        self.out = nn.Linear(3 * 64, config.width)
        self.norm = nn.LayerNorm(config.width)
        self.register_buffer("mean_frame", torch.zeros(config.resolution, config.resolution, 3))
        self.register_buffer("pixel_std", torch.ones(()))

    def measure(self, frames: Tensor) -> None:
        """Most of a frame never changes. Less the mean frame, only the moving things are left."""
        self.mean_frame = frames.float().mean(dim=0)
        self.pixel_std = (frames - self.mean_frame).std().clamp(min=1)

    def forward(self, frames: Tensor) -> Tensor:
        pixels = frames.to(torch.float32, copy=True).sub_(self.mean_frame).div_(self.pixel_std)
        maps = self.convolutions(pixels.permute(0, 3, 1, 2))  # (B, 64, side, side)
        # Each map's sum, and its sums weighted by row and by column: how much of the feature there
        # is, and where. So what is learned of a thing in one place holds in all places.
        side = maps.shape[-1]
        axis = torch.linspace(-1, 1, side, device=maps.device)
        row, column = torch.cartesian_prod(axis, axis).T
        weights = torch.stack([torch.ones_like(row), row, column], dim=1)  # (side * side, 3)
        moments = maps.flatten(2) @ weights / side  # (B, 64, 3)
        return self.norm(self.out(moments.flatten(1)))


class Predictor(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(1, config.history, config.width))
        self.blocks = nn.ModuleList(ActionBlock(config) for _ in range(config.predictor_depth))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, z: Tensor, actions: Tensor) -> Tensor:
        x = z + self.positions[:, : z.shape[1]]
        for block in self.blocks:
            x = block(x, actions)
        return self.norm(x)


class ActionBlock(nn.Module):
    """A causal block. The action shifts and scales each branch's input, and gates its output."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, width, hidden = config.predictor_heads, config.width, config.predictor_mlp
        inner = config.predictor_heads * config.head_width
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * inner, bias=False))
        self.out = nn.Sequential(nn.Linear(inner, width), nn.Dropout(0.1))
        up = [nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Dropout(0.1)]
        self.mlp = nn.Sequential(*up, nn.Linear(hidden, width), nn.Dropout(0.1))
        self.modulation = nn.Linear(width, 6 * width)
        for parameter in self.modulation.parameters():
            nn.init.zeros_(parameter)  # with its gates shut, a block begins by doing nothing

    def forward(self, x: Tensor, actions: Tensor) -> Tensor:
        controls = self.modulation(F.silu(actions)).chunk(2, dim=-1)
        for branch, control in zip((self.attention, self.mlp.forward), controls):
            shift, scale, gate = control.chunk(3, dim=-1)
            x = x + gate * branch(F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift)
        return x

    def attention(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1 * self.training, is_causal=True)
        return self.out(x.transpose(1, 2).flatten(2))


def learning_rate(recipe: Recipe, step: int) -> float:
    """Up along a line for 1% of the steps, and then down to 0 along a cosine."""
    warmup = 0.01 * recipe.steps
    if step < warmup:
        return recipe.lr * step / warmup
    progress = (step - warmup) / (recipe.steps - warmup)
    return recipe.lr * (1 + math.cos(math.pi * progress)) / 2


def make_optimizers(net: LeWM, recipe: Recipe, dtype: torch.dtype) -> list[Optimizer]:
    if not recipe.muon:
        return [torch.optim.AdamW(net.parameters(), weight_decay=1e-3, fused=True)]
    matrices, others = [], []
    for name, weight in net.named_parameters():
        if name.startswith(("encoder.", "projector.")) and weight.ndim > 1:
            matrices.append(weight)
        else:
            others.append(weight)
    muon = Muon(matrices, dtype)
    muon.param_groups[0]["weight_decay"] = 1e-3
    return [torch.optim.AdamW(others, weight_decay=1e-3, fused=True), muon]


def untrained(config: Config, pools: episodes.Pools, actions: list[np.ndarray]) -> LeWM:
    """Fresh weights, and the scales of these episodes' actions and pixels."""
    net = LeWM(replace(config, actions=actions[0].shape[1]))
    net.action_mean, net.action_std = lewm_files.action_statistics(actions)
    if isinstance(net.encoder, ConvEncoder):
        drawn = pools.draw(0, 1, 2000, np.random.default_rng(0))
        net.encoder.measure(torch.stack([pools.held[one][at] for one, at in drawn]))
    return net


def train(args: argparse.Namespace, device: torch.device) -> None:
    config, recipe = SIZES[args.size]
    recipe = replace(recipe, **cli.given(args, "steps"))
    dtype = devices.training_dtype(args.dtype, device)
    span = SKIP * config.history  # steps of the simulator in one sample
    found = episodes.listed(args.data, shortest=span + 1)[: args.episodes]
    pools = episodes.Pools(found, config.resolution)
    actions = {episode: episode.actions() for episode in found}

    torch.manual_seed(args.seed)
    net = untrained(config, pools, list(actions.values())).to(device)
    optimizers = make_optimizers(net, recipe, dtype)

    path = Path(args.checkpoint, "lewm.pt")
    settings = {**asdict(net.config), **asdict(recipe), "seed": args.seed, "data": pools.name}
    first = lewm_files.resume(path, settings, net, optimizers)
    if first < recipe.steps:
        pools.load(first)  # now, while a signal still stops the run at once

    saved_at = time.monotonic()
    bar = trange(first, recipe.steps, initial=first, total=recipe.steps, unit="step")
    with StopRequests() as stop_requests:
        for step in bar:
            # A step's samples and its dropout depend on the seed and the step alone.
            rng = np.random.default_rng([args.seed, step])
            torch.manual_seed(rng.integers(2**31))
            drawn = pools.draw(step, span + 1, recipe.batch, rng)
            frames = torch.stack([pools.held[one][at : at + span + 1 : SKIP] for one, at in drawn])
            moves = torch.from_numpy(np.stack([actions[one][at : at + span] for one, at in drawn]))

            with devices.autocast(device, dtype):
                z = net.encode(frames.to(device))
                error = net.errors(z, moves.to(device)).mean()
            directions = torch.randn(config.width, recipe.directions, device=device)
            gap = sigreg(z.transpose(0, 1), F.normalize(directions, dim=0))
            loss = error + recipe.sigreg * gap
            loss.backward()
            if not math.isfinite(nn.utils.clip_grad_norm_(net.parameters(), 1.0)):
                raise BadInput(f"step {step}: the loss is not finite; {path} is left as it was")
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = learning_rate(recipe, step)
                optimizer.step()
            net.zero_grad()

            bar.set_postfix(error=f"{error:.3f}", sigreg=f"{gap:.2f}", refresh=False)
            stopping = stop_requests.requested
            if stopping or step + 1 == recipe.steps or time.monotonic() - saved_at > SAVE_EVERY:
                lewm_files.save(path, settings, net, optimizers, step + 1)
                saved_at = time.monotonic()
            if stopping:
                raise Stopped(f"stopped at step {step + 1}")
    print(f"Trained: {path}")


@torch.inference_mode()
def encode(net: LeWM, frames: Tensor) -> Tensor:
    """One episode's frames to its z."""
    device = net.action_mean.device
    return torch.cat([net.encode(part[None].to(device))[0] for part in frames.split(128)])


@torch.inference_mode()
def surprise(net: LeWM, episode: Episode) -> Line:
    """The error of each prediction one frame ahead, from the true z of the frames before it."""
    history, z = net.config.history, encode(net, episode.pixels(net.config.resolution)[::SKIP])
    actions = torch.from_numpy(episode.actions()).to(z.device)
    if actions.shape[1] != net.config.actions:
        raise BadInput(f"{episode.path}: its actions are not of the size that this model knows")
    starts = range(len(z) - history)
    windows = torch.stack([z[i : i + history + 1] for i in starts])
    moves = torch.stack([actions[SKIP * i : SKIP * (i + history)] for i in starts])
    spans = [[SKIP * i, SKIP * (i + history)] for i in starts]
    errors = net.errors(windows, moves)[:, -1].tolist()
    return {"contexts": [history], "starts": list(starts), "spans": spans, "surprise": [errors]}


def load(args: argparse.Namespace, device: torch.device) -> tuple[LeWM, LeWM, Path]:
    """The model, its untrained twin, and the folder for their results."""
    config, weights, folder = lewm_files.read(
        args.checkpoint, args.actions or args.data, bool(args.actions)
    )
    torch.manual_seed(args.untrained or 0)
    net, twin = LeWM(Config(**config)), LeWM(Config(**config))
    with checkpoint.strictly(args.checkpoint):
        net.load_state_dict(weights)
    for name, scale in net.named_buffers():  # the baseline gets the same input
        if name.endswith(("action_mean", "action_std", "mean_frame", "pixel_std")):
            twin.get_buffer(name).copy_(scale)
    return net.eval().to(device), twin.eval().to(device), folder


def write_latents(args: argparse.Namespace, device: torch.device) -> None:
    net, twin, folder = load(args, device)
    out = args.out or folder / f"{args.data.stem}-latents.npz"

    def rows(episode: Episode) -> latents.Latents:
        frames = episode.pixels(net.config.resolution)
        z = {
            "z": encode(net, frames).cpu().numpy(),
            "untrained": encode(twin, frames).cpu().numpy(),
        }
        return z | {"episode": np.full(episode.length, episode.number)} | episode.quantities()

    found = episodes.listed(args.data)[: args.episodes or 1000]
    jobs = [partial(rows, episode) for episode in found]
    identity = checkpoint.fingerprint(net), episodes.name(found)
    latents.write(out, latents.collect(jobs, out.parent, identity))
    print(f"Now: {cli.command('probe')} --latents {out}")


def evaluate(args: argparse.Namespace, device: torch.device) -> None:
    net, twin, folder = load(args, device)
    name, stem = str(folder), files.unique_stem(args.data)
    if args.untrained is not None:
        net, name, stem = twin, "untrained", f"{stem}-untrained{args.untrained}"
    videos = testsets.episode_videos(args.data, SKIP * net.config.history + 1, args.episodes)

    def score(some: list[EpisodeVideo], progress: object) -> list[Line]:
        return [surprise(net, video.episode) for video in some]

    about = {"model": name, "settings": {"weights": checkpoint.fingerprint(net)}}
    write_scores(args.out or folder / f"{stem}.jsonl", videos, score, about)


def main() -> None:
    commands = {"train": train, "latents": write_latents, "surprise": evaluate}
    parser = cli.Parser(__doc__)
    add, count = parser.add_argument, cli.whole(1)
    add("command", choices=commands)
    add("--data", type=Path, required=True, help="an HDF5 file of episodes")
    add("--checkpoint", required=True, help="a run's folder, or released weights' hub name or path")
    add("--episodes", type=count, help="default: all to train, 1000 for latents, 100 to score")
    devices.add_device_flag(parser)
    add = parser.add_argument_group("train").add_argument
    add("--size", choices=SIZES, default="paper", help="small is for a CPU")
    add("--steps", type=count, help="how many; the schedule scales with it")
    add("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where it is native")
    add("--seed", type=cli.whole(0), default=0, help="for the weights and the samples")
    add = parser.add_argument_group("latents and surprise").add_argument
    add("--out", type=Path, help="the file to write (default: beside the checkpoint)")
    add("--untrained", type=cli.whole(0), metavar="SEED", help="score fresh weights: the baseline")
    add("--actions", type=Path, help="the episodes that others' weights were trained on")
    args = parser.parse_args()
    if args.command == "train" and (args.out or devices.WORLD_SIZE > 1):
        parser.error("training takes one process, and writes into --checkpoint")

    heavy = args.command == "train" and args.size == "paper"
    device = devices.choose_device(args.device, small=not heavy)
    devices.join(device)
    devices.print_main(f"LeWorldModel, on {device}")
    commands[args.command](args, device)


if __name__ == "__main__":
    cli.run(main)
