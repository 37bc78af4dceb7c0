"""LeWorldModel (Maes et al., arXiv 2603.19312): a JEPA with actions, and no target encoder.

    frame -> encoder -> z          (the last three z, and the actions since) -> predictor -> next z

Both ends of the prediction get gradients, so giving every frame the same z would make the error 0.
SIGReg forbids that: it asks that z be spread like a standard Gaussian.

    python -m extras.lewm train --data tworoom.h5 --size small --checkpoint runs/tworoom
    python -m extras.lewm latents --data tworoom.h5 --checkpoint runs/tworoom        # for probe.py
    python -m extras.lewm surprise --data test.h5 --checkpoint runs/tworoom        # for stats.py
"""

import math
import time
from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from tqdm import trange

import model
import train
from common import checkpoint, cli, devices, files, latents, score_writer
from common.cli import BadInput, Stopped
from data import episodes, testsets
from data.episodes import Episode
from extras import convert
from surprise import PROTOCOLS, report

SKIP = 5  # steps of the simulator from one frame to the next; their actions are taken together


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
    encoder: str = "vit"  # or "conv"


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


# --------------------------------------------------------------------------------------------------
# The model and its loss


class LeWM(nn.Module):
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
        self.action_mean = nn.Buffer(torch.zeros(config.actions))
        self.action_std = nn.Buffer(torch.ones(config.actions))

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
        self.patch = config.patch
        width = config.width
        self.embed = nn.Linear(3 * config.patch**2, width)
        self.cls = nn.Parameter(0.02 * torch.randn(1, 1, width))
        tokens = 1 + (config.resolution // config.patch) ** 2
        self.positions = nn.Parameter(config.position_std * torch.randn(1, tokens, width))
        blocks = [model.Block(width, config.heads, 4 * width, "gelu") for _ in range(config.depth)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width, eps=1e-12)  # transformers' default, which the release has
        model.initialise(self, std=0.02)
        for block in blocks:  # each of a block's two branches begins by adding half the variance
            block.out.weight.data /= math.sqrt(2)
            block.down.weight.data /= math.sqrt(2)
            block.norm1.eps = block.norm2.eps = self.norm.eps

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
        self.mean_frame = nn.Buffer(torch.zeros(config.resolution, config.resolution, 3))
        self.pixel_std = nn.Buffer(torch.ones(()))

    def forward(self, frames: Tensor) -> Tensor:
        # Most of a frame never changes. Less the mean frame, only the moving things are left.
        pixels = (frames - self.mean_frame).div_(self.pixel_std)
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
        self.heads = config.predictor_heads
        width, hidden = config.width, config.predictor_mlp
        inner = self.heads * config.head_width
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * inner, bias=False))
        self.out = nn.Sequential(nn.Linear(inner, width), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, hidden),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(hidden, width),
            nn.Dropout(0.1),
        )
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


# --------------------------------------------------------------------------------------------------
# Training

FORMAT = "lewm 1"
SAVE_EVERY = 20.0  # seconds


def learning_rate(recipe: Recipe, step: int) -> float:
    """Up along a line for 1% of the steps, and then down to 0 along a cosine."""
    warmup = 0.01 * recipe.steps
    if step < warmup:
        return recipe.lr * step / warmup
    progress = (step - warmup) / (recipe.steps - warmup)
    return recipe.lr * (1 + math.cos(math.pi * progress)) / 2


def make_optimizers(net: LeWM, recipe: Recipe, dtype: torch.dtype) -> dict[str, Optimizer]:
    """By their keys in a checkpoint. The loop sets their rates."""
    matrices, others = [], []
    for name, weight in net.named_parameters():
        if recipe.muon and name.startswith(("encoder.", "projector.")) and weight.ndim > 1:
            matrices.append(weight)
        else:
            others.append(weight)
    optimizers: dict[str, Optimizer] = {"optimizer": AdamW(others, fused=True)}
    if matrices:
        optimizers["muon"] = train.Muon(matrices, dtype)
    return optimizers


def action_scales(actions: Any) -> tuple[Tensor, Tensor]:
    """The mean and the SD of some episodes' actions."""
    rows = torch.from_numpy(np.concatenate(list(actions)))
    std, mean = torch.std_mean(rows[rows.isfinite().all(dim=1)], dim=0)
    return mean, std.where(std > 0, 1)


