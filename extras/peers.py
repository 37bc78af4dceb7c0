"""What bench.py times us against, each driven as the official code drives it."""

import argparse
import copy
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn

import masks
import model
from common import devices
from common.cli import optional
from data import clips
from data.benchmarks import SHORT
from extras import convert


def write_weights(size: model.Config, resolution: int, folder: Path) -> None:
    """A random V-JEPA 2, the architecture that all three can run, in the format of each."""
    transformers = optional("transformers", "bench")
    torch.manual_seed(0)
    shape = dict(
        hidden_size=size.width, num_hidden_layers=size.depth, num_attention_heads=size.heads
    )
    config = transformers.VJEPA2Config(crop_size=resolution, frames_per_clip=16, **shape)
    transformers.VJEPA2Model(config).save_pretrained(folder)
    weights, hints = convert.read(str(folder))
    prefixed = convert.renamed(weights["predictor"], {r"^(blocks|norm)\.": r"predictor_\1."})
    torch.save(weights | {"predictor": prefixed}, folder / "official.pt")
    weights["target_encoder"] = copy.deepcopy(weights["encoder"])
    model.save(model.assemble(*convert.convert(weights, **hints)), folder / "checkpoint.pt")


class Official(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        warnings.simplefilter("ignore", FutureWarning)
        sys.path.append(str(args.official))
        size, weights = model.SIZES[args.size], torch.load(args.folder / "official.pt", mmap=True)
        shared = dict(img_size=args.resolution, num_frames=16, embed_dim=size.width, use_rope=True)
        shared["norm_layer"] = partial(nn.LayerNorm, eps=1e-6)
        encoders = optional("src.models.vision_transformer", "bench")
        predictors = optional("src.models.predictor", "bench")
        self.encoder = encoders.VisionTransformer(depth=size.depth, num_heads=size.heads, **shared)
        self.predictor = predictors.VisionTransformerPredictor(
            depth=12, use_mask_tokens=True, num_mask_tokens=10, **shared
        )
        for part, state in weights.items():
            getattr(self, part).load_state_dict(state)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    def targets(self, videos: Tensor) -> Tensor:
        return self.target_encoder(videos.movedim(-1, 1))

    def predict(self, videos: Tensor, mask: masks.Mask, mask_index: int) -> Tensor:
        context = self.encoder(videos.movedim(-1, 1), mask.context)
        return self.predictor(context, mask.context, mask.target, mask_index=mask_index)


class Transformers(nn.Module):
    """Its encoder takes no mask, so it cannot be trained. It can be shown the past alone."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.net = optional("transformers", "bench").VJEPA2Model.from_pretrained(args.folder)

    def targets(self, videos: Tensor) -> Tensor:
        return self.net.encoder(videos.movedim(-1, 2)).last_hidden_state

    def predict(self, videos: Tensor, mask: masks.Mask, mask_index: int) -> Tensor:
        frames = masks.TUBELET * mask.context.shape[1] // (videos.shape[2] // 16) ** 2
        context = self.targets(videos[:, :frames])
        return self.net.predictor(context, [mask.context], [mask.target]).last_hidden_state


MODELS = {"official": Official, "transformers": Transformers}


def errors(prediction: Tensor, targets: Tensor, mask: masks.Mask) -> Tensor:
    """Each clip's."""
    targets = F.layer_norm(targets.float(), targets.shape[-1:])
    return (prediction.float() - model.take(targets, mask.target)).abs().mean(dim=(1, 2))


@torch.inference_mode()
def surprise(peer: Any, dtype: torch.dtype, windows: Tensor) -> Tensor:
    """For every context: encode the whole windows, encode their contexts, and predict."""
    videos = model.normalise(windows)
    side = windows.shape[2] // 16
    found = []
    for context in SHORT:
        future = masks.future(masks.Grid(8, side, side), context).to(windows.device)
        mask = masks.Mask(*(row.expand(len(windows), -1) for row in future))  # a row for each clip
        with devices.autocast(windows.device, dtype):
            found.append(errors(peer.predict(videos, mask, 0), peer.targets(videos), mask))
    return torch.stack(found, dim=1)  # (windows, contexts)


def trainer(peer: Any, dtype: torch.dtype) -> Callable[[Tensor, list[masks.Mask]], Tensor]:
    optimizer = torch.optim.AdamW(
        [p for p in peer.parameters() if p.requires_grad], 2e-4, weight_decay=0.04
    )

    ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.998)

    def step(videos: Tensor, drawn: list[masks.Mask]) -> Tensor:
        videos = model.normalise(videos)
        with devices.autocast(videos.device, dtype):
            targets = peer.targets(videos)
            predictions = [peer.predict(videos, mask, i) for i, mask in enumerate(drawn)]
        by_mask = [errors(one, targets, mask) for one, mask in zip(predictions, drawn)]
        loss = torch.stack(by_mask).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ema(list(peer.target_encoder.parameters()), list(peer.encoder.parameters()), None)
        return loss

    return step


def decord_clip(path: Path, rng: Generator) -> Tensor:
    """Decode to full-size RGB, make that float32, and only then crop, resize and normalise."""
    reader = optional("decord", "bench").VideoReader(str(path), num_threads=1)
    fps, times = reader.get_avg_fps(), np.arange(16) / model.SIZES["L"].fps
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
