"""LeWorldModel's weights on disk: our lewm.pt, and the release's weights.pt and config.json."""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from common import checkpoint
from common.cli import BadInput, command
from data import episodes
from extras.convert import Weights, from_hub, fuse_qkv, renamed

FORMAT = "lewm 1"
OPTIMIZERS = ("optimizer", "muon")  # their keys in a file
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


def action_statistics(actions: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    rows = torch.from_numpy(np.concatenate(actions))
    std, mean = torch.std_mean(rows[rows.isfinite().all(dim=1)], dim=0)
    return mean, std.where(std > 0, 1)


def save(
    path: Path, settings: dict[str, Any], net: Any, optimizers: list[Optimizer], step: int
) -> None:
    saved = {"format": FORMAT, "config": asdict(net.config), "weights": net.state_dict()}
    states = {key: optimizer.state_dict() for key, optimizer in zip(OPTIMIZERS, optimizers)}
    checkpoint.write(saved | states | {"settings": settings, "step": step}, path)


def resume(path: Path, settings: dict[str, Any], net: Any, optimizers: list[Optimizer]) -> int:
    """Take up the run where it was, if this very command has run before. Gives its step."""
    saved = checkpoint.resume(path, settings, flag="--checkpoint")
    if not saved:
        return 0
    net.load_state_dict(saved["weights"])
    for key, optimizer in zip(OPTIMIZERS, optimizers):
        optimizer.load_state_dict(saved[key])
    return saved["step"]


def read(source: str, data: Path, trained_on_it: bool) -> tuple[dict[str, Any], Weights, Path]:
    """A model's config and weights, and a folder for its results. `data` scales the actions."""
    path, hub = Path(source), False
    if not path.exists():
        if not re.fullmatch(r"[\w-]+/[\w.-]+", source) or path.parent.exists():
            advice = f"`{command('extras.lewm')} train` writes one"
            raise BadInput(f"{source}: no such checkpoint; {advice}")
        path, hub = from_hub(source, "weights.pt"), True
    if path.is_dir():
        path /= "weights.pt" if (path / "weights.pt").exists() else "lewm.pt"
    saved = checkpoint.read(path)
    with checkpoint.strictly(source):
        if saved.get("format") == FORMAT:
            return saved["config"], saved["weights"], path.parent
        config, weights = from_release(saved, path.with_name("config.json"))
    if trained_on_it:
        scales = action_statistics([one.actions() for one in episodes.listed(data)])
    else:
        scales = tuple(map(torch.tensor, ACTIONS[episodes.environment(data)]))  # type: ignore[assignment]
    weights |= dict(zip(("action_mean", "action_std"), scales))
    return config, weights, Path("runs", Path(source).name) if hub else path.parent


def from_release(released: Weights, stated: Path) -> tuple[dict[str, Any], Weights]:
    """Shapes tell the architecture, but for the heads: config.json has the predictor's."""
    weights = fuse_qkv(renamed(released, RENAMES))
    width, _, patch, _ = weights["encoder.embed.weight"].shape
    weights["encoder.embed.weight"] = weights["encoder.embed.weight"].movedim(1, -1).flatten(1)
    weights["action_encoder.0.weight"] = weights["action_encoder.0.weight"].squeeze(-1)
    inner = weights["predictor.blocks.0.out.0.weight"].shape[1]
    heads = (
        json.loads(stated.read_bytes())["predictor"]["heads"] if stated.exists() else inner // 64
    )
    config = dict(
        actions=weights["action_encoder.0.weight"].shape[1] // 5,
        resolution=patch * math.isqrt(weights["encoder.positions"].shape[1] - 1),
        patch=patch,
        width=width,
        depth=sum(key.endswith("norm1.weight") for key in weights),
        heads=max(3, width // 64),
        projector=len(weights["projector.0.weight"]),
        history=weights["predictor.positions"].shape[1],
        predictor_depth=sum(key.endswith("modulation.weight") for key in weights),
        predictor_heads=heads,
        head_width=inner // heads,
        predictor_mlp=len(weights["predictor.blocks.0.mlp.1.weight"]),
    )
    return config, weights
