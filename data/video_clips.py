"""One training clip from one video: a random moment, a random crop, and perhaps a mirror."""

import itertools
import math
from pathlib import Path

import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from numpy.random import Generator
from torch import Tensor

from common.cli import BadInput
from data import video


def clip(
    path: Path, count: int, fps: float, resolution: int, frame_fraction: float, rng: Generator
) -> Tensor:
    """`count` frames, as (T, H, W, 3) uint8, from within the middle `frame_fraction` of a video."""
    needed = (count - 1) / fps + 0.002
    with video.opened(path) as file:
        length = video.duration(file)
        if length < needed:
            raise BadInput(f"{path}: lasts {length:.2f} s, and a clip takes {needed:.2f} s")
        middle = max(frame_fraction * length, needed)
        start = (length - middle) / 2 + rng.uniform(0, middle - needed)
        timed = video.sample(file, start, fps, count)

        first = next(timed, None)
        if first is None:
            raise ValueError("it ends early")
        size, rows, columns = crop(*video.upright_size(first[1]), resolution, rng)
        scaler = VideoReformatter()
        frames = [
            video.rgb(frame, scaler, size)[rows, columns]
            for _, frame in itertools.chain([first], timed)
        ]
        if len(frames) < count:
            raise ValueError("it ends early")
    clip = torch.from_numpy(np.stack(frames))
    return clip.flip(2) if rng.integers(2) else clip  # mirrored, half of the time


def crop(
    height: int, width: int, side: int, rng: Generator
) -> tuple[tuple[int, int], slice, slice]:
    """The paper's random resized crop, as a size to scale to and the square to keep of that."""
    for _ in range(10):
        area = rng.uniform(0.3, 1.0) * height * width
        aspect = math.exp(rng.uniform(math.log(0.75), math.log(1.35)))
        h, w = math.sqrt(area / aspect), math.sqrt(area * aspect)
        if h <= height and w <= width:
            break
    else:  # a long, thin frame: take the largest crop of an allowed shape
        h, w = min(height, width / 0.75), min(width, height * 1.35)
    size = (
        2 * round(height * side / h / 2),
        2 * round(width * side / w / 2),
    )  # odd ones scale slowly
    top, left = (int(rng.integers(length - side + 1)) for length in size)
    return size, slice(top, top + side), slice(left, left + side)
