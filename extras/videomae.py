"""The surprise of a pixel predictor: a released VideoMAE, asked for the future as V-JEPA is.

    python -m extras.videomae --model MCG-NJU/videomae-base --data intphys

The windows, the scores file and going on after a stop are those of surprise.py.
"""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import masks
import model
import surprise
from common import cli, distributed
from common.cli import BadInput, optional
from data import datasets, naming, scoring
from data.report import report


@torch.inference_mode()
def pixel_surprise(net: Any, batch: list[surprise.Window], contexts: tuple[int, ...]) -> Tensor:
    """VideoMAE's own loss, the squared error of per-patch normalised pixels, with the future masked."""
    clips = model.normalise(surprise.pixels(batch).to(net.device)).movedim(-1, 2)  # (B, T, 3, H, W)
    side = net.config.image_size // net.config.patch_size
    grid = masks.Grid(net.config.num_frames // masks.TUBELET, side, side)
    errors = torch.empty(len(contexts), len(clips))
    for i, context in enumerate(contexts):
        hidden = torch.isin(torch.arange(grid.size), masks.future(grid, context).hidden)[None].to(
            net.device
        )
        for j, clip in enumerate(clips):  # one at a time, because the loss is a mean over the batch
            errors[i, j] = net(clip[None], bool_masked_pos=hidden).loss
    return errors


def load(name: str) -> Any:
    """transformers fills in missing weights at random, and would score with those. Here that is an error."""
    transformers = optional("transformers", "videomae")
    transformers.logging.set_verbosity_error()
    try:
        net, found = transformers.VideoMAEForPreTraining.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # the hub's own errors, and those of the libraries under it
        cause = f"not a VideoMAE, here or on Hugging Face ({type(error).__name__})"
        raise BadInput(f"{name}: {cause}; check the name and the connection") from error
    missing = sorted(found["missing_keys"])
    if any(key.startswith("decoder.head") for key in missing):
        raise BadInput(
            f"{name}: has no decoder, so it cannot predict; use weights that were not fine-tuned"
        )
    if missing or net.config.tubelet_size != masks.TUBELET:
        raise BadInput(
            f"{name}: lacks {missing[0] if missing else 'tokens of 2 frames'}; use another model"
        )
    return net.eval()


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("--model", required=True, help="a Hugging Face name, or such a folder")
    parser.add_argument("--out", type=Path, help="the scores file (default: in runs/MODEL)")
    datasets.add_flags(parser)
    args = parser.parse_args()
    net = load(args.model)
    frames, resolution = net.config.num_frames, net.config.image_size
    if args.window not in (None, frames) or args.resolution not in (None, resolution):
        raise BadInput(f"{args.model}: takes only --window {frames} and --resolution {resolution}")
    device, videos = distributed.join(), datasets.videos(args)
    out = args.out or Path("runs", Path(args.model).resolve().name, naming.scores(args, videos))

    args.window = (
        frames  # so InfLevel's windows are half as long, and it skips twice as far (Table S3)
    )
    args.skip = args.skip or (10 if datasets.named(args) == "inflevel" else None)
    protocol = datasets.protocol(args, resolution, fps=7.5)
    distributed.say(f"Scoring {cli.counted(len(videos), 'video')} with {args.model}, into {out}")
    settings = {"weights": model.fingerprint(net), "data": datasets.named(args), **asdict(protocol)}
    scorer = partial(surprise.score, partial(pixel_surprise, net.to(device)), protocol, 1)
    report(out, videos, scoring.fill(out, videos, args.model, settings, scorer))


if __name__ == "__main__":
    cli.run(main)
