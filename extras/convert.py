"""Turn Meta's V-JEPA 1 or 2 weights, or your own from their trainers, into a peekaboo checkpoint.

    python -m extras.convert facebook/vjepa2-vitl-fpc64-256    # from Hugging Face, or such a folder
    python -m extras.convert vith16.pth.tar --out runs/vjepa1  # from an official file
    python -m extras.convert vitg-384.pt --resolution 384      # which states neither size nor rate

The classes of model.py then run them: only names, shapes and the order of channels change.
"""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import model
from common import checkpoint, cli
from common.cli import BadInput, optional

Weights = dict[str, Tensor]
Parts = dict[str, Weights]
SUFFIX = r"\.(pt|pth|pth\.tar|safetensors)$"
ORIGINAL = "original/model.pth"  # a Hugging Face folder's official file, which has both encoders

RENAMES = {  # from the official names to ours, in this order
    # Each wrapper, such as DDP or torch.compile, has put a name of its own in front.
    r"^.*?\b(?=(patch_embed|pos_embed|predictor_\w+|mask_tokens|blocks|norm)\b)|_orig_mod\.": "",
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


# --------------------------------------------------------------------------------------------------
# From the official format to ours


def convert(official: Parts, **stated: Any) -> tuple[model.Config, Parts]:
    """`stated` are fields of the config that the tensors do not show."""
    parts = {part: renamed(official[part], RENAMES) for part in model.PARTS if part in official}
    config = replace(describe(parts["encoder"], parts["predictor"]), **stated)
    for part, weights in parts.items():
        weights.pop("pos_embed", None)  # a fixed table: model.py computes it
        weights.pop("predictor_pos_embed", None)
        if part == "predictor":
            heads = config.predictor_heads
            tokens = [weights.pop(f"mask_tokens.{i}") for i in range(config.mask_tokens)]
            weights["mask_tokens"] = torch.cat(tokens).flatten(1)
        else:
            heads = config.heads
            weights["embed.weight"] = as_linear(weights["embed.weight"])
        for key in weights:
            if ".qkv." in key and config.positions != "sincos":
                weights[key] = neighbours_to_halves(weights[key], heads)
    parts.setdefault("target_encoder", parts["encoder"])
    return config, parts


def describe(encoder: Weights, predictor: Weights) -> model.Config:
    """Read the architecture off the shapes. For the rest, take the released models' values."""
    width, _, _, patch, _ = encoder["embed.weight"].shape
    predictor_width = len(predictor["embed.weight"])
    config = model.Config(
        name="vjepa2",
        width=width,
        depth=count(encoder, "norm1.weight"),
        heads=16 if width == 1280 else width // 64,
        predictor_heads=predictor_width // 32,
        predictor_width=predictor_width,
        predictor_depth=count(predictor, "norm1.weight"),
        mlp="gelu",
        mlp_ratio=len(encoder["body.blocks.0.up.weight"]) / width,
        positions="rope-vjepa2",
        mask_tokens=count(predictor, "mask_tokens"),
        patch=patch,
        resolution=256,
        fps=4.0,
    )
    # V-JEPA 1 has a table of positions, and two mask tokens. V-JEPA 2 may have either one: its
    # released files carry a table that is never used, and one data set gives it two tokens.
    if "pos_embed" not in encoder or config.mask_tokens > 2:
        return config
    return replace(
        config,
        name="vjepa1",
        predictor_heads=config.heads,
        positions="sincos",
        resolution=patch * math.isqrt(encoder["pos_embed"].shape[1] // 8),
        fps=7.5,  # it was trained on every 4th frame of the usual 30 a second
    )


def neighbours_to_halves(qkv: Tensor, heads: int) -> Tensor:
    """Meta's RoPE pairs neighbouring channels, and ours pairs a head's halves, which is faster.

    Attention does not care about the order of channels, as long as queries and keys agree on it.
    """
    qkv = qkv.unflatten(0, (3, heads, -1))
    qk = torch.cat([qkv[:2, :, 0::2], qkv[:2, :, 1::2]], dim=2)
    return torch.cat([qk, qkv[2:]]).flatten(0, 2)


def as_linear(kernel: Tensor) -> Tensor:
    """A convolution whose patches do not overlap is a linear layer. Our colours come last."""
    return kernel.movedim(1, -1).flatten(1)


def count(weights: Weights, word: str) -> int:
    return sum(word in key for key in weights)


def renamed(weights: Weights, renames: dict[str, str]) -> Weights:
    """The same weights under new names, and in float32."""
    for pattern, new in renames.items():
        weights = {re.sub(pattern, new, key): tensor.float() for key, tensor in weights.items()}
    return weights


# --------------------------------------------------------------------------------------------------
# From a file, a folder or a name on Hugging Face to the official format


def read(source: str) -> tuple[Parts, dict[str, Any]]:
    """The weights, and what the config.json that goes with them states."""
    path = Path(source)
    if not path.exists():
        if re.search(SUFFIX, source):
            raise BadInput(f"{source}: no such file; check the path")
        if re.search(r"(?i)jepa[-_]?2[._-]1(?![0-9a-z])", source):  # before gigabytes have come
            raise BadInput(f"{source}: is V-JEPA 2.1, which is not supported; use V-JEPA 1 or 2")
        path = from_hub(source, ORIGINAL, "model*.safetensors")
    if path.suffix == ".safetensors":  # it needs the config.json beside it, and the other shards
        path = path.parent
    if path.is_file():
        return checkpoint.mapped(path), {}

    original = path / ORIGINAL
    official = checkpoint.mapped(original) if original.exists() else read_transformers(path)
    theirs = json.loads((path / "config.json").read_bytes())
    return official, {
        "resolution": theirs["crop_size"],
        "heads": theirs["num_attention_heads"],
        "predictor_heads": theirs["pred_num_attention_heads"],
    }


def read_transformers(folder: Path) -> Parts:
    """transformers keeps queries, keys and values apart, and all mask tokens together."""
    safetensors = optional("safetensors.torch", "convert")
    parts: Parts = {"encoder": {}, "predictor": {}}
    for shard in folder.glob("model*.safetensors"):
        try:
            tensors = safetensors.load_file(shard)
        except Exception as error:
            raise BadInput(f"{shard}: cannot be read ({error}); get a new copy") from error
        for key, tensor in tensors.items():
            # A wrapper, such as a classifier, puts its name in front, and has tensors of its own.
            if found := re.match(r".*\b(encoder|predictor)\.(.*)", key):
                parts[found[1]][found[2]] = tensor
    for i, token in enumerate(parts["predictor"].pop("embeddings.mask_tokens")):
        parts["predictor"][f"mask_tokens.{i}"] = token
    return {part: fuse_qkv(renamed(weights, HUB_RENAMES)) for part, weights in parts.items()}


def fuse_qkv(weights: Weights) -> Weights:
    for key in list(weights):
        if ".query." in key:
            three = [weights.pop(key.replace("query", kind)) for kind in ("query", "key", "value")]
            weights[key.replace("query", "qkv")] = torch.cat(three)
    return weights


def from_hub(name: str, file: str, *otherwise: str) -> Path:
    """A folder with a model's config.json and `file`, or with `otherwise` if it has none such."""
    hub = optional("huggingface_hub", "convert")
    errors = optional("huggingface_hub.errors", "convert")
    try:
        config = hub.hf_hub_download(name, "config.json")
        try:
            hub.hf_hub_download(name, file)
        except errors.EntryNotFoundError as error:
            # Only a server's 404 says that there is no such file. A mirror's comes as the cause.
            # A fault of the network must not pass for that, though the library gives it this class.
            reply = getattr(error.__cause__ or error, "response", None)
            if not hub.is_offline_mode() and getattr(reply, "status_code", None) != 404:
                raise
            hub.snapshot_download(name, allow_patterns=otherwise)
    except Exception as error:  # the hub's own errors, and those of the network and the disk
        cause = cli.one_line(error)
        raise BadInput(f"{name}: not a file here, and its download failed ({cause})") from error
    return Path(config).parent


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("source", help="a Hugging Face name, its folder, or an official file")
    add("--out", type=Path, help="a folder for checkpoint.pt (default: runs/NAME)")
    add("--resolution", type=cli.whole(1), help="of its training (default: as stated, or else 256)")
    add("--fps", type=cli.positive, help="of its training (default: 7.5 for V-JEPA 1, and 4 for 2)")
    args = parser.parse_args()
    name = re.sub(SUFFIX, "", Path(args.source).absolute().name)
    path = (args.out or Path("runs", name)) / "checkpoint.pt"

    try:
        official, stated = read(args.source)
        config, parts = convert(official, **stated | cli.given(args, "resolution", "fps"))
    except (KeyError, ValueError, AttributeError) as error:  # a tensor is missing or misshapen
        raise BadInput(
            f"{args.source}: not a whole V-JEPA 1 or 2, with encoder and predictor ({error!r}); "
            "V-JEPA 2.1 is not supported"
        ) from error
    net = model.assemble(config, parts, args.source)
    if path.exists() and checkpoint.fingerprint(model.load(path)) != checkpoint.fingerprint(net):
        raise BadInput(f"{path}: holds other weights; use another --out")
    model.save(net, path)
    if "target_encoder" not in official:
        print("These weights have only one encoder, so it serves as the target encoder too.")
    print(f"Wrote {path}: {config.name}, {config.resolution} px, {config.fps} fps")


if __name__ == "__main__":
    cli.run(main)
