"""One training clip from one video: a random moment, a random crop, and perhaps a mirror."""

import math
import os
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from numpy.random import Generator
from torch import Tensor

from common.cli import BadInput
from data import decoding, find, seeking, video


def clip(
    path: Path, count: int, fps: float, resolution: int, frame_fraction: float, rng: Generator
) -> Tensor:
    """`count` frames, as (T, H, W, 3) uint8, from within the middle `frame_fraction` of a video.

    A video that is shorter than the clip is padded with its last frame, as in the official loader.
    """
    place = rng.random()
    if os.path.isdir(path):
        frames = from_images(path, count, frame_fraction, place)
    else:
        needed = (count - 1) / fps + 2 * decoding.ROUNDING
        frames = seeking.sample(
            path, lambda length: start(length, needed, frame_fraction, place), fps, count
        )

    size, rows, columns = crop(*video.upright_size(frames[0]), resolution, rng)
    scaler = VideoReformatter()
    with decoding.naming(path):
        pictures = [video.rgb(frame, scaler, size)[rows, columns] for frame in frames]
    clip = torch.from_numpy(np.stack(pictures))
    return clip.flip(2) if rng.integers(2) else clip  # mirrored, half of the time


def start(length: float, needed: float, fraction: float, place: float) -> float:
    """When a clip begins. As `place` goes from 0 to 1, the clip moves across the video's middle."""
    if length < needed:
        return 0
    middle = max(fraction * length, needed)
    return (length - middle) / 2 + place * (middle - needed)


def from_images(folder: Path, count: int, fraction: float, place: float) -> list[av.VideoFrame]:
    """Images have no clock, so a clip takes consecutive ones, as scoring does."""
    names = find.images_in(folder)
    if not names:
        raise BadInput(f"{folder}: not a folder of frames; list the videos in it one by one")
    first = int(start(len(names), count - 1, fraction, place))
    frames = [decoding.image(folder / name) for name in names[first : first + count]]
    return frames + [frames[-1]] * (count - len(frames))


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
    # Even sizes, because odd ones scale slowly.
    size = (2 * round(height * side / h / 2), 2 * round(width * side / w / 2))
    top, left = (int(rng.integers(length - side + 1)) for length in size)
    return size, slice(top, top + side), slice(left, left + side)