def fit(args: Namespace, device: torch.device) -> None:
    if args.out or devices.WORLD_SIZE > 1:
        raise BadInput("training takes one process, and writes into --checkpoint")
    config, recipe = SIZES[args.size]
    span = SKIP * config.history  # steps of the simulator in one sample
    found = episodes.listed(args.data, shortest=span + 1)[: args.episodes]
    pools = episodes.Pools(found, config.resolution)
    actions = {episode: episode.actions() for episode in found}
    config = replace(config, actions=actions[found[0]].shape[1])
    recipe = replace(recipe, **cli.given(args, "steps"))

    # Resume, if this very command has run before. A run records which code has trained it.
    path = Path(args.checkpoint, "lewm.pt")
    code = files.code_digest(__file__, model.__file__, train.__file__, episodes.__file__)
    run, saved = checkpoint.resume(
        path, config, recipe, code, "--checkpoint", seed=args.seed, data=pools.name
    )
    first = run["step"]
    if first == recipe.steps:
        return print("It was trained before, so there is nothing to do.")

    # Fresh weights, and the scales of these episodes' actions and pixels.
    torch.manual_seed(args.seed)
    net = LeWM(config)
    net.action_mean[:], net.action_std[:] = action_scales(actions.values())
    if isinstance(net.encoder, ConvEncoder):
        frames = pools.pixels(pools.draw(0, 1, 2000, np.random.default_rng(0)))[:, 0].float()
        net.encoder.mean_frame[:] = mean = frames.mean(dim=0)
        net.encoder.pixel_std[...] = (frames - mean).std().clamp(min=1)

    dtype = devices.training_dtype(args.dtype, device)
    optimizers = make_optimizers(net.to(device), recipe, dtype)
    if saved:
        with checkpoint.strictly(path):
            net.load_state_dict(saved["weights"])
            for key, optimizer in optimizers.items():
                optimizer.load_state_dict(saved[key])
    pools.load(first)  # now, while a signal still stops the run at once

    saved_at = time.monotonic()
    bar = trange(first, recipe.steps, initial=first, total=recipe.steps, unit="step")
    with devices.StopRequests() as stop:
        for step in bar:
            # A step's samples and its dropout depend on the seed and the step alone.
            rng = np.random.default_rng([args.seed, step])
            torch.manual_seed(rng.integers(2**31))
            drawn = pools.draw(step, span + 1, recipe.batch, rng)
            frames = pools.pixels(drawn, SKIP)
            moves = np.stack([actions[one][steps][:-1] for one, steps in drawn])

            # The loss has two terms: predict the next z, and keep z spread like a Gaussian.
            with devices.autocast(device, dtype):
                z = net.encode(frames.to(device))  # (B, history + 1, D)
                error = net.errors(z, torch.tensor(moves, device=device)).mean()
            directions = torch.randn(config.width, recipe.directions, device=device)
            gap = sigreg(z.transpose(0, 1), F.normalize(directions, dim=0))
            loss = error + recipe.sigreg * gap

            loss.backward()
            if not nn.utils.clip_grad_norm_(net.parameters(), 1.0).isfinite():
                raise BadInput(f"step {step}: the loss is not finite; {path} is left as it was")
            for optimizer in optimizers.values():
                optimizer.param_groups[0].update(lr=learning_rate(recipe, step), weight_decay=1e-3)
                optimizer.step()
            net.zero_grad()
            bar.set_postfix(error=error.item(), sigreg=gap.item(), refresh=False)

            done = run["step"] = step + 1
            stopping = stop.requested
            if stopping or done == recipe.steps or time.monotonic() - saved_at > SAVE_EVERY:
                saved = {key: optimizer.state_dict() for key, optimizer in optimizers.items()}
                saved |= {"format": FORMAT, "config": asdict(config), "weights": net.state_dict()}
                checkpoint.write(saved | run, path)
                saved_at = time.monotonic()
            if stopping:
                raise Stopped(f"stopped at step {done}")
    print(f"Trained: {path}{checkpoint.remarks(run)}")


# --------------------------------------------------------------------------------------------------
# Latents and surprise


@torch.inference_mode()
def encode(net: LeWM, frames: Tensor) -> Tensor:
    """One episode's frames to its z."""
    device = net.action_mean.device
    return torch.cat([net.encode(part[None].to(device))[0] for part in frames.split(128)])


