"""Turn Meta's released V-JEPA 1 or 2 weights into a peekaboo checkpoint.

    python -m extras.convert facebook/vjepa2-vitl-fpc64-256    # from Hugging Face, or such a folder
    python -m extras.convert vith16.pth.tar --out runs/vjepa1  # from an official file

The classes of model.py then run them: only names, shapes and the order of channels change.
"""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import model
from common import checkpoint, cli
from common.cli import BadInput, optional

Weights = dict[str, Tensor]
SUFFIX = r"\.(pt|pth|pth\.tar|safetensors)$"
# V-JEPA 2.1 is known by its name, or by the embedding that tells a video from an image.
VERSION_2_1 = re.compile(r"jepa[-_]?2[._-]1(?![0-9a-z])|video_mod_embed", re.IGNORECASE)
RENAMES = {  # from the official names to ours, in this order
    r"^(module\.)?(backbone\.)?": "",
    r"^(patch_embed\.proj|predictor_embed)\.": "embed.",
    r"^(predictor_)?(blocks|norm)\.": r"body.\2.",
    r"^predictor_proj\.": "project.",
    r"attn\.qkv": "qkv",
    r"attn\.proj": "out",
    r"mlp\.fc1": "up",
    r"mlp\.fc2": "down",
}
HUB_RENAMES = {  # from transformers' names to the official ones
    r"^embeddings\.patch_embeddings\.": "patch_embed.",
    r"^embeddings\.predictor_embeddings\.": "predictor_embed.",
    r"^layer\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"^proj\.": "predictor_proj.",
    r"\.attention\.": ".attn.",
}


def convert(official: dict[str, Weights], name: str, hints: dict[str, int]) -> model.VJEPA:
    """`hints` are fields of the config that shapes do not show, where the source states them."""
    refuse_2_1(name, official.get("ema_encoder") or official["encoder"])
    parts = {part: renamed(official[part], RENAMES) for part in model.PARTS if part in official}
    config = replace(describe(parts["encoder"], parts["predictor"], name), **hints)  # type: ignore[arg-type]
    for part, weights in parts.items():
        weights.pop("pos_embed", None)  # a fixed table: model.py computes it
        weights.pop("predictor_pos_embed", None)
        if part == "predictor":
            tokens = [weights.pop(f"mask_tokens.{i}") for i in range(config.mask_tokens)]
            weights["mask_tokens"] = torch.cat(tokens).flatten(1)
        else:  # a convolution whose patches do not overlap is a linear layer
            weights["embed.weight"] = weights["embed.weight"].movedim(1, -1).flatten(1)
        heads = config.predictor_heads if part == "predictor" else config.heads
        for key in weights:
            if ".qkv." in key and config.positions != "sincos":
                weights[key] = neighbours_to_halves(weights[key], heads)
    parts.setdefault("target_encoder", parts["encoder"])
    with checkpoint.strictly(name):
        return model.assemble(config, parts)


def refuse_2_1(source: str | Path, names: Iterable[str]) -> None:
    if any(map(VERSION_2_1.search, names)):
        raise BadInput(f"{source}: is V-JEPA 2.1, which is not supported; use V-JEPA 1 or 2")


