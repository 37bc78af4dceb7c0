"""The surprise of a pixel predictor: a released VideoMAE, asked for the future as V-JEPA is.

    python -m extras.videomae --model MCG-NJU/videomae-base --data intphys

The windows, the scores file and resuming after a stop are those of surprise.py.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import masks
import model
import surprise
from common import checkpoint, cli, devices
from common.cli import BadInput, optional
from data import testsets


def pixel_surprise(net: Any, clips: Tensor, context: int) -> Tensor:
    """VideoMAE's own loss, the squared error of normalised patches, with the future masked."""
    clips = model.normalise(clips).movedim(-1, 2)  # (B, T, 3, H, W)
    side = net.config.image_size // net.config.patch_size
    first_frames = torch.arange(0, clips.shape[1], masks.TUBELET, device=net.device)
    is_target = first_frames.repeat_interleave(side**2)[None] >= context  # (1, tokens)
    # One clip at a time, because the library's loss is a mean over the batch.
    return torch.stack([net(clip[None], bool_masked_pos=is_target).loss for clip in clips])


def load(name: str) -> Any:
    """transformers fills in missing weights at random, and would score with those."""
    transformers = optional("transformers", "videomae")
    transformers.logging.set_verbosity_error()
    try:
        net, found = transformers.VideoMAEForPreTraining.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # the hub's own errors, and those of the libraries under it
        raise BadInput(f"{name}: not a VideoMAE that loads ({cli.one_line(error)})") from error
    if found["missing_keys"] or net.config.tubelet_size != masks.TUBELET:
        raise BadInput(
            f"{name}: has no decoder, or its tokens do not span 2 frames; "
            "use whole weights that were not fine-tuned"
        )
    return net.eval()


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("--model", required=True, help="a Hugging Face name, or such a folder")
    parser.add_argument("--out", type=Path, help="the scores file (default: in runs/MODEL)")
    devices.add_device_flag(parser)
    testsets.add_flags(parser)
    args = parser.parse_args()
    net = load(args.model)
    frames, resolution = net.config.num_frames, net.config.image_size
    if args.window not in (None, frames) or args.resolution not in (None, resolution):
        raise BadInput(f"{args.model}: takes only --window {frames} and --resolution {resolution}")
    flags = cli.given(args, *testsets.FLAGS)
    test = testsets.TestSet(**flags)
    out = args.out or Path("runs", Path(args.model).resolve().name, test.file_name())

    usual: dict[str, Any] = {"window": frames, "resolution": resolution, "fps": 7.5}
    if test.name == "inflevel":  # its windows are half as long, so it skips twice as far (Table S3)
        usual["skip"] = 10
    device = devices.choose_device(args.device, small=False)
    surprise.evaluate(
        partial(pixel_surprise, net.to(device)),
        out=out,
        name=args.model,
        weights=checkpoint.fingerprint(net),
        device=device,
        **usual | flags,
    )


if __name__ == "__main__":
    cli.run(main)