@torch.inference_mode()
def surprise(net: LeWM, episode: Any) -> dict[str, Any]:
    """The error of each prediction one frame ahead, from the true z of the frames before it."""
    z = encode(net, episode.pixels(net.config.resolution)[::SKIP])
    actions = torch.tensor(episode.actions(), device=z.device)
    if actions.shape[1] != net.config.actions:
        raise BadInput(f"{episode.path}: its actions are not of the size that this model knows")

    # A window is the history and the frame after it. Its span is counted in the simulator's steps.
    history = net.config.history
    starts = list(range(len(z) - history))
    spans = [[SKIP * i, SKIP * (i + history)] for i in starts]
    windows = torch.stack([z[i : i + history + 1] for i in starts])
    moves = torch.stack([actions[begin:end] for begin, end in spans])
    errors = net.errors(windows, moves)[:, -1].tolist()  # of the prediction with a full history

    line = {"contexts": [history], "starts": starts, "spans": spans, "surprise": [errors]}
    return line | {"avg": np.mean(errors), "max": max(errors)}  # as V-JEPA's Eq. S3


def write_latents(args: Namespace, device: torch.device) -> None:
    """For probe.py: each frame's z, the untrained twin's, and the true state."""
    net, twin, folder = load(args, device)

    def rows(episode: Episode) -> latents.Latents:
        frames = episode.pixels(net.config.resolution)
        return {
            "z": encode(net, frames).numpy(force=True),
            "untrained": encode(twin, frames).numpy(force=True),
            "episode": np.full(episode.length, episode.number),
            **episode.quantities(),
        }

    found = episodes.listed(args.data)[: args.episodes or 1000]
    jobs = [partial(rows, episode) for episode in found]
    out = args.out or folder / f"{args.data.stem}-latents.npz"
    identity = checkpoint.fingerprint(net), episodes.name(found)
    latents.write(out, latents.collect(jobs, out.parent, identity))
    print(f"Now: {cli.command('probe')} --latents {out}")


def write_scores(args: Namespace, device: torch.device) -> None:
    """For stats.py: a curve of surprise for each episode."""
    net, twin, folder = load(args, device)
    name = folder.as_posix()
    stem = files.unique_stem(args.data)
    if args.untrained is not None:
        net, name = twin, "untrained"
        stem += f"-untrained{args.untrained}"
    out = args.out or folder / f"{stem}.jsonl"
    videos = testsets.episode_videos(args.data, SKIP * net.config.history + 1, args.episodes)

    about = {"model": name, "settings": {"weights": checkpoint.fingerprint(net)}}
    with score_writer.opened(out, videos, about) as file:
        # Scores are resumed only by code that gives them: measure one finished video again.
        if file.witness:
            again = surprise(net, file.witness.source)
            file.confirm(file.witness_line["surprise"], again["surprise"])
        for scene in file.todo():
            file.append(scene, [surprise(net, video.source) for video in scene])
        lines = file.lines()
    if devices.IS_MAIN:
        report(lines, out, net, videos, PROTOCOLS["episodes"])


# --------------------------------------------------------------------------------------------------
# Loading our lewm.pt, or the release's weights.pt

RENAMES = {  # from the release's names to ours, in this order
    r"^encoder\.(encoder\.layer|layers)\.": "encoder.blocks.",  # transformers 4, and 5
    r"attention\.(attention\.query|q_proj)": "query",
    r"attention\.(attention\.key|k_proj)": "key",
    r"attention\.(attention\.value|v_proj)": "value",
    r"attention\.(output\.dense|o_proj)": "out",
    r"intermediate\.dense|mlp\.fc1": "up",
    r"output\.dense|mlp\.fc2": "down",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layernorm|transformer\.norm": "norm",
    r"embeddings\.cls_token": "cls",
    r"embeddings\.position_embeddings|pos_embedding": "positions",
    r"embeddings\.patch_embeddings\.projection": "embed",
    r"transformer\.layers": "blocks",
    r"attn\.norm": "qkv.0",
    r"attn\.to_qkv": "qkv.1",
    r"attn\.to_out": "out",
    r"adaLN_modulation\.1": "modulation",
    r"\.net\.": ".",
    r"action_encoder\.patch_embed": "action_encoder.0",
    r"action_encoder\.embed\.0": "action_encoder.1",
    r"action_encoder\.embed\.2": "action_encoder.3",
}
# The release omits the mean and SD of its training actions. These are as others report them.
ACTIONS = {
    "tworoom": ([0.00314, -0.05159], [0.86757, 0.86888]),
    "pusht": ([-0.0078126, 0.0068607], [0.2084675, 0.2067487]),
    "reacher": ([0.0, 0.0], [0.577, 0.577]),
    "cube": (
        [0.0108847, -0.0031414, 0.0026466, 0.0004239, 0.1592526],
        [0.2894199, 0.3937171, 0.6431367, 0.3928017, 0.2503074],
    ),
}