def describe(encoder: Weights, predictor: Weights, name: str) -> model.Config:
    """Read the architecture off the shapes. The number of mask tokens tells the version."""
    width, _, _, patch, _ = encoder["embed.weight"].shape
    predictor_width = len(predictor["embed.weight"])
    heads = 16 if width == 1280 else width // 64
    mask_tokens = sum(key.startswith("mask_tokens.") for key in predictor)
    config = model.Config(
        name="vjepa1",
        width=width,
        depth=sum(key.endswith("norm1.weight") for key in encoder),
        heads=heads,
        predictor_heads=heads,
        predictor_width=predictor_width,
        predictor_depth=sum(key.endswith("norm1.weight") for key in predictor),
        mlp="gelu",
        mlp_ratio=len(encoder["body.blocks.0.up.weight"]) / width,
        mask_tokens=mask_tokens,
        patch=patch,
    )
    if mask_tokens == 2:  # trained on every 4th frame, so 7.5 a second of the usual 30
        resolution = patch * math.isqrt(encoder["pos_embed"].shape[1] // 8)
        return replace(config, positions="sincos", resolution=resolution, fps=7.5)
    resolution = 384 if "384" in Path(name).name else 256
    config = replace(config, name="vjepa2", predictor_heads=predictor_width // 32)
    return replace(config, positions="rope-vjepa2", resolution=resolution, fps=4.0)


def neighbours_to_halves(qkv: Tensor, heads: int) -> Tensor:
    """Meta's RoPE pairs neighbouring channels, and ours pairs a head's halves, which is faster.

    Attention does not care about the order of channels, as long as queries and keys agree on it.
    """
    q, k, v = qkv.unflatten(0, (3, heads, -1))
    q, k = (torch.cat([x[:, 0::2], x[:, 1::2]], dim=1) for x in (q, k))
    return torch.stack([q, k, v]).flatten(0, 2)


def renamed(weights: Weights, renames: dict[str, str]) -> Weights:
    for pattern, new in renames.items():
        weights = {re.sub(pattern, new, key): tensor.float() for key, tensor in weights.items()}
    return weights


def fuse_qkv(weights: Weights) -> Weights:
    for key in [key for key in weights if ".query." in key]:
        three = [weights.pop(key.replace("query", kind)) for kind in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(three)
    return weights


def read_transformers(path: Path) -> dict[str, Weights]:
    """transformers keeps queries, keys and values apart, and all mask tokens together."""
    safetensors = optional("safetensors", "convert")
    try:
        tensors = optional("safetensors.torch", "convert").load_file(path)
    except safetensors.SafetensorError as error:
        raise BadInput(f"{path}: cut short, or not a file of weights; download it again") from error
    refuse_2_1(path, tensors)
    official = {}
    for part in ("encoder", "predictor"):
        own = {key.split(".", 1)[1]: t for key, t in tensors.items() if key.startswith(f"{part}.")}
        official[part] = fuse_qkv(renamed(own, HUB_RENAMES))
    tokens = official["predictor"].pop("embeddings.mask_tokens")
    official["predictor"] |= {f"mask_tokens.{i}": token for i, token in enumerate(tokens)}
    return official


def from_hub(name: str, *wanted: str) -> Path:
    """The folder of a model's config.json and of the first `wanted` file that it has.

    Offline, the library looks in its cache, where a file that was never downloaded is not found.
    """
    hub = optional("huggingface_hub", "convert")
    errors = optional("huggingface_hub.errors", "convert")
    try:
        folder = Path(hub.hf_hub_download(name, "config.json")).parent
        for file in wanted[:-1]:
            with suppress(errors.EntryNotFoundError):
                hub.hf_hub_download(name, file)
                return folder
        hub.hf_hub_download(name, wanted[-1])
        return folder
    except Exception as error:  # the hub's own errors, and those of the HTTP library under it
        cause = "neither a file here nor a model on Hugging Face or in its cache"
        advice = "check the name and the connection"
        raise BadInput(f"{name}: {cause} ({type(error).__name__}); {advice}") from error


def read(source: str) -> tuple[dict[str, Weights], dict[str, int]]:
    path = Path(source)
    if not path.exists():
        refuse_2_1(source, [source])  # before gigabytes are downloaded
        if re.search(SUFFIX, source):
            raise BadInput(f"{source}: no such file; check the path")
        # The original is preferred, because it has both encoders.
        path = from_hub(source, "original/model.pth", "model.safetensors")
    if path.match("original/model.pth") and (path.parents[1] / "config.json").exists():
        path = path.parents[1]  # which states the resolution
    if path.is_file() and path.suffix != ".safetensors":
        return checkpoint.mapped(path), {}

    if path.is_file():
        official = read_transformers(path)
    elif (path / "original/model.pth").exists():
        official = checkpoint.mapped(path / "original/model.pth")
    else:
        official = read_transformers(path / "model.safetensors")
    folder = path if path.is_dir() else path.parent
    stated = json.loads((folder / "config.json").read_bytes())
    hints = {
        "resolution": stated["crop_size"],
        "heads": stated["num_attention_heads"],
        "predictor_heads": stated["pred_num_attention_heads"],
    }
    return official, hints


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("source", help="a Hugging Face name, its folder, or an official file")
    parser.add_argument("--out", type=Path, help="a folder for checkpoint.pt (default: runs/NAME)")
    args = parser.parse_args()
    name = re.sub(SUFFIX, "", Path(args.source).absolute().name)
    path = (args.out or Path("runs", name)) / "checkpoint.pt"
    try:
        official, hints = read(args.source)
        net = convert(official, args.source, hints)
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"not a whole V-JEPA 1 or 2, with encoder and predictor ({error!r})"
        raise BadInput(f"{args.source}: {cause}; see docs/released.md") from error
    if path.exists() and checkpoint.fingerprint(model.load(path)) != checkpoint.fingerprint(net):
        raise BadInput(f"{path}: holds other weights; use another --out")
    model.save(net, path)
    if "target_encoder" not in official:
        print("These weights have only one encoder, so it serves as the target encoder too.")
    print(f"Wrote {path}: {net.config.name}, {net.config.resolution} px, {net.config.fps} fps")


if __name__ == "__main__":
    cli.run(main)
