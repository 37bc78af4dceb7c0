"""V-JEPA: hide part of a video, and predict its latents: what an encoder would make of that part.

    clip -> context tokens -> encoder -> predictor -> prediction
    clip -> all tokens -> target encoder -> hidden ones -> target

The loss is the distance between the two (S1). The target encoder gets no gradient: it trails the
encoder as a moving average. Equation numbers are those of Garrido et al., arXiv 2502.11831.

Shapes: B clips of T frames, N tokens a clip, of which K are context and M are targets, D channels.
"""

import copy
import functools
import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.cli import BadInput
from masks import TUBELET, Grid, Mask


@dataclass(frozen=True)
class Config:
    """All that it takes to rebuild a model. The defaults are the paper's: Table S1, and its code."""

    name: str
    width: int
    depth: int
    heads: int
    predictor_heads: int
    predictor_width: int = 384
    predictor_depth: int = 12
    mlp: str = "swiglu"  # or "gelu"
    mlp_ratio: float = 4.0  # the encoder's; the predictor's is always 4
    positions: str = "rope"  # or, for the released weights, "sincos" and "rope-vjepa2"
    theta: float = 10_000.0
    mask_tokens: int = 2
    init_std: float = 0.02
    target: str = "latent"  # or "pixels", which turns V-JEPA into VideoMAE
    patch: int = 16
    resolution: int = 224
    frames: int = 16
    fps: float = 16 / 3

    @property
    def is_toy(self) -> bool:
        return self.name.startswith("toy")

    def grid(self, frames: int, resolution: int) -> Grid:
        return Grid(frames // TUBELET, resolution // self.patch, resolution // self.patch)


def toy(name: str, width: int, depth: int, heads: int) -> Config:
    """A model for a laptop: 3 x 3 patches a frame. docs/toy.md gives the reason for each value."""
    small = Config(
        name, width, depth, heads, heads, predictor_width=width, predictor_depth=depth + 1
    )
    return replace(small, mlp="gelu", theta=10.0, init_std=0.08, patch=10, resolution=30)


SIZES = {
    "toy-small": toy("toy-small", width=64, depth=1, heads=2),
    "toy": toy("toy", width=96, depth=2, heads=3),
    "toy-large": toy("toy-large", width=128, depth=3, heads=4),
    "B": Config("B", width=768, depth=12, heads=12, predictor_heads=12),
    "L": Config("L", width=1024, depth=24, heads=16, predictor_heads=16),
    "H": Config("H", width=1280, depth=32, heads=16, predictor_heads=16),
}


class VJEPA(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.predictor = Predictor(config)
        latent = config.target == "latent"
        self.target_encoder = copy.deepcopy(self.encoder) if latent else nn.Identity()
        self.target_encoder.requires_grad_(False)

    def forward(self, clips: Tensor, masks: list[Mask]) -> tuple[Tensor, Tensor]:
        """The error under each mask for each clip, (masks, B), and the targets it was measured against.

        `clips` is (B, T, H, W, 3), from 0 to 255. Each mask has a mask token of its own.
        """
        patches, where = tokenise(clips, self.config)  # (B, N, pixels), (1, N, 3)
        targets = self.targets(patches, where)  # (B, N, D), once for all masks
        errors = []
        for mask_index, mask in enumerate(masks):
            prediction = self.predict(patches, where, mask, mask_index)  # (B, M, D)
            errors.append(self.distance(prediction, take(targets, mask.hidden)).mean(dim=1))  # (B,)
        return torch.stack(errors), targets

    def predict(self, patches: Tensor, where: Tensor, mask: Mask, mask_index: int) -> Tensor:
        """The encoder is handed only the tokens that it may see, so nothing else can leak."""
        context = self.encoder(take(patches, mask.seen), take(where, mask.seen))  # (B, K, D)
        places = take(where, torch.cat([mask.seen, mask.hidden], dim=1))  # (B, K + M, 3)
        return self.predictor(context, places, mask_index)  # (B, M, D)

    @torch.no_grad()
    def targets(self, patches: Tensor, where: Tensor) -> Tensor:
        if self.config.target == "pixels":  # each colour of each patch, standardised
            pixels = patches.unflatten(-1, (-1, 3))
            std, mean = torch.std_mean(pixels, dim=-2, keepdim=True)
            return ((pixels - mean) / (std + 1e-6)).flatten(-2)
        latents = self.target_encoder(patches, where).float()
        return F.layer_norm(latents, latents.shape[-1:])  # not in S1, but in the official code

    def distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss (S1) of each token: mean absolute error. For pixels it is squared, as in VideoMAE."""
        error = prediction.float() - target
        return (error.square() if self.config.target == "pixels" else error.abs()).mean(dim=-1)

    @torch.no_grad()
    def update_target(self, momentum: float) -> None:
        """The EMA update: target = momentum * target + (1 - momentum) * encoder."""
        for target, online in zip(self.target_encoder.parameters(), self.encoder.parameters()):
            target.lerp_(online, 1 - momentum)

    @property
    def device(self) -> torch.device:
        return self.predictor.mask_tokens.device


def tokenise(clips: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Cut (B, T, H, W, 3) into patches of 2 frames, by time, row, then column. Say where each one lies."""
    grid, side = config.grid(frames=clips.shape[1], resolution=clips.shape[2]), config.patch
    x = clips.reshape(-1, grid.time, TUBELET, grid.rows, side, grid.columns, side * 3)
    x = x.permute(0, 1, 3, 5, 2, 4, 6).reshape(len(clips), grid.size, -1)
    return normalise(x), grid.positions(x.device)


def normalise(pixels: Tensor) -> Tensor:
    """Rows of r, g, b, r, g, b ..., from 0 to 255, scaled by ImageNet's mean and SD of each colour."""
    mean, std = imagenet(pixels.device).repeat(1, pixels.shape[-1] // 3)
    return pixels.to(torch.float32, copy=True).sub_(mean).div_(std)


@functools.cache  # a copy to a GPU makes the host wait for it
def imagenet(device: torch.device) -> Tensor:
    return 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)


def take(tokens: Tensor, indices: Tensor) -> Tensor:
    """Pick (B, K) of (B, N, D) tokens. Either may have a B of 1, to be shared by all clips."""
    return tokens[torch.arange(len(tokens), device=tokens.device)[:, None], indices]


class Encoder(nn.Module):
    """Patches to latents."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embed = Linear(TUBELET * config.patch**2 * 3, config.width, config.init_std)
        self.body = Transformer(config, config.width, config.depth, config.heads, config.mlp_ratio)

    def forward(self, patches: Tensor, where: Tensor) -> Tensor:
        return self.body(self.embed(patches), where)


class Predictor(nn.Module):
    """Context latents to target latents. A mask token asks: what is at this position?"""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.predictor_width
        outputs = config.width if config.target == "latent" else TUBELET * config.patch**2 * 3
        self.embed = Linear(config.width, width, config.init_std)
        self.mask_tokens = nn.Parameter(torch.zeros(config.mask_tokens, width))
        self.body = Transformer(config, width, config.predictor_depth, config.predictor_heads, 4)
        self.project = Linear(width, outputs, config.init_std)

    def forward(self, context: Tensor, where: Tensor, mask_index: int) -> Tensor:
        B, K, _ = context.shape
        x = self.embed(context)  # (B, K, width)
        questions = self.mask_tokens[mask_index].to(x.dtype).expand(B, where.shape[1] - K, -1)
        x = self.body(torch.cat([x, questions], dim=1), where)  # (B, K + M, width)
        return self.project(x[:, K:])  # (B, M, D)


class Transformer(nn.Module):
    def __init__(self, config: Config, width: int, depth: int, heads: int, ratio: float) -> None:
        super().__init__()
        self.config, self.head_width = config, width // heads
        hidden = round(width * ratio)
        self.blocks = nn.ModuleList(Block(config, width, heads, hidden, i) for i in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def forward(self, x: Tensor, where: Tensor) -> Tensor:
        rope = None
        if self.config.positions == "sincos":
            x = x + sincos(where, x.shape[-1])
        else:
            rope = rope_table(where, self.head_width, self.config).to(x.dtype)  # for all blocks
        for block in self.blocks:
            x = block(x, rope)
        return self.norm(x)


class Block(nn.Module):
    def __init__(self, config: Config, width: int, heads: int, hidden: int, index: int) -> None:
        super().__init__()
        self.heads, self.gated = heads, config.mlp == "swiglu"
        std = config.init_std
        out_std = std / math.sqrt(2 * (index + 1))  # deeper blocks start by adding less
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.qkv = Linear(width, 3 * width, std)
        self.out = Linear(width, width, out_std)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.up = Linear(width, 2 * hidden if self.gated else hidden, std)
        self.down = Linear(hidden, width, out_std)

    def forward(self, x: Tensor, rope: Tensor | None) -> Tensor:
        x = x + self.attention(self.norm1(x), rope)
        return x + self.mlp(self.norm2(x))

    def attention(self, x: Tensor, rope: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)  # (B, N, heads, d)
        if rope is not None:
            q, k = rotate(q, rope), rotate(k, rope)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (B, heads, N, d)
        if x.is_cpu and x.shape[1] <= 256:  # here, written out is faster than torch's fused kernel
            x = (q / math.sqrt(q.shape[-1]) @ k.mT).softmax(dim=-1) @ v
        else:
            x = F.scaled_dot_product_attention(q, k, v)
        return self.out(x.transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, value = self.up(x).chunk(2, dim=-1)
            return self.down(F.silu(gate) * value)
        return self.down(F.gelu(self.up(x)))


def rope_table(where: Tensor, channels: int, config: Config) -> Tensor:
    """3D RoPE: (B, N, 3) positions to the (2, B, N, 1, channels) cosines and sines of `rotate`.

    Channel i of a head's first half and channel i of its second half are a point in a plane. A third
    of the planes turn with time, a third with the row and a third with the column, each at its own
    frequency. A query and a key then meet at an angle that depends only on their distance.
    """
    planes = channels // 6  # for each axis; those left over stand still
    i = torch.arange(planes, device=where.device)
    halves = [i, i]
    if config.positions == "rope-vjepa2":
        # V-JEPA 2 turns a plane's two channels at different frequencies. That is no longer a
        # rotation, but the released weights were trained with it.
        halves = [2 * i % planes, (2 * i + 1) % planes]
    frequencies = config.theta ** (-torch.stack(halves) / planes)  # (2, planes)
    angles = (where[:, :, None, :, None] * frequencies[:, None]).flatten(-2)  # (B, N, 2, 3 planes)
    first, second = F.pad(angles, (0, channels // 2 - 3 * planes)).chunk(2, dim=2)
    angles = torch.cat([-first, second], dim=-1)
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Each plane's (a, b) becomes (a cos - b sin, b cos + a sin). The table holds the sign."""
    cos, sin = rope
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)


def sincos(where: Tensor, width: int) -> Tensor:
    """V-JEPA 1's positions, which are added to the tokens: sines, then cosines, for each axis."""
    count = math.ceil(width / 6)
    angles = where[..., None] * 10_000 ** (-torch.arange(count, device=where.device) / count)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width]


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__(inputs, outputs)
        nn.init.trunc_normal_(self.weight, std=std)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        scoring = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
        plain_cpu = x.is_cpu and not torch.is_autocast_enabled("cpu")
        if scoring and plain_cpu and torch.backends.mkldnn.is_available():
            # The same float32 product, by oneDNN. On AMD processors torch's default can be half as fast.
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return super().forward(x)