def load(args: Namespace, device: torch.device) -> tuple[LeWM, LeWM, Path]:
    """The model, its untrained twin, and the folder for their results."""
    path = folder = Path(args.checkpoint)
    if len(path.parts) == 2 and not path.parent.exists():  # OWNER/NAME, on Hugging Face
        path = convert.from_hub(args.checkpoint, "weights.pt")
        folder = Path("runs", folder.name)
    if path.is_file():
        folder = path.parent
    else:
        path /= "weights.pt" if (path / "weights.pt").exists() else "lewm.pt"
    if not path.exists():
        raise BadInput(f"{args.checkpoint}: no such checkpoint; the command `train` writes one")

    saved = checkpoint.read(path)
    with checkpoint.strictly(args.checkpoint):
        if saved.get("format") == FORMAT:
            config, weights = Config(**saved["config"]), saved["weights"]
        else:
            config, weights = from_release(saved, args)

    torch.manual_seed(args.untrained or 0)
    net, twin = LeWM(config), LeWM(config)
    with checkpoint.strictly(args.checkpoint):
        net.load_state_dict(weights)
    for name, scale in twin.named_buffers():  # the baseline gets the same input
        if name.endswith(("action_mean", "action_std", "mean_frame", "pixel_std")):
            scale.copy_(weights[name])
    return net.eval().to(device), twin.eval().to(device), folder


def from_release(released: convert.Weights, args: Namespace) -> tuple[Config, convert.Weights]:
    """All of the released models have the paper's size. They differ only in their actions."""
    weights = convert.fuse_qkv(convert.renamed(released, RENAMES))
    for key in ("encoder.embed.weight", "action_encoder.0.weight"):
        weights[key] = convert.as_linear(weights[key])
    if args.actions:
        mean, std = action_scales(one.actions() for one in episodes.listed(args.actions))
    elif world := episodes.environment(args.data):
        mean, std = torch.tensor(ACTIONS[world])
    else:
        raise BadInput(f"{args.data}: is of none of the four environments, so give --actions")
    weights |= {"action_mean": mean, "action_std": std}
    return Config(actions=len(mean)), weights


# --------------------------------------------------------------------------------------------------
# The command


def main() -> None:
    commands = {"train": fit, "latents": write_latents, "surprise": write_scores}
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("command", choices=commands)
    add("--data", type=Path, required=True, help="an HDF5 file of episodes")
    add("--checkpoint", required=True, help="a run's folder, or released weights' hub name or path")
    add(
        "--episodes",
        type=cli.whole(1),
        help="default: all to train, 1000 for latents, 100 to score",
    )
    devices.add_device_flag(parser)
    add = parser.add_argument_group("train").add_argument
    add("--size", choices=SIZES, default="paper", help="small is for a CPU")
    add("--steps", type=cli.whole(1), help="how many; the schedule scales with it")
    add("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16 where it is native")
    add("--seed", type=cli.whole(0), default=0, help="for the weights and the samples")
    add = parser.add_argument_group("latents and surprise").add_argument
    add("--out", type=Path, help="the file to write (default: beside the checkpoint)")
    add("--untrained", type=cli.whole(0), metavar="SEED", help="score fresh weights: the baseline")
    add("--actions", type=Path, help="the episodes that others' weights were trained on")
    args = parser.parse_args()

    heavy = args.command == "train" and args.size == "paper"
    device = devices.choose_device(args.device, small=not heavy)
    devices.join(device)
    devices.print_main(f"LeWorldModel, on {device}")
    commands[args.command](args, device)


if __name__ == "__main__":
    cli.run(main)
