"""V-JEPA: hide a part of a video, and predict its representation, not its pixels.

    clip -> context tokens -> encoder -> predictor -> prediction
    clip -> all tokens -> target encoder -> those at the target's positions -> target

A representation, or latent, is the vector that an encoder gives a token. The loss is the distance
between prediction and target (Eq. S1). The target encoder gets no gradient: its weights are an
exponential moving average (EMA) of the encoder's. All three networks are vision transformers (ViT).
Equations and tables are those of Garrido et al., arXiv 2502.11831.

Shapes: B clips of T frames; N tokens a clip, of which K are context and M are targets; D channels.
"""

import copy
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn

from common import checkpoint
from masks import TUBELET, Grid, Mask


@dataclass(frozen=True)
class Config:
    """All that it takes to rebuild a model. The defaults are those of Table S1 and its code."""

    name: str
    width: int  # the encoder's channels, D
    depth: int  # its blocks
    heads: int
    predictor_heads: int
    predictor_width: int = 384
    predictor_depth: int = 12
    mlp: str = "swiglu"  # or "gelu"
    mlp_ratio: float = 4.0  # how much wider the encoder's MLPs are inside
    predictor_mlp_ratio: float = 4.0
    positions: str = "rope"  # or, for Meta's released weights, "sincos" and "rope-vjepa2"
    theta: float = 10_000.0  # RoPE's frequencies run from 1 down towards 1 / theta
    mask_tokens: int = 2  # one for each of a clip's masks
    init_std: float = 0.02
    target: str = "latent"  # or, for the baselines that predict pixels, "pixels" or "raw-pixels"
    patch: int = 16  # a token's side, in pixels
    resolution: int = 224  # the side, the length and the rate of the clips that it trains on
    frames: int = 16
    fps: float = 16 / 3

    @property
    def is_toy(self) -> bool:
        return self.name.startswith("toy")

    @property
    def patch_values(self) -> int:
        """How many numbers a token's pixels are."""
        return TUBELET * self.patch * self.patch * 3

    @property
    def activations(self) -> float:
        """How many channels of a clip the blocks that learn must keep, which sets its memory."""
        tokens = self.grid(self.frames, self.resolution).size
        # Over a clip's two masks the encoder gets up to half of them, and the predictor all, twice.
        in_encoder = tokens / 2 * self.width * self.depth
        return in_encoder + 2 * tokens * self.predictor_width * self.predictor_depth

    def grid(self, frames: int, resolution: int) -> Grid:
        return Grid(frames // TUBELET, resolution // self.patch, resolution // self.patch)


def toy(name: str, width: int, depth: int, heads: int) -> Config:
    """A model for a laptop: 3 x 3 patches a frame. docs/toy.md gives the reason for each value."""
    return Config(
        name,
        width,
        depth,
        heads,
        predictor_heads=heads,
        predictor_width=width,
        predictor_depth=depth + 1,
        mlp="gelu",
        mlp_ratio=2.0,
        predictor_mlp_ratio=2.0,
        theta=10.0,
        init_std=0.08,
        patch=10,
        resolution=30,
    )


SIZES = {
    "toy-small": toy("toy-small", width=64, depth=1, heads=2),
    "toy": toy("toy", width=96, depth=2, heads=3),
    "toy-large": toy("toy-large", width=128, depth=3, heads=4),
    "B": Config("B", width=768, depth=12, heads=12, predictor_heads=12),
    "L": Config("L", width=1024, depth=24, heads=16, predictor_heads=16),
    "H": Config("H", width=1280, depth=32, heads=16, predictor_heads=16),
}


# --------------------------------------------------------------------------------------------------
# V-JEPA


class VJEPA(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.predictor = Predictor(config)
        initialise(self, config.init_std)
        # The target encoder begins as the encoder's twin. Pixels as targets need none.
        self.target_encoder: nn.Module = nn.Identity()
        if config.target == "latent":
            self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    def forward(self, clips: Tensor, masks: list[Mask]) -> tuple[Tensor, Tensor]:
        """Eq. S1 for each mask and each clip, (masks, B), and the targets of all tokens.

        `clips` is (B, T, H, W, 3), from 0 to 255.
        """
        patches, positions = tokenise(clips, self.config)  # (B, N, pixels), (1, N, 3)
        targets = self.targets(patches, positions)  # (B, N, D), once for all masks
        errors = []
        for mask_index, mask in enumerate(masks):
            prediction = self.predict(patches, positions, mask, mask_index)  # (B, M, D)
            target = take(targets, mask.target)  # (B, M, D)
            errors.append(self.distance(prediction, target).mean(dim=1))  # (B,)
        return torch.stack(errors), targets

    def predict(self, patches: Tensor, positions: Tensor, mask: Mask, mask_index: int) -> Tensor:
        """The representations that the model expects at the target's positions."""
        context_positions = take(positions, mask.context)  # (B, K, 3)
        target_positions = take(positions, mask.target)  # (B, M, 3)
        # The encoder is handed only the context's patches, so nothing else can leak.
        context = self.encoder(take(patches, mask.context), context_positions)  # (B, K, D)
        return self.predictor(context, context_positions, target_positions, mask_index)

    @torch.no_grad()  # with a gradient here, the same vector for every token would make the loss 0
    def targets(self, patches: Tensor, positions: Tensor) -> Tensor:
        """What the predictor should say of each token, given the whole clip."""
        if self.config.target == "latent":
            latents = self.target_encoder(patches, positions).float()
            # Eq. S1 has no such norm, but the official code does. It keeps targets from shrinking.
            return F.layer_norm(latents, latents.shape[-1:])
        # The baselines predict pixels: standardised as in VideoMAE, or as they are.
        return standardise(patches) if self.config.target == "pixels" else patches

    def distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Each token's loss: the mean absolute error. For pixels it is squared, as in VideoMAE."""
        error = prediction.float() - target
        if self.config.target == "latent":
            return error.abs().mean(dim=-1)
        return error.square().mean(dim=-1)

    @torch.no_grad()
    def update_target(self, momentum: float) -> None:
        """The EMA: target = momentum * target + (1 - momentum) * encoder."""
        for target, weight in zip(self.target_encoder.parameters(), self.encoder.parameters()):
            target.lerp_(weight, 1 - momentum)

    def checkpoint_activations(self) -> None:
        """Trade time for memory: keep only each block's input, and run it again going backward."""
        self.encoder.body.checkpointing = True
        self.predictor.body.checkpointing = True

    @property
    def device(self) -> torch.device:
        return self.encoder.embed.weight.device


class Encoder(nn.Module):
    """A ViT, from patches to their representations."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embed = nn.Linear(config.patch_values, config.width)
        self.body = Transformer(config, config.width, config.depth, config.heads, config.mlp_ratio)

    def forward(self, patches: Tensor, positions: Tensor) -> Tensor:
        return self.body(self.embed(patches), positions)


class Predictor(nn.Module):
    """A narrower ViT, from the context's representations to the target's."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.predictor_width
        outputs = config.width if config.target == "latent" else config.patch_values
        self.embed = nn.Linear(config.width, width)
        self.mask_tokens = nn.Parameter(torch.zeros(config.mask_tokens, width))
        self.body = Transformer(
            config,
            width,
            config.predictor_depth,
            config.predictor_heads,
            config.predictor_mlp_ratio,
        )
        self.project = nn.Linear(width, outputs)

    def forward(
        self, context: Tensor, context_positions: Tensor, target_positions: Tensor, mask_index: int
    ) -> Tensor:
        B, K, _ = context.shape
        M = target_positions.shape[1]
        # One learned vector stands in for every target. Only their positions tell them apart.
        mask_tokens = self.mask_tokens[mask_index].expand(B, M, -1)  # (B, M, width)
        x = torch.cat([self.embed(context), mask_tokens], dim=1)  # (B, K + M, width)
        positions = torch.cat([context_positions, target_positions], dim=1)  # (B, K + M, 3)
        x = self.body(x, positions)
        return self.project(x[:, K:])  # (B, M, D)


# --------------------------------------------------------------------------------------------------
# From video to tokens


def tokenise(clips: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Cut (B, T, H, W, 3) clips into patches of 2 frames, and give each one's position."""
    B, T, H, _, _ = clips.shape
    grid, side = config.grid(frames=T, resolution=H), config.patch
    x = clips.reshape(B, grid.time, TUBELET, grid.rows, side, grid.columns, side * 3)
    x = x.permute(0, 1, 3, 5, 2, 4, 6)  # (B, time, rows, columns, 2, side, side * 3)
    patches = x.reshape(B, grid.size, config.patch_values)
    return normalise(patches), grid.positions(clips.device)


MEAN = 255 * torch.tensor([0.485, 0.456, 0.406])  # of red, green and blue in ImageNet
STD = 255 * torch.tensor([0.229, 0.224, 0.225])


def normalise(pixels: Tensor) -> Tensor:
    """Scale rows of r, g, b, r, g, b ... by the mean and SD of each colour."""
    count = pixels.shape[-1] // 3
    mean = MEAN.to(pixels.device, non_blocking=True).repeat(count)
    std = STD.to(pixels.device, non_blocking=True).repeat(count)
    return (pixels.float() - mean) / std


def standardise(patches: Tensor) -> Tensor:
    """Give each colour of each patch a mean of 0 and an SD of 1."""
    pixels = patches.unflatten(-1, (-1, 3))
    std, mean = torch.std_mean(pixels, dim=-2, keepdim=True)
    return ((pixels - mean) / (std + 1e-6)).flatten(-2)


def take(tokens: Tensor, indices: Tensor) -> Tensor:
    """Pick (B, K) of (B, N, D) tokens. Either may have a B of 1, to be shared by all clips."""
    clips = torch.arange(len(tokens), device=tokens.device)
    return tokens[clips[:, None], indices]


# --------------------------------------------------------------------------------------------------
# The transformer

Rope = tuple[Tensor, Tensor]  # the cosines and sines that `rotate` needs


class Transformer(nn.Module):
    def __init__(self, config: Config, width: int, depth: int, heads: int, ratio: float) -> None:
        super().__init__()
        self.config = config
        self.checkpointing = False
        self.head_width = width // heads
        hidden = round(width * ratio)
        self.blocks = nn.ModuleList(Block(width, heads, hidden, config.mlp) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        # Attention knows nothing of order, so it must be told where each token lies.
        rope = None
        if self.config.positions == "sincos":
            x = x + sincos(positions, x.shape[-1])
        else:
            rope = rope_table(positions, self.head_width, self.config)  # once, for all blocks
        for block in self.blocks:
            if self.checkpointing:
                x = torch.utils.checkpoint.checkpoint(block, x, rope, use_reentrant=False)
            else:
                x = block(x, rope)
        return self.norm(x)


class Block(nn.Module):
    """Tokens exchange what they know by attention, and then an MLP works on each one alone."""

    def __init__(self, width: int, heads: int, hidden: int, mlp: str) -> None:
        super().__init__()
        self.heads = heads
        self.swiglu = mlp == "swiglu"
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.up = nn.Linear(width, 2 * hidden if self.swiglu else hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor, rope: Rope | None) -> Tensor:
        x = x + self.attention(self.norm1(x), rope)
        return x + self.mlp(self.norm2(x))

    def attention(self, x: Tensor, rope: Rope | None) -> Tensor:
        B, N, D = x.shape
        q, k, v = self.qkv(x).view(B, N, 3, self.heads, -1).unbind(2)  # (B, N, heads, d)
        if rope is not None:
            q = rotate(q, *rope)
            k = rotate(k, *rope)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (B, heads, N, d)
        if x.is_cpu and N <= 256:  # on short sequences the formula beats torch's fused kernel
            weights = (q / math.sqrt(q.shape[-1]) @ k.mT).softmax(dim=-1)  # (B, heads, N, N)
            x = weights @ v
        else:
            x = F.scaled_dot_product_attention(q, k, v)
        return self.out(x.transpose(1, 2).reshape(B, N, D))

    def mlp(self, x: Tensor) -> Tensor:
        if self.swiglu:  # one half of the hidden layer gates the other
            gate, value = self.up(x).chunk(2, dim=-1)
            return self.down(F.silu(gate) * value)
        return self.down(F.gelu(self.up(x)))


@torch.no_grad()
def initialise(net: nn.Module, std: float) -> None:
    """Small random weights, and biases of 0."""
    for module in net.modules():
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=std)
            nn.init.zeros_(module.bias)
    # Every block adds to one sum. Deeper ones begin by adding less, so that it stays in bounds.
    for module in net.modules():
        if isinstance(module, Transformer):
            for depth, block in enumerate(module.blocks, start=1):
                block.get_parameter("out.weight").div_(math.sqrt(2 * depth))
                block.get_parameter("down.weight").div_(math.sqrt(2 * depth))


# --------------------------------------------------------------------------------------------------
# Positions: rotary position embedding (RoPE) in time, row and column


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each of a head's pairs of channels, (a, b), as a point in a plane.

    A query and a key are each turned by an angle that grows with their position. Their product then
    depends on how far apart they are, and not on where they are.
    """
    a, b = x.chunk(2, dim=-1)
    quarter_turn = torch.cat([-b, a], dim=-1)
    return x * cos.to(x.dtype) + quarter_turn * sin.to(x.dtype)  # (a cos - b sin, b cos + a sin)


def rope_table(positions: Tensor, head_width: int, config: Config) -> Rope:
    """From (B, N, 3) positions to the cosine and sine of each channel's angle."""
    # A third of the pairs turn with time, a third with the row and a third with the column.
    pairs = head_width // 2
    per_axis = pairs // 3
    index = torch.arange(per_axis, device=positions.device).expand(2, -1)  # for a, and for b
    if config.positions == "rope-vjepa2":
        # V-JEPA 2 gives a and b different angles. That is no longer a rotation, but its released
        # weights were trained with it.
        index = torch.stack([2 * index[0], 2 * index[1] + 1]) % per_axis
    frequencies = config.theta ** (-index / per_axis)  # fast ones tell near tokens apart
    angles = positions[:, :, None, :, None] * frequencies[:, None]  # (B, N, 2, 3, per_axis)
    angles = F.pad(angles.flatten(-2), (0, pairs - 3 * per_axis))  # pairs left over stand still
    angles = angles.flatten(-2)[:, :, None]  # (B, N, 1, head_width), which all heads share
    return angles.cos(), angles.sin()


def sincos(positions: Tensor, width: int) -> Tensor:
    """V-JEPA 1 has no RoPE. It adds sines and cosines of each axis's position to the tokens."""
    per_axis = math.ceil(width / 6)
    frequencies = 10_000 ** (-torch.arange(per_axis, device=positions.device) / per_axis)
    angles = positions[..., None] * frequencies  # (B, N, 3, per_axis)
    waves = torch.cat([angles.sin(), angles.cos()], dim=-1)
    return waves.flatten(-2)[..., :width]


# --------------------------------------------------------------------------------------------------
# Saving and loading

PARTS = ("encoder", "target_encoder", "predictor")


def save(net: VJEPA, path: Path | str, **more: Any) -> None:
    """Write a checkpoint. `more` is whatever a training run needs in order to resume."""
    weights = {part: getattr(net, part).state_dict() for part in PARTS}
    saved = {"format": checkpoint.FORMAT, "config": asdict(net.config), **weights, **more}
    checkpoint.write(saved, Path(path))


def load(path: Path | str) -> VJEPA:
    """The model in a checkpoint, or in a run's folder."""
    path = checkpoint.file_in(path)
    saved = checkpoint.read_vjepa(path, ["config", *PARTS])
    with checkpoint.strictly(path):
        config = Config(**saved["config"])
    return assemble(config, saved, path)


def assemble(config: Config, weights: dict[str, Any], source: Path | str) -> VJEPA:
    with torch.device("meta"):  # spend no time or memory on weights that are about to be replaced
        net = VJEPA(config)
    with checkpoint.strictly(source):
        for part in PARTS:
            getattr(net, part).load_state_dict(weights[part], assign=True)
    return net.float()