FORMAT = 1
PARTS = ("encoder", "target_encoder", "predictor")


def save(net: VJEPA, path: Path, **resuming: Any) -> None:
    weights = {part: getattr(net, part).state_dict() for part in PARTS}
    write({"format": FORMAT, "config": asdict(net.config), **weights, **resuming}, path)


def write(checkpoint: dict[str, Any], path: Path) -> None:
    """Whatever happens, `path` holds the whole old checkpoint or the whole new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        partial.unlink(missing_ok=True)
        cause = error if isinstance(error, OSError) else "is the disk full?"  # torch does not say
        raise BadInput(f"{path}: not written ({cause}); any earlier one is intact") from error


def load(path: Path) -> tuple[VJEPA, dict[str, Any]]:
    """The model, and the whole checkpoint. It is mapped, so what goes unused is never read."""
    way_out = "train one with train.py, or convert released weights with `python -m extras.convert`"
    if not path.is_file():
        raise BadInput(f"{path}: no such checkpoint; {way_out}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadInput(f"{path}: cut short, or not a checkpoint; {way_out}") from error
    if not isinstance(checkpoint, dict) or "format" not in checkpoint:
        raise BadInput(f"{path}: not a peekaboo checkpoint; {way_out}")
    if checkpoint["format"] != FORMAT:
        raise BadInput(
            f"{path}: format {checkpoint['format']} is not a V-JEPA's that this peekaboo knows"
        )
    return assemble(checkpoint, path), checkpoint


def assemble(checkpoint: dict[str, Any], source: Path | str) -> VJEPA:
    with strictly(source):
        with torch.device("meta"):  # no time or memory spent on weights about to be replaced
            net = VJEPA(Config(**checkpoint["config"]))
        for part in PARTS:
            getattr(net, part).load_state_dict(checkpoint[part], assign=True)
    return net


@contextmanager
def strictly(source: Path | str) -> Iterator[None]:
    """A missing, extra or misshapen weight is an error, in one line."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise BadInput(f"{source}: incomplete or misshapen ({cause}); get a new copy") from error


def fingerprint(net: nn.Module) -> str:
    """A short name for exactly these weights."""
    digest = hashlib.sha256(repr(net.config).encode())
    for tensor in net.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
